"""The hypergraph's eigenvectors, computed without an n × n matrix.

With incidences H (records × hyperedges), hyperedge weights W and degrees Dv and De, the Laplacian is I − Θ, where
Θ = B Bᵀ and B = Dv^-½ H (W De^-1)^½. If BᵀB u = σ u, then B u / √σ is an eigenvector of Θ. BᵀB has a row for each
hyperedge, and is a sum over records.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from milvus_phh.matrices import (
    Array,
    Matrix,
    compute_block_products,
    fit_spherical_kmeans,
    get_nonzero_mask,
    invert_positive,
    join_block_products,
    l2_normalize,
    scale_rows,
)

MAX_ANCHORS = 500
MAX_ANCHORS_PER_ROW = 10
TEMPERATURE = 0.15


def compute_statistics(incidences: Mapping[str, Matrix], degrees: Array) -> dict[Any, Any]:
    """Return a batch's terms of Hᵀ Dv^-1 H, keyed by pair of views, and of De, keyed by view.

    They are in double precision, so that the order of summation hardly affects the total.
    """
    factors = np.sqrt(invert_positive(degrees.astype(np.float64)))
    scaled = {view: scale_rows(block, factors) for view, block in incidences.items()}
    return compute_block_products(scaled) | {
        view: np.sqrt(degrees.astype(np.float64)) @ block for view, block in scaled.items()
    }


def build_reduced_matrix(
    sums: Mapping[Any, Any], weights: Mapping[str, float], degree_smoothing: float = 0
) -> tuple[Array, Array]:
    """Return BᵀB with its trivial eigenvector deflated, and the diagonal of (W De^-1)^½.

    Args:
        sums: The sum of `compute_statistics` over all batches.
        weights: The weight of each view's hyperedges.
        degree_smoothing: A constant that is added to each hyperedge's degree.
    """
    degrees = np.concatenate([sums[view] for view in weights])
    edge_weights = np.concatenate([np.full(len(sums[view]), weight) for view, weight in weights.items()])
    scale = np.sqrt(edge_weights * invert_positive(degrees + degree_smoothing))
    trivial_vector = scale * degrees / np.sqrt(max(edge_weights @ degrees, 1e-30))
    matrix = join_block_products(sums, list(weights))
    matrix *= scale
    matrix *= scale[:, None]
    matrix -= np.outer(trivial_vector, trivial_vector)
    return matrix, scale


def fit_anchors(embeddings: Array, rng: np.random.Generator) -> Array:
    """Return the k-means centroids of the normalized `embeddings`. Each one defines a hyperedge."""
    points = l2_normalize(embeddings[get_nonzero_mask(embeddings)])
    if not len(points):
        return np.zeros((1, embeddings.shape[1]), np.float32)
    return fit_spherical_kmeans(points, min(MAX_ANCHORS, len(points) // 2 + 1), 5, rng)


def compute_anchor_affinities(unit_vectors: Array, anchors: Array) -> Array:
    """Return (rows, anchors) incidences: each row's affinities to its nearest anchors, which sum to one.

    The result is dense, since building a sparse matrix would take longer than the rest of encoding one query.
    """
    cosines, nearest_count = unit_vectors @ anchors.T, min(MAX_ANCHORS_PER_ROW, len(anchors) // 4 + 1)
    nearest_indices = (
        np.arange(len(cosines))[:, None],
        np.sort(np.argpartition(cosines, -nearest_count, axis=1)[:, -nearest_count:], axis=1),
    )
    weights = np.exp((cosines[nearest_indices] - 1) / np.float32(TEMPERATURE))
    affinities = np.zeros_like(cosines)
    affinities[nearest_indices] = weights * (get_nonzero_mask(unit_vectors) / weights.sum(axis=1))[:, None]
    return np.asarray(affinities)
