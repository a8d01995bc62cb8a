"""Queries in an encoder's terms: a code, vectors and lexical clauses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from milvus_phh.encoding.distribution import VectorDistribution
from milvus_phh.encoding.encoder import QueryCodes
from milvus_phh.errors import InputError
from milvus_phh.features.queries import EMPTY_QUERY_REASON, MISSING_VECTOR_REASON, QueryReader
from milvus_phh.matrices import Array, Views, get_nonzero_mask, l2_normalize
from milvus_phh.records.batch import COVERAGE_NONE
from milvus_phh.search.hits import fetch_stored_rows
from milvus_phh.search.lexical import NO_CLAUSES, LexicalQuery
from milvus_phh.search.query import QueryInput
from milvus_phh.search.stored_vectors import fetch_unit_vectors, require_stored_view
from milvus_phh.search.tag_profile import TagProfile
from milvus_phh.store import Generation

WEAK_TEXT_COSINE = 0.1
EXCLUSION_WEIGHT = 0.5
"""Of an excluded subject beside the text, in the code that retrieves the candidates."""


@dataclass(frozen=True)
class EncodedQuery:
    """One query, ready for retrieval and scoring.

    Attributes:
        code: uint8 (bytes,), from which Hamming distances are measured.
        activations: (bits,) hasher output; zeros if the encoder knows nothing of the query.
        projected_vector: The visual vector in the rescorer's space; zeros if the query has none.
        record_code: Only if that vector is out of distribution: the code that it would get as a record.
        terms: The query's tags, or those of the stored record.
        text_vector: The text's vector in the rescorer's space.
        text_std: The standard deviation of the records' cosines with `text_vector`, before relevance feedback.
        text_offset: What is added to those cosines if `text_vector` is only the negation of a subject.
        excluded_vectors: Those of the subjects to avoid, in the rescorer's space.
        exact_vector: For an exact search, the unit vector as it was given.
        record_id: The stored record that is the query. It is left out of the hits.
        tag_profile: Only if the query is made of examples: their tags.
        subject_count: How many such queries are answered together. They divide the candidates among them.
    """

    code: Array
    activations: Array
    projected_vector: Array
    record_code: Array | None = None
    terms: list[str] = field(default_factory=list)
    lexical: LexicalQuery = NO_CLAUSES
    perceptual_hash: int = 0
    text_vector: Array | None = None
    text_std: float = 0
    text_offset: float = 0
    excluded_vectors: tuple[Array, ...] = ()
    exact_vector: Array | None = None
    record_id: str | None = None
    tag_profile: TagProfile | None = None
    subject_count: int = 1

    @cached_property
    def has_vector(self) -> bool:
        return bool(np.count_nonzero(self.projected_vector))

    @property
    def is_out_of_distribution(self) -> bool:
        return self.record_code is not None

    @property
    def is_blank(self) -> bool:
        return not (self.has_vector or self.activations.any())

    def require_content(self) -> EncodedQuery:
        """Return the query, or raise InputError if there is nothing to search by."""
        if self.lexical or self.text_vector is not None or not self.is_blank:
            return self
        if self.record_id is not None:
            raise InputError(f"{self.record_id[:80]!r} has no photo or learned tag, so it has no neighbours.")
        raise InputError(f"The query {EMPTY_QUERY_REASON}.")

    def with_activations(self, activations: Array) -> EncodedQuery:
        return replace(self, activations=activations, code=np.packbits(activations > 0))

    def with_text_vector(self, distribution: VectorDistribution, text_vector: Array) -> EncodedQuery:
        """Set the text's vector, and the code of the records that it and any visual vector score highest."""
        text_std = distribution.get_score_std(text_vector)
        direction = text_vector / text_std
        if self.has_vector:
            direction = direction + self.projected_vector / distribution.get_score_std(self.projected_vector)
        for vector in self.excluded_vectors:
            direction = direction - EXCLUSION_WEIGHT * vector / distribution.get_score_std(vector)
        code = distribution.find_best_codes(direction[None])[0]
        return replace(self, code=code, text_vector=text_vector, text_std=self.text_std or text_std)

    def with_exclusion(self, distribution: VectorDistribution, excluded_vector: Array) -> EncodedQuery:
        """Add a subject to avoid. Without a text, the records that are least like it score highest."""
        if self.text_vector is None:
            offset = WEAK_TEXT_COSINE + distribution.get_score_mean(excluded_vector)
            return replace(self, text_offset=offset).with_text_vector(distribution, -excluded_vector)
        query = replace(self, excluded_vectors=(*self.excluded_vectors, excluded_vector))
        return query.with_text_vector(distribution, self.text_vector)


def encode_query(
    live: Generation,
    reader: QueryReader,
    query: QueryInput,
    *,
    exact: bool = False,
    excluded_vectors: Sequence[Array] = (),
) -> EncodedQuery:
    """Encode one query for the generation `live`.

    Raises:
        InputError: If the encoder can't read the query, or an `exact` one isn't exactly one vector.
        NotFoundError: If `query.id` isn't stored.
    """
    encoder, lexical = live.encoder, LexicalQuery.parse(query.parse_tag_list(), query.text)
    text_vector = reader.embed_text(query.text) if query.text and encoder.distribution else None
    views, perceptual_hash = reader.read_query(query, lexical.tag_variants if text_vector is None else ())
    if exact and query.text:
        if text_vector is None or query.id is not None or get_nonzero_mask(views[require_stored_view(live)])[0]:
            raise InputError("An exact search compares one vector: a photo's, or a text's if a model reads that.")
        views[require_stored_view(live)], text_vector = text_vector[None], None
    if query.id is None:
        (encoded,) = encode_queries(live, views, [[]], [perceptual_hash], exact=exact)
    else:
        (encoded,) = encode_stored_records(live, [query.id], exact=exact)
        if (tag_activations := encoder.compute_query_codes(_restrict_to_scope(live, views)).activations).any():
            encoded = encoded.with_activations(
                l2_normalize(encoded.activations[None])[0] + l2_normalize(tag_activations)[0]
            )
    if lexical and not exact:
        encoded = replace(encoded, terms=lexical.terms, lexical=lexical)
    if text_vector is not None and encoder.rescorer and encoder.distribution:
        encoded = encoded.with_text_vector(encoder.distribution, encoder.rescorer.project(text_vector))
    for vector in excluded_vectors:
        assert encoder.distribution
        encoded = encoded.with_exclusion(encoder.distribution, vector)
    return encoded


def encode_queries(
    live: Generation, views: Views, terms: list[list[str]], perceptual_hashes: list[int], *, exact: bool
) -> list[EncodedQuery]:
    """Encode a batch of queries. `terms` and `perceptual_hashes` have an item for each row of `views`."""
    encoder = live.encoder
    if not exact:
        queries = _split_rows(encoder.compute_query_codes(_restrict_to_scope(live, views)))
        return [
            replace(query, terms=tags, lexical=LexicalQuery.parse(tags), perceptual_hash=perceptual_hash)
            if tags or perceptual_hash
            else query
            for query, tags, perceptual_hash in zip(queries, terms, perceptual_hashes, strict=True)
        ]
    vectors = views[view := require_stored_view(live)]
    if not get_nonzero_mask(vectors).all():
        raise InputError(f"The query {MISSING_VECTOR_REASON}.")
    queries = _split_rows(encoder.compute_query_codes(encoder.featurizer.build_visual_views(view, vectors)))
    return [replace(query, exact_vector=vector) for query, vector in zip(queries, l2_normalize(vectors), strict=True)]


def encode_stored_records(live: Generation, ids: Sequence[str], *, exact: bool = False) -> list[EncodedQuery]:
    """Return the records with these `ids` as queries, or raise NotFoundError."""
    if not ids:
        return []
    rows, queries = fetch_stored_rows(live, ids, "code", "known", "tags", "version"), []
    if exact:
        require_stored_view(live)
    exact_vectors = fetch_unit_vectors(live, rows) if exact else [None] * len(ids)
    records = rows.table.select(["id", "terms", "outline", "known"]).to_pylist()
    for query, row, vector in zip(
        _split_rows(live.encoder.decode_as_queries(rows)), records, exact_vectors, strict=True
    ):
        if vector is not None and not vector.any():
            raise InputError(f"The record {row['id'][:80]!r} {MISSING_VECTOR_REASON}.")
        query = replace(
            query, terms=row["terms"], perceptual_hash=row["outline"], record_id=row["id"], exact_vector=vector
        )
        is_blank = row["known"] == COVERAGE_NONE
        queries.append(query.with_activations(np.zeros_like(query.activations)) if is_blank else query)
    return queries


def _restrict_to_scope(live: Generation, views: Views) -> Views:
    """Remove the tags that only other owners have, or a search would reveal that the encoder knows them."""
    if not (live.scope and "tags" in views and views["tags"].nnz):
        return views
    terms = [live.encoder.featurizer.vocabulary.terms[column] for column in views["tags"].indices]
    existing_terms, tags = live.row_reader.find_existing_terms(terms), views["tags"].copy()
    tags.data *= [term in existing_terms for term in terms]
    tags.eliminate_zeros()
    return views | {"tags": tags}


def _split_rows(batch: QueryCodes) -> list[EncodedQuery]:
    pairs = zip(batch.record_codes, batch.out_of_distribution_mask.tolist(), strict=True)
    record_codes = [code if is_out_of_distribution else None for code, is_out_of_distribution in pairs]
    return list(map(EncodedQuery, batch.codes, batch.activations, batch.projected_vectors, record_codes, strict=True))
