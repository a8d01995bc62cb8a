"""Contact sheets: rows of captioned thumbnails in one image file."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from milvus_phh.errors import InputError
from milvus_phh.files import write_atomically
from milvus_phh.records.image_io import ImageError, decode_image

TILE_SIZE, GAP, TITLE_HEIGHT, CAPTION_HEIGHT = 144, 8, 30, 20
MAX_ROWS, MAX_COLUMNS = 300, 8

type Row = tuple[str, Sequence[tuple[str | None, str]]]
"""A title, and each thumbnail's image path and caption."""


def get_sheet_format(path: str | os.PathLike[str]) -> str:
    """Return "PNG" or "JPEG" according to the extension of `path`. Raise `InputError` for any other format."""
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format not in ("PNG", "JPEG"):
        raise InputError(f"The contact sheet's path must end in .png or .jpg, got {path}.")
    return image_format


def write_sheet(rows: Sequence[Row], path: str | os.PathLike[str]) -> None:
    column_count, row_height = max([4, *(len(cells) for _, cells in rows)]), TITLE_HEIGHT + TILE_SIZE + CAPTION_HEIGHT
    sheet = Image.new("RGB", (GAP + column_count * (TILE_SIZE + GAP), GAP + row_height * len(rows)), "white")
    draw, title_font, caption_font = ImageDraw.Draw(sheet), ImageFont.load_default(15), ImageFont.load_default(11)
    for row_index, (title, cells) in enumerate(rows):
        top = row_index * row_height
        draw.text((GAP, top + GAP), title, "black", title_font)
        for column_index, (image_path, caption) in enumerate(cells):
            left = GAP + column_index * (TILE_SIZE + GAP)
            sheet.paste(_create_tile(image_path), (left, top + TITLE_HEIGHT))
            draw.text((left, top + TITLE_HEIGHT + TILE_SIZE + 3), " ".join(caption.split())[:26], "#444", caption_font)
    with write_atomically(path) as file:
        sheet.save(file, get_sheet_format(path))


def _create_tile(image_path: str | None) -> Image.Image:
    """Return a square thumbnail, or a grey square if the image is missing or can't be decoded."""
    try:
        return ImageOps.pad(decode_image(image_path or b"", TILE_SIZE), (TILE_SIZE, TILE_SIZE), color="#eee")
    except ImageError:
        return Image.new("RGB", (TILE_SIZE, TILE_SIZE), "#eee")
