"""Ground truth for evaluation: a hit is relevant if it shares a label with the query, or is its Euclidean neighbour."""

import json

import numpy as np
import pyarrow as pa
from scipy import sparse

from milvus_phh.matrices import Array, Matrix, Views, compute_norms, count_rows, get_nonzero_mask, to_dense
from milvus_phh.records import Batch, read_records
from milvus_phh.records.batch import get_list_lengths
from milvus_phh.records.checks import validate_part

NEIGHBOUR_FRACTION = 0.015
ROWS_PER_CHUNK = 20_000


def resolve_labels(rows: Batch) -> tuple[Batch, list[str]]:
    """Return `rows` with their labels, and notes for the user on which hits count as relevant.

    If no row has `labels`, that column is filled from the metadata key `label`, in any letter case.
    """
    column = "labels"
    if not get_list_lengths(rows["labels"]).any():
        row_metadata = (
            {key.lower(): value for key, value in json.loads(text).items()} for text in rows["metadata"].to_pylist()
        )
        records = read_records(
            [{"labels": metadata.get("label"), "id": index} for index, metadata in enumerate(row_metadata)]
        )
        batches = [validate_part(part, records.read_options, require_ids=True) for part in records.iter_parts()]
        if batches and not any(batch.errors for batch in batches):
            rows, column = rows.with_columns(labels=pa.concat_arrays([batch["labels"] for batch in batches])), "label"
    labelled_count = int((get_list_lengths(rows["labels"]) > 0).sum())
    class_count = len(rows["labels"].flatten().unique())
    if not labelled_count:
        tag_rule = "a hit is relevant if it shares a tag with the query. Half of the photos have their tags hidden."
        cosine_rule = "a hit is relevant if it is among the ten nearest by cosine similarity."
        return rows, [f"There are no labels, so {tag_rule if get_list_lengths(rows['terms']).any() else cosine_rule}"]
    notes = [f"A hit is relevant if it shares one of the {class_count:,} classes in `{column}` with the query."]
    if labelled_count < len(rows):
        notes.append(
            f"{len(rows) - labelled_count:,} rows have no label. They are trained on and searched, but not judged."
        )
    return rows, notes


def build_label_matrix(labels: pa.Array) -> tuple[Matrix, list[str]]:
    """Return the sparse (rows, classes) indicator matrix of a column of label lists, and the class names."""
    encoded = labels.flatten().dictionary_encode()
    row_offsets = np.concatenate([[0], np.cumsum(get_list_lengths(labels))])
    matrix = sparse.csr_array(
        (np.ones(len(encoded), np.int32), encoded.indices, row_offsets), (len(labels), len(encoded.dictionary))
    )
    return matrix, encoded.dictionary.to_pylist()


def get_shared_label_mask(query_labels: Matrix, database_labels: Matrix) -> Array:
    """Return the (queries, database rows) mask of the pairs that share a label, given two indicator matrices."""
    return np.vstack(
        [
            to_dense((query_labels[start : start + 64] @ database_labels.T) > 0)
            for start in range(0, query_labels.shape[0], 64)
        ]
    )


def find_euclidean_neighbours(queries: Views, database: Views) -> Array:
    """Return the (queries, database rows) mask of the nearest `NEIGHBOUR_FRACTION` of all pairs.

    Each view is scaled to a total variance of 1.
    """
    variances = {view: _compute_total_variance(matrix) for view, matrix in database.items()}

    def compute_squared_distances(rows: slice) -> Array:
        view_distances = []
        for view, matrix in database.items():
            squared_norms = compute_norms(queries[view])[:, None] ** 2 + compute_norms(matrix[rows]) ** 2
            view_distances.append((squared_norms - 2 * to_dense(queries[view] @ matrix[rows].T)) / variances[view])
        return np.asarray(sum(view_distances))

    # The database is shuffled, so its first chunk is an unbiased sample.
    threshold = np.quantile(compute_squared_distances(slice(ROWS_PER_CHUNK)), NEIGHBOUR_FRACTION)
    starts = range(0, count_rows(database), ROWS_PER_CHUNK)
    return np.hstack([compute_squared_distances(slice(start, start + ROWS_PER_CHUNK)) <= threshold for start in starts])


def _compute_total_variance(matrix: Matrix) -> float:
    """Return the squared deviations of the nonzero rows from their mean, summed and divided by the total row count."""
    nonzero_count = max(int(get_nonzero_mask(matrix).sum()), 1)
    mean = matrix.sum(axis=0) / nonzero_count
    return max(float((compute_norms(matrix) ** 2).sum() - nonzero_count * mean @ mean) / matrix.shape[0], 1e-30)
