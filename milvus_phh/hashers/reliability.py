"""A label-free estimate of each view's reliability.

The correlations between features are reproducible if a view has structure, and random if it is noise. So the sample
is split in half, and a view gets a high weight if its correlations, with itself or with another view, agree between
the halves.
"""

import numpy as np

from milvus_phh.matrices import Array, Matrix, Views, count_rows, get_nonzero_mask, invert_positive, take_rows, to_dense

FULL_WEIGHT_AGREEMENT = 0.25  # a view with at least this agreement has the weight 1
MIN_VIEW_WEIGHT = 0.02
MAX_FEATURES = 200


def estimate_view_weights(views: Views) -> dict[str, float]:
    """Return a weight from MIN_VIEW_WEIGHT to 1 for each view. The most reliable view has the weight 1."""
    if len(views) < 2:
        return dict.fromkeys(views, 1.0)
    standardized = {view: _standardize_top_features(matrix) for view, matrix in views.items()}
    halves = [take_rows(standardized, slice(start, None, 2)) for start in (0, 1)]
    agreements = {view: max(_measure_agreement(halves, view, other_view) for other_view in views) for view in views}
    margin = 50 / count_rows(views)  # a small sample can't show that a view is noise
    weights = {
        view: float(np.clip((agreement + margin) / FULL_WEIGHT_AGREEMENT, 1e-3, 1)) ** 2
        for view, agreement in agreements.items()
    }
    return {view: max(weight / max(weights.values()), MIN_VIEW_WEIGHT) for view, weight in weights.items()}


def _standardize_top_features(matrix: Matrix) -> Array:
    """Return the MAX_FEATURES columns of largest L1 norm, centered and scaled to unit variance."""
    block = to_dense(matrix[:, np.argsort(-abs(matrix).sum(axis=0), kind="stable")[:MAX_FEATURES]])
    nonzero_mask = get_nonzero_mask(matrix)
    centered = (block - block.sum(axis=0) / max(nonzero_mask.sum(), 1)) * nonzero_mask[:, None]
    return np.asarray(centered * invert_positive(centered.std(axis=0)), np.float32)


def _measure_agreement(halves: list[Views], view: str, other_view: str) -> float:
    """Return the cosine between the two halves' correlation matrices of `view` with `other_view`."""
    first, second = (half[view].T @ half[other_view] for half in halves)
    if view == other_view:
        # Normalizing rows gives all features a small negative correlation, even in noise, so subtract the mean.
        pairs = np.triu_indices(len(first), 1)
        first, second = (values[pairs] - values[pairs].sum() / max(len(pairs[0]), 1) for values in (first, second))
    return float(np.vdot(first, second) / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))
