"""The matrix types that `features` produces and `hashers` consumes, and their shared linear algebra."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Array = NDArray[Any]
type Matrix = Any
"""A dense array or a sparse CSR array, with a row for each record."""

type Views = dict[str, Matrix]
"""Matrices by view: "embedding" and "bow" are dense, "tags" is sparse. A record without a view has a zero row."""


_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * np.float32(2) - 1


def invert_positive(values: Array) -> Array:
    """Return 1 / x where x is positive and 0 elsewhere, so that a zero degree or norm gives a zero weight."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def to_dense(matrix: Matrix) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def count_rows(views: Views) -> int:
    return int(next(iter(views.values())).shape[0])


def get_nonzero_mask(matrix: Matrix) -> NDArray[np.bool_]:
    """Return a mask of the rows that have a nonzero value or, if `matrix` is sparse, a stored value."""
    if sparse.issparse(matrix):
        return np.asarray(matrix.indptr[1:] > matrix.indptr[:-1])
    nonzero_mask = np.asarray(matrix[:, :32].any(axis=1))  # the first columns suffice for most rows
    if not nonzero_mask.all():
        nonzero_mask[~nonzero_mask] = matrix[~nonzero_mask].any(axis=1)
    return nonzero_mask


def get_nonblank_mask(views: Views) -> NDArray[np.bool_]:
    """Return a mask of the records that are nonzero in at least one view."""
    return np.asarray(np.any([get_nonzero_mask(matrix) for matrix in views.values()], axis=0))


def get_distinct_indices(matrix: Array) -> NDArray[np.intp]:
    """Return the index of the first occurrence of each distinct row of a dense matrix, in ascending order."""
    first_indices: dict[bytes, int] = {}
    for index, row in enumerate(matrix):
        first_indices.setdefault(row.tobytes(), index)
    return np.array(list(first_indices.values()), np.intp)


def take_rows(views: Views, rows: Any) -> Views:
    """Select `rows` (indices, a mask or a slice) from every view."""
    return {view: matrix[rows] for view, matrix in views.items()}


def with_values(matrix: Matrix, values: Array) -> Matrix:
    """Return a sparse matrix with the sparsity pattern of `matrix` and the data `values`."""
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def scale_rows(matrix: Matrix, factors: Array) -> Matrix:
    if sparse.issparse(matrix):
        return with_values(matrix, matrix.data * np.repeat(factors, np.diff(matrix.indptr)))
    return matrix * factors[:, None]


def compute_norms(matrix: Matrix) -> Array:
    if sparse.issparse(matrix):
        row_indices = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        return np.sqrt(np.bincount(row_indices, matrix.data**2, matrix.shape[0])).astype(matrix.dtype)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", matrix, matrix)))


def l2_normalize(matrix: Matrix) -> Matrix:
    """Scale each row to unit norm. A zero row stays zero."""
    return scale_rows(matrix, invert_positive(compute_norms(matrix)))


def normalize_counts(counts: Array) -> Array:
    """Return the square roots of `counts` as unit rows, whose dot products are the Hellinger kernel."""
    roots = np.sqrt(counts, dtype=np.float32)
    roots *= invert_positive(compute_norms(roots))[:, None]
    return np.asarray(roots)


def normalize_view(view: str, matrix: Matrix) -> Matrix:
    """Return unit rows whose dot products are the records' similarities in `view`."""
    return normalize_counts(matrix) if view == "bow" else l2_normalize(matrix)


def unpack_signs(packed: Array) -> Array:
    """Unpack uint8 (rows, bytes) codes to a float32 (rows, 8 * bytes) matrix of ±1."""
    return np.asarray(_SIGNS.take(packed, axis=0).reshape(len(packed), 8 * packed.shape[1]))


def compute_idf(tags: Matrix) -> Array:
    """Return each column's smoothed inverse document frequency."""
    return np.asarray(1 + np.log((1 + tags.shape[0]) / (1 + (tags > 0).sum(axis=0))))


def compute_block_products(blocks: Mapping[str, Matrix]) -> dict[Any, Matrix]:
    """Return AᵀB for each unordered pair of `blocks`, keyed by their names.

    The Gram matrix is computed blockwise so that dense blocks use BLAS and sparse blocks stay sparse.
    """
    names = list(blocks)
    return {(a, b): blocks[a].T @ blocks[b] for start, a in enumerate(names) for b in names[start:]}


def join_block_products(products: Mapping[Any, Matrix], names: list[str]) -> Array:
    """Assemble the result of `compute_block_products` into a dense Gram matrix, in the order of `names`."""
    return np.block(
        [[to_dense(products[a, b] if (a, b) in products else products[b, a].T) for b in names] for a in names]
    )


def split_rows(stacked: Array, blocks: Mapping[str, Matrix]) -> dict[str, Array]:
    """Split `stacked`, which has a row for each column of the concatenated `blocks`, into one array per block."""
    ends = np.cumsum([block.shape[1] for block in blocks.values()])
    return dict(zip(blocks, np.split(stacked, ends[:-1]), strict=True))


def normalize_signs(vectors: Array) -> Array:
    """Make each column's entry of largest magnitude positive, since a solver may return either sign."""
    largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
    return np.asarray(np.where(largest < 0, -vectors, vectors))


def compute_eigenpairs(symmetric: Array, count: int) -> tuple[Array, Array]:
    """Return up to `count` of the largest positive eigenvalues, descending, and their eigenvectors as columns."""
    values, vectors = np.linalg.eigh(symmetric)
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    positive_mask = values > 1e-9 * max(values[0], 1e-30)
    return values[positive_mask], normalize_signs(vectors[:, positive_mask])


def estimate_eigenpairs(
    multiply: Callable[[Array], Array], dimension: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Approximate `compute_eigenpairs` by subspace iteration, which is much faster.

    `multiply` returns the product of the symmetric (dimension, dimension) matrix with its argument.
    """
    basis = rng.standard_normal((dimension, min(dimension, count + 32)), np.float32)
    for _ in range(6):
        basis = multiply(basis)
        values, vectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        positive_mask = values > max(1e-6 * values[-1], 1e-12)
        if not positive_mask.any():
            return values[positive_mask], basis[:, positive_mask]
        basis = basis @ (vectors[:, positive_mask] / np.sqrt(values[positive_mask])).astype(np.float32)
    values, vectors = compute_eigenpairs((basis.T @ multiply(basis)).astype(np.float64), count)
    return values, normalize_signs(basis @ vectors.astype(np.float32))


def compute_principal_axes(centered: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return up to `count` principal variances of the `centered` rows, descending, and their axes as columns.

    Axes with zero variance are included, unless the rows have more than 2,048 dimensions.
    """
    if centered.shape[1] > 2048:
        return estimate_eigenpairs(
            lambda basis: centered.T @ (centered @ basis) / len(centered), centered.shape[1], count, rng
        )
    variances, axes = np.linalg.eigh((centered.T @ centered).astype(np.float64) / len(centered))
    return np.maximum(variances[::-1][:count], 1e-12), normalize_signs(axes[:, ::-1][:, :count]).astype(np.float32)


def sample_random_frame(dimension: int, count: int, rng: np.random.Generator) -> Array:
    """Return `count` random directions as columns, orthonormal in groups of `dimension`.

    They are less correlated than independent Gaussian directions.
    """
    starts = range(0, count, dimension)
    groups = [np.linalg.qr(rng.standard_normal((dimension, min(dimension, count - start))))[0] for start in starts]
    return np.hstack(groups).astype(np.float32)


def sample_tight_frame(dimension: int, count: int, rng: np.random.Generator) -> Array:
    """Return `count` >= `dimension` random directions as columns, such that the matrix has orthonormal rows."""
    return np.linalg.qr(rng.standard_normal((count, dimension)))[0].T.astype(np.float32)


def fit_spherical_kmeans(points: Array, count: int, iteration_count: int, rng: np.random.Generator) -> Array:
    """Return up to `count` unit centroids of the unit rows `points`."""
    centroids = points[rng.permutation(len(points))[:count]]
    for _ in range(iteration_count):
        assignments = np.concatenate(
            [(chunk @ centroids.T).argmax(1) for chunk in np.split(points, range(4096, len(points), 4096))]
        )
        membership = np.ones(len(points), np.float32), (assignments, np.arange(len(points)))
        sums = sparse.csr_array(membership, (len(centroids), len(points))) @ points
        centroids = np.where(get_nonzero_mask(sums)[:, None], l2_normalize(sums), centroids)
    return centroids
