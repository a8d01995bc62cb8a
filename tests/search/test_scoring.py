"""Plans and scores, without Milvus."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import normalize
from support import make_records

from milvus_phh import train
from milvus_phh.search.candidates import CandidateSet
from milvus_phh.search.lexical import LexicalQuery
from milvus_phh.search.plan import Plan, QueryType, create_plan
from milvus_phh.search.query import MAX_CANDIDATES, MAX_K, SearchOptions
from milvus_phh.search.query_encoding import EncodedQuery
from milvus_phh.search.scoring import PROMOTED_SCORE, score_candidates
from milvus_phh.store import SearchResult

RECORDS = make_records(200)
VECTORS = normalize([record["embedding"] for record in RECORDS]).astype(np.float32)


@pytest.fixture(scope="module")
def encoder():
    return train(RECORDS)


@pytest.fixture(scope="module")
def candidates(encoder):
    codes, indices = encoder.encode(RECORDS), np.arange(len(RECORDS))
    rerank_data = encoder.compute_rerank_data({"embedding": VECTORS}, codes)
    columns = {"tags": [orjson.dumps({"terms": record["tags"]}) for record in RECORDS]}
    columns |= {"code_prefix": codes, "rerank_data": rerank_data}
    return CandidateSet(SearchResult(0 * indices, columns, indices), 0 * indices)


def encode_query(encoder, vector=None, tags=()):
    views = {
        "embedding": np.zeros((1, 24), np.float32) if vector is None else vector[None],
        "tags": encoder.featurizer.vocabulary.build_row(set(tags)),
    }
    batch = encoder.compute_query_codes(views)
    query = EncodedQuery(batch.codes[0], batch.activations[0], batch.projected_vectors[0])
    return replace(query, terms=list(tags), lexical=LexicalQuery.parse(tags))


def test_exact_query_scores_estimated_cosines(encoder, candidates):
    scores = score_candidates(encoder, QueryType.EXACT, encode_query(encoder, VECTORS[0]), candidates)
    np.testing.assert_allclose(scores, VECTORS @ VECTORS[0], atol=0.01)


def test_vector_query_boosts_records_of_same_topic(encoder, candidates):
    scores = score_candidates(encoder, QueryType.VECTOR, encode_query(encoder, VECTORS[0]), candidates)
    cosines, same_topic_mask = VECTORS[1:] @ VECTORS[0], np.arange(1, 200) % 5 == 0
    boosts = (scores[1:] - cosines) / (1 - cosines)
    assert boosts[same_topic_mask].min() > np.median(boosts[~same_topic_mask]) + 0.1


def test_tag_query_promotes_exactly_the_tagged_records(encoder, candidates):
    scores = score_candidates(encoder, QueryType.TAGS, encode_query(encoder, tags=["any1"]), candidates)
    assert (scores > PROMOTED_SCORE).tolist() == ["any1" in record["tags"] for record in RECORDS]


def test_hybrid_query_promotes_ten_tagged_records(encoder, candidates):
    scores = score_candidates(encoder, QueryType.HYBRID, encode_query(encoder, VECTORS[0], ["any1"]), candidates)
    assert ["any1" in RECORDS[index]["tags"] for index in np.flatnonzero(scores > PROMOTED_SCORE)] == [True] * 10


def test_default_candidate_count_follows_size_and_query_type(encoder):
    def get_count(query, row_count, **options):
        return create_plan(encoder, query, SearchOptions(**options), row_count).candidate_count

    query = encode_query(encoder, VECTORS[0])
    assert get_count(query, 1000) < get_count(query, 100_000) < get_count(query, 1_000_000)
    assert get_count(query, 1000) < get_count(encode_query(encoder, VECTORS[0], ["any1"]), 1000)
    assert get_count(query, 1_000_000, candidate_count=77) == 77


@given(st.sampled_from(QueryType), st.integers(20, MAX_CANDIDATES), st.integers(1, MAX_K))
def test_tiers_of_a_page_begin_those_of_any_later_page(query_type, candidate_count, rank_count):
    plan = Plan(query_type, candidate_count, 1, 5, (), 0)
    tiers = plan.get_tiers(rank_count)
    assert tiers == plan.get_tiers(MAX_K)[: len(tiers)]
    assert tiers[-1].end_rank >= rank_count
    assert all(tier.end_rank < tier.candidate_count <= MAX_CANDIDATES for tier in tiers)
    assert all(first.end_rank < second.end_rank for first, second in pairwise(tiers))
