"""Merging a batch of incoming records into their stored versions. `provenance` has the rules for one record."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from milvus_phh.operations.ownership import get_owner
from milvus_phh.operations.provenance import CALLER, DIRECTORY, Provenance, get_single_source_mask
from milvus_phh.records import Batch, Reader, Records, limits, tags
from milvus_phh.records.batch import SCHEMA, RowErrors, get_list_lengths
from milvus_phh.records.conditions import ScopeValue
from milvus_phh.records.locations import Location
from milvus_phh.store import NO_DIGEST, UNKNOWN_DIGEST

PROVENANCE_SCHEMA = pa.schema([*map(SCHEMA.field, ("title", "tags", "metadata")), ("sources", pa.string())])
MERGED_COLUMNS = (*PROVENANCE_SCHEMA.names, "terms")


def get_source_name(records: Records) -> str:
    if records.image_directory:
        return DIRECTORY
    source = records.source.resolve() if isinstance(records.source, Location) else records.source
    return xxh3_64_hexdigest(os.fsencode(str(source)))[:8] if isinstance(source, Location | Reader) else CALLER


def get_repeated_mask(incoming: Batch, stored: Batch, source: str) -> NDArray[np.bool_]:
    """Mark the rows that a table or the directory gives just as it did last time. `stored` has the system columns."""
    same_stamp_mask = np.equal(stored["folder_stamp" if source == DIRECTORY else "stamp"], incoming["stamp"])
    same_vector_mask = np.equal(incoming["own_digest"], NO_DIGEST) | incoming.compare_rows(stored, "own_digest")
    same_vector_mask |= np.equal(stored["own_digest"], UNKNOWN_DIGEST)
    # A record that only the caller has given is new to this source, whatever its stamp.
    excluded_mask = incoming.get_valid_mask("image") | get_single_source_mask(stored["sources"], CALLER)
    return np.asarray(same_stamp_mask & same_vector_mask & ~excluded_mask)


def invert_stamps(incoming: Batch) -> Batch:
    """The caller's stamps are stored inverted, so that no table's row is mistaken for a repetition of the caller's."""
    return incoming.with_columns(stamp=pa.array(np.invert(incoming["stamp"])))


def compare_stamps(first: Batch, second: Batch) -> NDArray[np.bool_]:
    """Mark the rows that were given with the same content, by a table or by the caller."""
    return first.compare_rows(second, "stamp") | invert_stamps(first).compare_rows(second, "stamp")


def assign_source(incoming: Batch, stored: Batch, source: str) -> Batch:
    """Return `stored`, which has no recorded source, as supplied by the `source` that has just repeated it."""
    other_stamp = {"stamp" if source == DIRECTORY else "folder_stamp": pa.repeat(0, len(stored))}
    return stored.with_columns(
        **other_stamp, listed=incoming["listed"].fill_null(True), sources=pa.repeat(source, len(stored))
    )


def merge_records(incoming: Batch, stored: Batch, source: str) -> tuple[Batch, RowErrors]:
    """Return the records to store, each with the `version` that it is based on, and the rows that can't be merged.

    Args:
        incoming: What `source` gives, with `stamp`, `photo_digest` and `own_digest`.
        stored: RECORD_COLUMNS for the same ids, with nulls for a new record.
        source: The name of the source.
    """
    if source == DIRECTORY:
        rows = incoming.with_columns(stamp=stored["stamp"], folder_stamp=incoming["stamp"])
    else:
        rows = incoming.with_columns(folder_stamp=stored["folder_stamp"], listed=stored["listed"])
    rows = _keep_stored_inputs(
        rows.with_columns(version=stored["version"], sources=pa.repeat(source, len(rows))), stored
    )
    # An unreadable sidecar or manifest line may have described the image, so its stored description stays.
    unreadable_mask = (~rows.get_valid_mask("listed") & np.asarray(stored["listed"])) | (
        stored.get_valid_mask("id") & np.asarray(rows["doubted"])
    )
    merge_mask = stored.get_valid_mask("id") & ~unreadable_mask & ~_get_replacement_mask(rows, stored, source)
    cleared_masks = {"title": np.asarray(rows["clears_title"]), "tags": np.asarray(rows["clears_tags"])}
    pairs = zip(decode_provenances(stored, merge_mask), decode_provenances(rows, merge_mask), strict=True)
    old_and_new = dict(zip(np.flatnonzero(merge_mask).tolist(), pairs, strict=True))

    def merge_row(index: int) -> Provenance:
        old, new = old_and_new[index]
        return old.merge(new, source, [name for name, mask in cleared_masks.items() if mask[index]])

    rows, errors = _replace_provenances(rows, old_and_new, merge_row)
    rows = rows.replace_values(stored, unreadable_mask, *MERGED_COLUMNS, "listed", "folder_stamp")
    # The stamp covers the vector, so a record whose digest is unknown can still be recognized as unchanged.
    same_input_mask = np.equal(stored["own_digest"], UNKNOWN_DIGEST) & compare_stamps(rows, stored)
    same_input_mask &= rows.compare_rows(stored, "tags", "title")
    rows = rows.replace_values(stored, same_input_mask & (source == CALLER), "own_digest")
    if source not in (DIRECTORY, CALLER):
        rows = _invalidate_directory_stamps(rows, stored)
    return rows.with_columns(listed=rows["listed"].fill_null(False)), errors


def record_owner(rows: Batch, scope: Sequence[ScopeValue]) -> tuple[Batch, RowErrors]:
    """Return `rows` with the scope's values and their provenance, and the rows that then exceed a limit."""
    if not scope:
        return rows, {}
    provenances, owner = decode_provenances(rows, np.ones(len(rows), bool)), get_owner(scope)
    return _replace_provenances(rows, range(len(rows)), lambda index: provenances[index].with_owner(owner))


def decode_provenances(rows: Batch, mask: NDArray[np.bool_]) -> list[Provenance]:
    return list(map(Provenance.decode, rows.filter_rows(mask).table.select(PROVENANCE_SCHEMA.names).to_pylist()))


def _get_replacement_mask(rows: Batch, stored: Batch, source: str) -> NDArray[np.bool_]:
    """Mark the rows for which a merge would give just the incoming values, so that it can be skipped."""
    mask = get_single_source_mask(stored["sources"], source)
    if source == CALLER:
        mask = (
            mask
            & (rows.get_valid_mask("title") | ~stored.get_valid_mask("title"))
            & rows.compare_rows(stored, "metadata")
        )
        mask &= (get_list_lengths(rows["tags"]) > 0) | (get_list_lengths(stored["tags"]) == 0)
    return mask


def _keep_stored_inputs(rows: Batch, stored: Batch) -> Batch:
    """Give each row without a new image or vector the stored one."""
    same_upload_mask = rows.get_valid_mask("image") & rows.compare_rows(stored, "photo_digest")
    for index in np.flatnonzero(same_upload_mask):
        same_upload_mask[index] = Path(stored["file"][index].as_py()).exists()
    rows = rows.replace_values(stored, same_upload_mask | ~rows.get_valid_mask("file"), "file", "photo_digest")
    rows = rows.set_null("image", same_upload_mask)
    rows = rows.replace_values(stored, rows.compare_rows(stored, "photo_digest"), "outline")
    return rows.replace_values(stored, np.equal(rows["own_digest"], NO_DIGEST), "own_digest")


def _replace_provenances(
    rows: Batch, indices: Iterable[int], compute_provenance: Callable[[int], Provenance]
) -> tuple[Batch, RowErrors]:
    """Return `rows` with new values at `indices`, and the errors of those that then exceed a limit."""
    if not (indices := list(indices)):
        return rows, {}
    records, errors = [dict[str, Any]()] * len(rows), RowErrors()
    for index in indices:
        try:
            records[index] = compute_provenance(index).encode()
        except ValueError as error:
            errors[index] = "metadata", f"with the stored values {error}"
    table = pa.RecordBatch.from_pylist(records, PROVENANCE_SCHEMA)
    tag_lists, terms, byte_counts = tags.normalize_tag_lists(table["tags"])
    for index in np.flatnonzero(
        (get_list_lengths(terms) > limits.MAX_TAGS) | (byte_counts > limits.MAX_STORED_TAG_BYTES)
    ).tolist():
        errors[index] = "tags", "with the stored ones exceed the limit"
    merged = Batch(table, rows.source).with_columns(tags=tag_lists, terms=terms)
    return rows.replace_values(merged, merged.get_valid_mask("sources"), *MERGED_COLUMNS), errors


def _invalidate_directory_stamps(rows: Batch, stored: Batch) -> Batch:
    """A value that a table removes may have hidden the directory's, which its next ingest must then restore."""
    stamps = np.array(rows["folder_stamp"])
    mask = stamps != NO_DIGEST
    for index, old, new in zip(
        np.flatnonzero(mask), decode_provenances(stored, mask), decode_provenances(rows, mask), strict=True
    ):
        if old.get_filled_fields() - new.get_filled_fields():
            stamps[index] = UNKNOWN_DIGEST
    return rows.with_columns(folder_stamp=pa.array(stamps))
