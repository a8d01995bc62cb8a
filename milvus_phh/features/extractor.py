"""Base class for parallel image feature extraction, and the cache that avoids extracting an image twice."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from platformdirs import user_cache_path

from milvus_phh import progress
from milvus_phh.features.perceptual_hashing import compute_perceptual_hash
from milvus_phh.files import PRIVATE_FILE_MODE, create_private_directory
from milvus_phh.matrices import Array
from milvus_phh.records import packed
from milvus_phh.records.image_io import ImageError, ImageSource, compute_image_version, decode_image
from milvus_phh.slicing import split_into_chunks
from milvus_phh.threads import map_parallel


@dataclass(frozen=True)
class VectorCache:
    """An on-disk cache of an unfinished job's vectors, so that a rerun resumes where the job stopped.

    The cache is only an optimization, so I/O errors are ignored: the home directory may be read-only, or another job
    may have just deleted the file.
    """

    path: Path

    @classmethod
    def from_name(cls, name: str) -> VectorCache:
        with suppress(RuntimeError):  # raised if the user has no home directory
            return cls(user_cache_path("milvus-phh") / f"{name}.sqlite")
        return cls(Path(os.devnull, name))

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the serialized features of those `keys` that are cached."""
        with suppress(sqlite3.DatabaseError, OSError), self._open_database() as database:
            placeholders = ",".join("?" * len(keys))
            return dict(database.execute(f"select key, vector from seen where key in ({placeholders})", keys))
        return {}

    def put(self, vectors: dict[str, bytes]) -> None:
        with suppress(sqlite3.DatabaseError, OSError), self._open_database() as database:
            database.executemany("insert or replace into seen values (?, ?)", vectors.items())

    def clear(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        create_private_directory(self.path.parent)
        if not self.path.exists():
            self.path.touch(PRIVATE_FILE_MODE)
        with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
            database.execute("pragma synchronous = off")
            database.execute("create table if not exists seen (key text primary key, vector blob)")
            yield database


class ImageFeatures(NamedTuple):
    vector: Array
    perceptual_hash: int

    @classmethod
    def from_bytes(cls, data: bytes, dtype: Any) -> ImageFeatures:
        return cls(np.frombuffer(data, dtype, offset=8), int.from_bytes(data[:8], signed=True))

    def to_bytes(self) -> bytes:
        return self.perceptual_hash.to_bytes(8, signed=True) + self.vector.tobytes()


class Extractor(ABC):
    """Computes a feature vector from an image.

    Attributes:
        name: The model name, or "sift".
        view: The view that the vectors belong to: "embedding" or "bow".
        dimension: The length of each vector.
        side: The minimum width and height, in pixels, at which images are decoded.
        fingerprint: Identifies the extractor's settings and weights.
        dtype: The element type of the vectors.
    """

    name: str
    view: str
    dimension: int
    side: int
    fingerprint: str
    dtype: Any = np.float32

    @property
    def batch_size(self) -> int:
        """The maximum number of images per call of `compute_vectors`."""
        return 8

    @abstractmethod
    def preprocess_image(self, image: Image.Image) -> Any:
        """Convert a decoded image to the downscaled input of `compute_vectors`."""

    @abstractmethod
    def compute_vectors(self, images: list[Any]) -> Sequence[Array]:
        """Return one vector per preprocessed image."""

    @abstractmethod
    def serialize(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the settings and arrays from which this extractor can be reconstructed."""

    def extract(
        self, sources: Sequence[ImageSource], cache: VectorCache | None = None
    ) -> Iterator[ImageFeatures | ImageError]:
        """Yield the features of each image in order, or an ImageError for an image that can't be decoded."""
        batches = split_into_chunks(sources, self.batch_size) if sources else ()  # `batch_size` may import torch
        for results in map_parallel(lambda batch: self._extract_batch(batch, cache), batches):
            yield from results

    def get_cache_key(self, source: ImageSource) -> str:
        path = "" if isinstance(source, bytes) or packed.parse_digest(source) else str(source)
        version = compute_image_version(source if isinstance(source, bytes) else str(source))
        return f"{self.fingerprint} {version} {path}"

    def _extract_batch(
        self, sources: Sequence[ImageSource], cache: VectorCache | None
    ) -> list[ImageFeatures | ImageError]:
        keys = [self.get_cache_key(source) for source in sources] if cache else []
        cached = cache.get(keys) if cache else {}
        results: dict[int, ImageFeatures | ImageError] = {
            index: ImageFeatures.from_bytes(cached[key], self.dtype) for index, key in enumerate(keys) if key in cached
        }
        images, perceptual_hashes = {}, {}
        for index in set(range(len(sources))) - results.keys():
            try:
                image = decode_image(sources[index], self.side)
                images[index], perceptual_hashes[index] = self.preprocess_image(image), compute_perceptual_hash(image)
            except ImageError as error:
                results[index] = error
        if images:
            vectors = zip(images, self.compute_vectors(list(images.values())), strict=True)
            extracted = {index: ImageFeatures(vector, perceptual_hashes[index]) for index, vector in vectors}
            results |= extracted
            if cache:
                cache.put({keys[index]: features.to_bytes() for index, features in extracted.items()})
        progress.add_progress(len(sources))
        return [results[index] for index in range(len(sources))]
