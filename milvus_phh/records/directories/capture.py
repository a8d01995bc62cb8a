"""Capture metadata: an image's date, place and camera.

GPS coordinates are used only to look up the place and its time zone, and are never stored.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from milvus_phh.records.directories.gazetteer import find_nearest_town

type Capture = dict[str, Any]
"""A dict with any of the keys `taken`, `camera`, `position`, `place`, `country` and `album`."""

_DATE_FIELDS = ("DateTimeOriginal", "DateCreated", "DateTimeDigitized", "CreateDate")
_DATETIME_PATTERN = re.compile(r"\s*(\d{4})[-:/.]?(\d\d)[-:/.]?(\d\d)(?:[ T]\s*(\d\d?):(\d\d)(?::(\d\d))?)?")
MAX_UTC_OFFSET = timedelta(hours=14)


def parse_capture_fields(fields: Mapping[str, Any]) -> Capture:
    """Parse capture metadata from `fields`, keyed by the tag names that EXIF, XMP and ExifTool share."""
    latitude, longitude = (
        _parse_degrees(fields.get(name), fields.get(f"{name}Ref")) for name in ("GPSLatitude", "GPSLongitude")
    )
    return _build_capture(
        taken=next(filter(None, (_parse_datetime(fields.get(name)) for name in _DATE_FIELDS)), None),
        camera=_format_camera_name(_clean_text(fields.get("Make")), _clean_text(fields.get("Model"))),
        # GPSStatus "V" marks a void measurement.
        position=_make_position(latitude, longitude) if _clean_text(fields.get("GPSStatus")) != "V" else None,
        place=_clean_text(fields.get("City")),
        country=_clean_text(fields.get("Country")),
    )


def parse_takeout_capture(sidecar: Mapping[str, Any], image_capture: Capture) -> Capture:
    """Parse the time and position in a Google Takeout sidecar.

    Takeout's time is in UTC, so the local time in `image_capture` is preferred. Takeout's is returned only if there is
    none, or if the two differ by more than `MAX_UTC_OFFSET`, which means that the user corrected the date.
    """
    taken = None
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        if timestamp := int(sidecar["photoTakenTime"]["timestamp"]):
            taken = datetime.fromtimestamp(timestamp, UTC)
    if taken and "taken" in image_capture and abs(image_capture["taken"].replace(tzinfo=UTC) - taken) <= MAX_UTC_OFFSET:
        taken = None
    return _build_capture(
        taken=taken, position=_parse_position(sidecar.get("geoData")) or _parse_position(sidecar.get("geoDataExif"))
    )


def parse_flickr_capture(sidecar: Mapping[str, Any]) -> Capture:
    """Parse the time, position and album in a Flickr sidecar. Coordinates without a decimal point are microdegrees."""
    coordinates, album = (
        next(iter(value), None) if isinstance(value, list) else value for value in map(sidecar.get, ("geo", "albums"))
    )
    is_microdegrees = (
        isinstance(coordinates, dict) and "." not in f"{coordinates.get('latitude')}{coordinates.get('longitude')}"
    )
    return _build_capture(
        taken=_parse_datetime(sidecar.get("date_taken")),
        position=_parse_position(coordinates, 1e6 if is_microdegrees else 1),
        album=_clean_text(album.get("title")) if isinstance(album, dict) else None,
    )


def convert_to_metadata(capture: Capture, row: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `capture` to metadata, omitting the keys that `row` or its nested `metadata` already sets.

    `position` is replaced by `place` and `country`, and converts a UTC `taken` to local time. `year` is derived from
    the row's `taken` if there is one, and otherwise from the capture's.
    """
    nested_metadata = row["metadata"] if isinstance(row.get("metadata"), Mapping) else {}
    row = {name: value for name, value in row.items() if value is not None} | dict(nested_metadata)
    values = dict(capture)
    if town := "position" in capture and find_nearest_town(*capture["position"]):
        values = {"place": town.name, "country": town.country} | values
        if "taken" in values and values["taken"].tzinfo:
            with suppress(ZoneInfoNotFoundError, OverflowError):
                values["taken"] = values["taken"].astimezone(ZoneInfo(town.time_zone)).replace(tzinfo=None)
    if taken := _parse_datetime(row["taken"]) if "taken" in row else values.get("taken"):
        values |= {"taken": taken.isoformat(), "year": taken.year}
    return {name: value for name, value in values.items() if name not in row and name != "position"}


def _build_capture(**values: Any) -> Capture:
    """Return the non-empty `values`."""
    return {name: value for name, value in values.items() if value}


def _clean_text(value: Any) -> str:
    """Return up to 200 characters before the first NUL, with whitespace collapsed; "" if `value` isn't text."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    return " ".join(text.partition("\0")[0].encode(errors="replace").decode().split())[:200]


def _parse_datetime(value: Any) -> datetime | None:
    """Return the naive local time in `value`, or None if it is invalid, as are an unset clock's zeros or blanks."""
    if match := _DATETIME_PATTERN.match(_clean_text(value) or str(value)):
        year, month, day, hour, minute, second = (int(part or 0) for part in match.groups())
        with suppress(ValueError):
            return datetime(year, month, day) + timedelta(hours=hour, minutes=minute, seconds=second)
    return None


def _format_camera_name(make: str, model: str) -> str:
    """Join `make` and `model` without repeating the brand: "NIKON CORPORATION" and "NIKON D90" give "NIKON D90"."""
    brand = make.partition(" ")[0].rstrip(",")
    return model if brand.lower() in model.lower() else f"{brand} {model}".strip()


def _parse_degrees(value: Any, hemisphere: Any) -> float | None:
    """Return a coordinate in signed decimal degrees, or None if it can't be parsed.

    Args:
        value: A number, a tuple (degrees, minutes, seconds), or text such as 48,51.5N or 48 deg 51' 30" N.
        hemisphere: Optional text that starts with N, S, E or W.
    """
    with suppress(TypeError, ValueError, ZeroDivisionError):
        parts = re.findall(r"-?[\d.]+", value) if isinstance(value, str) else value if type(value) is tuple else [value]
        numbers = [float(part) for part in parts]
        # NaN seconds, from the rational 0/0, are ignored. NaN degrees or minutes make the result NaN.
        degrees = sum(abs(number) / 60**index for index, number in enumerate(numbers) if number == number or index < 2)
        is_negative = (
            re.search(r"[SW]", f"{_clean_text(value)[-1:]}{_clean_text(hemisphere)[:1]}".upper()) or min(numbers) < 0
        )
        return -degrees if is_negative else degrees
    return None


def _parse_position(coordinates: Any, units_per_degree: float = 1) -> tuple[float, float] | None:
    """Parse a JSON object with `latitude` and `longitude`; return None if it is invalid."""
    with suppress(KeyError, TypeError, ValueError):
        return _make_position(
            float(coordinates["latitude"]) / units_per_degree, float(coordinates["longitude"]) / units_per_degree
        )
    return None


def _make_position(latitude: float | None, longitude: float | None) -> tuple[float, float] | None:
    """Return the pair, or None if it is incomplete, out of range, or (0, 0), which phones and exports use for null."""
    if latitude is None or longitude is None or not (latitude or longitude):
        return None
    return (latitude, longitude) if abs(latitude) <= 90 and abs(longitude) <= 180 else None
