"""Encoding stored records again, for another generation. Their values and provenance don't change."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.errors import InputError, StoreError
from milvus_phh.features import VisualInput
from milvus_phh.features.extractor import VectorCache
from milvus_phh.features.perceptual_hashing import hash_image_file
from milvus_phh.operations.merging import compare_stamps
from milvus_phh.operations.vector_resolution import assign_codes, get_reusable_code_mask, resolve_vectors
from milvus_phh.pipeline import Dataset
from milvus_phh.records import Batch, packed
from milvus_phh.records.batch import RowErrors
from milvus_phh.records.locations import is_file, is_remote, map_requests, parse_location
from milvus_phh.store import NO_DIGEST, RECORD_COLUMNS, UNKNOWN_DIGEST, Generation
from milvus_phh.threads import map_parallel

logger = logging.getLogger(__name__)

NOT_SWITCHED = "Nothing was switched."


@dataclass(frozen=True)
class Reencoder:
    """A record that would lose its vector stops the swap, unless it was written after the swap started.

    Attributes:
        live: The generation that is being replaced.
        visual: The new encoder's visual input.
        cache: For the vectors that are computed from images.
        started_at: The start of the swap, as a record's `version`.
    """

    live: Generation
    visual: VisualInput | None
    cache: VectorCache
    started_at: int

    def attach_stored_vectors(self, rows: Batch) -> Batch:
        """Return stored `rows` with their vectors. Those that lack one are left out, and copied at the switch."""
        rows, errors = self._resolve_vectors(self._reset_digests(rows), [self.live], np.ones(len(rows), bool))
        rows = rows.filter_rows(~rows.make_mask(errors))
        return _add_missing_perceptual_hashes(rows) if self.visual and self.visual.extractor else rows

    def attach_given_vectors(self, given: Batch) -> Batch:
        """Return the stored records with the ids in `given`, which supplies only their vectors."""
        visual = self.visual
        given = visual.prepare(given) if visual and not visual.extractor else given
        rows = replace(self.live.fetch_rows(given["id"].to_pylist(), RECORD_COLUMNS, "strong"), errors=given.errors)
        if not visual or visual.extractor:
            return self.attach_stored_vectors(rows.filter_rows(rows.get_valid_mask("id")))
        digests, stored_digests = given.hash_vectors(visual.view), np.asarray(self._reset_digests(rows)["own_digest"])
        recent_mask = np.asarray(rows["version"]) >= self.started_at
        # A vector is identified by its digest. If none is stored, the whole record must be as it was last given.
        same_stamp_mask = compare_stamps(given, rows) | np.equal(given["stamp"], rows["folder_stamp"])
        matching_mask = np.select(
            [stored_digests == NO_DIGEST, stored_digests == UNKNOWN_DIGEST],
            [same_stamp_mask, same_stamp_mask | recent_mask],
            (digests == stored_digests) | (digests == NO_DIGEST),
        )
        if differing_ids := rows.filter_rows(rows.get_valid_mask("id") & ~matching_mask & ~recent_mask)[
            "id"
        ].to_pylist():
            raise InputError(
                f"Some of these records, such as {differing_ids[0]!r}, differ from the stored ones.\n"
                f"Ingest them first; or, if their vectors are of a new kind, into a new collection. {NOT_SWITCHED}"
            )
        rows = visual.with_vectors(rows, given[visual.view])
        rows = rows.with_columns(own_digest=pa.array(digests), fetched=pa.array(digests == stored_digests))
        return rows.filter_rows(
            rows.get_valid_mask("id") & matching_mask & ((digests != NO_DIGEST) | (stored_digests == NO_DIGEST))
        )

    def copy_rows(self, target: Generation, rows: Batch) -> int:
        """Encode `rows`, which have their vectors, into the new generation `target`. Return their count."""
        if len(rows):
            target.copy_rows(self._mark_new_vectors(target, target.encoder.encode_batch(rows)))
        return len(rows)

    def reencode_changed_rows(self, target: Generation, rows: Batch) -> Batch:
        """Return stored `rows`, which `target` lacks or has in an earlier version, ready to be written to it."""
        previous, rows = target.fetch_rows(rows["id"].to_pylist(), RECORD_COLUMNS, "strong"), self._reset_digests(rows)
        if (user_input := target.get_user_vector_input()) and not target.has_same_vector_table(self.live, "own"):
            rows = _infer_user_digests(
                rows, previous, is_same_input=user_input == self.visual == self.live.get_user_vector_input()
            )
        reusable_mask = get_reusable_code_mask(rows, previous, self.visual)
        generations = (
            [self.live] if not self.visual or self.live.has_stored_vectors(self.visual) else [self.live, target]
        )
        rows, errors = self._resolve_vectors(rows, generations, ~reusable_mask)
        if self.visual and errors:
            for index in _select_unchanged(self.live, rows, list(errors)):
                logger.warning(
                    "%r changed during the swap, and its vector can't be read. Ingest it again.",
                    rows["id"][index].as_py(),
                )
            rows = _mark_vectors_lost(rows, f"{self.visual.kind}_digest", rows.make_mask(errors))
        return self._mark_new_vectors(target, assign_codes(target, rows, reusable_mask))

    def _reset_digests(self, rows: Batch) -> Batch:
        """Add `had_vector`, and clear `own_digest` if the new encoder reads another kind of user vector."""
        rows = rows.with_columns(had_vector=pa.array(_get_vector_mask(self.live, rows)))
        if self.visual and not self.visual.extractor and self.visual != self.live.get_user_vector_input():
            return rows.with_columns(own_digest=pa.repeat(NO_DIGEST, len(rows)))
        return rows

    def _resolve_vectors(
        self, rows: Batch, generations: list[Generation], required_mask: NDArray[np.bool_]
    ) -> tuple[Batch, RowErrors]:
        """As `resolve_vectors`, but raise an error if a record from before the swap would lose its vector."""
        visual = self.visual
        rows, errors = resolve_vectors(rows, visual, generations, self.cache, required_mask)
        if visual is None:
            return rows, errors
        if (
            visual.extractor
            and (
                recovered_mask := rows.get_valid_mask(visual.view) & np.equal(rows["photo_digest"], UNKNOWN_DIGEST)
            ).any()
        ):
            rows = rows.replace_values(rows.with_content_hashes(), recovered_mask, "photo_digest")
        lost_indices = np.flatnonzero(
            required_mask & np.asarray(rows["had_vector"]) & ~rows.get_valid_mask(visual.view)
        ).tolist()
        errors = dict.fromkeys(lost_indices, (visual.field, "is missing")) | errors
        if indices := _select_older_than(self.live, rows, list(errors), self.started_at):
            record_id, (field, reason) = rows["id"][indices[0]].as_py(), errors[indices[0]]
            if visual.extractor:
                raise InputError(
                    f"The {field} of {record_id!r} {reason}.\nRestore it, or delete that record. {NOT_SWITCHED}"
                )
            raise StoreError(
                f"Rows such as {record_id!r} would be lost: their vectors aren't stored or given.\n"
                f"Run `swap` with all the current records, --visual {visual.view} and your hasher. {NOT_SWITCHED}"
            )
        return rows, errors

    def _mark_new_vectors(self, target: Generation, rows: Batch) -> Batch:
        """Add the column of the vectors to write, without those from a table that both generations share."""
        if not (visual := self.visual):
            return rows
        rows = rows.with_columns(**{(column := f"{visual.kind}_vector"): rows[visual.view]})
        return (
            rows.set_null(column, np.asarray(rows["fetched"]))
            if target.has_same_vector_table(self.live, visual.kind)
            else rows
        )


def require_image_files_exist(dataset: Dataset, live: Generation, started_at: int) -> None:
    """Raise InputError if the image of any record from before `started_at` is missing. None is read."""
    id_lists = dataset.map("Looking for photos", partial(_find_missing_images, live, started_at))
    if missing_ids := sorted(record_id for ids in id_lists for record_id in ids):
        raise InputError(
            f"The photos must be read again, but {len(missing_ids):,} are missing, such as those of the ids"
            f" {', '.join(map(repr, missing_ids[:3]))}.\nRestore them, or delete those records. {NOT_SWITCHED}"
        )


def _add_missing_perceptual_hashes(rows: Batch) -> Batch:
    """A record without a perceptual hash gets one, if its image is still the one that was read."""
    indices = np.flatnonzero(rows.get_valid_mask("file") & np.equal(rows["outline"], 0))
    if not len(indices):
        return rows
    hashes, indices = (
        np.array(rows["outline"]),
        indices[rows.compare_rows(rows.with_content_hashes(), "photo_digest")[indices]],
    )
    hashes[indices] = list(map_parallel(hash_image_file, rows["file"].take(indices).to_pylist()))
    return rows.with_columns(outline=pa.array(hashes))


def _infer_user_digests(rows: Batch, previous: Batch, *, is_same_input: bool) -> Batch:
    """Unless the live generation took the same vectors, a record that was given again may have any vector."""
    if is_same_input:
        return rows.replace_values(
            previous, previous.get_valid_mask("id") & np.equal(rows["own_digest"], UNKNOWN_DIGEST), "own_digest"
        )
    unchanged_mask = previous.get_valid_mask("id") & compare_stamps(rows, previous)
    return rows.with_columns(own_digest=pa.array(np.where(unchanged_mask, previous["own_digest"], UNKNOWN_DIGEST)))


def _mark_vectors_lost(rows: Batch, digest_column: str, lost_mask: NDArray[np.bool_]) -> Batch:
    """Their stamps are cleared too, so that the next ingest doesn't skip them as unchanged."""
    values = {"stamp": 0, "folder_stamp": 0, digest_column: UNKNOWN_DIGEST}
    return rows.with_columns(
        **{name: pa.array(np.where(lost_mask, value, rows[name])) for name, value in values.items()}
    )


def _find_missing_images(live: Generation, started_at: int, rows: Batch) -> list[str]:
    paths = [file and packed.get_container_path(file) for file in rows["file"].to_pylist()]
    distinct_paths = list({*paths} - {None})
    results = map_requests(
        lambda path: is_file(parse_location(path)), distinct_paths, remote=any(map(is_remote, distinct_paths))
    )
    exists_by_path, vector_mask = dict(zip(distinct_paths, results, strict=True)), _get_vector_mask(live, rows)
    indices = [index for index, path in enumerate(paths) if (not exists_by_path[path] if path else vector_mask[index])]
    return [rows["id"][index].as_py() for index in _select_older_than(live, rows, indices, started_at)]


def _select_older_than(live: Generation, rows: Batch, indices: list[int], version: int) -> list[int]:
    """Return those `indices` whose records were written before `version`, and haven't changed since."""
    return [index for index in _select_unchanged(live, rows, indices) if rows["version"][index].as_py() < version]


def _select_unchanged(live: Generation, rows: Batch, indices: list[int]) -> list[int]:
    """Return those `indices` whose rows are still the current versions."""
    versions = live.fetch_rows(rows["id"].take(pa.array(indices, pa.int64())).to_pylist(), ["version"], "strong")[
        "version"
    ]
    return [index for index, version in zip(indices, versions, strict=True) if version == rows["version"][index]]


def _get_vector_mask(generation: Generation, rows: Batch) -> NDArray[np.bool_]:
    """Mark the rows that have the visual input that `generation` reads."""
    visual = generation.encoder.featurizer.visual
    return np.asarray(rows[f"{visual.kind}_digest"]) != NO_DIGEST if visual else np.zeros(len(rows), bool)
