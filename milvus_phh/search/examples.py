"""Recommendation from liked and disliked examples.

The liked ones are clustered into subjects. Each subject is a query of its own, and their hits are interleaved.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress

import numpy as np

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import InputError
from milvus_phh.features.queries import Content, QueryReader
from milvus_phh.matrices import Array, get_nonzero_mask, l2_normalize
from milvus_phh.records.conditions import Comparison, Not
from milvus_phh.search.hits import Hit
from milvus_phh.search.near_copies import MIN_IDENTICAL_COSINE, Appearances
from milvus_phh.search.query import Example, Query, QueryInput
from milvus_phh.search.query_encoding import EncodedQuery, encode_queries, encode_query, encode_stored_records
from milvus_phh.search.tag_profile import TagProfile
from milvus_phh.store import Generation, RecordFilter, Searcher

NEGATIVE_WEIGHT = 0.1
"""Disliked photos often resemble the liked ones, so a large weight would subtract the subject itself."""
OTHER_SUBJECTS_WEIGHT = 0.5
"""Of the other liked photos, in a subject's query. They may share something with it that the clustering missed."""
MAX_SUBJECTS = 5
SHARE_EXPONENT = 1.5
"""A subject's share of the hits grows as this power of its examples: one on its own is often an outlier."""
SPLIT_SLOPE, MIN_COHESION, ASSUMED_COHESION = 0.22, 0.15, 0.75
"""Two clusters stay apart if their similarity is below SPLIT_SLOPE × (their inner similarity − MIN_COHESION)."""
SHARED_TAG_SIMILARITY = 0.3
MIN_IDENTICAL_CANDIDATES, MAX_IDENTICAL_CANDIDATES = 16, 1024


@dataclass(frozen=True)
class Examples:
    live: Generation
    liked: list[EncodedQuery]
    disliked: list[EncodedQuery]

    @classmethod
    def read(cls, live: Generation, reader: QueryReader, query: Query) -> Examples:
        """Encode the examples of `query`. Its own photo, vector or stored record is one more liked example.

        Raises:
            NotFoundError: If an id isn't stored.
            InputError: If a photo or vector is invalid.
        """
        examples = [*query.positive, *query.negative]
        stored = iter(encode_stored_records(live, [example for example in examples if isinstance(example, str)]))
        encoded = [
            next(stored) if isinstance(example, str) else _encode_content(live, reader, example) for example in examples
        ]
        liked, own_input = encoded[: len(query.positive)], query.model_copy(update={"text": None, "tags": None})
        if not QueryInput.is_empty(own_input):
            liked.append(encode_query(live, reader, own_input))
        return cls(live, liked, encoded[len(query.positive) :])

    def exclude_identical_records(self, record_filter: RecordFilter) -> RecordFilter:
        """Add the condition that a record isn't one of the examples that were given as a photo or vector."""
        rescorer = self.live.encoder.rescorer
        examples = [item for item in (*self.liked, *self.disliked) if item.record_id is None and item.has_vector]
        if not (rescorer and examples):
            return record_filter
        codes, count = np.stack([example.code for example in examples]), MIN_IDENTICAL_CANDIDATES
        vectors = rescorer.center(np.stack([example.projected_vector for example in examples]))
        while True:
            results = Searcher(self.live, record_filter).search(codes, count, ("id",), 1)
            ids = list({record_id for rows in results for record_id in rows.get_values("id")})
            identical_mask = vectors @ Appearances.fetch(self.live, ids).vectors.T >= MIN_IDENTICAL_COSINE
            if 2 * identical_mask.sum(axis=1).max() <= count or count >= MAX_IDENTICAL_CANDIDATES:
                return exclude_ids(record_filter, list(compress(ids, identical_mask.any(axis=0))))
            count *= 4

    def build_queries(self, base: EncodedQuery) -> list[tuple[EncodedQuery, float]]:
        """Return a query for each subject with its share of the hits. `base` holds the words and tags, if any."""
        encoder, liked = self.live.encoder, [item for item in self.liked if item.terms or not item.is_blank]
        if not liked:
            if self.liked and not base.lexical and base.text_vector is None:
                raise InputError("The liked examples have no photo and no tag, so nothing resembles them.")
            return [(self._avoid_disliked(base.require_content()), 1)]
        queries, clusters = [], cluster_examples(_compute_similarities(encoder, liked))
        base = replace(base, subject_count=len(clusters))
        for cluster in clusters:
            is_member = np.isin(np.arange(len(liked)), cluster)
            weights = np.where(is_member, 1 / len(cluster), OTHER_SUBJECTS_WEIGHT / max(len(liked) - len(cluster), 1))
            queries.append((self._build_query(base, liked, weights / weights.sum()), len(cluster) ** SHARE_EXPONENT))
        return queries

    def _build_query(self, base: EncodedQuery, liked: list[EncodedQuery], weights: Array) -> EncodedQuery:
        encoder, vector = self.live.encoder, _average_vectors(liked, weights)
        if vector.any() and self._disliked_vector.any():
            vector = vector + NEGATIVE_WEIGHT * (vector - self._disliked_vector)
        activations = weights @ l2_normalize(np.stack([item.activations for item in liked]))
        activations = l2_normalize(np.stack([activations, base.activations])).sum(axis=0)
        profile = TagProfile.from_examples(
            encoder.featurizer.vocabulary,
            [item.terms for item in liked],
            weights,
            [item.terms for item in self.disliked],
        )
        query = replace(base.with_activations(activations), projected_vector=vector, tag_profile=profile)
        if encoder.distribution and base.text_vector is not None:
            return query.with_text_vector(encoder.distribution, base.text_vector)
        return query

    def _avoid_disliked(self, base: EncodedQuery) -> EncodedQuery:
        distribution, vocabulary = self.live.encoder.distribution, self.live.encoder.featurizer.vocabulary
        if base.text_vector is None or not distribution or not self._disliked_vector.any():
            profile = TagProfile.from_examples(vocabulary, [], np.empty(0), [item.terms for item in self.disliked])
            return replace(base, tag_profile=profile)
        return base.with_exclusion(distribution, self._disliked_vector - distribution.mean)

    @cached_property
    def _disliked_vector(self) -> Array:
        return _average_vectors(self.disliked, np.ones(len(self.disliked))) if self.disliked else np.zeros(1)


def exclude_ids(record_filter: RecordFilter, ids: Sequence[str]) -> RecordFilter:
    return record_filter.with_conditions(Not(Comparison("id", "==", tuple(ids)))) if ids else record_filter


def cluster_examples(similarities: Array) -> list[list[int]]:
    """Group the rows of a symmetric matrix into at most MAX_SUBJECTS lists of indices, by average linkage."""
    clusters, sums = [[index] for index in range(len(similarities))], similarities - np.diag(np.diag(similarities))
    while len(clusters) > 1:
        sizes = np.array([len(cluster) for cluster in clusters])
        between = sums / np.outer(sizes, sizes)
        first, second = pair = np.unravel_index(np.where(np.tri(len(sums)), -np.inf, between).argmax(), sums.shape)
        pair_count = sum(sizes[index] * (sizes[index] - 1) for index in pair)
        within = (sums[first, first] + sums[second, second]) / pair_count if pair_count else ASSUMED_COHESION
        is_distinct = between[first, second] < SPLIT_SLOPE * (within - MIN_COHESION)
        if is_distinct and len(clusters) <= MAX_SUBJECTS:
            break
        clusters[first] += clusters.pop(second)
        sums[first] += sums[second]
        sums[:, first] += sums[:, second]
        sums = np.delete(np.delete(sums, second, 0), second, 1)
    return clusters


def interleave_hits(rankings: Sequence[list[Hit]], shares: Sequence[float]) -> Iterator[Hit]:
    """Merge `rankings` without repeats, taking from each in proportion to its share. Weak hits come last.

    No score exceeds the one before it.
    """
    turns = [
        (hit.weak, (rank + 0.5) / share, -hit.score, index, rank)
        for index, (hits, share) in enumerate(zip(rankings, shares, strict=True))
        for rank, hit in enumerate(hits)
    ]
    hit_by_id = dict[str, Hit]()
    for *_, index, rank in sorted(turns):
        hit_by_id.setdefault(rankings[index][rank].id, rankings[index][rank])
    return accumulate(hit_by_id.values(), lambda previous, hit: replace(hit, score=min(previous.score, hit.score)))


def _encode_content(live: Generation, reader: QueryReader, example: Example) -> EncodedQuery:
    vector_field = live.encoder.featurizer.visual_view or "embedding"
    content = Content.model_validate({vector_field if isinstance(example, np.ndarray) else "image": example})
    views, _ = reader.read_query(content, ())
    return encode_queries(live, views, [[]], [0], exact=False)[0]


def _average_vectors(examples: list[EncodedQuery], weights: Array) -> Array:
    """Return the weighted mean of the examples that have a vector, or zeros."""
    vectors = np.stack([example.projected_vector for example in examples])
    weights = weights * get_nonzero_mask(vectors)
    return np.asarray(weights @ vectors / (weights.sum() or 1), np.float32)


def _compute_similarities(encoder: Encoder, examples: list[EncodedQuery]) -> Array:
    """Return the cosines between the examples' centered vectors, or else their codes, raised by shared tags."""
    vectors = np.stack([example.projected_vector for example in examples])
    if encoder.rescorer and get_nonzero_mask(vectors).all():
        vectors = encoder.rescorer.center(vectors)
    else:
        vectors = l2_normalize(np.stack([example.activations for example in examples]))
    term_sets = [set(example.terms) for example in examples]
    overlaps = [[len(a & b) / ((len(a) * len(b)) ** 0.5 or 1) for b in term_sets] for a in term_sets]
    return np.asarray(vectors @ vectors.T + SHARED_TAG_SIMILARITY * np.array(overlaps), np.float64)
