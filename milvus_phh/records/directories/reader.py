"""Reader for a directory tree of images. A record's id is the image's path relative to the root."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any

from milvus_phh.records import image_io, limits
from milvus_phh.records.batch import RowError
from milvus_phh.records.directories import capture, embedded, keywords
from milvus_phh.records.directories.embedded import Description
from milvus_phh.records.directories.sidecars import FLICKR_SIDECAR_PATTERN, SidecarIndex
from milvus_phh.records.formats.arrow import read_parquet_chunks
from milvus_phh.records.formats.text import read_text_rows
from milvus_phh.records.locations import Location, get_relative_path, is_file, is_remote, map_requests, walk_tree
from milvus_phh.records.raw import Part, RawBatch, ReadOptions, Row, build_raw_batch

logger = logging.getLogger(__name__)

IMAGES_PER_CHUNK = 512
MANIFEST_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
"""A manifest is a table with one row of fields and metadata per image."""
SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"__macosx|\$recycle\.bin|recycler|system volume information|lost\+found"
    r"|@eadir|[@#]recycle|[@#~]snapshots?|@recently-snapshot|@sharesnap|@__thumb|@transcode|@tmp|network trash folder"
    r"|.*\.(lrdata|lrcat-data|cocatalog)|captureone|picasa originals",
    re.IGNORECASE,
)
"""Operating system directories; NAS recycle bins, snapshots and thumbnails; and photo managers' previews."""
APPLE_LIBRARY_SUFFIXES = (".photoslibrary", ".photolibrary", ".aplibrary")
APPLE_ORIGINALS_DIRECTORIES = ("originals", "masters")
UNSUPPORTED_SUFFIX_PATTERN = re.compile(
    r"\.(3fr|arw|cr[23w]|dcr|dng|erf|gpr|iiq|k25|kdc|mef|mos|mrw|nef|nrw|orf|pef|raf|raw|rw[2l]|sr[2fw]|x3f"
    r"|jxl|jxr|jp[2fx]|j2k|ps[db]|xcf|exr|hdr|tga|pcx|p[bgpn]m|qoi|insp)$"
)
"""Image formats that aren't decoded: camera RAW files and uncommon formats."""


@dataclass(frozen=True)
class _ImageEntry:
    path: Location
    sidecar_paths: list[Location]
    manifest_row: dict[str, Any]
    in_manifest: bool | None
    """None if the image has no manifest row, but an invalid, unmatched or duplicate row may have been meant for it."""


def walk_visible_files(root: Location, errors: list[RowError]) -> Iterator[tuple[Location, list[str]]]:
    """Yield each directory under `root` with its file names, in sorted order, skipping hidden and system entries.

    A directory that can't be listed is appended to `errors`.
    """

    def record_error(directory: Location, error: OSError) -> None:
        errors.append(RowError(str(directory), 1, None, "", f"can't be listed: {error.strerror or error}"))

    visited_roots = [str(root.resolve())]

    def should_visit(directory: Location) -> bool:
        """Return False for a symlink whose target overlaps a tree in `visited_roots`; add any other link's target."""
        if isinstance(directory, Path) and directory.is_symlink():
            if any(
                directory.resolve().is_relative_to(visited) or Path(visited).is_relative_to(directory.resolve())
                for visited in visited_roots
            ):
                return False
            visited_roots.append(str(directory.resolve()))
        return True

    for directory, subdirectory_names, file_names in walk_tree(root, record_error):
        visible_names = sorted(
            name
            for name in subdirectory_names
            if not (name.startswith(".") or SYSTEM_DIRECTORY_PATTERN.fullmatch(name))
        )
        if directory.name.lower().endswith(APPLE_LIBRARY_SUFFIXES):
            visible_names = [name for name in visible_names if name.lower() in APPLE_ORIGINALS_DIRECTORIES]
        subdirectory_names[:] = [name for name in visible_names if should_visit(directory / name)]
        yield directory, sorted(name for name in file_names if not name.startswith("."))


def is_image_name(name: str) -> bool:
    return name.lower().endswith(image_io.IMAGE_SUFFIXES)


def read_directory_parts(root: Location, read_options: ReadOptions) -> Iterator[Part]:
    """Yield tasks that each read the metadata of a chunk of images, then a chunk of any listing and manifest errors."""
    errors: list[RowError] = []
    entries, first_row_number = _scan_images(root.resolve(), read_options, errors), 1
    for chunk_entries in batched(entries, IMAGES_PER_CHUNK, strict=False):
        yield partial(_read_chunk, str(root), root.resolve(), chunk_entries, first_row_number, read_options)
        first_row_number += len(chunk_entries)
    if errors:
        yield RawBatch(str(root), root, [], {}, errors)


def _scan_images(root: Location, read_options: ReadOptions, errors: list[RowError]) -> Iterator[_ImageEntry]:
    """Yield each image under `root` with its sidecars and manifest row.

    Listing errors and invalid, duplicate or unmatched manifest rows are appended to `errors`.
    """
    # Manifest rows that await their image: (manifest path, row number, row) by normalized image path.
    pending_rows: dict[str, tuple[Location, int, dict[str, Any]]] = {}
    unsupported_counts, invalid_manifest_directories = Counter[str](), set[Location]()
    get_flickr_sidecars = cache(partial(_find_flickr_sidecars, root))
    for manifest in () if is_remote(root) else filter(is_file, (root.parent / name for name in MANIFEST_NAMES)):
        logger.warning("%s is skipped, as it is outside %s. To use it, ingest its own directory.", manifest, root)
    for directory, file_names in walk_visible_files(root, errors):
        paths_by_lowercase_name = {name.lower(): directory / name for name in file_names}
        for manifest in (paths_by_lowercase_name[name] for name in MANIFEST_NAMES if name in paths_by_lowercase_name):
            for row_number, row in _read_manifest_rows(manifest, read_options):
                if isinstance(row, str) or not isinstance(row.get("file"), str):
                    reason = row if isinstance(row, str) else "has no file_name"
                    errors.append(RowError(str(manifest), row_number, None, "", reason))
                    invalid_manifest_directories.add(directory)
                    continue
                image_path = _normalize_path(directory / row["file"].replace("\\", "/"))
                if not (is_image_name(image_path) and (is_remote(root) or os.path.lexists(image_path))):
                    invalid_manifest_directories.add(directory)
                if image_path in pending_rows:
                    invalid_manifest_directories.add(directory)
                    earlier_manifest, earlier_row_number, _ = pending_rows[image_path]
                    reason = f"is listed again in {manifest.name}, row {row_number}, which supersedes this row"
                    errors.append(
                        RowError(
                            str(earlier_manifest), earlier_row_number, row["file"], "file_name", reason, superseded=True
                        )
                    )
                pending_rows[image_path] = manifest, row_number, row
        for name in file_names:
            if (
                name.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet", ".tar"))
                and name.lower() not in MANIFEST_NAMES
            ):
                logger.warning(
                    "%s is skipped: the only tables read in an image directory are %s.",
                    directory / name,
                    ", ".join(MANIFEST_NAMES),
                )
            elif re.fullmatch(r"captions_.*\.json", name):
                logger.warning(
                    "%s is skipped. To use its captions, ingest this file instead of its directory.", directory / name
                )
        unsupported_counts.update(
            match[0] for name in paths_by_lowercase_name if (match := UNSUPPORTED_SUFFIX_PATTERN.search(name))
        )
        has_manifest_error = not invalid_manifest_directories.isdisjoint([directory, *directory.parents])
        sidecar_index = SidecarIndex(directory, file_names, get_flickr_sidecars)
        for name in filter(is_image_name, file_names):
            row = pending_rows.pop(_normalize_path(directory / name), (root, 0, {}))[2]
            in_manifest = bool(row) or (None if has_manifest_error else False)
            yield _ImageEntry(directory / name, sidecar_index.find_sidecars(name), row, in_manifest)
    for manifest, row_number, row in pending_rows.values():
        errors.append(
            RowError(str(manifest), row_number, row["file"], "file_name", "matches no image in the directory")
        )
    if unsupported_counts:
        summary = ", ".join(f"{count:,} {suffix}" for suffix, count in unsupported_counts.most_common())
        logger.warning(
            "%s: camera RAW and other unsupported image files are skipped (%s). Export them as JPEG to include them.",
            root,
            summary,
        )


def _find_flickr_sidecars(root: Location) -> dict[str, Location]:
    """Return the paths of all Flickr sidecars under `root`, by Flickr photo id."""
    matches = (
        (directory, FLICKR_SIDECAR_PATTERN.fullmatch(name))
        for directory, file_names in walk_visible_files(root, [])
        for name in file_names
    )
    return {match[1]: directory / match[0] for directory, match in matches if match}


def _read_manifest_rows(path: Location, read_options: ReadOptions) -> Iterator[tuple[int, Row]]:
    if path.suffix.lower() != ".parquet":
        yield from ((row_number, row) for row_number, row, _ in read_text_rows(path, read_options))
        return
    for chunk in read_parquet_chunks(path, read_options):
        rows = zip(*(column.to_pylist() for column in chunk.columns.values()), strict=True)
        yield from zip(chunk.rows, (dict(zip(chunk.columns, row, strict=True)) for row in rows), strict=True)


def _normalize_path(path: Location) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(str(path)))  # macOS lists file names in NFD


def _read_chunk(
    source: str, root: Location, entries: Sequence[_ImageEntry], first_row_number: int, read_options: ReadOptions
) -> RawBatch:
    """Read the metadata of `entries` into a chunk. An image that can't be opened becomes a row error."""
    rows: list[tuple[int, Row]] = []
    errors, in_manifest_mask, sidecar_error_mask = [], [], []
    descriptions = map_requests(partial(_read_description, read_options), entries, remote=is_remote(root))
    for row_number, (entry, description) in enumerate(zip(entries, descriptions, strict=True), first_row_number):
        record_id = get_relative_path(entry.path, root)
        if isinstance(description, image_io.ImageError):
            errors.append(RowError(source, row_number, record_id, "", f"{entry.path.name} {description}"))
            continue
        default_capture = {"album": entry.path.parent.name} if "/" in record_id else {}
        row = description.values | capture.convert_to_metadata(
            default_capture | description.capture, description.values
        )
        if "id" in row:
            row["id_column"] = row["id"]
        rows.append((row_number, row | {"id": record_id, "file": str(entry.path)}))
        in_manifest_mask.append(entry.in_manifest)
        sidecar_error_mask.append(not description.is_complete)
    chunk = build_raw_batch(source, root, rows, first=first_row_number == 1)
    return replace(
        chunk, errors=chunk.errors + errors, ids_are_paths=True, listed=in_manifest_mask, doubted=sidecar_error_mask
    )


def _read_description(read_options: ReadOptions, entry: _ImageEntry) -> Description | image_io.ImageError:
    """Merge the embedded metadata, sidecars and manifest row, in increasing order of precedence.

    If the image can't be opened, return the error instead of raising it.
    """
    try:
        embedded_description = embedded.read_embedded_description(str(entry.path))
    except image_io.ImageError as error:
        return error
    sidecars = [(path.as_posix(), partial(_read_sidecar_bytes, path)) for path in entry.sidecar_paths]
    return keywords.read_sidecars(sidecars, read_options, embedded_description) | Description(entry.manifest_row)


def _read_sidecar_bytes(path: Location) -> bytes:
    """Read at most one byte over the size limit, which is enough to detect an oversized file."""
    with path.open("rb") as file:
        return file.read(limits.MAX_LINE_CHARACTERS + 1)
