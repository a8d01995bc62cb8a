"""Tests whether two images are the same, up to scaling, compression, tone changes, mirroring and moderate cropping.

High-frequency detail is compared, because different shots of one scene, such as a sunset, share their low frequencies.
"""

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from milvus_phh.library.text_difference import has_text_difference
from milvus_phh.matrices import Array
from milvus_phh.records.image_io import ImageError, ImageSource, decode_image

SIGNATURE_SIZE = 64
TEMPLATE_MARGIN = 4
CROP_SCALES = (1, 0.96, 0.92, 0.88, 0.84, 0.8)
"""The fractions of one image's width and height that the other image may cover."""
MIN_COARSE_CORRELATION = 0.4
"""A match is refined by subpixel alignment only if its correlation exceeds this."""
MIN_MATCH_CORRELATION = 0.86
EDGE_SATURATION = 8
"""The contrast, in gray levels, at which edges saturate. Otherwise one shared edge, like a horizon, would dominate."""


@dataclass(frozen=True)
class ImageSignature:
    """Downscaled versions of an image, for template matching.

    Attributes:
        source: The image, which is decoded again at a higher resolution to compare text.
        grayscale: float32 (SIGNATURE_SIZE, SIGNATURE_SIZE).
        high_pass: `grayscale` after high-pass filtering and edge saturation.
        templates: The high-pass image at each of CROP_SCALES, without a border of TEMPLATE_MARGIN pixels.
    """

    source: ImageSource
    grayscale: Array
    high_pass: Array
    templates: list[Array]

    @classmethod
    def from_image(cls, source: ImageSource) -> ImageSignature:
        image = decode_image(source or b"", 2 * SIGNATURE_SIZE).convert("L")
        sizes = [round(SIGNATURE_SIZE * scale) for scale in CROP_SCALES]
        resized = [np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), np.float32) for size in sizes]
        filtered = [np.tanh((pixels - cv2.GaussianBlur(pixels, (0, 0), 2)) / EDGE_SATURATION) for pixels in resized]
        interior = slice(TEMPLATE_MARGIN, -TEMPLATE_MARGIN)
        return cls(source, resized[0], filtered[0], [pixels[interior, interior].copy() for pixels in filtered])


def load_signature(source: ImageSource | None) -> ImageSignature | None:
    """Return the image's signature, or None if `source` is None or unreadable."""
    with suppress(ImageError):
        return ImageSignature.from_image(source) if source is not None else None
    return None


def is_same_image(first: ImageSignature, second: ImageSignature) -> bool:
    alignment = _find_alignment(first, second)
    with suppress(ImageError):  # a file may have been deleted since its signature was computed
        return alignment is not None and not has_text_difference(*alignment)
    return False


def _find_alignment(first: ImageSignature, second: ImageSignature) -> tuple[ImageSource, ImageSource, Array] | None:
    """Match each image against the other, at every crop scale and in both mirror orientations.

    Returns:
        None if they don't match. Otherwise the image with the larger field of view, the cropped image, and the (2, 3)
        affine transform from the cropped image to the other, in normalized coordinates.
    """
    if min(first.high_pass.std(), second.high_pass.std()) < 0.01:  # a uniform image has no detail to correlate
        max_difference = np.abs(first.grayscale - second.grayscale).max()
        return (first.source, second.source, np.eye(2, 3)) if max_difference < 2 else None
    best_score = 0.0
    for full, cropped in ((first, second), (second, first)):
        for is_mirrored, high_pass in enumerate((full.high_pass, full.high_pass[:, ::-1].copy())):
            for template in cropped.templates:
                _, score, _, offset = cv2.minMaxLoc(cv2.matchTemplate(high_pass, template, cv2.TM_CCOEFF_NORMED))
                if score > max(best_score, MIN_COARSE_CORRELATION):
                    best_score, sources, is_best_mirrored = score, (full.source, cropped.source), is_mirrored
                    best_image, best_template, best_offset = high_pass, template, offset
    if not best_score:
        return None
    score, warp = _refine_alignment(best_image, best_template, best_offset)
    if max(best_score, score) >= MIN_MATCH_CORRELATION:
        return *sources, _normalize_warp(warp, len(best_template), is_best_mirrored)
    return None


def _refine_alignment(image: Array, template: Array, offset: tuple[int, int]) -> tuple[float, Array]:
    """Align `template` to `image` with subpixel accuracy, starting at the (x, y) `offset`.

    Return the correlation and the affine transform in pixels, or 0 and the initial translation if that fails.
    """
    warp = np.array([[1, 0, offset[0]], [0, 1, offset[1]]], np.float32)
    try:
        score, refined_warp = cv2.findTransformECC(
            template, image, warp.copy(), cv2.MOTION_AFFINE, (3, 20, 1e-3), None, 1
        )
    except cv2.error:  # ECC did not converge
        return 0, warp
    return score, refined_warp


def _normalize_warp(warp: Array, template_size: int, is_mirrored: int) -> Array:
    """Convert a warp between template and signature pixels to one between fractions of each image's size."""
    size, origin = template_size + 2 * TEMPLATE_MARGIN, -0.5 - TEMPLATE_MARGIN
    normalized = (warp @ [[size, 0, origin], [0, size, origin], [0, 0, 1]] + [0, 0, 0.5]) / SIGNATURE_SIZE
    return np.asarray([[0, 0, 1] - normalized[0], normalized[1]] if is_mirrored else normalized)
