"""Reader for COCO captions: one JSON object with a list of `images` and a list of `annotations` that refer to them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any

import ijson

from milvus_phh.errors import InputError
from milvus_phh.records.cells import to_caption
from milvus_phh.records.formats.grouping import group_by_key
from milvus_phh.records.formats.text import Rows, open_text
from milvus_phh.records.locations import Location, is_file
from milvus_phh.records.raw import RawBatch, ReadOptions, batch_rows, map_columns

_COCO_PREFIXES = ("images.item.file_name", "annotations.item.image_id")
"""The ijson prefixes that identify a COCO file."""


def is_coco(path: Location, read_options: ReadOptions) -> bool:
    with _open_as_utf8(path, read_options) as file, suppress(ijson.JSONError):
        for prefix, event, _ in ijson.parse(file):
            if prefix in _COCO_PREFIXES or (not prefix and event in ("start_array", "end_map")):
                return prefix in _COCO_PREFIXES
    return False


def read_coco_chunks(path: Location, read_options: ReadOptions) -> Iterator[RawBatch]:
    """Return chunks with one row per image, whose title is the image's joined captions.

    Raises:
        InputError: If the file isn't valid JSON, or its image directory can't be found.
    """
    return batch_rows(str(path), _find_image_directory(path, read_options), _read_rows(path, read_options))


def _read_rows(path: Location, read_options: ReadOptions) -> Rows:
    images = ((str(image.get("id")), image) for image in _read_items(path, "images", read_options))
    captions = (
        (str(annotation.get("image_id")), str(annotation.get("caption") or ""))
        for annotation in _read_items(path, "annotations", read_options)
    )
    for row_number, (image_id, items) in enumerate(group_by_key(chain(images, captions)), 1):
        if not (matching_images := [item for item in items if isinstance(item, dict)]):
            yield row_number, f"has a caption for image_id {image_id[:80]}, which isn't in the `images` list", 0
        for image in matching_images:
            yield row_number, map_columns({"title": to_caption(items)} | image, read_options), 2**13


def _find_image_directory(path: Location, read_options: ReadOptions) -> Location:
    """Return the first conventional directory that contains any of the first 20 images.

    COCO stores the images of annotations/captions_val2017.json in val2017/. Other data sets use other layouts.
    """
    directory, split = path.resolve().parent, re.sub(r"^.*_|\..*$", "", path.name)
    file_names = [str(image.get("file_name")) for image in islice(_read_items(path, "images", read_options), 20)]
    candidates = [
        root / subdirectory
        for root in (directory, directory.parent)
        for subdirectory in (split, f"images/{split}", "images", ".")
    ]
    for candidate in candidates:
        if not file_names or any(is_file(candidate / file_name) for file_name in file_names):
            return candidate
    raise InputError(
        f"The images listed in {path}, such as {file_names[0]}, can't be found. Put them in {directory.parent / split}."
    )


def _read_items(path: Location, key: str, read_options: ReadOptions) -> Iterator[dict[str, Any]]:
    """Stream the objects in the top-level array `key`."""
    try:
        with _open_as_utf8(path, read_options) as file:
            yield from (item for item in ijson.items(file, f"{key}.item", use_float=True) if isinstance(item, dict))
    except ijson.JSONError as error:
        raise InputError(f"{path} isn't valid JSON: {str(error).splitlines()[0]}") from None


class _Utf8Reader:
    """Adapts a text stream to the UTF-8 byte stream that ijson reads."""

    def __init__(self, text_stream: IO[str]) -> None:
        self._text_stream = text_stream

    def read(self, size: int) -> bytes:
        return self._text_stream.read(size).encode()


@contextmanager
def _open_as_utf8(path: Location, read_options: ReadOptions) -> Iterator[_Utf8Reader]:
    with open_text(path, read_options.encoding) as text_stream:
        yield _Utf8Reader(text_stream)
