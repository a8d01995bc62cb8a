"""Decoding of common image formats to upright 8-bit RGB."""

import importlib.util
import io
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from xxhash import xxh3_64_intdigest

from milvus_phh.errors import InputError, PHHError, require_extra
from milvus_phh.records import limits, packed
from milvus_phh.records.locations import is_remote, parse_location

ImageSource = str | os.PathLike[str] | bytes | Image.Image

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".mpo",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".bmp",
    ".avif",
    *HEIC_SUFFIXES,
)
# Only these decoders are allowed on user files: some other Pillow decoders run external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF")
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, RuntimeError, struct.error)
"""The exceptions that Pillow raises for a corrupt file."""
_TRANSPOSE_BY_ORIENTATION = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


class ImageError(InputError):
    """An image cannot be read. The message omits its subject: the caller prefixes the image's name."""


@contextmanager
def open_image(source: str | os.PathLike[str] | bytes) -> Iterator[ImageFile.ImageFile]:
    """Open an image and read only its header. A read or decode error inside the block is raised as ImageError."""
    try:
        # Pass a file object: with a path, Pillow memory-maps an uncompressed TIFF, and corrupts it if it is rotated.
        with _open_file(source) as file, Image.open(file, formats=_get_allowed_formats()) as image:
            yield image
    except ImageError:
        raise
    except PHHError as error:
        raise ImageError(f"is HEIC. {error}") from None
    except FileNotFoundError:
        raise ImageError("doesn't exist") from None
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP, TIFF, GIF, BMP, AVIF or HEIC image") from None
    except Image.DecompressionBombError:
        raise ImageError("has too many pixels") from None
    except DECODE_ERRORS as error:
        raise ImageError(f"can't be read: {error}") from None


def decode_image(source: ImageSource, min_side: int) -> Image.Image:
    """Decode `source` to upright 8-bit RGB, or raise ImageError.

    A JPEG is decoded at a reduced scale, which is many times faster, with both sides at least `min_side` pixels.
    """
    if isinstance(source, Image.Image):
        try:
            return _to_upright_rgb(source)
        except DECODE_ERRORS as error:
            raise ImageError(f"can't be read: {error}") from None
    with open_image(source) as image:
        file = image.fp
        try:
            return _decode_reduced(image, min_side)
        except OSError:
            if image.format not in ("JPEG", "MPO") or image.info.get("progressive"):
                raise
            assert file
            file.seek(0)
            repaired_image = _decode_with_end_marker(file.read(), min_side)
            if repaired_image is None:
                raise
            return repaired_image


def create_thumbnail(source: ImageSource, max_side: int = 256) -> bytes:
    """Return a JPEG thumbnail whose sides are at most `max_side` pixels."""
    image, output = decode_image(source, max_side), io.BytesIO()
    image.thumbnail((max_side, max_side))
    image.save(output, "JPEG", quality=85, comment=b"")
    return output.getvalue()


def compute_image_version(source: str | bytes) -> int:
    """Return a hash that changes when the image does, or 0 if its file is not found.

    It covers the content of an inline or packed image, and the size and modification time of a file.
    """
    if digest := packed.compute_digest(source) if isinstance(source, bytes) else packed.parse_digest(source):
        return int(digest, 16)
    try:  # constructing a Path is slower than os.stat itself
        file_stat = parse_location(str(source)).stat() if is_remote(source) else os.stat(source)  # noqa: PTH116
    except OSError, ValueError:
        return 0
    return xxh3_64_intdigest(b"%d %d" % (file_stat.st_size, file_stat.st_mtime_ns))


def _open_file(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if packed.parse_digest(source):
        return io.BytesIO(packed.read_packed_image(str(source)))
    path = parse_location(source)
    if isinstance(path, Path) and not stat.S_ISREG(path.stat().st_mode):
        raise ImageError("is not a regular file")
    if path.suffix.lower() in HEIC_SUFFIXES:
        require_extra("heic", "pillow_heif")
    return path.open("rb")


def _decode_reduced(image: ImageFile.ImageFile, min_side: int) -> Image.Image:
    image.draft(None, (min_side, min_side))
    if image.width * image.height > limits.MAX_PIXELS:
        raise ImageError(f"has too many pixels: the limit is {limits.MAX_PIXELS:,}")
    return _to_upright_rgb(image)


def _decode_with_end_marker(jpeg: bytes, min_side: int) -> Image.Image | None:
    """Decode a JPEG after adding an end-of-image marker to its scan data.

    Some phones write a video directly after a panorama's scan data. Return None if the scan is truncated, which
    shows as a gray last pixel.
    """
    Image.open(header := io.BytesIO(jpeg), formats=["JPEG"])
    scan_end = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]|\Z").search(jpeg, header.tell())
    assert scan_end
    image = Image.open(io.BytesIO(jpeg[: scan_end.start()] + b"\xff\xd9"), formats=["JPEG"])
    upright_image = _decode_reduced(image, min_side)
    return None if set(np.ravel(image.getpixel((image.width - 1, image.height - 1)) or 0)) == {128} else upright_image


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # this applies a TIFF's orientation, so it must precede reading the EXIF
    # Avoid ImageOps.exif_transpose: it serializes the EXIF again, and fails on any tag of the wrong type.
    transpose_name = None
    with suppress(*DECODE_ERRORS):
        transpose_name = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return _to_rgb(image) if transpose_name is None else _to_rgb(image).transpose(Image.Transpose[transpose_name])


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these modes to white instead of scaling them
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0)
        max_value = float(values.max())
        # Only 16-bit modes have a standard white level. For others, use the first common level that fits the values.
        white_levels = [65_535] if image.mode.startswith("I;16") else [1, 255, 65_535, max_value]
        white_level = next(white_level for white_level in white_levels if max_value <= 1.5 * white_level)
        image = Image.fromarray(np.clip(values * (255 / white_level) + 0.5, 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@cache
def _get_allowed_formats() -> list[str]:
    """Register the HEIF plugin if it is installed, and return the allowed formats that Pillow can open."""
    if importlib.util.find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _ALLOWED_FORMATS if name in Image.OPEN]
