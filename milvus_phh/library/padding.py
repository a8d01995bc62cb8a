"""Removal of the bars, margins and controls around a photo, as in a screenshot."""

import cv2
import numpy as np
from PIL import Image

from milvus_phh.matrices import Array

ANALYSIS_SIZE = 512
MIN_BORDER_FRACTION = 0.2
"""So much of an image's outermost pixels must have one colour for that to be a background."""
COLOUR_TOLERANCE = 8
MIN_LINE_FRACTION = 0.35
"""A row or column belongs to the photo if it has this fraction of the foreground pixels of the fullest one."""
MAX_GAP_FRACTION = 0.01
MIN_AREA_FRACTION, MAX_AREA_FRACTION = 0.1, 0.97
MAX_NESTED_BACKGROUNDS = 3


def find_padded_images(image: Image.Image) -> list[Image.Image]:
    """Return what lies within each of the uniform backgrounds of `image`, the outermost first."""
    crops = [image]
    while len(crops) <= MAX_NESTED_BACKGROUNDS and (box := _find_content_box(crops[-1])):
        crops.append(crops[-1].crop(box))
    return crops[1:]


def _find_content_box(image: Image.Image) -> tuple[int, int, int, int] | None:
    step = max(max(image.size) // ANALYSIS_SIZE, 1)
    pixels = np.asarray(image)[::step, ::step].astype(np.int16)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    colours, counts = np.unique(border, axis=0, return_counts=True)
    background = colours[counts.argmax()]
    if np.mean(np.abs(border - background).max(axis=1) <= COLOUR_TOLERANCE / 2) < MIN_BORDER_FRACTION:
        return None
    # Opening removes the strokes of text and icons.
    mask = (np.abs(pixels - background).max(axis=2) > COLOUR_TOLERANCE).astype(np.uint8)
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    top, bottom = _find_longest_run(mask.mean(axis=1))
    left, right = _find_longest_run(mask[top:bottom].mean(axis=0))
    top, bottom = _find_longest_run(mask[:, left:right].mean(axis=1))
    if not MIN_AREA_FRACTION <= (right - left) * (bottom - top) / mask.size <= MAX_AREA_FRACTION:
        return None
    return left * step, top * step, min(right * step, image.width), min(bottom * step, image.height)


def _find_longest_run(fractions: Array) -> tuple[int, int]:
    """Return the start and end of the longest run of lines that belong to the photo."""
    indices = np.flatnonzero(fractions > MIN_LINE_FRACTION * fractions.max())
    if not len(indices):
        return 0, 1
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1 + MAX_GAP_FRACTION * len(fractions)) + 1)
    longest = max(runs, key=len)
    return int(longest[0]), int(longest[-1]) + 1
