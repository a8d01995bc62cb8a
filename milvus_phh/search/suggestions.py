"""Tags for a photo: the nearest tagged records vote for them, and a model that reads text reorders the best."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from milvus_phh.features.queries import QueryReader
from milvus_phh.matrices import l2_normalize, unpack_signs
from milvus_phh.records.tags import normalize_tag
from milvus_phh.search.candidates import CandidateRetriever, CandidateSet
from milvus_phh.search.plan import CANDIDATES_PER_RANK, COMPACT_CANDIDATES, Plan, QueryType
from milvus_phh.search.query_encoding import EncodedQuery
from milvus_phh.store import Generation, RecordFilter, Searcher

NEIGHBOUR_COUNT = 128
KERNEL_SCALE, RIDGE = 2, 0.7
REORDERED_TAG_COUNT = 12
MODEL_WEIGHT = 0.3
"""What one standard deviation of a tag's cosine with the photo adds to the log of its vote."""
_PLAN = Plan(QueryType.CODE, 2 * COMPACT_CANDIDATES, 1, CANDIDATES_PER_RANK, ("id", "tags", "payload"), 0)


def suggest_tags(
    live: Generation, query: EncodedQuery, reader: QueryReader, count: int, record_filter: RecordFilter
) -> list[str]:
    """Return up to `count` tags that `query` doesn't have, best first, from the records that pass the filter."""
    if query.is_blank:
        return []
    votes, rescorer, distribution = (
        _compute_votes(live, query, record_filter),
        live.encoder.rescorer,
        live.encoder.distribution,
    )

    def score_tag(tag: str) -> float:
        if not (rescorer and distribution and query.has_vector):
            return math.log(votes[tag])
        if (vector := reader.embed_text(normalize_tag(tag))) is None:
            return math.log(votes[tag])
        text_vector = rescorer.project(vector)
        deviation = text_vector @ query.projected_vector - distribution.get_score_mean(text_vector)
        return math.log(votes[tag]) + MODEL_WEIGHT * float(deviation / distribution.get_score_std(text_vector))

    tags = sorted(votes, key=votes.__getitem__, reverse=True)
    return [*sorted(tags[:REORDERED_TAG_COUNT], key=score_tag, reverse=True), *tags[REORDERED_TAG_COUNT:]][:count]


def _compute_votes(live: Generation, query: EncodedQuery, record_filter: RecordFilter) -> dict[str, float]:
    """Vote by kernel ridge regression, which counts a burst of similar photos as one."""
    rescorer, searcher = live.encoder.rescorer, Searcher(live, replace(record_filter, is_tagged=True))
    rows = CandidateSet.merge(CandidateRetriever(searcher, _PLAN, 1).retrieve_nearest(query.code[None])).rows
    rows = rows.take([index for index, record_id in enumerate(rows.get_values("id")) if record_id != query.record_id])
    if rescorer and query.has_vector:
        vectors, query_vector = rescorer.decode(rows.code_prefixes, rows.rerank_data), query.projected_vector
        mean_cosine = rescorer.mean_cosine
    else:
        vectors, query_vector, mean_cosine = (
            l2_normalize(unpack_signs(searcher.fetch_codes(rows))),
            l2_normalize(unpack_signs(query.code[None]))[0],
            0,
        )
    neighbours = np.argsort(-(vectors @ query_vector), kind="stable")[:NEIGHBOUR_COUNT]
    scale, vectors = KERNEL_SCALE / max(1 - mean_cosine, 0.01), vectors[neighbours]
    kernel, similarities = (np.exp(scale * np.minimum(vectors @ other - 1.0, 0)) for other in (vectors.T, query_vector))
    weights = np.linalg.solve(kernel + RIDGE * np.eye(len(neighbours)), similarities)

    votes, spellings = defaultdict[str, float](float), dict[str, str]()
    for tags, weight in zip(rows.take(neighbours).get_tags(), weights.tolist(), strict=True):
        for tag in tags:
            votes[term := normalize_tag(tag)] += weight
            spellings.setdefault(term, tag)
    return {spellings[term]: vote for term, vote in votes.items() if vote > 0 and term not in query.terms}
