"""The user's own model. An encoder stores only its name, so opening one never imports code."""

import pkgutil
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from milvus_phh.errors import InputError, PHHError
from milvus_phh.features.extractor import Extractor
from milvus_phh.matrices import Array, l2_normalize
from milvus_phh.records import limits
from milvus_phh.records.arrays import to_float_array
from milvus_phh.records.checks import MAX_VECTOR_VALUE

NAME_PREFIX = "embedder:"
"""It keeps an embedder's name apart from those of the models that are downloaded."""
MIN_IMAGE_SIZE, IMAGES_PER_CALL, MAX_CACHED_TEXTS = 512, 16, 1024


class Embedder(Protocol):
    """Any model. To be searched in words, it also has `embed_texts(texts)`. Calls are never concurrent."""

    @property
    def name(self) -> str:
        """Identifies the model's vectors. It must change whenever they do."""

    def embed_images(self, images: list[Image.Image], /) -> Any:
        """Return a (len(images), dimension) array, tensor or list for upright RGB `images`."""


@dataclass(frozen=True)
class ImportPath:
    """An embedder, or a class or function that returns one, as "module:attribute". `directory` may hold the module."""

    path: str
    directory: Path | None

    def import_embedder(self) -> Any:
        if self.directory and str(self.directory) not in sys.path:
            sys.path.append(str(self.directory))
        try:
            target = pkgutil.resolve_name(self.path)
            return target() if isinstance(target, type) or not hasattr(target, "embed_images") else target
        except Exception as error:
            raise InputError(f"The embedder {self.path!r} can't be loaded: {type(error).__name__}: {error}") from error


class EmbedderClient:
    """Imports an embedder when it is first needed, serializes the calls to it, and validates its results."""

    def __init__(self, source: Embedder | ImportPath) -> None:
        self._source, self._lock = source, threading.RLock()
        self._embedder = None if isinstance(source, ImportPath) else _validate_embedder(source)
        self.embed_text = lru_cache(MAX_CACHED_TEXTS)(self._embed_text)  # each page of a search has the same text

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbedderClient, (self._source,)

    @property
    def name(self) -> str:
        return NAME_PREFIX + str(self._load_embedder().name)

    @property
    def supports_text(self) -> bool:
        return callable(getattr(self._load_embedder(), "embed_texts", None))

    def embed_images(self, images: list[Image.Image]) -> Array:
        return self._call_embedder("embed_images", images)

    def _embed_text(self, text: str) -> Array:
        return np.asarray(l2_normalize(self._call_embedder("embed_texts", [text]))[0])

    def _load_embedder(self) -> Any:
        if self._embedder is None:
            with self._lock:
                if self._embedder is None and isinstance(self._source, ImportPath):
                    self._embedder = _validate_embedder(self._source.import_embedder())
        return self._embedder

    def _call_embedder(self, method_name: str, inputs: list[Any]) -> Array:
        method, subject = getattr(self._load_embedder(), method_name), f"`{method_name}` of the {self.name}"
        try:
            with self._lock:
                result = method(inputs)
                vectors = np.array(to_float_array(result), np.float32)  # a copy, as the model may reuse its buffer
        except Exception as error:
            raise PHHError(f"{subject} failed: {type(error).__name__}: {error}") from error
        if vectors.ndim != 2 or len(vectors) != len(inputs) or not 0 < vectors.shape[1] <= limits.MAX_VECTOR_DIMENSION:
            raise InputError(f"{subject} must return the shape ({len(inputs)}, dimension), not {vectors.shape}.")
        if not np.abs(vectors).max() < MAX_VECTOR_VALUE:
            raise InputError(f"{subject} returned a value that is not finite, or too large.")
        return vectors


@dataclass(eq=False)
class EmbedderExtractor(Extractor):
    """`client` is None if the encoder was opened without the embedder. Then only photos and words are refused."""

    name: str
    dimension: int
    has_text: bool
    client: EmbedderClient | None

    view, side = "embedding", MIN_IMAGE_SIZE

    def __post_init__(self) -> None:
        self.fingerprint = xxh3_64_hexdigest(f"{self.name} {self.dimension}".encode())

    @classmethod
    def from_client(cls, client: EmbedderClient, sample_image: Image.Image) -> EmbedderExtractor:
        return cls(client.name, client.embed_images([sample_image]).shape[1], client.supports_text, client)

    @property
    def batch_size(self) -> int:
        return IMAGES_PER_CALL

    def serialize(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"name": self.name, "has_text": self.has_text}, {}

    def preprocess_image(self, image: Image.Image) -> Image.Image:
        return image.reduce(max(min(image.size) // MIN_IMAGE_SIZE, 1))

    def compute_vectors(self, images: list[Image.Image]) -> Sequence[Array]:
        vectors = require_embedder(self.client, self.name).embed_images(images)
        if vectors.shape[1] != self.dimension:
            raise InputError(f"The {self.name} returned {vectors.shape[1]} values, not {self.dimension}.")
        return list(vectors)


def create_client(embedder: Embedder | EmbedderClient | None) -> EmbedderClient | None:
    return embedder if embedder is None or isinstance(embedder, EmbedderClient) else EmbedderClient(embedder)


def is_embedder_name(name: str | None) -> bool:
    return bool(name and name.startswith(NAME_PREFIX))


def require_embedder(client: EmbedderClient | None, name: str) -> EmbedderClient:
    """Return `client`, or raise InputError unless it is the embedder `name`."""
    expected = f"These vectors come from the model {name.removeprefix(NAME_PREFIX)!r}"
    if client is None:
        raise InputError(f"{expected}. Pass it as `embedder=`, or set embedder under [features] in the config.")
    if client.name != name:
        raise InputError(f"{expected}, not {client.name.removeprefix(NAME_PREFIX)!r}. The two can't be compared.")
    return client


def _validate_embedder(embedder: Any) -> Any:
    name = getattr(embedder, "name", None)
    if not (isinstance(name, str) and name and callable(getattr(embedder, "embed_images", None))):
        raise InputError(f"An embedder needs a `name` and `embed_images(images)`, unlike {type(embedder).__name__}.")
    return embedder
