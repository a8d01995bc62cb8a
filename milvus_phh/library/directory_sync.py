"""Keeps a collection consistent with an ingested directory.

Each image has one record, whose id is the image's path relative to the outermost directory that was ingested.
"""

import logging
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched

from milvus_phh.errors import InputError
from milvus_phh.records.batch import is_moved_file
from milvus_phh.records.directories.reader import is_image_name, walk_visible_files
from milvus_phh.records.locations import Location, get_file_type, is_directory, is_remote, map_requests, parse_location
from milvus_phh.search.hits import PUBLIC_COLUMNS, convert_to_hits
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store import Generation, Store, delete_records

logger = logging.getLogger(__name__)

IDS_PER_DELETE_COMMAND = 500


@dataclass(frozen=True)
class _ImageRecord:
    """A record whose id is its image's path relative to the directory `root`."""

    root: str
    id: str
    version: int
    is_from_directory: bool
    perceptual_hash: int
    image_digest: int

    @property
    def path(self) -> str:
        return self.root + self.id


class DirectorySync:
    """The checks before, and the cleanup after, the ingest of one directory.

    Directory paths use / as the separator on every platform, and end with it.
    """

    def __init__(self, store: Store, path: Location) -> None:
        self._store, self._root = store, f"{path.as_posix().rstrip('/')}/"
        self._has_ingested_subdirectories = False

    def reject_nested_directory(self, live: Generation) -> None:
        """Raise InputError if this directory was already ingested as part of an ancestor.

        Also detect, for `prune_records`, whether any of its subdirectories was ingested separately.
        """
        for record in _scan_image_records(live):
            self._has_ingested_subdirectories |= self._is_subdirectory(record.root)
            if len(record.root) < len(self._root) and record.path.startswith(self._root):
                raise InputError(
                    f"{self._root} was ingested as part of {record.root}, so its photos would be stored twice.\n"
                    "Ingest that directory instead: only changed files are read."
                )

    def prune_records(self, transfer_edits: Callable[[dict[str, str]], None], *, prune: bool) -> tuple[int, list[str]]:
        """Delete the records of separately ingested subdirectories, which this ingest has stored under longer ids.

        Args:
            transfer_edits: Called before records are pruned, with a map from old id to new id for each moved image.
            prune: Whether to also delete the records whose images were verifiably removed from this directory.

        Returns:
            The number of deleted records, and the sorted ids of the records that were kept because their missing
            images may only be unreachable.
        """
        deleted_count = (
            self._delete_records(self._store.run_on_live_generation(self._find_superseded_records))
            if self._has_ingested_subdirectories
            else 0
        )
        if not prune:
            return deleted_count, []
        removed, unreachable = self._store.run_on_live_generation(self._find_missing_images)
        self._log_unreachable_images(unreachable)
        transfer_edits(self._store.run_on_live_generation(partial(_find_moved_images, removed)) if removed else {})
        return deleted_count + self._delete_records(removed), sorted(record.id for record in unreachable)

    def _delete_records(self, records: list[_ImageRecord]) -> int:
        return delete_records(self._store, [record.id for record in records], [record.version for record in records])

    def _is_subdirectory(self, directory: str) -> bool:
        return directory != self._root and directory.startswith(self._root)

    def _find_superseded_records(self, live: Generation) -> list[_ImageRecord]:
        """Return the records of subdirectories whose content is all stored under an id relative to this directory."""
        nested_records = [record for record in _scan_image_records(live) if self._is_subdirectory(record.root)]
        new_ids = [record.root.removeprefix(self._root) + record.id for record in nested_records]
        values_by_id = _fetch_field_values(live, [*new_ids, *(record.id for record in nested_records)])
        # The old record may have tags, metadata or a vector from a table, which the new one lacks. Then it is kept.
        pairs = zip(nested_records, new_ids, strict=True)
        return [
            record
            for record, new_id in pairs
            if record.id in values_by_id and values_by_id[record.id] <= values_by_id.get(new_id, set())
        ]

    def _find_missing_images(self, live: Generation) -> tuple[list[_ImageRecord], list[_ImageRecord]]:
        """Return the records whose files are missing, as (removed from this directory, possibly only unreachable)."""
        removed, unreachable, has_images = list[_ImageRecord](), list[_ImageRecord](), cache(_has_images)
        is_remote_root = is_remote(self._root)
        records = (record for record in _scan_image_records(live) if is_remote(record.root) == is_remote_root)
        for chunk in batched(records, 4096, strict=False):
            files = [parse_location(record.path) for record in chunk]
            file_types = map_requests(get_file_type, files, remote=is_remote_root)
            for record, file, file_type in zip(chunk, files, file_types, strict=True):
                if not file_type:
                    is_managed = record.is_from_directory and record.root.startswith(self._root)
                    ancestor = _find_existing_ancestor(file) if is_managed else None
                    # A directory without any image may be the mount point of an unmounted drive.
                    (removed if ancestor and has_images(ancestor) else unreachable).append(record)
        return removed, unreachable

    def _log_unreachable_images(self, records: list[_ImageRecord]) -> None:
        if records:
            ids, example_path = sorted(record.id for record in records), min(record.path for record in records)
            chunks = split_into_chunks(ids, IDS_PER_DELETE_COMMAND)
            logger.warning(
                "Kept %d records whose photos, such as %s, can't be found: they may be on an unplugged drive,"
                " or come from another source. To delete them, run:\n%s",
                len(ids),
                example_path,
                "\n".join(f"milvus-phh delete {self._store.flags} -- {shlex.join(chunk)}" for chunk in chunks),
            )


def _scan_image_records(live: Generation) -> Iterator[_ImageRecord]:
    """Yield the records whose file path ends with their id."""
    columns = ["id", "file", "version", "folder_stamp", "outline", "photo_digest"]
    for page in live.scan(columns):
        rows = zip(*(page[column].to_pylist() for column in columns), strict=True)
        for record_id, file, version, directory_stamp, perceptual_hash, image_digest in rows:
            if file and (path := file.replace(os.sep, "/")).endswith(f"/{record_id}"):
                root = path.removesuffix(record_id)
                yield _ImageRecord(root, record_id, version, directory_stamp != 0, perceptual_hash, image_digest)


def _find_moved_images(removed: list[_ImageRecord], live: Generation) -> dict[str, str]:
    """Map the id of each `removed` record whose image was moved or renamed to its new id.

    A moved file keeps its perceptual hash, size and modification time.
    """
    removed_by_hash, new_id_by_old_id = defaultdict[int, list[_ImageRecord]](list), {}
    for old_record in removed:
        removed_by_hash[old_record.perceptual_hash].append(old_record)
    for new_record in _scan_image_records(live):
        for old_record in removed_by_hash.get(new_record.perceptual_hash, ()) if new_record.perceptual_hash else ():
            if is_moved_file(new_record.path, str(parse_location(old_record.path)), old_record.image_digest):
                new_id_by_old_id[old_record.id] = new_record.id
    return new_id_by_old_id


def _fetch_field_values(live: Generation, ids: list[str]) -> dict[str, set[tuple[str, str]]]:
    """Return the content of each stored record in `ids` as a set of (field, value) pairs."""
    values_by_id, rows = {}, live.fetch_rows(list(dict.fromkeys(ids)), [*PUBLIC_COLUMNS, "own_digest"], "strong")
    rows = rows.filter_rows(rows.get_valid_mask("id"))
    for hit, vector_digest in zip(convert_to_hits(rows), rows["own_digest"].to_pylist(), strict=True):
        pairs = [("file", hit.file), ("title", hit.title), *hit.metadata.items(), *(("tags", tag) for tag in hit.tags)]
        values_by_id[hit.id] = {
            (field, str(value)) for field, value in [*pairs, ("vector", vector_digest or None)] if value is not None
        }
    return values_by_id


def _find_existing_ancestor(file: Location) -> Location | None:
    """Return the deepest existing directory on the path `file`.

    Return None if the path has a dangling symbolic link or an unreadable directory.
    """
    for path in (file, *file.parents):
        try:
            path.lstat()
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            return None
        return None if not get_file_type(path) else path if is_directory(path) else path.parent
    return None


def _has_images(directory: Location) -> bool:
    return any(
        is_image_name(file_name) for _, file_names in walk_visible_files(directory, []) for file_name in file_names
    )
