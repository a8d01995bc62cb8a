"""The PHH paper's out-of-sample extension: one RBF-kernel SVM per bit, stored as plain arrays."""

from collections.abc import Mapping

import numpy as np

from milvus_phh.errors import InputError
from milvus_phh.hashers.base import SAMPLE_ROWS
from milvus_phh.matrices import Array, compute_norms


def check_row_count(row_count: int) -> None:
    if row_count > SAMPLE_ROWS:
        raise InputError(
            f"Kernel SVMs take quadratic time and memory, so they train on at most {SAMPLE_ROWS:,} rows,"
            f' not {row_count:,}. Use out_of_sample = "exact".'
        )


def fit_classifiers(points: Array, bits: Array) -> dict[str, Array]:
    """Fit an SVM to each column of the boolean (rows, bits) matrix `bits`, and return the arrays for `state`."""
    from sklearn.svm import SVC

    gamma = np.array([1 / (points.shape[1] * points.var())], np.float32)  # scikit-learn's "scale"
    kernel = _compute_rbf_kernel(points, points, gamma).astype(np.float64)
    duals, intercepts = np.zeros((len(points), bits.shape[1]), np.float32), np.where(bits[0], 1.0, -1.0)
    for bit in np.flatnonzero(bits.any(axis=0) & ~bits.all(axis=0)):
        classifier = SVC(kernel="precomputed").fit(kernel, bits[:, bit])
        duals[classifier.support_, bit], intercepts[bit] = classifier.dual_coef_[0], classifier.intercept_[0]
    support_mask = duals.any(axis=1)
    return {"support": points[support_mask], "duals": duals[support_mask], "intercepts": intercepts, "gamma": gamma}


def compute_decision_values(points: Array, state: Mapping[str, Array]) -> Array:
    return np.asarray(
        _compute_rbf_kernel(points, state["support"], state["gamma"]) @ state["duals"] + state["intercepts"]
    )


def _compute_rbf_kernel(left: Array, right: Array, gamma: Array) -> Array:
    return np.asarray(
        np.exp(gamma * (2 * left @ right.T - compute_norms(left)[:, None] ** 2 - compute_norms(right) ** 2))
    )
