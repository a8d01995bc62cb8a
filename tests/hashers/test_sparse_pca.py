import cvxpy
import numpy as np
import pytest

from milvus_phh import hashers
from milvus_phh.hashers import sparse_pca
from milvus_phh.hashers.sparse_pca import compute_penalty, compute_sparse_axes, solve_relaxation


def make_covariance(dimension, seed):
    rng = np.random.default_rng(seed)
    return np.cov(
        (rng.standard_normal((60, 4)) @ rng.standard_normal((4, dimension)) + rng.standard_normal((60, dimension))).T
    )


@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.9])
@pytest.mark.parametrize(("dimension", "seed"), [(5, 0), (12, 1), (20, 2), (30, 3)])
@pytest.mark.parametrize("is_noise", [False, True], ids=["factors", "noise"])
def test_solve_relaxation_matches_cvxpy_objective(dimension, seed, sparsity, is_noise):
    sigma = (
        np.corrcoef(np.random.default_rng(seed).standard_normal((dimension, 40)))
        if is_noise
        else make_covariance(dimension, seed)
    )
    rho, x = compute_penalty(sigma, sparsity), cvxpy.Variable((dimension, dimension), PSD=True)
    objective = cvxpy.Maximize(cvxpy.trace(sigma @ x) - rho * cvxpy.sum(cvxpy.abs(x)))
    expected_objective = cvxpy.Problem(objective, [cvxpy.trace(x) == 1]).solve(solver="CLARABEL")
    factor = solve_relaxation(sigma, rho)
    solution = factor @ factor.T
    assert np.trace(solution) == pytest.approx(1, abs=1e-5)
    assert np.vdot(sigma, solution) - rho * np.abs(solution).sum() == pytest.approx(expected_objective, rel=1e-3)


@pytest.mark.parametrize(("dimension", "sparsity"), [(40, 0.97), (700, 0.9998)])
def test_compute_sparse_axes_recovers_planted_support(dimension, sparsity):
    points = np.random.default_rng(0).standard_normal((2000, dimension))
    points[:, -4:] += 3 * points[:, [0]]
    points[:, 10:15] += 2 * points[:, [1]]
    axes = compute_sparse_axes(np.cov(points[:, 2:].T), 2, sparsity)
    assert [np.flatnonzero(axis).tolist() for axis in axes.T] == [
        [*range(dimension - 6, dimension - 2)],
        [*range(8, 13)],
    ]


def test_sparsity_is_scale_invariant_and_reduces_nonzero_count():
    sigma = make_covariance(30, 0)
    np.testing.assert_allclose(compute_sparse_axes(sigma, 3, 0.5), compute_sparse_axes(1e6 * sigma, 3, 0.5), atol=0.01)
    assert np.count_nonzero(compute_sparse_axes(sigma, 3, 0.9)) < np.count_nonzero(compute_sparse_axes(sigma, 3, 0.3))


def test_compute_sparse_axes_bounds_iterations_on_dense_embedding(monkeypatch):
    calls, refine = [], sparse_pca._refine_eigenpairs
    monkeypatch.setattr(
        sparse_pca, "_refine_eigenpairs", lambda *args, **kwargs: calls.append(1) or refine(*args, **kwargs)
    )
    axes = compute_sparse_axes(np.corrcoef(np.random.default_rng(0).standard_normal((384, 280))), 8, 0.5)
    assert np.linalg.matrix_rank(axes) == 8
    assert 0 < len(calls) < 8 * 100


def test_spectral_hashing_matches_formula():
    points = (np.random.default_rng(0).random((500, 3)) * [10, 4, 0.1]).astype(np.float32)
    hasher = hashers.create_hasher("sh", bits=3)
    hasher.fit(hashers.InMemoryCorpus({"embedding": points}))
    axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2]
    coordinates = points @ (axes * np.sign(np.diag(axes))[:, None]).T
    normalized = (coordinates - coordinates.min(axis=0)) / np.ptp(coordinates, axis=0)
    expected = np.sin(np.pi / 2 + np.pi * np.stack([normalized[:, 0], 2 * normalized[:, 0], normalized[:, 1]], axis=1))
    np.testing.assert_allclose(hasher.project({"embedding": points}), expected, atol=1e-3)
