"""Compare the reduced eigenproblem with the paper's equations, evaluated with n × n matrices."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.svm import SVC

from milvus_phh import hashers
from milvus_phh.errors import InputError

BITS = 12


@pytest.fixture(scope="module")
def views():
    rng = np.random.default_rng(0)
    bow = rng.poisson(0.6, (400, 40)).astype(np.float32)
    tags = ((rng.random((400, 25)) < 0.15) * rng.choice([0.8, 1.0], (400, 25))).astype(np.float32)
    bow[:, 7] = 0  # a hyperedge with no vertex
    return {"bow": bow, "tags": sparse.csr_array(tags)}


class SmallBatchCorpus(hashers.InMemoryCorpus):
    def map(self, statistic):
        return (
            statistic({view: matrix[start : start + 37] for view, matrix in self._views.items()})
            for start in range(0, 400, 37)
        )


def compute_dense_reference(views, visual_weight, tag_weight, *, binary=False):
    """Return the Laplacian's lowest nontrivial eigenvectors, and B = Dv^-½ H (W De^-1)^½, in the paper's notation."""
    counts = views["bow"].astype(float)
    with np.errstate(divide="ignore"):
        h = np.hstack([np.exp(-1 / counts), views["tags"].toarray()])
    h = (h > 0) * 1.0 if binary else h
    w = np.diag([visual_weight] * 40 + [tag_weight] * 25)
    dv, de = np.diag((h @ w).sum(axis=1) ** -0.5), np.linalg.pinv(np.diag(h.sum(axis=0)))
    laplacian = np.eye(len(h)) - dv @ h @ w @ de @ h.T @ dv
    return np.linalg.eigh(laplacian)[1][:, 1 : BITS + 1], dv @ h @ np.sqrt(w @ de)


@pytest.mark.parametrize(("name", "weights"), [("phh-paper", (1, 1)), ("phh-w", (0.1, 0.9)), ("hsh", (1, 1))])
def test_project_matches_laplacian_eigenvectors(views, name, weights):
    hasher = hashers.create_hasher(name, bits=BITS)
    hasher.fit(SmallBatchCorpus(views))
    actual, (expected, _) = hasher.project(views), compute_dense_reference(views, *weights, binary=name == "hsh")
    expected *= np.where((actual * expected).sum(axis=0) < 0, -1, 1)  # an eigenvector's sign is arbitrary
    np.testing.assert_allclose(actual, expected, atol=1e-10)
    assert ((actual > 0) == (expected > 0)).all()


def test_svm_decision_values_match_scikit_learn(views):
    exact_hasher, svm_hasher = (
        hashers.create_hasher("phh-w", bits=BITS, out_of_sample=method) for method in ("exact", "svm")
    )
    for hasher in (exact_hasher, svm_hasher):
        hasher.fit(hashers.InMemoryCorpus(views))
    _, svm_inputs = compute_dense_reference(views, 0.1, 0.9)
    expected = np.stack(
        [SVC().fit(svm_inputs, labels).decision_function(svm_inputs) for labels in (exact_hasher.project(views) > 0).T],
        axis=1,
    )
    np.testing.assert_allclose(svm_hasher.project(views), expected, atol=0.01)


def test_svm_fit_rejects_too_many_rows():
    with pytest.raises(InputError, match="at most 8,192 rows"):
        hashers.create_hasher("phh-paper", out_of_sample="svm").fit(
            hashers.InMemoryCorpus({"bow": np.ones((9000, 2), np.float32)})
        )


def test_project_treats_frequencies_as_counts(views):
    counts = views["bow"].copy()
    counts[:, 0] = 1
    hasher = hashers.create_hasher("phh-paper", bits=BITS)
    hasher.fit(hashers.InMemoryCorpus({"bow": counts}))
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(hasher.project({"bow": frequencies}), hasher.project({"bow": counts}), atol=1e-6)


@pytest.mark.parametrize("name", ["phh-paper", "itq"])
def test_fit_rejects_more_bits_than_eigenvectors(views, name):
    with pytest.raises(InputError, match="fewer bits"):
        hashers.create_hasher(name, bits=100).fit(hashers.InMemoryCorpus(views))
