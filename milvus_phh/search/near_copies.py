"""Recognition of copies by their vectors and perceptual hashes, without reading an image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.errors import InputError
from milvus_phh.features.perceptual_hashing import compute_hash_agreement
from milvus_phh.matrices import Array, normalize_view
from milvus_phh.search.stored_vectors import fetch_unit_vectors
from milvus_phh.store import Generation

# Minimum cosines between centered vectors.
MIN_IDENTICAL_COSINE, MIN_COPY_COSINE = 0.99, 0.96
MIN_COSINE_WITH_HASH_MATCH, MIN_MATCHING_HASH_AGREEMENT = 0.7, 0.85


@dataclass(frozen=True)
class Appearances:
    """What some photos look like: (rows, dimension) centered unit vectors, and (rows,) perceptual hashes."""

    vectors: Array
    perceptual_hashes: Array

    @classmethod
    def fetch(cls, live: Generation, ids: Sequence[str | None]) -> Appearances:
        """Decode them from the rerank data, or read the floats if that is coarse. A missing record gets zeros."""
        rescorer, rows = require_rescorer(live), live.fetch_rows(ids, ["id", "outline", "payload"])
        stored_mask, view = rows.get_valid_mask("id"), str(live.encoder.featurizer.visual_view)
        stored = rows.filter_rows(stored_mask)
        if live.encoder.has_coarse_rerank_data and live.spec.store_features:
            projected = rescorer.project(normalize_view(view, fetch_unit_vectors(live, stored)))
        else:
            projected = rescorer.decode(stored.to_byte_matrix("code"), stored.to_byte_matrix("payload"))
        vectors = np.zeros((len(ids), projected.shape[1]), np.float32)
        vectors[stored_mask] = rescorer.center(projected)
        return cls(vectors, np.asarray(rows["outline"]))

    def concatenate(self, other: Appearances) -> Appearances:
        hashes = np.concatenate([self.perceptual_hashes, other.perceptual_hashes])
        return Appearances(np.vstack([self.vectors, other.vectors]), hashes)

    def get_copy_mask(self, other: Appearances, min_cosine: float) -> Array:
        """Mark the (rows, rows of `other`) pairs that are copies.

        A resized copy's vector can be further from the original than that of the next shot in a series, so the
        threshold is lower than `min_cosine` only where the perceptual hashes match.
        """
        agreements = compute_hash_agreement(self.perceptual_hashes[:, None], other.perceptual_hashes[None])
        min_cosines = np.where(agreements >= MIN_MATCHING_HASH_AGREEMENT, MIN_COSINE_WITH_HASH_MATCH, min_cosine)
        return np.asarray(self.vectors @ other.vectors.T >= min_cosines)


def require_rescorer(live: Generation) -> Rescorer:
    if not (rescorer := live.encoder.rescorer):
        raise InputError(f"The {live} was trained on tags alone. Finding copies requires photos or vectors.")
    return rescorer
