"""CCA-ITQ (Gong and Lazebnik 2011): the canonical directions of the visual view and tags, rotated as in ITQ."""

from dataclasses import dataclass

import numpy as np

from milvus_phh.hashers.base import Corpus
from milvus_phh.hashers.itq import ITQ, fit_rotation
from milvus_phh.matrices import Array, compute_eigenpairs, sample_random_frame

RIDGE = 0.1  # as a multiple of a view's mean variance


@dataclass(kw_only=True)
class CanonicalITQ(ITQ):
    """Falls back to ITQ if there is only one view, or if the views are uncorrelated."""

    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        if len(corpus.sample) == 1:
            return super().fit_axes(covariance, corpus, rng)
        first_dimension = next(iter(corpus.sample.values())).shape[1]
        first_whitening, second_whitening = (
            _compute_whitening_matrix(covariance[:first_dimension, :first_dimension]),
            _compute_whitening_matrix(covariance[first_dimension:, first_dimension:]),
        )
        cross_covariance = first_whitening.T @ covariance[:first_dimension, first_dimension:] @ second_whitening
        squared_correlations, directions = compute_eigenpairs(cross_covariance @ cross_covariance.T, self.bits)
        if not len(squared_correlations):
            return super().fit_axes(covariance, corpus, rng)
        # Each pair of directions is scaled by its correlation.
        components = np.vstack(
            [
                first_whitening @ directions * np.sqrt(squared_correlations),
                second_whitening @ cross_covariance.T @ directions,
            ]
        )
        self.set_axes(components, corpus)
        initial_rotation = sample_random_frame(len(squared_correlations), self.bits, rng)
        return np.asarray(components @ fit_rotation(self.compute_coordinates(corpus.sample), initial_rotation))


def _compute_whitening_matrix(covariance: Array) -> Array:
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes / np.sqrt(np.maximum(variances, 0) + RIDGE * variances.mean() + 1e-12))
