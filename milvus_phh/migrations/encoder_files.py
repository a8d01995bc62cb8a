"""What differs in encoder files of formats 1 and 2. They are used as they are, so that their codes stay the same."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.encoding.residual import ResidualQuantizer
from milvus_phh.matrices import Array, get_nonzero_mask, l2_normalize, unpack_signs

FORMER_DEFAULT_BITS = 256


def hashes_redacted_terms(version: int) -> bool:
    """Whether the fingerprint covers the digests of the vocabulary. In format 1 it covers the plain terms."""
    return version > 1


def infer_default_bits(hasher_settings: Mapping[str, Any]) -> bool:
    """Return `has_default_bits` for a header from before format 3, which didn't record it."""
    return bool(hasher_settings.get("bits") == FORMER_DEFAULT_BITS)


def load_legacy_rescorer(version: int, view: str, get_arrays: Callable[[str], dict[str, Array]]) -> Rescorer:
    """Return the rescorer of a file whose header names none. `get_arrays` returns the arrays under a prefix."""
    return ResidualQuantizer(get_arrays("residual/")) if version == 2 else SignSketch(get_arrays(f"sketch/{view}."))


def get_upgrade_advice(version: int) -> str | None:
    """Return why an encoder of this format with a visual input should be replaced, if it should."""
    return (
        "The encoder is of an older kind, which ranks less well and reads no text with a model."
        if version == 1
        else None
    )


class SignSketch(Rescorer):
    """The rescorer of format 1: the signs of random projections of the centered vector.

    `arrays["directions"]` is (dimension, bits), and `arrays["centre"]` is the projection of the mean.
    """

    @property
    def byte_count(self) -> int:
        return len(self.arrays["centre"]) // 8

    def project(self, vectors: Array) -> Array:
        centered = vectors @ self.arrays["directions"] - self.arrays["centre"]
        return np.asarray(l2_normalize(centered * get_nonzero_mask(vectors)[:, None]))

    def encode(self, vectors: Array, codes: Array) -> Array:
        return np.packbits(self.project(vectors) > 0, axis=1)

    def decode(self, codes: Array, rerank_data: Array) -> Array:
        return np.asarray(l2_normalize(unpack_signs(rerank_data) * get_nonzero_mask(rerank_data)[:, None]))

    def estimate_cosines(self, projected_query: Array, codes: Array, rerank_data: Array) -> Array:
        # The dot product of a unit Gaussian vector with its own normalized signs is √(2 / π).
        return np.asarray(np.einsum("ij,j->i", self.decode(codes, rerank_data), projected_query) / np.sqrt(2 / np.pi))

    def convert_to_cosines(self, products: Array) -> Array:
        # The fraction of signs that differ is proportional to the angle.
        return np.asarray(np.sin(products * np.pi / 2))
