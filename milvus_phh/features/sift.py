"""Bag of visual words: a histogram of an image's SIFT descriptors over their nearest words in a learned codebook."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from milvus_phh.errors import InputError
from milvus_phh.features.extractor import Extractor, ImageFeatures, VectorCache
from milvus_phh.matrices import Array, fit_spherical_kmeans, normalize_counts
from milvus_phh.records.image_io import ImageError, ImageSource
from milvus_phh.slicing import split_into_chunks
from milvus_phh.threads import limit_blas_threads

CODEBOOK_SIZE = 500
MAX_IMAGE_SIZE = 500  # pixels on the longer side
MAX_KEYPOINTS = 1000
CODEBOOK_IMAGE_COUNT = 2000
CODEBOOK_DESCRIPTORS_PER_IMAGE = 40
DESCRIPTOR_DIMENSION = 128


_opencv_import_lock = threading.Lock()


@functools.cache
def _import_opencv() -> Any:
    """Import OpenCV lazily, as that is slow, and configure it once, as that is unsafe while other threads use it."""
    import cv2

    cv2.setNumThreads(1)  # parallelism across images is faster than OpenCV's threads within one image
    return cv2


class DescriptorExtractor(Extractor):
    """Extracts an image's raw SIFT descriptors, concatenated into one variable-length vector."""

    name = fingerprint = "sift"
    view, side = "bow", MAX_IMAGE_SIZE
    dtype: Any = np.uint8

    def preprocess_image(self, image: Image.Image) -> Image.Image:
        grayscale = image.convert("L")
        grayscale.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        return grayscale

    def compute_vectors(self, images: list[Image.Image]) -> Sequence[Array]:
        with _opencv_import_lock:
            cv2 = _import_opencv()
        detector = cv2.SIFT_create(MAX_KEYPOINTS)
        descriptors_per_image = [detector.detectAndCompute(np.asarray(image), None)[1] for image in images]
        return [
            np.empty(0, np.uint8) if descriptors is None else descriptors.astype(np.uint8).ravel()
            for descriptors in descriptors_per_image
        ]

    def serialize(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"name": self.name}, {}


class Sift(DescriptorExtractor):
    """Extracts an image's visual word counts. `codebook` has shape (words, DESCRIPTOR_DIMENSION)."""

    dtype = np.float32

    def __init__(self, codebook: Array) -> None:
        self.codebook, self.dimension = codebook, len(codebook)
        self.fingerprint = xxh3_64_hexdigest(codebook.tobytes())

    @classmethod
    @limit_blas_threads()
    def fit(cls, sources: Sequence[ImageSource], seed: int, cache: VectorCache) -> Sift:
        """Learn a codebook from the images in `sources`, and store their word counts in `cache`.

        Raises:
            InputError: If no image has a SIFT keypoint.
        """
        descriptor_extractor, samples = DescriptorExtractor(), []
        for result in descriptor_extractor.extract(sources, cache):
            if not isinstance(result, ImageError) and len(result.vector):
                descriptors = result.vector.reshape(-1, DESCRIPTOR_DIMENSION)
                shuffled_indices = np.random.default_rng(seed).permutation(len(descriptors))
                samples.append(descriptors[shuffled_indices[:CODEBOOK_DESCRIPTORS_PER_IMAGE]])
        if not samples:
            raise InputError(f"SIFT found no keypoints in {len(sources)} images: they are unreadable or uniform.")
        # Sorting by content makes the codebook independent of file names and ids.
        points = np.vstack(sorted(samples, key=lambda sample: sample.tobytes()))
        sift = cls(fit_spherical_kmeans(_to_root_sift(points), CODEBOOK_SIZE, 6, np.random.default_rng(seed)))
        for chunk in split_into_chunks(sources, 256):
            # Maps the cache key of an image's descriptors to that of its word counts.
            key_map = {descriptor_extractor.get_cache_key(source): sift.get_cache_key(source) for source in chunk}
            cached_features = {
                key_map[key]: ImageFeatures.from_bytes(data, np.uint8) for key, data in cache.get(list(key_map)).items()
            }
            cache.put(
                {
                    key: ImageFeatures(sift._count_words(features.vector), features.perceptual_hash).to_bytes()
                    for key, features in cached_features.items()
                }
            )
        return sift

    def compute_vectors(self, images: list[Image.Image]) -> Sequence[Array]:
        return [self._count_words(descriptors) for descriptors in super().compute_vectors(images)]

    def serialize(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"name": self.name}, {"codebook": self.codebook}

    def _count_words(self, descriptors: Array) -> Array:
        word_indices = (_to_root_sift(descriptors) @ self.codebook.T).argmax(axis=1)
        return np.bincount(word_indices, minlength=self.dimension).astype(np.float32)


def _to_root_sift(descriptors: Array) -> Array:
    """Return RootSIFT descriptors (Arandjelović and Zisserman 2012), one per row."""
    return normalize_counts(descriptors.reshape(-1, DESCRIPTOR_DIMENSION))
