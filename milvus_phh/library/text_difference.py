"""Detects local differences between images whose signatures match, such as the text in two screenshots of one app."""

from contextlib import suppress

import cv2
import numpy as np

from milvus_phh.matrices import Array
from milvus_phh.records.image_io import ImageSource, decode_image

MIN_DECODE_SIZE = 700
MAX_COMPARISON_PIXELS = 1_500_000
MAX_ALIGNMENT_PIXELS = 200_000
MIN_FLAT_FRACTION = 0.3
"""Only images with this fraction of uniform background are compared: screenshots and documents, but few photos."""

# Standard deviations of Gaussian blurs, in pixels: to suppress resampling artifacts, to estimate the background, and
# for the comparison window, which is about the size of a character.
DENOISE_SIGMA = 1.2
BACKGROUND_SIGMA = 5
WINDOW_SIGMA = 3

NOISE_FLOOR = 6
"""Detail with a contrast below this many gray levels contributes little to the difference."""
MAX_DIFFERENCE_RATIO = 0.15
"""The text differs if, in any window, the energy of the difference exceeds this fraction of the total energy."""


def has_text_difference(full_source: ImageSource, cropped_source: ImageSource, warp: Array) -> bool:
    """Return whether two aligned images with a mostly uniform background differ in some small region.

    Args:
        full_source: The image with the larger field of view.
        cropped_source: The image that shows all or part of it.
        warp: The (2, 3) affine transform from the cropped image to the full one, in fractions of width and height.

    Raises:
        ImageError: If an image can't be decoded.
    """
    full, cropped = (
        np.asarray(decode_image(source, MIN_DECODE_SIZE).convert("L")) for source in (full_source, cropped_source)
    )
    if min(map(_compute_flat_fraction, (full, cropped))) < MIN_FLAT_FRACTION:
        return False
    crop_scale = np.abs(warp.diagonal())
    size = np.minimum(cropped.shape[::-1], crop_scale * full.shape[::-1])
    size *= min((MAX_COMPARISON_PIXELS / size.prod()) ** 0.5, 1)
    is_identity = np.abs(warp - np.eye(2, 3)).max() < 0.01
    if (
        is_identity
        and _compute_max_difference(_resize_image(full, size), _resize_image(cropped, size)) <= MAX_DIFFERENCE_RATIO
    ):
        return False
    full, cropped = _resize_image(full, size / crop_scale), _resize_image(cropped, size)
    pixel_warp = _to_pixel_warp(_refine_warp(full, cropped, warp), full, cropped)
    aligned = cv2.warpAffine(
        full, pixel_warp, cropped.shape[::-1], None, cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
    )
    return _compute_max_difference(aligned, cropped) > MAX_DIFFERENCE_RATIO


def _compute_flat_fraction(image: Array) -> float:
    """Return the fraction of pixels whose 5 × 5 neighbourhood varies by at most one gray level."""
    return float(np.mean(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) <= 1))


def _resize_image(image: Array, size: Array) -> Array:
    """Return `image` as float32, resized to `size`, which is (width, height) and may be fractional."""
    rounded_size = [max(round(length), 1) for length in size]
    return np.asarray(cv2.resize(image.astype(np.float32), rounded_size, interpolation=cv2.INTER_AREA))


def _build_pixel_transform(image: Array) -> Array:
    """Return the (3, 3) transform from normalized coordinates to the pixel coordinates of `image`."""
    return np.array([[image.shape[1], 0, -0.5], [0, image.shape[0], -0.5], [0, 0, 1]])


def _to_pixel_warp(warp: Array, full: Array, cropped: Array) -> Array:
    homogeneous_warp = np.vstack([warp, [0, 0, 1]])
    return np.asarray(
        _build_pixel_transform(full) @ homogeneous_warp @ np.linalg.inv(_build_pixel_transform(cropped)), np.float32
    )[:2]


def _refine_warp(full: Array, cropped: Array, warp: Array) -> Array:
    """Refine the normalized `warp` to subpixel accuracy, or return it unchanged if ECC doesn't converge."""
    scale = min((MAX_ALIGNMENT_PIXELS / cropped.size) ** 0.5, 1)
    full, cropped = (_resize_image(image, scale * np.array(image.shape[::-1])) for image in (full, cropped))
    with suppress(cv2.error):
        _, pixel_warp = cv2.findTransformECC(
            cropped, full, _to_pixel_warp(warp, full, cropped), cv2.MOTION_AFFINE, (3, 15, 1e-5), None, 5
        )
        homogeneous_warp = np.vstack([pixel_warp, [0, 0, 1]])
        return np.asarray(
            np.linalg.inv(_build_pixel_transform(full)) @ homogeneous_warp @ _build_pixel_transform(cropped)
        )[:2]
    return warp


def _compute_max_difference(first: Array, second: Array) -> float:
    """Return the maximum, over all windows, of the band-pass difference energy divided by the total energy."""

    def blur_image(image: Array, sigma: float) -> Array:
        return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))

    first_detail, second_detail = (
        blur_image(image, DENOISE_SIGMA) - blur_image(image, BACKGROUND_SIGMA) for image in (first, second)
    )
    energies = blur_image(first_detail**2, WINDOW_SIGMA), blur_image(second_detail**2, WINDOW_SIGMA)
    # Equalize local contrast, so that a tone change doesn't count as a text difference.
    gain = np.clip(np.sqrt((energies[0] + 1) / (energies[1] + 1)), 1 / 2, 2)
    difference_energy = (
        energies[0] / gain + energies[1] * gain - 2 * blur_image(first_detail * second_detail, WINDOW_SIGMA)
    )
    ratios = difference_energy / (energies[0] + energies[1] + 2 * NOISE_FLOOR**2)
    return float(ratios[BACKGROUND_SIGMA:-BACKGROUND_SIGMA, BACKGROUND_SIGMA:-BACKGROUND_SIGMA].max(initial=0))
