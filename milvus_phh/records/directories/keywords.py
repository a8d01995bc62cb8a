"""Parsers for sidecar files: JSON (plain, ExifTool, Flickr and Google Takeout), XMP, captions and class labels."""

import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any
from xml.etree.ElementTree import ParseError

from milvus_phh.records import limits, metadata, tags
from milvus_phh.records.cells import to_caption, to_title
from milvus_phh.records.directories import capture
from milvus_phh.records.directories.embedded import Description, parse_xmp
from milvus_phh.records.directories.sidecars import CAPTION_SUFFIXES, FLICKR_SIDECAR_PATTERN
from milvus_phh.records.raw import FIELDS, ReadOptions, map_columns

logger = logging.getLogger(__name__)

COORDINATE_KEYS = ("geoData", "geoDataExif", "exif")
"""The keys under which Takeout and img2dataset copy GPS coordinates from EXIF. They are never stored."""
_YOLO_BOXES_PATTERN = re.compile(r"(\d+( [-\d.e]+){4,}\s*)+")  # object annotations, which also use the suffix .txt


class _UnrelatedSidecarError(Exception):
    """The file isn't corrupt, but it supplies no tags or title and can't be stored as metadata."""


def read_sidecars(
    sidecars: Iterable[tuple[str, Callable[[], bytes]]],
    read_options: ReadOptions,
    description: Description | None = None,
) -> Description:
    """Merge an image's sidecars into `description`.

    Args:
        sidecars: Pairs of a path and a function that returns the file's bytes, in increasing order of precedence.
        read_options: The column mapping, tag separator and caption encoding.
        description: Values of lower precedence than any sidecar, such as the image's embedded metadata.

    Returns:
        The merged description. Unrelated and unreadable sidecars are logged and skipped; an unreadable one also sets
        `is_complete` to False.
    """
    description = description or Description()
    for path, read_bytes in sidecars:
        try:
            description |= _parse_sidecar(posixpath.basename(path), read_bytes(), read_options, description)
        except _UnrelatedSidecarError as error:
            logger.warning("%s is skipped: it seems to belong to another program, and %s.", path, error)
        except (OSError, ValueError, TypeError, RecursionError, ParseError) as error:
            logger.warning("%s can't be read (%s). Any stored description of its image is kept.", path, error)
            description |= Description(is_complete=False)
    return description


def _parse_sidecar(
    file_name: str, data: bytes, read_options: ReadOptions, base_description: Description
) -> Description:
    """Parse one sidecar. A Takeout sidecar extends the tags of `base_description` and may defer to its time."""
    if len(data) > limits.MAX_LINE_CHARACTERS:
        raise _UnrelatedSidecarError(f"is larger than the limit of {limits.MAX_LINE_CHARACTERS:,} bytes")
    if file_name.lower().endswith(".xmp"):
        return parse_xmp(data)
    if file_name.lower().endswith(".cls"):
        return Description({"labels": data.decode().split()})
    if file_name.lower().endswith(CAPTION_SUFFIXES):
        text = data.decode(read_options.encoding).strip()
        return Description(
            {"title": None if _YOLO_BOXES_PATTERN.fullmatch(text[:2000].partition("\n")[0]) else to_caption(text)}
        )
    content, sidecar_capture = json.loads(data), {}
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict) and "SourceFile" in content[0]:
        return _parse_exiftool_sidecar(content[0], read_options)
    if isinstance(row := map_columns(content, read_options), str):
        raise _UnrelatedSidecarError(row)
    if FLICKR_SIDECAR_PATTERN.search(file_name) and {"id", "name"} <= row.keys():
        flickr_tags = [tag.get("tag") if isinstance(tag, dict) else tag for tag in row.get("tags") or ()]
        sidecar_capture = capture.parse_flickr_capture(row)
        row = {"tags": flickr_tags or None, "title": row["name"] or row.get("description") or None}
    elif "photoTakenTime" in row:  # Google Takeout, whose `title` is only the file name
        people = [person.get("name") for person in row.get("people") or () if isinstance(person, dict)]
        sidecar_capture = capture.parse_takeout_capture(row, base_description.capture)
        row |= {
            "tags": [*base_description.values.get("tags", ()), *people] or None,
            "title": row.get("description") or None,
        }
    return Description(
        _validate_row({key: row[key] for key in row if key not in COORDINATE_KEYS}, read_options), sidecar_capture
    )


def _parse_exiftool_sidecar(fields: dict[str, Any], read_options: ReadOptions) -> Description:
    """Parse ExifTool's JSON output, whose keys may have a group prefix, as in XMP:Subject."""
    values = {name.rpartition(":")[2]: value for name, value in fields.items()}
    row = {
        "tags": values.get("Subject") or values.get("Keywords"),
        "title": values.get("Title") or values.get("ObjectName"),
    }
    return Description(_validate_row(row, read_options), capture.parse_capture_fields(values))


def _validate_row(row: dict[str, Any], read_options: ReadOptions) -> dict[str, Any]:
    """Return a sidecar's values, with `id` renamed to `id_column` and without a non-string `image`.

    Validating here means that an invalid value rejects only the sidecar, not the image's record.

    Raises:
        ValueError: If a value is invalid and `row` has `tags` or `title`.
        _UnrelatedSidecarError: If a value is invalid and `row` has neither.
    """
    try:
        if len(tags.parse_tags(row.get("tags"), read_options.tag_separator)) > limits.MAX_TAGS:
            raise ValueError(f"has more than {limits.MAX_TAGS:,} tags")
        if len(to_title(row.get("title")).encode()) > limits.MAX_TITLE_BYTES:
            raise ValueError(f"has a title of more than {limits.MAX_TITLE_BYTES:,} bytes")
        tags.parse_tags(row.get("labels"))
        metadata.to_metadata_json({name: value for name, value in row.items() if name not in FIELDS})
    except ValueError as error:
        if row.keys() & {"tags", "title"}:
            raise
        raise _UnrelatedSidecarError(error) from None
    return {
        "id_column" if name == "id" else name: value
        for name, value in row.items()
        if name != "image" or isinstance(value, str)
    }
