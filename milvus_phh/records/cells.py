"""Conversion of single cells to field values.

The message of a ValueError omits its subject: the caller prefixes the field name.
"""

import decimal
import json
import os
import re
import reprlib
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.errors import InputError
from milvus_phh.records import limits
from milvus_phh.records.arrays import to_float_array
from milvus_phh.records.metadata import is_missing
from milvus_phh.records.raw import ABSENT

_CELL_QUOTER = reprlib.Repr(maxlevel=2, maxlist=3, maxstring=90, maxother=90)


def to_record_id(value: Any) -> str:
    """Convert `value` to the string that is stored as an id, or raise InputError."""
    try:
        return to_identifier(value).encode().decode()
    except ValueError:
        raise InputError(f"An id must be a valid Unicode string or an integer (got {type(value).__name__}).") from None


def to_identifier(cell: Any) -> str:
    """Convert an id or file cell to a string. Raise ValueError for a float that may be inexact, or another type."""
    if isinstance(cell, bytes):
        return cell.decode()
    if isinstance(cell, float | np.floating):
        if not (float(cell).is_integer() and abs(cell) < 2 ** (np.finfo(type(cell)).nmant + 1)):
            raise ValueError(f"is the floating-point number {cell}, which may have lost digits; write it as text")
        return str(int(cell))
    # Data warehouses export integers as decimals.
    if isinstance(cell, decimal.Decimal) and cell.is_finite() and cell == int(cell):
        return str(int(cell))
    if isinstance(cell, bool) or not isinstance(
        cell, str | int | np.integer | decimal.Decimal | uuid.UUID | os.PathLike
    ):
        raise ValueError(f"must be a string or an integer, not {type(cell).__name__}")
    return str(cell)


def to_title(cell: Any) -> str:
    if isinstance(cell, list | tuple | dict | set | np.ndarray):
        raise ValueError(f"must be one text value, not {type(cell).__name__}")
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def to_caption(cell: Any, max_bytes: int = limits.MAX_TITLE_BYTES) -> str | None:
    """Join the captions in `cell`, truncated to `max_bytes` of UTF-8. Return None if `cell` contains no text."""
    texts = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    joined = " / ".join(text.strip() for text in texts if isinstance(text, str) and text.strip())
    return joined.encode(errors="replace")[:max_bytes].decode(errors="ignore") or None


def to_vector(cell: Any) -> NDArray[np.floating]:
    """Convert a sequence of numbers, or its text form, to a one-dimensional array, or raise ValueError."""
    values = cell
    if isinstance(cell, str):
        if "..." in cell:
            raise ValueError("contains '...': it was truncated when it was saved")
        if re.search(r"\d,\d", cell) and re.search(r"\d[\s;|]+-?\d", cell):  # decimal commas, as in 0,5 0,25
            values = cell.replace(",", ".")
        values = re.findall(r"[^\s,;|\[\](){}]+", values)
    try:
        vector = np.atleast_1d(to_float_array(values).squeeze())
    except ValueError as error:
        hint = (
            "; save vector.tolist() instead" if isinstance(cell, str) and re.search(r"np\.|array|tensor", cell) else ""
        )
        raise ValueError(f"{error}, not {_CELL_QUOTER.repr(cell)}{hint}") from None
    if vector.ndim != 1:
        raise ValueError(f"must be a flat list of numbers, not an array of shape {vector.shape}")
    return vector


def get_filled_mask(column: Any) -> NDArray[np.bool_]:
    """Return a mask of the cells that are neither absent nor null."""
    if isinstance(column, pa.Array):
        return np.asarray(column.is_valid())
    return np.array([cell is not ABSENT and not is_missing(cell) for cell in column], bool)


def to_python_values(column: Any) -> list[Any]:
    """Convert a column to Python values. A cell that cannot be converted becomes a ValueError instance."""
    if not isinstance(column, pa.Array):
        return list(column)
    try:
        values = list(column.to_pylist(maps_as_pydicts="lossy"))
        return [text and json.loads(text) for text in values] if isinstance(column.type, pa.JsonType) else values
    except (ValueError, OverflowError, RecursionError) as error:  # for example, a date in the year 0
        if len(column) == 1:
            return [ValueError(f"contains a value that can't be read ({error})")]
        # Bisect, so that only the invalid rows are rejected.
        return to_python_values(column[: len(column) // 2]) + to_python_values(column[len(column) // 2 :])
