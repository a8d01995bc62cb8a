"""Retrieval metrics for Hamming distances. Short codes tie often, so each metric is the mean over all tie orders.

The metrics take two (queries, bits + 1) histograms: `counts`, the number of records at each distance from each query,
and `relevant_counts`, the number of those that are relevant.
"""

import numpy as np

from milvus_phh.matrices import Array, invert_positive


def compute_hamming_distances(query_code: Array, database_codes: Array) -> Array:
    return np.asarray(np.bitwise_count(database_codes ^ query_code).sum(axis=1, dtype=np.int64))


def count_by_distance(distances: Array, bits: int) -> Array:
    """Return the histogram of `distances`, with one bin for each distance from 0 to `bits`."""
    return np.bincount(distances, minlength=bits + 1).astype(np.float64)


def compute_precision_at(k: int, counts: Array, relevant_counts: Array) -> Array:
    """Return each query's precision over its `k` nearest records, or over all records if there are fewer."""
    top_counts = np.clip(k - (counts.cumsum(axis=1) - counts), 0, counts)
    return np.asarray((top_counts * relevant_counts * invert_positive(counts)).sum(axis=1) / top_counts.sum(axis=1))


def compute_average_precision(counts: Array, relevant_counts: Array) -> Array:
    """Return each query's average precision, which is 0 if no record is relevant to it.

    A group of n tied records, r of them relevant, that follows N records, R of them relevant, contributes
    (r/n) Σⱼ (R + 1 + (j − 1) s) / (N + j), where s = (r − 1)/(n − 1). With harmonic numbers H, the sum equals
    n s + (R + 1 − s (N + 1)) (H(N + n) − H(N)).
    """
    preceding, preceding_relevant = counts.cumsum(axis=1) - counts, relevant_counts.cumsum(axis=1) - relevant_counts
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, counts.sum(axis=1).max() + 1))])
    harmonic_difference = harmonic[(preceding + counts).astype(int)] - harmonic[preceding.astype(int)]
    slope = (relevant_counts - 1) * invert_positive(counts - 1)
    group_sums = counts * slope + (preceding_relevant + 1 - slope * (preceding + 1)) * harmonic_difference
    contributions = relevant_counts * invert_positive(counts) * group_sums
    return np.asarray(contributions.sum(axis=1) * invert_positive(relevant_counts.sum(axis=1)))


def compute_precision_recall(counts: Array, relevant_counts: Array) -> tuple[Array, Array]:
    """Return the precision and the recall at each Hamming radius, pooled over all query–record pairs."""
    true_positives = relevant_counts.sum(axis=0).cumsum()
    return true_positives * invert_positive(counts.sum(axis=0).cumsum()), true_positives / max(true_positives[-1], 1)


def compute_best_f1(counts: Array, relevant_counts: Array) -> float:
    """Return the highest F1 score over all Hamming radii."""
    precision, recall = compute_precision_recall(counts, relevant_counts)
    return float((2 * precision * recall * invert_positive(precision + recall)).max())


def compute_auc(counts: Array, relevant_counts: Array) -> float:
    """Return the probability that a relevant pair is nearer than an irrelevant pair. A tie counts as 0.5."""
    positives = relevant_counts.sum(axis=0)
    negatives = counts.sum(axis=0) - positives
    return float(negatives @ (positives.cumsum() - positives / 2) / max(positives.sum() * negatives.sum(), 1))
