"""Hyperplanes that keep each record's neighbours near in Hamming distance.

A rotation (ITQ) preserves all distances about equally well. Retrieval depends only on the shortest, so a short code
is better optimized for those: by gradient descent on the cross-entropy between a record's true neighbours and those
that its relaxed code predicts.
"""

from collections.abc import Sequence

import numpy as np

from milvus_phh.hashers.itq import fit_rotation
from milvus_phh.matrices import Array, l2_normalize, normalize_signs, sample_random_frame
from milvus_phh.threads import map_parallel

STEP_COUNT = 100
BATCH_SIZE = 512
NEIGHBOURS_PER_ROW = 6  # within a batch, so about the nearest 1% of the records
BITS_PER_SELF_WEIGHT = 64
"""A record is its own neighbour with the weight bits / BITS_PER_SELF_WEIGHT, since long codes hold more detail."""
INVERSE_TEMPERATURE = 7  # of the softmax over code similarities
TANH_SLOPE_RANGE = (0.7, 2.0)  # the slope of the tanh that approximates the sign, at the first and the last step
LEARNING_RATE = 0.05
ITQ_ROWS, ITQ_ITERATIONS = 2048, 10  # for the initialization


def fit_hyperplanes(inputs: Sequence[Array], target_coordinates: Array, bits: int, rng: np.random.Generator) -> Array:
    """Return (dimensions, bits) hyperplanes such that the signs of `inputs[i] @ planes` preserve neighbours.

    Args:
        inputs: Variants of the same records, each (rows, dimensions). The first represents the stored records, and
            any of them can represent a query.
        target_coordinates: A unit row for each record. Their cosines define the true neighbours.
        bits: The number of hyperplanes.
        rng: The source of the initial rotation and of the batches.
    """
    if not target_coordinates.any():  # all records are identical
        return np.zeros((target_coordinates.shape[1], bits), np.float32)
    variants = np.stack([l2_normalize(variant) for variant in inputs])
    batch_size = min(BATCH_SIZE, len(target_coordinates))
    itq_sample = variants[0, :ITQ_ROWS]
    axes = np.linalg.eigh(itq_sample.T @ itq_sample)[1][:, ::-1][:, :bits]
    planes = fit_rotation(
        itq_sample, normalize_signs(axes) @ sample_random_frame(axes.shape[1], bits, rng), ITQ_ITERATIONS
    )
    planes /= max(float((variants[0, :BATCH_SIZE] @ planes).std()), 1e-6)
    if batch_size < 4 * NEIGHBOURS_PER_ROW:
        return planes
    first_moment, second_moment = np.zeros_like(planes), np.zeros_like(planes)
    batches = [
        (rng.choice(len(target_coordinates), batch_size, replace=False), rng.integers(len(variants), size=batch_size))
        for _ in range(STEP_COUNT)
    ]
    targets = map_parallel(
        lambda batch: _compute_target_probabilities(target_coordinates[batch[0]], bits / BITS_PER_SELF_WEIGHT), batches
    )
    for step, ((row_indices, variant_indices), target) in enumerate(zip(batches, targets, strict=True), 1):
        slope = np.float32(np.interp(step, (0, STEP_COUNT), TANH_SLOPE_RANGE))
        gradient = _compute_gradient(
            variants[variant_indices, row_indices], variants[0, row_indices], planes, slope, target
        )

        # Adam, with a learning rate that decays to zero over the second half of the steps.
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient**2 - second_moment)
        rate = LEARNING_RATE * min(1, 2 * (1 - step / STEP_COUNT)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        planes -= rate * first_moment / (np.sqrt(second_moment) + 1e-6)
    return planes


def _compute_gradient(queries: Array, stored: Array, planes: Array, slope: np.float32, target: Array) -> Array:
    """Return the cross-entropy's gradient with respect to `planes`, up to a constant factor.

    It has one term for the codes of `queries`, and one for the codes of the `stored` records.
    """
    query_codes, stored_codes = map_parallel(lambda inputs: np.tanh(slope * (inputs @ planes)), (queries, stored))
    errors = _predict_probabilities(query_codes, stored_codes)
    errors -= target

    def compute_term(operands: tuple[Array, Array, Array, Array]) -> Array:
        inputs, codes, error, other_codes = operands
        return np.asarray(inputs.T @ (error @ other_codes * (1 - codes**2)))

    return np.add(
        *map_parallel(
            compute_term, [(queries, query_codes, errors, stored_codes), (stored, stored_codes, errors.T, query_codes)]
        )
    )


def _predict_probabilities(query_codes: Array, stored_codes: Array) -> Array:
    """Return each query's softmax over its similarities to `stored_codes`."""
    weights = (query_codes * (INVERSE_TEMPERATURE / query_codes.shape[1])) @ stored_codes.T
    return _normalize_row_sums(np.exp(weights, out=weights))


def _compute_target_probabilities(coordinates: Array, self_weight: float) -> Array:
    """Return each row's distribution over its nearest rows, each of weight 1, and itself, of `self_weight`."""
    cosines = coordinates @ coordinates.T.copy()  # the symmetric product is slower at this size
    np.fill_diagonal(cosines, -2)
    thresholds = np.partition(cosines, -NEIGHBOURS_PER_ROW, axis=1)[:, -NEIGHBOURS_PER_ROW, None]
    weights = (cosines >= thresholds - 1e-5).astype(np.float32)  # records with the same tags tie, up to rounding
    np.fill_diagonal(weights, self_weight)
    return _normalize_row_sums(weights)


def _normalize_row_sums(weights: Array) -> Array:
    """Scale each row to sum to one, in place."""
    weights *= 1 / (weights @ np.ones((weights.shape[1], 1), np.float32))
    return weights
