"""Metadata embedded in an image file: EXIF, IPTC and XMP."""

import logging
import os
import re
from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import ParseError

from defusedxml import ElementTree
from PIL import ExifTags, IptcImagePlugin

from milvus_phh.records import image_io
from milvus_phh.records.directories import capture
from milvus_phh.records.directories.capture import Capture

logger = logging.getLogger(__name__)

DUBLIN_CORE = "{http://purl.org/dc/elements/1.1/}"
HIERARCHY_SEPARATORS = {
    "{http://ns.adobe.com/lightroom/1.0/}hierarchicalSubject": "|",
    "{http://www.digikam.org/ns/1.0/}TagsList": "/",
}
"""The XMP properties that store keywords as hierarchical paths, each with its path separator."""
RDF_ITEM = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}li"
IPTC_KEYWORDS, IPTC_TITLE, IPTC_CITY, IPTC_COUNTRY = (2, 25), (2, 5), (2, 90), (2, 101)
WINDOWS_EXIF_TAGS = ExifTags.Base.XPKeywords, ExifTags.Base.XPTitle
PNG_XMP_KEY, PNG_TAIL_BYTES = "XML:com.adobe.xmp", 2**17


@dataclass(frozen=True)
class Description:
    """The values that embedded metadata, sidecars or a metadata table supply for one image."""

    values: dict[str, Any] = field(default_factory=dict)
    """Record fields and metadata."""
    capture: Capture = field(default_factory=dict)
    is_complete: bool = True
    """False if a sidecar can't be read, so that values may be missing."""

    def __or__(self, other: Description) -> Description:
        """Merge two descriptions. `other` takes precedence, except where its `tags` or `title` is None."""
        overrides = {
            name: value for name, value in other.values.items() if name not in ("tags", "title") or value is not None
        }
        return Description(
            self.values | overrides, self.capture | other.capture, self.is_complete and other.is_complete
        )


def read_embedded_description(file: str) -> Description:
    """Merge the image's EXIF, IPTC and XMP, in increasing order of precedence. Log and skip malformed blocks.

    Raises:
        ImageError: If `file` can't be opened as an image.
    """
    description = Description()
    with image_io.open_image(file) as image:
        for format_name, read_block in (
            ("EXIF", _read_exif_capture_metadata),
            ("EXIF", _read_windows_exif),
            ("IPTC", _read_iptc),
            ("XMP", _read_xmp),
        ):
            try:
                description |= read_block(image)
            except (*image_io.DECODE_ERRORS, ParseError) as error:
                logger.warning("%s: its %s is malformed (%s), so some metadata is skipped.", file, format_name, error)
    return description


def parse_xmp(packet: bytes | str) -> Description:
    """Parse an XMP packet. The tags are `dc:subject` or, without it, the leaves of the hierarchical keywords."""
    root = ElementTree.fromstring(packet.strip(b"\0 \r\n") if isinstance(packet, bytes) else packet)

    def find_items(property_name: str) -> list[str]:
        return [item.text for item in root.iterfind(f".//{property_name}//{RDF_ITEM}") if item.text]

    leaf_keywords = (
        path.rpartition(separator)[2]
        for property_name, separator in HIERARCHY_SEPARATORS.items()
        for path in find_items(property_name)
    )
    values = {
        "tags": find_items(f"{DUBLIN_CORE}subject") or list(leaf_keywords) or None,
        "title": next(iter(find_items(f"{DUBLIN_CORE}title")), None),
    }
    fields = (pair for element in root.iter() for pair in [(element.tag, element.text), *element.items()])
    return Description(values, capture.parse_capture_fields({name.rpartition("}")[2]: value for name, value in fields}))


def _read_xmp(image: Any) -> Description:
    if image.format == "PNG" and PNG_XMP_KEY not in image.info:
        _load_trailing_png_chunks(image, PNG_XMP_KEY.encode())
    packet = image.info.get("xmp") or image.info.get(PNG_XMP_KEY) or _read_png_profile(image, "xmp")
    return parse_xmp(packet) if packet else Description()


def _load_trailing_png_chunks(image: Any, marker: bytes) -> None:
    """Load the chunks after the pixel data into `image.info`, if `marker` occurs in the last `PNG_TAIL_BYTES`.

    Pillow reaches those chunks only by decoding the pixels, which is much slower than the search.
    """
    if image.fp:
        image.fp.seek(max(image.fp.seek(0, os.SEEK_END) - PNG_TAIL_BYTES, 0))
        if marker in image.fp.read():
            image.load()


def _read_png_profile(image: Any, profile_type: str) -> bytes:
    """Decode a raw profile as written by ImageMagick and exiv2: its name, its length, then hexadecimal data."""
    return bytes.fromhex("".join(image.info.get(f"Raw profile type {profile_type}", "").split()[2:]))


def _has_exif(image: Any) -> bool:
    """Return whether `image` has EXIF. Check this first, as `getexif` decodes the pixels of a PNG without EXIF."""
    if image.format == "PNG" and "exif" not in image.info:
        _load_trailing_png_chunks(image, b"eXIf")
    return image.format == "TIFF" or bool(image.info.keys() & {"exif", "Raw profile type exif"})


def _read_exif_capture_metadata(image: Any) -> Description:
    if not _has_exif(image):
        return Description()
    exif = image.getexif()
    tags = {key: exif.get(key) for key in (ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.DateTimeOriginal)}
    fields = {ExifTags.TAGS.get(key, ""): value for key, value in (tags | exif.get_ifd(ExifTags.IFD.Exif)).items()}
    fields |= {ExifTags.GPSTAGS.get(key, ""): value for key, value in exif.get_ifd(ExifTags.IFD.GPSInfo).items()}
    return Description({}, capture.parse_capture_fields(fields))


def _read_windows_exif(image: Any) -> Description:
    """Read the keywords and title that Windows writes to EXIF."""
    exif = image.getexif() if _has_exif(image) else {}
    keywords, title = (str(exif.get(key, b""), "utf-16-le").strip("\0") for key in WINDOWS_EXIF_TAGS)
    return Description({"tags": keywords.split(";") if keywords else None, "title": title or None})


def _read_iptc(image: Any) -> Description:
    fields: dict[Any, Any] = IptcImagePlugin.getiptcinfo(image) or _parse_iptc_fields(_read_png_profile(image, "iptc"))
    keywords, titles, cities, countries = (
        [_decode_iptc_text(item) for item in (items if isinstance(items, list) else [items]) if item]
        for items in map(fields.get, (IPTC_KEYWORDS, IPTC_TITLE, IPTC_CITY, IPTC_COUNTRY))
    )
    image_capture = capture.parse_capture_fields({"City": " ".join(cities), "Country": " ".join(countries)})
    return Description({"tags": keywords or None, "title": " ".join(titles) or None}, image_capture)


def _parse_iptc_fields(data: bytes) -> dict[tuple[int, int], list[bytes]]:
    """Return the IPTC values by (record number, dataset number), skipping any leading Photoshop header.

    Each field is the byte 0x1C, the two numbers, a 2-byte length and the value.
    """
    fields, first_marker = dict[tuple[int, int], list[bytes]](), re.search(rb"\x1c[\x01\x02]", data)
    data = data[first_marker.start() :] if first_marker else b""
    while len(data) >= 5 and data[0] == 0x1C:
        end = 5 + int.from_bytes(data[3:5])
        fields.setdefault((data[1], data[2]), []).append(data[5:end])
        data = data[end:]
    return fields


def _decode_iptc_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # IPTC is UTF-8 or Windows-1252, and writers rarely set the character set field
        return data.decode("cp1252", "replace")
