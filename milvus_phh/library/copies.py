"""Finds the stored copies of an image.

A search retrieves candidates. Each is verified by its pixels, or by its vector if an image can't be read. An image is
also searched for without its padding, and in each rotation.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from milvus_phh.features.perceptual_hashing import compute_hash_agreement, compute_perceptual_hash
from milvus_phh.features.queries import QueryReader
from milvus_phh.library.padding import find_padded_images
from milvus_phh.library.template_matching import ImageSignature, is_same_image, load_signature
from milvus_phh.library.text_difference import MIN_DECODE_SIZE
from milvus_phh.matrices import Array
from milvus_phh.records.image_io import ImageError, ImageSource, decode_image
from milvus_phh.search.hits import Hit, fetch_stored_row
from milvus_phh.search.near_copies import MIN_COPY_COSINE, Appearances, require_rescorer
from milvus_phh.search.query import MAX_K, QueryInput, SearchOptions
from milvus_phh.search.query_encoding import EncodedQuery, encode_queries, encode_query
from milvus_phh.search.ranking import Ranker
from milvus_phh.store import Generation, RecordFilter

INITIAL_CANDIDATE_COUNT = 24
ALWAYS_VERIFIED_COUNT = 6
MIN_CANDIDATE_HASH_AGREEMENT = 0.4
"""A hit after the first ALWAYS_VERIFIED_COUNT is verified only if its perceptual hash agrees at least this much."""
MIN_ESTIMATED_COSINE = 0.9
"""In place of MIN_COPY_COSINE, between a query and the coarse vectors of compact codes."""
ROTATIONS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


def find_copies(live: Generation, reader: QueryReader, query: QueryInput, record_filter: RecordFilter) -> list[Hit]:
    """Return the records that pass the filter and show the same image as `query`, in rank order.

    Raises:
        InputError: If the encoder has no visual input.
    """
    require_rescorer(live)
    if not (encoded := replace(encode_query(live, reader, query), terms=[])).has_vector:
        return []
    image = query.image if query.id is None else fetch_stored_row(live, query.id, "file")["file"][0].as_py()
    matcher, variants = _CopyMatcher(live, record_filter), _create_variants(image)
    copies, images = matcher.find_copies(encoded, load_signature(image)), [variant.image for variant in variants]
    if variants and query.id is None and reader.supports_images():
        views, perceptual_hashes = reader.read_images(images)
        variant_queries = encode_queries(live, views, [[]] * len(images), perceptual_hashes, exact=False)
    else:  # no model is loaded, so the candidates are those of the original's vector
        variant_queries = [replace(encoded, perceptual_hash=compute_perceptual_hash(image)) for image in images]
    for variant, variant_query in zip(variants, variant_queries, strict=True):
        copies += matcher.find_copies(variant_query, load_signature(variant.image), is_crop=variant.is_crop)
    hit_by_id = dict[str, Hit]()
    for hit in copies:
        hit_by_id.setdefault(hit.id, hit)
    return list(hit_by_id.values())


class _Variant(NamedTuple):
    image: Image.Image
    is_crop: bool


class _CopyMatcher:
    def __init__(self, live: Generation, record_filter: RecordFilter) -> None:
        self._live, self._record_filter, self._load_signatures = live, record_filter, cache(_load_signatures)

    def find_copies(self, query: EncodedQuery, signature: ImageSignature | None, *, is_crop: bool = False) -> list[Hit]:
        """A crop is compared only with whole images. What two crops share may be just a plain part, like the sky."""
        if not query.has_vector:
            return []
        k = INITIAL_CANDIDATE_COUNT
        while True:
            copies = self._verify_hits(query, signature, self._search_candidates(query, k), is_crop)
            if len(copies) <= k // 2 or k == MAX_K:
                return copies
            k = min(4 * k, MAX_K)

    def _search_candidates(self, query: EncodedQuery, k: int) -> list[Hit]:
        (hits,) = Ranker(self._live, SearchOptions(k=k), self._record_filter).search([query])
        if not query.perceptual_hash:
            return hits
        perceptual_hashes = np.asarray(self._live.fetch_rows([hit.id for hit in hits], ["outline"])["outline"])
        mask = compute_hash_agreement(query.perceptual_hash, perceptual_hashes) >= MIN_CANDIDATE_HASH_AGREEMENT
        return [hit for rank, hit in enumerate(hits) if rank < ALWAYS_VERIFIED_COUNT or mask[rank]]

    def _verify_hits(
        self, query: EncodedQuery, signature: ImageSignature | None, hits: list[Hit], is_crop: bool
    ) -> list[Hit]:
        signature_lists = [
            self._load_signatures(hit.file)[: 1 if is_crop else None] if signature else [] for hit in hits
        ]
        vector_mask = np.zeros(len(hits), bool) if all(signature_lists) else _match_vectors(self._live, query, hits)
        return [
            hit
            for hit, others, is_vector_match in zip(hits, signature_lists, vector_mask, strict=True)
            if (any(is_same_image(signature, other) for other in others) if signature and others else is_vector_match)
        ]


def _decode_with_crops(source: ImageSource | None) -> list[Image.Image]:
    """Return the image, and then what any padding surrounds. The list is empty if it can't be read."""
    with suppress(ImageError):
        if source is not None:
            image = decode_image(source, MIN_DECODE_SIZE)
            return [image, *find_padded_images(image)]
    return []


def _load_signatures(file: str | None) -> list[ImageSignature]:
    return [ImageSignature.from_image(image) for image in _decode_with_crops(file)]


def _create_variants(source: ImageSource | None) -> list[_Variant]:
    """Return the image without its padding, and both in each rotation."""
    upright = [_Variant(image, index > 0) for index, image in enumerate(_decode_with_crops(source))]
    rotated = [_Variant(image.transpose(rotation), is_crop) for image, is_crop in upright[:2] for rotation in ROTATIONS]
    return upright[1:] + rotated


def _match_vectors(live: Generation, query: EncodedQuery, hits: list[Hit]) -> Array:
    """Return a mask of the `hits` whose vectors are close enough to the query's to count as copies."""
    appearances = Appearances.fetch(live, [query.record_id, *(hit.id for hit in hits)])
    vector = appearances.vectors[:1] if query.record_id else require_rescorer(live).center(query.projected_vector[None])
    is_estimated = live.encoder.has_coarse_rerank_data and not live.spec.store_features
    min_cosine = MIN_ESTIMATED_COSINE if is_estimated else MIN_COPY_COSINE
    return np.asarray(
        Appearances(vector, np.array([query.perceptual_hash])).get_copy_mask(appearances, min_cosine)[0, 1:]
    )
