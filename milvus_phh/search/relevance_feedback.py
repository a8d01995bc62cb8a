"""Moves a query toward the records that match its words.

Nothing is stored, so a tag counts from the moment that it is written, and only records that the query may see count.
"""

from dataclasses import replace

import numpy as np

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.features.queries import QueryReader
from milvus_phh.matrices import Array, get_nonzero_mask, unpack_signs
from milvus_phh.records.words import split_words
from milvus_phh.search.candidates import CandidateSet
from milvus_phh.search.lexical import build_phrase_condition
from milvus_phh.search.query_encoding import EncodedQuery
from milvus_phh.search.scoring import WEIGHTS
from milvus_phh.store import Generation, RecordFilter

EXCLUDED_SAMPLE_ROWS = 256


def apply_relevance_feedback(
    encoder: Encoder, query: EncodedQuery, candidates: CandidateSet, codes: Array
) -> EncodedQuery:
    """Return `query` with a new code.

    A text's vector moves along Fisher's direction toward the records that have each of its tags. A query without
    one takes the weighted majority of the matching records' bits.

    Args:
        encoder: The live encoder.
        query: A query with lexical clauses.
        candidates: The records that match them.
        codes: Their whole codes, as uint8 (rows, bytes).
    """
    first_tier_mask, rows = candidates.first_tier_mask, candidates.rows
    matches = query.lexical.match(rows, first_tier_mask)
    if query.text_vector is None or not (encoder.rescorer and encoder.distribution):
        weights = matches.compute_coverage() ** 3 * get_nonzero_mask(codes) * first_tier_mask
        return query.with_activations(weights[weights > 0] @ unpack_signs(codes[weights > 0])[:, : encoder.bits])
    text_vector = query.text_vector
    for tag_mask, tag_weight in matches.iterate_tags():
        mask = tag_mask & first_tier_mask
        direction = _compute_feedback_direction(encoder, codes[mask], rows.rerank_data[mask])
        text_vector = text_vector + query.text_std * tag_weight * direction
    return query.with_text_vector(encoder.distribution, text_vector)


def encode_excluded_subject(
    live: Generation, reader: QueryReader, subject: str, record_filter: RecordFilter
) -> Array | None:
    """Return the subject's vector, moved toward the records that have it as a tag; None if no model reads text."""
    encoder = live.encoder
    if not (encoder.rescorer and encoder.distribution) or (vector := reader.embed_text(subject)) is None:
        return None
    vector, matching = encoder.rescorer.project(vector), build_phrase_condition(split_words(subject))
    if not len(rows := live.sample_rows(replace(record_filter, matching=matching), ["payload"], EXCLUDED_SAMPLE_ROWS)):
        return vector
    direction = _compute_feedback_direction(encoder, rows.to_byte_matrix("code"), rows.to_byte_matrix("payload"))
    return np.asarray(vector + encoder.distribution.get_score_std(vector) * direction)


def _compute_feedback_direction(encoder: Encoder, codes: Array, rerank_data: Array) -> Array:
    """Return Fisher's direction toward these records, in standard deviations. It is shorter if they are few."""
    assert encoder.rescorer and encoder.distribution
    vectors = encoder.rescorer.decode(codes, rerank_data)
    if not (count := int(get_nonzero_mask(vectors).sum())):
        return np.zeros(vectors.shape[1], np.float32)
    confidence = count / (count + WEIGHTS.feedback_prior_count)
    return WEIGHTS.feedback * confidence * encoder.distribution.compute_fisher_direction(vectors.sum(axis=0) / count)
