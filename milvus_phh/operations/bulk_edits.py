"""Changing the tags and metadata of many records, in batches. Each record changes atomically."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from milvus_phh.errors import InputError
from milvus_phh.features.queries import Content
from milvus_phh.operations.edits import UpdatePolicy, build_change_batch, require_known_negated_names
from milvus_phh.operations.upsert import upsert_batch
from milvus_phh.records import Batch, RowError
from milvus_phh.records.batch import get_list_lengths
from milvus_phh.records.conditions import Comparison, Contains
from milvus_phh.records.tags import normalize_tag, normalize_tag_lists
from milvus_phh.store import ALL_KEYS, RECORD_COLUMNS, Generation, RecordFilter, Store
from milvus_phh.threads import map_batches

ROWS_PER_BATCH = 4096

type TagEdit = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class _BulkUpdatePolicy(UpdatePolicy):
    """It starts from the scanned `page`. A retry tests the filter again, and edits the current tags."""

    record_filter: RecordFilter
    edit_tags: TagEdit
    page: Batch

    def fetch_stored(self, live: Generation, batch: Batch, *, is_retry: bool) -> tuple[Batch, Batch, int]:
        stored = self.page
        if is_retry:
            selection = self.record_filter.with_conditions(Comparison("id", "==", tuple(batch["id"].to_pylist())))
            stored = live.fetch_page(ALL_KEYS, RECORD_COLUMNS, selection)
        old_lists = stored["tags"].to_pylist()
        new_lists = list(map(self.edit_tags, old_lists))
        # Tags that don't change are omitted, so that they keep their source.
        changed_mask = np.array([old != new for old, new in zip(old_lists, new_lists, strict=True)], bool)
        given_lists = [tags if is_changed else [] for tags, is_changed in zip(new_lists, changed_mask, strict=True)]
        tags, terms, _ = normalize_tag_lists(pa.array(given_lists, pa.list_(pa.string())))
        incoming = _repeat_row(batch, stored["id"]).with_columns(
            tags=tags, terms=terms, clears_tags=pa.array(changed_mask & (get_list_lengths(terms) == 0))
        )
        return self.keep_inputs(incoming, stored), stored, 0


def update_matching_records(
    store: Store, record_filter: RecordFilter, added: Any, removed: Any, metadata: Mapping[str, Any] | None
) -> int:
    """Add and remove tags, and set `metadata`, in the records that pass the filter. Return how many changed."""
    added_tags, removed_terms = _parse_tags(added), set(map(normalize_tag, _parse_tags(removed)))
    if not (added_tags or removed_terms or metadata):
        raise InputError("There is nothing to change. Give `add_tags`, `remove_tags` or `metadata`.")
    if conflicts := [tag for tag in added_tags if normalize_tag(tag) in removed_terms]:
        raise InputError(f"The tag {conflicts[0][:80]!r} is in both `add_tags` and `remove_tags`.")

    def edit_tags(tags: list[str]) -> list[str]:
        terms = list(map(normalize_tag, tags))
        kept_tags = [tag for tag, term in zip(tags, terms, strict=True) if term not in removed_terms]
        return kept_tags + [tag for tag in added_tags if normalize_tag(tag) not in terms]

    if removed_terms and not (added_tags or metadata):
        record_filter = record_filter.with_conditions(Contains("terms", tuple(removed_terms)))
    return _update_records(store, record_filter, edit_tags, {} if metadata is None else metadata)


def rename_tag(store: Store, record_filter: RecordFilter, old: str, new: str) -> int:
    """Replace the tag `old` with `new` in the records that pass the filter. Return how many changed."""
    if not all(isinstance(tag, str) and len(_parse_tags([tag])) == 1 for tag in (old, new)):
        raise InputError("`old` and `new` must each be one tag. To remove a tag, use `remove_tags`.")
    old_term, new_tag = normalize_tag(old), new.strip()

    def edit_tags(tags: list[str]) -> list[str]:
        return [new_tag if normalize_tag(tag) == old_term else tag for tag in tags]

    return _update_records(store, record_filter.with_conditions(Contains("terms", (old_term,))), edit_tags, {})


def _update_records(store: Store, record_filter: RecordFilter, edit_tags: TagEdit, metadata: Mapping[str, Any]) -> int:
    """A record that can't be changed doesn't stop the others, but raises InputError at the end."""
    template, errors = build_change_batch(store, "template", {"metadata": metadata}), list[RowError]()
    if not store.exists():
        return 0
    require_known_negated_names(store, record_filter, "changed")

    def update_page(page: Batch) -> Counter[str]:
        policy = _BulkUpdatePolicy(store, record_filter, edit_tags, page)
        return upsert_batch(policy, _repeat_row(replace(template, errors=errors), page["id"]))

    try:
        counts = sum(
            map_batches(update_page, store.scan(record_filter, RECORD_COLUMNS, ROWS_PER_BATCH)), Counter[str]()
        )
    finally:
        store.wait_until_visible()
    if errors:
        raise InputError(
            f"{len(errors):,} records were not changed, and {counts['stored']:,} were."
            f" The {errors[0].field} of {errors[0].id!r:.80} {errors[0].reason}."
        )
    return counts["stored"]


def _repeat_row(template: Batch, ids: pa.Array) -> Batch:
    return replace(template, table=template.table.take(np.zeros(len(ids), np.intp))).with_columns(id=ids)


def _parse_tags(tags: Any) -> list[str]:
    return [tag.strip() for tag in Content(tags=tags).parse_tag_list() if normalize_tag(tag)]
