"""Sparse principal axes by d'Aspremont's convex relaxation (DSPCA, 2007):

    maximise tr(ΣX) − ρ‖X‖₁ subject to tr X = 1 and X ⪰ 0.

ADMM alternates a projection on the constraints with a soft threshold. The projection needs only the few largest
eigenpairs, and they change little from step to step, so they are tracked instead of recomputed.
"""

import numpy as np

from milvus_phh.matrices import Array, normalize_signs

GAP = 5e-4
"""The relative duality gap at which a solution is accepted."""
MAX_STEPS = 2000
STEPS_PER_GAP_CHECK = 10
MAX_WORKING_SET_SIZE = 512
HIGH_RANK, HIGH_RANK_WORK = 10, 300 * MAX_WORKING_SET_SIZE**2
"""While more than HIGH_RANK eigenpairs are tracked, an axis is limited to HIGH_RANK_WORK multiplications. A dense
embedding's later axes would take a hundred times as many, for codes that are no better."""
MIN_RELATIVE_LOADING = 0.01  # a loading below this fraction of the axis's largest is set to zero


def compute_sparse_axes(covariance: Array, count: int, sparsity: float) -> Array:
    """Return up to `count` sparse unit axes, as the columns of a (features, axes) matrix.

    After each axis p, the covariance is deflated: Σ ← Σ − (pᵀΣp) ppᵀ.
    """
    rho, deflated, axes = compute_penalty(covariance, sparsity), covariance.copy(), list[Array]()
    while len(axes) < count and np.diag(deflated).max() > 1e-9 * np.diag(covariance).max():
        feature_indices = _select_working_set(deflated, rho)
        block = deflated[np.ix_(feature_indices, feature_indices)]
        factor = solve_relaxation(block, rho)
        loadings = factor[:, 0] * (np.abs(factor[:, 0]) >= MIN_RELATIVE_LOADING * np.abs(factor[:, 0]).max())
        loadings /= np.linalg.norm(loadings)
        deflated[np.ix_(feature_indices, feature_indices)] -= (loadings @ block @ loadings) * np.outer(
            loadings, loadings
        )
        axes.append(np.bincount(feature_indices, loadings, len(covariance)))
    return normalize_signs(np.stack(axes, axis=1))


def compute_penalty(covariance: Array, sparsity: float) -> float:
    """Return ρ: the `sparsity` quantile of the absolute covariances between the features of highest variance.

    It is therefore proportional to the scale of the data.
    """
    feature_indices = np.argsort(-np.diag(covariance), kind="stable")[:MAX_WORKING_SET_SIZE]
    off_diagonal = np.abs(
        covariance[np.ix_(feature_indices, feature_indices)][np.triu_indices(len(feature_indices), 1)]
    )
    return float(np.quantile(off_diagonal, sparsity)) if len(off_diagonal) else 0.0


def solve_relaxation(covariance: Array, rho: float) -> Array:
    """Return F such that X = FFᵀ solves the relaxation. Its columns are orthogonal, in descending order of norm."""
    dimension = len(covariance)
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((dimension, min(dimension, 4))))[0].astype(np.float32)
    scale = max(float(np.abs(covariance).max()), rho)
    sigma, rho = (covariance / scale).astype(np.float32), rho / scale
    dual = np.clip(sigma, -rho, rho)
    thresholded = sigma - dual
    for _ in range(6):
        eigenvalues, basis = _refine_eigenpairs(thresholded, basis)
    admm_penalty = max(float(eigenvalues[0]), rho) * 2
    sparse_solution = np.outer(basis[:, 0], basis[:, 0])

    multiplication_count = 0
    for step in range(1, MAX_STEPS + 1):
        eigenvalues, basis = _refine_eigenpairs((sigma - dual) / admm_penalty + sparse_solution, basis)
        weights = _project_onto_simplex(eigenvalues)
        factor = basis[:, weights > 0] * np.sqrt(weights[weights > 0])
        # The solution's rank may exceed the number of tracked eigenpairs.
        if weights[-min(2, len(weights))] > 0 and basis.shape[1] < dimension:
            basis = _refine_eigenpairs(sigma - dual, basis, extra_count=2)[1]
        solution = factor @ factor.T.copy()
        shifted = solution + dual / admm_penalty
        scaled_dual = np.clip(shifted, -rho / admm_penalty, rho / admm_penalty)
        previous_solution, sparse_solution, dual = sparse_solution, shifted - scaled_dual, scaled_dual * admm_penalty
        if (
            basis.shape[1] > HIGH_RANK
            and (multiplication_count := multiplication_count + dimension * basis.size) > HIGH_RANK_WORK
        ):
            break
        if step % STEPS_PER_GAP_CHECK == 0:
            objective = float(np.vdot(sigma, solution) - rho * np.abs(solution).sum())
            slack = sigma - dual
            upper_bound = float(_refine_eigenpairs(slack, _refine_eigenpairs(slack, basis)[1])[0][0])
            if upper_bound - objective <= GAP * abs(upper_bound):
                break
            # Residual balancing: raise the penalty if the primal residual dominates, and lower it if the dual does.
            primal_residual = float(np.linalg.norm(solution - sparse_solution))
            dual_residual = float(np.linalg.norm(sparse_solution - previous_solution))
            admm_penalty *= (
                2 if primal_residual > 3 * dual_residual else 0.5 if dual_residual > 3 * primal_residual else 1
            )
    return np.asarray(factor, np.float64)


def _refine_eigenpairs(matrix: Array, basis: Array, extra_count: int = 0) -> tuple[Array, Array]:
    """Improve estimates of the largest eigenpairs, by Rayleigh-Ritz on the span of `basis` and `matrix @ basis`.

    Returns the eigenvalues in descending order and the eigenvectors, `extra_count` more than `basis` has columns.
    """
    span = np.linalg.qr(np.hstack([basis, matrix @ basis]))[0]
    eigenvalues, eigenvectors = np.linalg.eigh(span.T @ (matrix @ span))
    count = basis.shape[1] + extra_count
    return eigenvalues[::-1][:count], span @ eigenvectors[:, ::-1][:, :count]


def _project_onto_simplex(descending_values: Array) -> Array:
    """Return the nearest point whose entries are non-negative and sum to one."""
    shifts = (np.cumsum(descending_values) - 1) / np.arange(1, len(descending_values) + 1, dtype=np.float32)
    return np.asarray(np.maximum(descending_values - shifts.max(), 0))


def _select_working_set(covariance: Array, rho: float) -> Array:
    """Return the indices of at most MAX_WORKING_SET_SIZE features, to which the solver is restricted.

    If there are more, those with the largest loadings on the soft-thresholded covariance's leading axes are selected.
    """
    if len(covariance) <= MAX_WORKING_SET_SIZE:
        return np.arange(len(covariance))
    thresholded = covariance.astype(np.float32)
    thresholded -= np.clip(thresholded, -rho, rho)
    basis = np.random.default_rng(0).standard_normal((len(thresholded), 4), np.float32)
    for _ in range(5):
        eigenvalues, basis = _refine_eigenpairs(thresholded, basis)
    scores = basis**2 @ np.maximum(eigenvalues, 0) + np.diag(covariance) / len(covariance)
    return np.sort(np.argsort(-scores, kind="stable")[:MAX_WORKING_SET_SIZE])
