"""Changing records. A record is one row of the live generation, and changes only under the write lock."""

import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.records import Batch
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store import row_codec, tables
from milvus_phh.store.catalog import LEASE_SECONDS
from milvus_phh.store.errors import RequestError
from milvus_phh.store.filters import RecordFilter
from milvus_phh.store.generation import Generation
from milvus_phh.store.keys import compute_record_keys
from milvus_phh.store.store import Store
from milvus_phh.store.uploads import Upload

IDS_PER_DELETE = 2**17  # large, since each round rewrites the pages that its scattered rows are in
_DIGEST_COLUMNS = ["own_digest", "photo_digest"]
_PRECONDITION_COLUMNS = ["id", "file", *row_codec.SYSTEM_COLUMNS]


def put_records(store: Store, generation: Generation, rows: Batch) -> NDArray[np.bool_]:
    """Write each row whose `version` is still that of the stored record, or 0 if there is none.

    Args:
        store: The collection.
        generation: The one that encoded `rows`. If it is no longer live, nothing is written.
        rows: They have ALL_COLUMNS, any new vectors as `own_vector` and `photo_vector`, and any upload as `image`.

    Returns:
        The mask of the rows that were written.
    """
    expected_versions = np.asarray(rows["version"])
    rows = rows.with_columns(version=pa.array(np.maximum(expected_versions + 1, time.time_ns())))
    ids, fields = rows["id"].to_pylist(), row_codec.encode_fields(rows, generation.spec)
    with store.acquire_lock(ids) as lock:
        if lock.state.live != generation.spec:
            return np.zeros(len(rows), bool)
        stored = store.get_generation(generation.spec).fetch_rows(ids, _PRECONDITION_COLUMNS, lock.consistency)
        current_mask = np.asarray(np.equal(stored["version"], expected_versions))
        rows, stored = rows.filter_rows(current_mask), stored.filter_rows(current_mask)
        replaced_files = stored.filter_rows(stored.get_valid_mask("file") & ~stored.compare_rows(rows, "file"))
        with store.uploads.replace_files(_list_own_uploads(store, replaced_files), _collect_new_uploads(rows)):
            generation.write_rows(
                _remove_stored_vectors(generation, rows, stored),
                is_new=not stored.get_valid_mask("id").any(),
                fields=fields if current_mask.all() else None,
            )
            replaced_vectors = stored.filter_rows(
                stored.get_valid_mask("id") & ~stored.compare_rows(rows, *_DIGEST_COLUMNS)
            )
            generation.delete_vectors(replaced_vectors, retained_rows=rows)
    return current_mask


def delete_records(store: Store, ids: Sequence[str], versions: Sequence[int] | None = None) -> int:
    """Delete records with their vectors and uploads, and return their count. Given `versions`, only unchanged ones."""
    store.get_state()
    if not ids:
        return 0
    version_by_id, deleted_count = dict(zip(ids, versions or [0] * len(ids), strict=True)), 0
    for chunk in split_into_chunks(list(version_by_id), IDS_PER_DELETE):
        with store.acquire_lock(chunk) as lock:
            live = store.get_generation(lock.state.live).with_scope(store.scope)
            stored = live.fetch_rows(chunk, _PRECONDITION_COLUMNS, lock.consistency)
            expected = np.array([version_by_id[record_id] for record_id in chunk])
            stored = stored.filter_rows(
                stored.get_valid_mask("id") & ((expected == 0) | (expected == np.asarray(stored["version"])))
            )
            keys = compute_record_keys(stored["id"].to_pylist())
            generations = [store.open_generation(spec) for spec in lock.state.generations]
            with store.uploads.replace_files(_list_own_uploads(store, stored), {}):
                for generation in generations:
                    generation.table.delete(keys)
                for generation in generations:
                    generation.delete_vectors(stored)
            deleted_count += len(keys)
    store.wait_until_visible()
    _recover_uploads(store)
    return deleted_count


def drop_collection(store: Store) -> None:
    """Drop all tables. The uploads are deleted first, since only their records know where they are."""
    if store.exists():
        for page in store.scan(RecordFilter(), ["file"]):
            delete_records(store, [upload.record_id for upload in _list_own_uploads(store, page)])
    elif not store.backend.has_table(store.catalog.table.name):  # otherwise an earlier drop was interrupted
        return
    with store.acquire_lock() as lock:
        store.catalog.table.delete(lock.snapshot.list_keys("state/"))
        time.sleep(LEASE_SECONDS)
        tables.drop_unused_tables(store.catalog, set())
    store.backend.drop_table(store.catalog.table.name)
    store.catalog.invalidate_lease()
    store.uploads.remove_directory()
    store.cache.clear()
    store.backend.compact()


def collect_garbage(store: Store, epoch: int) -> None:
    """After the rebuild `epoch`, remove the vectors and uploads that crashes have orphaned, and compact."""
    with suppress(RequestError):  # a later swap has dropped these tables, and will collect the garbage itself
        _delete_orphan_vectors(store, store.get_generation(store.get_state().live), epoch)
    _recover_uploads(store)
    store.backend.compact()


def _list_own_uploads(store: Store, rows: Batch) -> list[Upload]:
    """Return the uploads of `rows`, except those that belong to the database of which this one is a copy."""
    uploads = store.uploads.select_uploads(rows["id"].to_pylist(), rows["file"].to_pylist())
    return [upload for upload in uploads if not store.uploads.is_shared(upload.path)]


def _recover_uploads(store: Store) -> None:
    if store.uploads.list_journals():
        with store.acquire_lock() as lock:
            live = store.get_generation(lock.state.live)
            store.uploads.recover_pending_changes(
                lambda ids: live.fetch_rows(ids, ["file"], lock.consistency)["file"].to_pylist()
            )


def _delete_orphan_vectors(store: Store, live: Generation, epoch: int) -> None:
    for kind, table in live.vector_tables.items():
        for key_range in live.table.iter_key_ranges():
            if live.find_orphan_and_missing_vectors(kind, key_range)[0]:  # they may belong to a write in progress
                with store.acquire_lock() as lock:
                    if lock.state.rebuild_epoch == epoch:  # otherwise a later swap may have written them
                        table.delete(list(live.find_orphan_and_missing_vectors(kind, key_range)[0]))


def _collect_new_uploads(rows: Batch) -> dict[Upload, bytes]:
    records = rows.filter_rows(rows.get_valid_mask("image")).table.select(["id", "file", "image"]).to_pylist()
    return {Upload(record["id"], record["file"]): record["image"] for record in records}


def _remove_stored_vectors(generation: Generation, rows: Batch, stored: Batch) -> Batch:
    """Return `rows` without the vectors that their stored versions already refer to."""
    for kind in generation.vector_tables if generation.spec.store_features else ():
        if (column := f"{kind}_vector") in rows:
            rows = rows.set_null(column, rows.compare_rows(stored, f"{kind}_digest"))
    return rows
