"""Detail bits, which preserve a vector's geometry so that its true neighbours are among the nearest few codes.

With at least one bit per dimension, they are the signs of a random tight frame. With fewer, they are ITQ on the
principal axes.
"""

import numpy as np

from milvus_phh.hashers.itq import fit_rotation
from milvus_phh.matrices import (
    Array,
    Matrix,
    compute_principal_axes,
    get_distinct_indices,
    get_nonzero_mask,
    sample_random_frame,
    sample_tight_frame,
    to_dense,
)

CENTER_DISTANCE = 0.4
"""The shift of the center from the mean toward the origin, as a fraction of the vectors' RMS distance from the mean."""
AXES_PER_BIT = 0.625  # fewer axes than bits give better candidates, as the last axes are mostly noise
ITQ_ROWS, ITQ_ITERATIONS = 4096, 6
MIN_PCA_ROWS = 1024
TAG_RIDGE = 0.3


def fit_detail_planes(vectors: Array, bits: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return (dimension, bits) hyperplanes for unit `vectors`, and the point that they pass through."""
    mean = vectors.mean(axis=0)
    centered = vectors - mean
    if bits >= vectors.shape[1]:
        # Bits measure angles at the center. Were it the mean, they would ignore each vector's distance from the mean.
        radius, mean_norm = np.linalg.norm(centered) / len(vectors) ** 0.5, np.linalg.norm(mean)
        distance = max(CENTER_DISTANCE * radius, mean_norm / len(vectors) ** 0.5)
        return sample_tight_frame(vectors.shape[1], bits, rng), mean * max(1 - distance / (mean_norm or 1), 0)
    if len(get_distinct_indices(vectors)) < MIN_PCA_ROWS:  # PCA of so few rows wouldn't generalize
        return sample_random_frame(vectors.shape[1], bits, rng), mean
    _, axes = compute_principal_axes(centered, int(AXES_PER_BIT * bits) + 1, rng)
    initial_rotation = sample_random_frame(axes.shape[1], bits, rng)
    return np.asarray(
        axes @ fit_rotation(centered[:ITQ_ROWS] @ axes, initial_rotation, ITQ_ITERATIONS), np.float32
    ), mean


def fit_tag_fallback(tags: Matrix, activations: Array) -> Array:
    """Return (terms, bits) weights that predict the detail bits' activations, for records that have only tags."""
    tags, activations = tags[get_nonzero_mask(tags)], activations[get_nonzero_mask(tags)]
    return np.asarray(to_dense(tags.T @ activations) / (tags.sum(axis=0) + TAG_RIDGE)[:, None], np.float32)
