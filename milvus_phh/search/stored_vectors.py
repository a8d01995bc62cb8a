"""The float vectors that a collection stores beside its codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from milvus_phh.errors import InputError
from milvus_phh.matrices import Array, l2_normalize
from milvus_phh.records import Batch
from milvus_phh.search.hits import PUBLIC_COLUMNS, convert_to_hits, fetch_stored_rows, require_visible_ids
from milvus_phh.store import Generation, RecordFilter


def require_stored_view(live: Generation) -> str:
    """Return the name of the visual view, or raise InputError if its vectors aren't stored."""
    if not (visual := live.encoder.featurizer.visual):
        raise InputError(f"This compares vectors, and the {live} reads tags alone.")
    if not live.spec.store_features:
        raise InputError(f"This reads the stored vectors, and the {live} has store_features off.")
    return visual.view


def fetch_vectors(live: Generation, rows: Batch) -> Array:
    """Return the (rows, dimension) vectors as they were given; zeros for a row that has none."""
    visual = live.encoder.featurizer.visual
    assert visual
    vectors = live.fetch_vectors(visual.kind, rows, np.ones(len(rows), bool))
    return rows.with_columns(vector=vectors).to_matrix("vector", visual.width)


def fetch_unit_vectors(live: Generation, rows: Batch) -> Array:
    return np.asarray(l2_normalize(fetch_vectors(live, rows)))


def fetch_vectors_by_id(live: Generation, ids: Sequence[str], record_filter: RecordFilter) -> Array:
    """Return the float32 (len(ids), dimension) vectors of these records, as they were given or computed.

    Raises:
        NotFoundError: If a record isn't stored, or fails the filter.
        InputError: If a record has no vector.
    """
    require_stored_view(live)
    visual = live.encoder.featurizer.visual
    assert visual
    require_visible_ids(live, ids, record_filter)
    vectors = fetch_vectors(live, fetch_stored_rows(live, ids, "version"))
    if indices := np.flatnonzero(~vectors.any(axis=1)).tolist():  # a writer may just have replaced these
        rows = live.fetch_rows([ids[index] for index in indices], ["id", "version"], "strong")
        fetched = live.fetch_vectors(visual.kind, rows, np.ones(len(rows), bool))
        if fetched.null_count:
            raise InputError(f"The record {ids[indices[fetched.to_pylist().index(None)]][:80]!r} has no vector.")
        vectors = vectors.copy()
        vectors[indices] = rows.with_columns(vector=fetched).to_matrix("vector", visual.width)
    return np.require(vectors, requirements="W")


def sample_records_with_vectors(live: Generation, limit: int) -> list[dict[str, Any]]:
    """Return the `limit` records with the lowest keys. Keys are hashes, so the sample is random."""
    view, records = require_stored_view(live) if live.encoder.featurizer.visual else None, list[dict[str, Any]]()
    for rows in live.scan([*PUBLIC_COLUMNS, "version"]):
        vectors = fetch_vectors(live, rows) if view else np.empty((len(rows), 0))
        for hit, vector in zip(convert_to_hits(rows), vectors, strict=True):
            record = {name: getattr(hit, name) for name in PUBLIC_COLUMNS}
            records.append(record | ({view: vector} if view and vector.any() else {}))
        if len(records) >= limit:
            break
    return records[:limit]
