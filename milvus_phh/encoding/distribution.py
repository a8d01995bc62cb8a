"""Statistics of the training vectors, for queries unlike them, for relevance feedback and for detecting drift."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from milvus_phh.matrices import (
    Array,
    compute_principal_axes,
    get_distinct_indices,
    get_nonzero_mask,
    l2_normalize,
    unpack_signs,
)

MAX_AXES = 1024
MIN_TRAINING_ROWS = 2048
"""A sample with fewer distinct rows is padded with synthetic ones."""
DECODER_RIDGE, FISHER_RIDGE = 0.05, 4
OUT_OF_DISTRIBUTION_DEVIATIONS = 5
MAX_MEAN_SHIFT = 0.02
"""The squared distance between the mean of a sample and the training mean, as a fraction of the total variance."""
MAX_MAHALANOBIS_RATIO = 1.25
VARIANCE_FLOOR = 1e-3
"""Added to the total variance, so that quantization noise isn't taken for drift when the training rows are equal."""


@dataclass(frozen=True)
class VectorDistribution:
    """All vectors are in a rescorer's projected space.

    Attributes:
        mean: (dimension,) mean of the training vectors.
        axes: (dimension, axis_count) orthonormal principal axes.
        variances: (axis_count,) variance along each axis.
        decoder: (bits, axis_count) ridge regression from a code's signs to the principal coordinates.
        min_mean_cosine: A vector whose cosine with `mean` is lower is out of distribution.
    """

    mean: Array
    axes: Array
    variances: Array
    decoder: Array
    min_mean_cosine: float

    @classmethod
    def fit(cls, vectors: Array, codes: Array, rng: np.random.Generator) -> VectorDistribution:
        """Fit to (rows, dimension) unit `vectors` and their packed `codes`."""
        mean, bits = vectors.mean(axis=0), unpack_signs(codes)
        variances, axes = compute_principal_axes(vectors - mean, MAX_AXES, rng)
        bits -= bits.mean(axis=0)
        ridge = DECODER_RIDGE * len(bits) * np.eye(bits.shape[1], dtype=np.float32)
        decoder = np.linalg.solve(bits.T @ bits + ridge, bits.T @ ((vectors - mean) @ axes))
        cosines = vectors @ l2_normalize(mean[None])[0]
        threshold = min(cosines.mean() - OUT_OF_DISTRIBUTION_DEVIATIONS * cosines.std(), cosines.mean() / 2)
        return cls(mean, axes, np.maximum(variances, 0) + 1e-9, decoder, float(threshold))

    @cached_property
    def mean_cosine(self) -> float:
        return float(self.mean @ self.mean)

    @cached_property
    def _mean_direction(self) -> Array:
        return np.asarray(l2_normalize(self.mean[None])[0])

    def center(self, vectors: Array) -> Array:
        return np.asarray(l2_normalize((vectors - self.mean) * get_nonzero_mask(vectors)[:, None]))

    def get_out_of_distribution_mask(self, vectors: Array) -> Array:
        """Mark the rows that point away from the training vectors, as a text's vector does from photos' vectors."""
        return np.asarray((vectors @ self._mean_direction < self.min_mean_cosine) & vectors.any(axis=1))

    def find_best_codes(self, queries: Array) -> Array:
        """Return, for each row, the packed code whose reconstruction has the highest dot product with it."""
        return np.packbits(queries @ self.axes @ self.decoder.T > 0, axis=1)

    def get_score_mean(self, query: Array) -> float:
        """Return the mean of the dot products between `query` and the training vectors."""
        return float(query @ self.mean)

    def get_score_std(self, query: Array) -> float:
        """Return the standard deviation of those dot products."""
        return float(np.sqrt((query @ self.axes) ** 2 @ self.variances)) + 1e-12

    def compute_fisher_direction(self, class_mean: Array) -> Array:
        """Return the direction that best separates a class from all records, scaled to a `get_score_std` of 1."""
        coordinates = (class_mean - self.mean) @ self.axes / (self.variances + FISHER_RIDGE * self.variances.mean())
        direction = self.axes @ coordinates
        return np.asarray(direction / self.get_score_std(direction))

    def has_drifted(self, sample: Array) -> bool:
        """Whether (rows, dimension) `sample` has another mean, or varies along axes that the training rows didn't."""
        coordinates, total_variance = (sample - self.mean) @ self.axes, self.variances.sum() + VARIANCE_FLOOR
        mean_shift = np.sum(coordinates.mean(axis=0) ** 2) / total_variance - 1 / len(sample)
        regularized = self.variances + total_variance / len(self.variances)
        expected = self.variances + VARIANCE_FLOOR / len(self.variances)
        mahalanobis_ratio = np.sum(np.mean(coordinates**2, axis=0) / regularized) / np.sum(expected / regularized)
        return bool(mean_shift > MAX_MEAN_SHIFT or mahalanobis_ratio > MAX_MAHALANOBIS_RATIO)


def pad_training_sample(
    vectors: Array, codes: Array, encode: Callable[[Array], Array], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return unit `vectors` and their `codes`, with synthetic rows added if too few of them are distinct.

    Args:
        vectors: (rows, dimension), possibly with no rows.
        codes: The packed code of each row.
        encode: Returns the codes of other unit vectors.
        rng: The source of the synthetic rows.
    """
    if not len(vectors):
        vectors = l2_normalize(np.ones((1, vectors.shape[1]), np.float32))
        codes = encode(vectors)
    distinct = vectors[get_distinct_indices(vectors)]
    if len(distinct) >= MIN_TRAINING_ROWS:
        return vectors, codes
    synthetic = _sample_synthetic_vectors(vectors, len(distinct), MIN_TRAINING_ROWS - len(distinct), rng)
    return np.vstack([vectors, synthetic]), np.vstack([codes, encode(synthetic)])


def _sample_synthetic_vectors(vectors: Array, distinct_count: int, count: int, rng: np.random.Generator) -> Array:
    """Draw from a Gaussian fitted to `vectors`, plus isotropic noise that grows as `distinct_count` falls."""
    mean, (row_count, dimension) = vectors.mean(axis=0), vectors.shape
    centered, rank = vectors - mean, min(dimension, 256)
    variance = (np.vdot(centered, centered) * distinct_count / row_count + 1) / (distinct_count + 2)
    noise_variance = variance * rank / (distinct_count + rank)
    fitted = rng.standard_normal((count, row_count), np.float32) @ centered / np.float32(row_count**0.5)
    noise = rng.standard_normal((count, dimension), np.float32) * np.float32((noise_variance / dimension) ** 0.5)
    return np.asarray(l2_normalize(mean + fitted + noise))
