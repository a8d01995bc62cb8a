"""A 64-bit perceptual hash of an image's coarse structure, which is robust to edits that change a model's embedding.

The bits are the signs of the lowest-frequency DCT coefficients of the luminance. The value 0 means "no hash".
"""

import numpy as np
from PIL import Image

from milvus_phh.matrices import Array
from milvus_phh.records.image_io import ImageError, decode_image

IMAGE_SIZE = 32
BITS = 64
_DCT_BASIS = np.cos(np.pi * np.arange(12)[:, None] * (np.arange(IMAGE_SIZE) + 0.5) / IMAGE_SIZE)
# The slice skips the DC coefficient.
_LOW_FREQUENCY_INDICES = np.argsort((np.indices((12, 12)) ** 2).sum(axis=0), axis=None, kind="stable")[1 : BITS + 1]


def compute_perceptual_hash(image: Image.Image) -> int:
    grayscale = np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BOX).convert("L"), np.float64)
    coefficients = (_DCT_BASIS @ grayscale @ _DCT_BASIS.T).ravel()[_LOW_FREQUENCY_INDICES]
    return int(np.packbits(coefficients > 1e-6).view("<i8")[0])


def hash_image_file(path: str) -> int:
    """Return the perceptual hash of the image at `path`, or 0 if it can't be decoded."""
    try:
        return compute_perceptual_hash(decode_image(path, 4 * IMAGE_SIZE))
    except ImageError:
        return 0


def compute_hash_agreement(perceptual_hash: int | Array, other_hashes: Array) -> Array:
    """Return the elementwise agreement of int64 hashes, in [-1, 1].

    It is 1 for equal hashes, about 0 for unrelated images, and exactly 0 where either hash is missing.
    """
    hamming_distances = np.bitwise_count((other_hashes ^ perceptual_hash).view(np.uint64))
    return np.asarray((1 - 2 * hamming_distances / BITS) * (other_hashes != 0) * (perceptual_hash != 0))
