"""Iterative quantisation (Gong and Lazebnik 2011): principal components, rotated toward a hypercube's vertices."""

from dataclasses import dataclass

import numpy as np

from milvus_phh.hashers.base import Corpus
from milvus_phh.hashers.linear import LinearHasher
from milvus_phh.matrices import Array, compute_eigenpairs, sample_random_frame

DEFAULT_ITERATIONS = 50


@dataclass(kw_only=True)
class ITQ(LinearHasher):
    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        _, components = compute_eigenpairs(covariance, self.bits)
        self.require_rank(components.shape[1])
        self.set_axes(components, corpus)
        return np.asarray(
            components
            @ fit_rotation(self.compute_coordinates(corpus.sample), sample_random_frame(self.bits, self.bits, rng))
        )


def fit_rotation(points: Array, rotation: Array, iteration_count: int = DEFAULT_ITERATIONS) -> Array:
    """Refine `rotation` by ITQ, to minimize the error of quantizing `points @ rotation` to its signs.

    `points` is (rows, dimensions). `rotation` and the result are (dimensions, bits), which need not be square.
    """
    for _ in range(iteration_count):
        left, _, right = np.linalg.svd(points.T @ np.sign(points @ rotation), full_matrices=False)
        rotation = left @ right
    return rotation
