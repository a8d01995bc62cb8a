"""Changing one record's title, tags and metadata, and deleting the records that pass a filter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from milvus_phh.errors import InputError
from milvus_phh.operations import merging
from milvus_phh.operations.ownership import assign_owner
from milvus_phh.operations.provenance import CALLER
from milvus_phh.operations.upsert import MergePolicy, upsert_batch
from milvus_phh.records import Batch, read_records
from milvus_phh.records.batch import RowErrors
from milvus_phh.records.checks import validate_part
from milvus_phh.records.conditions import list_metadata_names
from milvus_phh.search.filter_hints import describe_unknown_names
from milvus_phh.search.hits import Hit, convert_to_hits, fetch_stored_row
from milvus_phh.store import NO_DIGEST, RECORD_COLUMNS, Generation, RecordFilter, Store, delete_records

ROWS_PER_DELETE = 2**16


@dataclass(frozen=True)
class UpdatePolicy(MergePolicy):
    """As a caller's ingest of records that exist. Their stamps stay, so a table that repeats them is skipped."""

    @staticmethod
    def keep_inputs(changes: Batch, stored: Batch) -> Batch:
        no_digests = pa.repeat(NO_DIGEST, len(changes))
        return changes.with_columns(stamp=stored["stamp"], photo_digest=no_digests, own_digest=no_digests)

    def merge(self, live: Generation, incoming: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        rows, errors = merging.merge_records(incoming, stored, CALLER)
        rows, owner_errors = merging.record_owner(rows, live.scope)
        return rows, owner_errors | errors


@dataclass(frozen=True)
class _SingleUpdatePolicy(UpdatePolicy):
    merged_rows: list[Batch] = field(default_factory=list)
    """The result of each attempt."""

    def fetch_stored(self, live: Generation, batch: Batch, *, is_retry: bool) -> tuple[Batch, Batch, int]:
        stored = fetch_stored_row(live, batch["id"][0].as_py(), *RECORD_COLUMNS)
        return self.keep_inputs(batch, stored), stored, 0

    def merge(self, live: Generation, incoming: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        rows, errors = super().merge(live, incoming, stored)
        self.merged_rows.append(rows)
        return rows, errors


def update_record(store: Store, record_id: str, changes: Mapping[str, Any]) -> Hit:
    """Apply `changes`, which has any of tags, title and metadata, and return the record as it was written."""
    policy, batch = _SingleUpdatePolicy(store), build_change_batch(store, record_id, changes)
    upsert_batch(policy, batch)
    _raise_first_error(batch)
    store.wait_until_visible()
    return convert_to_hits(policy.merged_rows[-1])[0]


def build_change_batch(store: Store, record_id: str, changes: Mapping[str, Any]) -> Batch:
    """Return `changes` as one incoming row, or raise InputError."""
    if not isinstance(changes.get("metadata", {}), Mapping):
        raise InputError('`metadata` takes values by their names, as in {"rating": 5}.')
    records = read_records([{"id": record_id, **changes}])
    batch = assign_owner(store.scope, validate_part(next(records.iter_parts()), records.read_options, require_ids=True))
    _raise_first_error(batch)
    return batch


def require_known_negated_names(store: Store, record_filter: RecordFilter, action: str) -> None:
    if unknown := describe_unknown_names(store, list_metadata_names(record_filter.where, only_negated=True)):
        raise InputError(
            f"No record has the metadata {unknown}, so its negation would spare none. Nothing was {action}."
        )


def transfer_edits(store: Store, new_id_by_old_id: Mapping[str, str]) -> None:
    """Give each moved image's new record the values that others than the directory gave its old one. Its own stay."""
    ids = [*new_id_by_old_id, *new_id_by_old_id.values()]
    rows = store.run_on_live_generation(lambda live: live.fetch_rows(ids, RECORD_COLUMNS, "strong"))
    pairs = zip(
        rows["id"].drop_null().to_pylist(), merging.decode_provenances(rows, rows.get_valid_mask("id")), strict=True
    )
    changes_by_id = {record_id: provenance.get_changes_beyond_directory() for record_id, provenance in pairs}
    for old_id, new_id in new_id_by_old_id.items():
        if changes_by_id.get(old_id) and new_id in changes_by_id:
            update_record(store, new_id, _omit_changes(changes_by_id[old_id], changes_by_id[new_id]))


def delete_matching_records(store: Store, record_filter: RecordFilter) -> int:
    """Delete the records that pass the filter, and return their count. One that changes meanwhile is tested again."""
    require_known_negated_names(store, record_filter, "deleted")
    deleted_count, is_complete = 0, False
    while not is_complete:
        is_complete = True
        for page in store.scan(record_filter, ["version"], ROWS_PER_DELETE):
            page_count = delete_records(store, page["id"].to_pylist(), page["version"].to_pylist())
            deleted_count, is_complete = deleted_count + page_count, is_complete and page_count == len(page)
    return deleted_count


def _omit_changes(changes: dict[str, Any], omitted: dict[str, Any]) -> dict[str, Any]:
    metadata = {
        name: value for name, value in changes.get("metadata", {}).items() if name not in omitted.get("metadata", {})
    }
    return {column: value for column, value in changes.items() if column not in omitted} | {"metadata": metadata}


def _raise_first_error(batch: Batch) -> None:
    if batch.errors:
        raise InputError(f"The record's {batch.errors[0].field} {batch.errors[0].reason}.")
