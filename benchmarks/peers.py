"""Baseline implementations that a careful user would write without milvus-phh."""

from collections.abc import Iterable

import faiss
import numpy as np
import pyarrow as pa
import scipy.linalg
from common import TOKEN, get_frequent_tags, to_indicator_matrix, to_matrix
from pymilvus import DataType, MilvusClient
from sklearn.preprocessing import normalize
from sklearn.svm import SVC


class FaissITQ:
    """ITQ on concatenated, L2-normalized views. Features are IDF-weighted, and the BoW view has half weight."""

    def __init__(self, table: pa.Table) -> None:
        self.tags = get_frequent_tags(table) if "tags" in table.column_names else []
        views = [view for view in ("embedding", "bow", "tags") if view in table.column_names]
        self.idf_by_view = {
            view: np.log((len(table) + 1) / ((self.read_view(table, view) != 0).sum(0) + 1)) + 1 for view in views
        }

    def read_view(self, table: pa.Table, view: str) -> np.ndarray:
        """Return the unweighted matrix of `view`. BoW counts are replaced by their square roots."""
        return (
            to_indicator_matrix(table["tags"], self.tags)
            if view == "tags"
            else to_matrix(table, view) ** (0.5 if view == "bow" else 1)
        )

    def build_features(self, table: pa.Table) -> np.ndarray:
        """Return the dense input of `train` and `encode`. A view that `table` lacks is filled with zeros."""
        blocks = []
        for view, idf in self.idf_by_view.items():
            block = self.read_view(table, view) if view in table.column_names else np.zeros((len(table), len(idf)))
            blocks.append(normalize((block * idf).astype(np.float32)) / (2 if view == "bow" else 1))
        return np.hstack(blocks)

    def train(self, features: np.ndarray, bits: int) -> None:
        self.itq = faiss.ITQTransform(features.shape[1], bits, True)
        self.itq.train(features)

    def encode(self, features: np.ndarray) -> np.ndarray:
        return np.packbits(self.itq.apply(features) > 0, axis=1)


def search_faiss_index(database: np.ndarray, queries: np.ndarray, factory: str) -> tuple[int, np.ndarray]:
    """Build the faiss index `factory`. Return its bytes per row, and each query's top 10 rows from a full scan."""
    index = faiss.index_factory(
        database.shape[1], factory, faiss.METRIC_L2 if "PQ" in factory else faiss.METRIC_INNER_PRODUCT
    )
    index.train(database[:20_000])
    index.add(database)
    return index.sa_code_size(), index.search(queries, 10)[1]


def train_paper_phh(table: pa.Table, bits: int) -> list[SVC]:
    """Train PHH-W as published: solve the n × n eigenproblem, then fit one SVM per bit on a shared kernel matrix."""
    with np.errstate(divide="ignore"):
        incidence = np.hstack(
            [np.exp(-1 / to_matrix(table, "bow")), 0.8 * to_indicator_matrix(table["tags"], get_frequent_tags(table))]
        )
    edge_weights = np.where(np.arange(incidence.shape[1]) < 500, 0.1, 0.9)
    normalized = (
        incidence
        * np.sqrt(edge_weights / np.maximum(incidence.sum(0), 1e-12))
        / np.sqrt(np.maximum(incidence @ edge_weights, 1e-12))[:, None]
    )
    theta = normalized @ normalized.T
    eigenvectors = scipy.linalg.eigh(theta, subset_by_index=(len(incidence) - bits - 1, len(incidence) - 2))[1]
    kernel = np.exp((2 * theta - np.diag(theta) - np.diag(theta)[:, None]) / (normalized.shape[1] * normalized.var()))
    return [SVC(kernel="precomputed").fit(kernel, eigenvector > 0) for eigenvector in eigenvectors.T]


def solve_plain_admm(covariance: np.ndarray, rho: float, max_gap: float) -> tuple[np.ndarray, float]:
    """Solve the sparse PCA relaxation as milvus-phh does, but with a full eigendecomposition in each iteration.

    Args:
        covariance: Matrix of shape (feature_count, feature_count).
        rho: Weight of the L1 penalty.
        max_gap: Relative duality gap at which to stop.

    Returns:
        The leading axis and the objective value.
    """
    dual = np.clip(covariance, -rho, rho)
    values, vectors = np.linalg.eigh(covariance - dual)
    step_size, sparse = 2 * max(values[-1], rho), np.outer(vectors[:, -1], vectors[:, -1])
    for iteration in range(1, 2001):
        values, vectors = np.linalg.eigh(sparse + (covariance - dual) / step_size)
        weights = np.maximum(values - ((np.cumsum(values[::-1]) - 1) / np.arange(1, len(values) + 1)).max(), 0)
        solution = (vectors[:, weights > 0] * weights[weights > 0]) @ vectors[:, weights > 0].T
        next_dual = np.clip(dual + step_size * solution, -rho, rho)
        previous_sparse, sparse, dual = sparse, solution + (dual - next_dual) / step_size, next_dual
        if iteration % 10 == 0:
            objective, upper_bound = (
                np.vdot(covariance, solution) - rho * np.abs(solution).sum(),
                np.linalg.eigvalsh(covariance - dual)[-1],
            )
            if upper_bound - objective <= max_gap * abs(upper_bound):
                break
            primal_residual, dual_residual = np.linalg.norm(solution - sparse), np.linalg.norm(sparse - previous_sparse)
            step_size *= 2 if primal_residual > 3 * dual_residual else 0.5 if dual_residual > 3 * primal_residual else 1
    return vectors[:, -1], float(objective)


def create_float_collection(uri: str, collection: str, dimension: int, *, with_tags: bool = False) -> MilvusClient:
    """Create a collection of float vectors with a FLAT index, and return its client.

    Tags belong under a key of a JSON field, because Milvus Lite inserts that form fastest.
    """
    client = MilvusClient(uri, token=TOKEN or "")
    schema, indexes = client.create_schema(), client.prepare_index_params()
    schema.add_field("id", DataType.VARCHAR, is_primary=True, max_length=1024)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=dimension)
    if with_tags:
        schema.add_field("tags", DataType.JSON)
    indexes.add_index("vector", "FLAT", metric_type="IP")
    client.create_collection(collection, schema=schema, index_params=indexes)
    return client


def insert_columns(client: MilvusClient, collection: str, columns: dict[str, Iterable], batch_size: int = 1000) -> None:
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for start in range(0, len(rows), batch_size):
        client.insert(collection, rows[start : start + batch_size])
