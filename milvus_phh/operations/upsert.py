"""The one loop that changes records: read, merge, encode and put. A row that loses a race is tried again."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from milvus_phh.operations.vector_resolution import encode_records
from milvus_phh.records import Batch
from milvus_phh.records.batch import COVERAGE_NONE, RowErrors, get_list_lengths
from milvus_phh.store import RECORD_COLUMNS, SYSTEM_COLUMNS, Generation, Store, put_records

IMAGES_PER_WRITE, TARGET_WRITE_SECONDS = 128, 5
"""New images are written as they are read, in slices that double while a write takes less than this."""
CONTENT_COLUMNS = ("file", "title", "tags", "metadata", "photo_digest", "own_digest")


@dataclass(frozen=True)
class MergePolicy(ABC):
    """How incoming rows become records. An ingest, an update and a restore each have one."""

    store: Store

    def fetch_stored(self, live: Generation, batch: Batch, *, is_retry: bool) -> tuple[Batch, Batch, int]:
        """Return the rows of `batch` to merge, their stored records, and the count of those skipped as unchanged."""
        return batch, live.fetch_rows(batch["id"].to_pylist(), RECORD_COLUMNS), 0

    @abstractmethod
    def merge(self, live: Generation, incoming: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        """Return the records to store, with the `version` of `stored`, and the rows that are invalid."""

    def encode(self, live: Generation, incoming: Batch, rows: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        """Return the merged `rows` with their codes and new vectors, and the rows that are invalid."""
        return encode_records(live, rows, stored, self.store.cache)


def upsert_batch(policy: MergePolicy, batch: Batch, *, is_dry_run: bool = False) -> Counter[str]:
    """Store `batch`, and add its invalid rows to `batch.errors`. A dry run finds those without writing.

    Returns:
        The counts of the rows that were "stored" and "unchanged", and of the stored ones that are "blank" and
        "untagged".
    """
    counts, is_retry = Counter[str](), False
    while len(batch):
        attempt = partial(_try_upsert, policy, batch, is_retry, is_dry_run)
        batch, attempt_counts = policy.store.run_on_live_generation(attempt)
        counts, is_retry = counts + attempt_counts, True
    return counts


def _try_upsert(
    policy: MergePolicy, batch: Batch, is_retry: bool, is_dry_run: bool, live: Generation
) -> tuple[Batch, Counter[str]]:
    """Return the rows that must be tried again, and the counts of the others."""
    batch, stored, unchanged_count = policy.fetch_stored(live, batch, is_retry=is_retry)
    counts, visual = Counter(unchanged=unchanged_count), live.encoder.featurizer.visual
    new_image_count = (batch.get_image_mask() & ~batch.compare_rows(stored, "photo_digest")).sum()
    is_slow = visual and visual.extractor and not batch.extractor and new_image_count > IMAGES_PER_WRITE
    start, size = 0, IMAGES_PER_WRITE if is_slow else len(batch)
    while start < len(batch):
        started_at, end = time.monotonic(), start + size
        retry_mask, slice_counts = _write_slice(
            policy, live, batch.slice(start, end), stored.slice(start, end), is_dry_run
        )
        counts += slice_counts
        if retry_mask.any():
            return batch.filter_rows(
                batch.make_mask([*start + np.flatnonzero(retry_mask), *range(end, len(batch))])
            ), counts
        start, size = end, 2 * size if time.monotonic() < started_at + TARGET_WRITE_SECONDS else size
    return batch.slice(0, 0), counts


def _write_slice(
    policy: MergePolicy, live: Generation, incoming: Batch, stored: Batch, is_dry_run: bool
) -> tuple[NDArray[np.bool_], Counter[str]]:
    """Return the mask of the rows that must be tried again, and the counts of the others."""
    rows, merge_errors = policy.merge(live, incoming, stored)
    same_content_mask = stored.get_valid_mask("id") & rows.compare_rows(stored, *CONTENT_COLUMNS)
    # An upload that is still in the batch must be written, even for an equal record: its file is missing.
    current_mask = same_content_mask & rows.compare_rows(stored, *SYSTEM_COLUMNS) & ~rows.get_valid_mask("image")
    # `stored` may be stale. Then the row is put, which fails by its version, and is tried again.
    pending_mask = ~_confirm_versions(live, rows, current_mask & ~rows.make_mask(merge_errors))
    counts, retry_mask = Counter(unchanged=int((~pending_mask).sum())), np.zeros(len(rows), bool)
    if not pending_mask.any():
        return retry_mask, counts
    pending_indices = np.flatnonzero(pending_mask)
    incoming, rows, stored = (batch.filter_rows(pending_mask) for batch in (incoming, rows, stored))
    rows, errors = policy.encode(live, incoming, rows, stored)
    errors = {int(pending_indices.searchsorted(index)): error for index, error in merge_errors.items()} | errors
    # The error of a changed record may be obsolete: another writer may just have removed its vector or upload.
    confirmed_mask = _confirm_versions(live, rows, rows.make_mask(errors))
    rejections = {index: error for index, error in errors.items() if confirmed_mask[index]}
    rejections |= dict.fromkeys(live.find_out_of_scope_rows(rows["id"].to_pylist()), ("id", "is not available"))
    incoming.reject(rejections)
    written_mask = ~rows.make_mask(errors | rejections)
    if written_mask.any() and not is_dry_run:
        written_mask[written_mask.copy()] = put_records(policy.store, live, rows.filter_rows(written_mask))
    retry_mask[pending_indices] = ~written_mask & ~rows.make_mask(rejections)
    changed_mask = written_mask & ~same_content_mask[pending_indices]
    masks = {
        "stored": changed_mask,
        "unchanged": written_mask & ~changed_mask,
        "blank": changed_mask & np.equal(rows["known"], COVERAGE_NONE),
        "untagged": changed_mask & (get_list_lengths(rows["tags"]) == 0),
    }
    return retry_mask, counts + Counter({name: int(mask.sum()) for name, mask in masks.items()})


def _confirm_versions(live: Generation, rows: Batch, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return `mask` without the rows whose stored version, by a strong read, is no longer the one that was merged."""
    if not mask.any():
        return mask
    ids = rows.set_null("id", ~mask)["id"].to_pylist()
    return mask & live.fetch_rows(ids, ["version"], "strong").compare_rows(rows, "version")
