"""Images in a row's `image` column: bytes, a PIL image or, for in-memory rows, a path."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from milvus_phh.records import image_io
from milvus_phh.records.batch import VECTOR_FIELDS
from milvus_phh.records.cells import get_filled_mask, to_python_values
from milvus_phh.records.raw import ABSENT, IN_MEMORY, RawBatch

_INLINE_IMAGE_TYPES = (bytes, bytearray, memoryview, Image.Image, np.ndarray, io.IOBase)


def split_inline_images(raw_batch: RawBatch) -> tuple[RawBatch, list[Any]]:
    """Move the paths in the `image` column to `file`, and extract its inline images.

    Any other value in the column remains metadata.

    Returns:
        The updated batch, and each row's inline image or None. The list is empty if the batch is unchanged.
    """
    image_column = next((column for column in raw_batch.columns if column.lower() == "image"), None)
    if image_column is None or not (
        raw_batch.source == IN_MEMORY or isinstance(raw_batch.columns[image_column], pa.Array)
    ):
        return raw_batch, []
    cells, inline_images, row_count = to_python_values(raw_batch.columns[image_column]), [], len(raw_batch.rows)
    files = to_python_values(raw_batch.columns.get("file", [ABSENT] * row_count))
    visual_input_mask = np.any(
        [
            get_filled_mask(raw_batch.columns.get(field_name, [ABSENT] * row_count))
            for field_name in ("file", *VECTOR_FIELDS)
        ],
        axis=0,
    )
    for row_index, cell in enumerate(cells):
        # Hugging Face stores an image as a struct with these two keys.
        if isinstance(cell, Mapping) and cell.keys() <= {"bytes", "path"} and any(cell.values()):
            cell = cell.get("bytes") or Path(cell["path"])
        is_image_list = isinstance(cell, list | tuple) and any(isinstance(item, _INLINE_IMAGE_TYPES) for item in cell)
        inline_images.append(cell if is_image_list or isinstance(cell, _INLINE_IMAGE_TYPES) else None)
        is_file_path = (
            isinstance(cell, str)
            and raw_batch.source == IN_MEMORY
            and "://" not in cell
            and not visual_input_mask[row_index]
        )
        if is_file_path or isinstance(cell, os.PathLike):
            files[row_index], cells[row_index] = cell, ABSENT
        elif inline_images[row_index] is not None:
            cells[row_index] = ABSENT
    if not any(cell is ABSENT for cell in cells):
        return raw_batch, []
    other_columns = {column: values for column, values in raw_batch.columns.items() if column != image_column}
    changed_columns = {
        column: values for column, values in ((image_column, cells), ("file", files)) if get_filled_mask(values).any()
    }
    return replace(raw_batch, columns=other_columns | changed_columns), inline_images


def to_image_bytes(cell: Any) -> bytes:
    """Return an inline image as the bytes of an image file. Raise ValueError if it cannot be decoded."""
    if isinstance(cell, Image.Image):
        image_io.decode_image(cell, 1).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(cell, np.ndarray | io.IOBase | list | tuple):
        raise ValueError(f"must be a path, bytes or a PIL image, not {type(cell).__name__}")
    image_io.decode_image(bytes(cell), 64)
    return bytes(cell)


def estimate_image_bytes(row: Any) -> int:
    """Return the size of a row's inline image, divided by 8 so that an 8 MiB batch limit allows 64 MiB of images."""
    cell = row.get("image") if isinstance(row, Mapping) else None
    byte_count = (
        3 * cell.width * cell.height if isinstance(cell, Image.Image) else len(cell) if isinstance(cell, bytes) else 0
    )
    return byte_count // 8
