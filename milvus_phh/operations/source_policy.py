"""How an ingest merges its source's rows into the stored records."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.library.id_collisions import find_image_collisions, find_vector_collisions, get_reassigned_id_mask
from milvus_phh.library.shard_ids import assign_unused_ids
from milvus_phh.migrations.states import UNRECORDED_SOURCE
from milvus_phh.operations import merging
from milvus_phh.operations.provenance import CALLER, DIRECTORY, get_contribution_mask, get_single_source_mask
from milvus_phh.operations.upsert import MergePolicy
from milvus_phh.records import Batch
from milvus_phh.records.batch import RowErrors
from milvus_phh.records.locations import Location
from milvus_phh.store import NO_DIGEST, RECORD_COLUMNS, SYSTEM_COLUMNS, Generation, put_records


@dataclass(frozen=True)
class SourcePolicy(MergePolicy):
    source: str
    directory: Location | None = None
    """The directory of images that is being ingested, if that is the source."""
    was_empty: bool = False
    """Then the first attempt assumes that no record is stored. If one is, its version makes the write fail."""

    def fetch_stored(self, live: Generation, batch: Batch, *, is_retry: bool) -> tuple[Batch, Batch, int]:
        batch = _attach_user_vectors(live, batch)
        while True:
            batch = assign_unused_ids(live, batch) if batch.has_packed_images() else batch
            ids = [None] * len(batch) if self.was_empty and not is_retry else batch["id"].to_pylist()
            repeated_mask = np.zeros(len(batch), bool)
            if self.source != CALLER:  # whose earlier values `update` may have changed
                system_rows = live.fetch_rows(ids, SYSTEM_COLUMNS)
                repeated_mask = merging.get_repeated_mask(batch, system_rows, self.source)
                self._record_source(live, batch, system_rows, repeated_mask)
                stored_ids = batch.set_null("id", np.equal(system_rows["version"], 0))["id"]
                ids = stored_ids.filter(~repeated_mask).to_pylist()
            incoming, stored = batch.filter_rows(~repeated_mask), live.fetch_rows(ids, RECORD_COLUMNS)
            if "seen_version" not in incoming or incoming["seen_version"] == stored["version"]:
                return incoming, stored, int(repeated_mask.sum())
            is_retry = True  # a record has changed since its id was found to be unused

    def merge(self, live: Generation, incoming: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        incoming = self._assign_upload_paths(incoming, stored)
        reassigned = stored.with_columns(sources=pa.repeat(self.source, len(stored)))
        stored = stored.replace_values(reassigned, self._get_reassigned_mask(incoming, stored), "sources")
        incoming = merging.invert_stamps(incoming) if self.source == CALLER else incoming
        rows, errors = merging.merge_records(incoming, stored, self.source)
        rows, owner_errors = merging.record_owner(rows, live.scope)
        return rows, owner_errors | errors

    def encode(self, live: Generation, incoming: Batch, rows: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        rows, errors = super().encode(live, incoming, rows, stored)
        if not incoming.ids_are_paths:
            return rows, errors
        reassigned_mask = self._get_reassigned_mask(incoming, stored)
        other_source_mask = ~get_contribution_mask(stored["sources"], self.source) & ~reassigned_mask
        collisions = find_image_collisions(live, incoming, rows, stored, ~reassigned_mask)
        return rows, collisions | find_vector_collisions(rows, stored, other_source_mask) | errors

    def _get_reassigned_mask(self, incoming: Batch, stored: Batch) -> NDArray[np.bool_]:
        """Mark the stored records of the directory that are another image's, which this ingest gives a longer id."""
        directory_mask = get_single_source_mask(stored["sources"], DIRECTORY, UNRECORDED_SOURCE)
        return (
            directory_mask & get_reassigned_id_mask(incoming, stored, self.directory)
            if self.directory
            else np.zeros(len(stored), bool)
        )

    def _assign_upload_paths(self, incoming: Batch, stored: Batch) -> Batch:
        """Give each new upload its path, and remove a `file` that only names the record's stored upload."""
        uploads = self.store.uploads
        stored_paths = dict(uploads.select_uploads(stored["id"].to_pylist(), stored["file"].to_pylist()))
        if not (stored_paths or incoming.get_valid_mask("image").any()):
            return incoming
        files = incoming["file"].to_pylist()
        for index, (record_id, image) in enumerate(
            zip(incoming["id"].to_pylist(), incoming["image"].to_pylist(), strict=True)
        ):
            if image:
                files[index] = uploads.generate_path(record_id, image)
            elif (
                files[index]
                and record_id in stored_paths
                and Path(files[index]).resolve() == Path(stored_paths[record_id]).resolve()
            ):
                files[index] = None
        return incoming.with_columns(file=pa.array(files, pa.string()))

    def _record_source(
        self, live: Generation, batch: Batch, system_rows: Batch, repeated_mask: NDArray[np.bool_]
    ) -> None:
        """A record without a recorded source gets the first one that repeats it. No value of it changes."""
        if (mask := repeated_mask & get_single_source_mask(system_rows["sources"], UNRECORDED_SOURCE)).any():
            batch = batch.filter_rows(mask)
            stored = live.fetch_rows(batch["id"].to_pylist())
            if (current_mask := stored.compare_rows(system_rows.filter_rows(mask), "version")).any():
                put_records(
                    self.store, live, merging.assign_source(batch, stored, self.source).filter_rows(current_mask)
                )


def _attach_user_vectors(live: Generation, batch: Batch) -> Batch:
    """Add `own_vector` and `own_digest`, for the vectors that the collection takes as the user's own."""
    batch = live.reject_wrong_dimensions(batch)
    if (visual := live.get_user_vector_input()) and not batch.extractor:
        return batch.with_columns(own_vector=batch[visual.view], own_digest=pa.array(batch.hash_vectors(visual.view)))
    return batch.with_columns(own_digest=pa.repeat(NO_DIGEST, len(batch)))
