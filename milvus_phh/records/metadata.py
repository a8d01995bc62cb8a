"""Conversion of a row's extra columns to the JSON object that Milvus stores and filters."""

import base64
import datetime
import decimal
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from milvus_phh.records import limits

_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_REAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{2})")
# Matches 1,234.5 and 1.234,5.
_GROUPED_NUMBER = re.compile(r"(-?[1-9][0-9]{0,2}([,.\s'])[0-9]{3}(?:\2[0-9]{3})*)(?!\2)[.,]([0-9]+)")
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_AMBIGUOUS = re.compile(
    r"[$€£]\s?[0-9][0-9.,]*|[0-9]{1,3}(,[0-9]{3})+"
    rf"|([0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.]|[0-9]{{1,2}}[- ]{_MONTH}[- ]|{_MONTH} [0-9]{{1,2}}, )[0-9]{{4}}"
)
_DATE_TIME = re.compile(r"([12][0-9]{3})[-/:](0[1-9]|1[0-2])[-/:]([0-2][0-9]|3[01])(?:[ T]([0-9]{2}:[0-9]{2}\S*))?")
_LITERALS = {"true": True, "false": False, "nan": None, "": None}


def to_metadata_json(values: Mapping[str, Any]) -> str:
    """Serialize `values` as a JSON object. Raise ValueError if they cannot be stored.

    A mapping under the key `metadata` is merged into the top level, unless one of its keys collides.
    """
    if isinstance(nested_values := values.get("metadata"), Mapping):
        other_values = {name: value for name, value in values.items() if name != "metadata"}
        values = values if other_values.keys() & nested_values.keys() else {**other_values, **nested_values}
    return serialize_metadata(to_json_value(values, limits.MAX_METADATA_DEPTH))


def serialize_metadata(values: Mapping[str, Any]) -> str:
    try:
        json_bytes = orjson.dumps(values)
    except orjson.JSONEncodeError:
        raise ValueError("contains text that isn't valid Unicode") from None
    if len(json_bytes) > limits.MAX_METADATA_BYTES:
        raise ValueError(f"is {len(json_bytes):,} bytes; the limit is {limits.MAX_METADATA_BYTES:,}")
    return json_bytes.decode()


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, pandas.NA or pandas.NaT."""
    return (
        value is None or (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType")
    )


def to_json_value(value: Any, remaining_depth: int) -> Any:
    """Convert `value` to JSON types. Raise ValueError if its containers nest deeper than `remaining_depth`."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, ValueError):  # the placeholder for an unreadable cell
        raise value
    if is_missing(value):
        return None
    if isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)  # Milvus would round it
    if isinstance(value, float | decimal.Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping | list | tuple | set):
        if remaining_depth < 0:
            raise ValueError(f"is nested more than {limits.MAX_METADATA_DEPTH} deep")
        if isinstance(value, Mapping):
            return {str(key): to_json_value(item, remaining_depth - 1) for key, item in value.items()}
        return [to_json_value(item, remaining_depth - 1) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def is_ambiguous_cell(value: Any) -> bool:
    """Return whether `value` is text that `parse_cell` left unparsed but may be a number or a date.

    Examples are 1,234 and 01/02/2024.
    """
    return isinstance(value, str) and _AMBIGUOUS.fullmatch(value.strip()) is not None


def parse_cell(cell: str, *, decimal_comma: bool) -> Any:
    """Parse a spreadsheet cell as a number, ISO date, boolean or null.

    Text that parsing would alter, such as 007, is returned unchanged.
    """
    text = cell.strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    number = text.replace(",", ".") if decimal_comma else text
    if grouped_match := _GROUPED_NUMBER.fullmatch(text):
        number = f"{grouped_match[1].replace(grouped_match[2], '')}.{grouped_match[3]}"
    if _REAL.fullmatch(number):
        return float(number)
    if date_match := _DATE_TIME.fullmatch(text):
        year, month, day, time = date_match.groups()
        return f"{year}-{month}-{day}" + (f"T{time}" if time else "")
    return _LITERALS.get(text.lower(), cell)
