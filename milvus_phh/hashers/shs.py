"""Spectral hashing on a semantically consistent graph, after Li et al. 2013.

This approximates the method from its idea alone. An edge joins records that are near and share tags, the bits are
the signs of that graph's smoothest eigenvectors, and ridge regression extends them to other records.
"""

from dataclasses import dataclass

import numpy as np

from milvus_phh.hashers.base import Corpus
from milvus_phh.hashers.linear import LinearHasher
from milvus_phh.matrices import Array, compute_eigenpairs, invert_positive, l2_normalize, take_rows, to_dense

MAX_VERTICES = 2000
NEIGHBOUR_COUNT = 15
BASE_EDGE_WEIGHT = 0.1  # the weight of an edge between records that share no tag
RIDGE = 1.0  # as a multiple of the features' mean variance


@dataclass(kw_only=True)
class SemanticGraphHashing(LinearHasher):
    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        sample = take_rows(corpus.sample, slice(MAX_VERTICES))
        self.set_axes(np.eye(len(covariance)), corpus)
        points = self.compute_coordinates(sample).astype(np.float64)
        affinity = (1 + l2_normalize(points) @ l2_normalize(points).T) / 2
        if "tags" in sample:
            affinity *= BASE_EDGE_WEIGHT + to_dense(l2_normalize(sample["tags"]) @ l2_normalize(sample["tags"]).T)
        adjacency = affinity * (affinity >= np.sort(affinity, axis=1)[:, -min(NEIGHBOUR_COUNT, len(points)), None])
        adjacency += adjacency.T
        sqrt_degrees = np.sqrt(adjacency.sum(axis=1))
        smoothing_matrix = adjacency * invert_positive(sqrt_degrees) * invert_positive(sqrt_degrees)[:, None] + np.eye(
            len(points)
        )
        _, eigenvectors = compute_eigenpairs(
            smoothing_matrix - 2 * np.outer(sqrt_degrees, sqrt_degrees) / (sqrt_degrees @ sqrt_degrees), self.bits
        )
        self.require_rank(eigenvectors.shape[1])
        ridge = RIDGE * np.trace(covariance) / len(covariance) * np.eye(len(covariance))
        return np.linalg.solve(points.T @ points / len(points) + ridge, points.T @ eigenvectors / np.sqrt(len(points)))
