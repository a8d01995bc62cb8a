"""From encoded queries to hits: plan, retrieve candidates, score them, rank a page, and read its records."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, batched, islice, repeat
from typing import NamedTuple

import numpy as np

from milvus_phh.matrices import Array
from milvus_phh.search.candidates import CandidateRetriever, CandidateSet
from milvus_phh.search.exact import compute_exact_cosines
from milvus_phh.search.hits import Hit
from milvus_phh.search.plan import MIN_TIER_RANKS, Plan, create_plan
from milvus_phh.search.query import MAX_K, SearchOptions
from milvus_phh.search.query_encoding import EncodedQuery
from milvus_phh.search.relevance_feedback import apply_relevance_feedback
from milvus_phh.search.scoring import get_weak_threshold, score_candidates
from milvus_phh.store import NO_FILTER, Generation, RecordFilter, Searcher, SearchResult
from milvus_phh.threads import map_batches

MAX_RETRIES = 2
MAX_CHUNK_QUERIES, MIN_CHUNK_QUERIES, CHUNK_ROWS = 64, 24, 4096
MIN_DISTANCE_MARGIN = 0.9
"""In standard deviations of a Hamming distance: how far the best candidates must be, on average, from the last."""
MAX_DRIFTED_DISTANCE = 0.35
"""As a fraction of the bits: how far a record may be from an out-of-distribution query to count as drifted with it."""


class _Page(NamedTuple):
    rows: SearchResult
    scores: list[float]
    is_stale: bool
    """In an exact search, a record was replaced before its vector was read."""
    lacks_vectors: bool
    """An exact search has too few candidates with a vector to fill the page."""


@dataclass(frozen=True)
class Ranker:
    """Answers queries with the same `options` from the generation `live`."""

    live: Generation
    options: SearchOptions
    record_filter: RecordFilter = NO_FILTER
    """It is used in place of the filters in `options`."""

    @cached_property
    def searcher(self) -> Searcher:
        return Searcher(self.live, self.record_filter)

    def get_batch_key(self) -> Hashable:
        """Return a value that is equal for two rankers only if either can answer the other's queries."""
        options = self.options
        limits = options.k, options.offset, options.radius, options.min_score, options.candidate_count
        # As text, since True == 1, and a filter tells them apart.
        filters = repr((self.live.scope, self.record_filter))
        return self.live.spec.codes, filters, options.rerank, options.exact, options.reorders_hits, limits

    def search(self, queries: Sequence[EncodedQuery]) -> list[list[Hit]]:
        """Return each query's hits. A large batch is split, so that one chunk is scored while Milvus reads another."""
        encoder, row_count = self.live.encoder, self.live.estimate_size()
        indices_by_plan = defaultdict[Plan, list[int]](list)
        for index, query in enumerate(queries):
            indices_by_plan[create_plan(encoder, query, self.options, row_count)].append(index)
        chunks = [
            (plan, chunk)
            for plan, indices in indices_by_plan.items()
            for chunk in batched(indices, self._get_chunk_size(plan, len(indices)), strict=False)
        ]

        def search_chunk(chunk: tuple[Plan, Sequence[int]]) -> dict[int, list[Hit]]:
            plan, indices = chunk
            return dict(zip(indices, self._search_chunk(plan, [queries[index] for index in indices]), strict=True))

        hits = {index: hits for results in map_batches(search_chunk, chunks) for index, hits in results.items()}
        return [hits[index] for index in range(len(queries))]

    @cached_property
    def _rank_count(self) -> int:
        return self.options.offset + self.options.k

    def _get_chunk_size(self, plan: Plan, query_count: int) -> int:
        limit = min(MAX_CHUNK_QUERIES, max(CHUNK_ROWS // plan.get_tiers(self._rank_count)[-1].candidate_count, 1))
        return min(max(-(-query_count // 2), MIN_CHUNK_QUERIES), limit)

    def _search_chunk(self, plan: Plan, queries: list[EncodedQuery], retries: int = MAX_RETRIES) -> list[list[Hit]]:
        """A query is repeated if, between two requests, a hit was deleted, left the selection or lost its vector."""
        pages, results = self._rank_pages(plan, queries), []
        all_records = iter(self.searcher.fetch_records([page.rows for page in pages]))
        for query, page in zip(queries, pages, strict=True):
            records = list(islice(all_records, len(page.scores)))
            if retries and (page.is_stale or None in records):
                results += self._search_chunk(plan, [query], retries - 1)
                continue
            threshold = get_weak_threshold(self.live.encoder, plan.query_type, query)
            results.append(
                [
                    Hit(
                        record.id,
                        distance,
                        record.tags,
                        record.metadata,
                        record.file,
                        record.title,
                        score,
                        score < threshold,
                    )
                    for record, distance, score in zip(records, page.rows.distances.tolist(), page.scores, strict=True)
                    if record
                ]
            )
        return results

    def _rank_pages(self, plan: Plan, queries: list[EncodedQuery]) -> list[_Page]:
        """A query whose candidates prove too few is ranked again, with a larger plan."""
        pages, indices_by_plan = dict[int, _Page](), defaultdict[Plan, list[int]](list)
        blocks = plan.get_blocks(self._rank_count)
        _, last_rank = blocks[-1]
        for index, (query, candidates) in enumerate(self._retrieve_candidates(plan, queries)):
            scores = score_candidates(self.live.encoder, plan.query_type, query, candidates)
            if plan.remaining_expansions and self._needs_more_candidates(candidates, scores):
                indices_by_plan[plan.expand()].append(index)
                continue
            pages[index] = page = self._rank_page(blocks, query, candidates, scores)
            if page.lacks_vectors and not candidates.is_complete and last_rank < MAX_K:
                indices_by_plan[replace(plan, min_rank_count=last_rank + 1)].append(index)
        for larger_plan, indices in indices_by_plan.items():
            pages |= zip(indices, self._rank_pages(larger_plan, [queries[index] for index in indices]), strict=True)
        return [pages[index] for index in range(len(queries))]

    def _retrieve_candidates(self, plan: Plan, queries: list[EncodedQuery]) -> list[tuple[EncodedQuery, CandidateSet]]:
        """Return each query, as relevance feedback has changed it, with its candidates."""
        retriever = CandidateRetriever(self.searcher, plan, self._rank_count)
        queries, sets = list(queries), [list[CandidateSet]() for _ in queries]
        for index, query in enumerate(queries):
            if query.lexical:
                queries[index], sets[index] = self._retrieve_lexical(retriever, query)
            if query.record_code is not None and self.options.rerank:
                sets[index].append(self._retrieve_drifted(retriever, queries[index].code, query.record_code))
        coded = [
            index
            for index, query in enumerate(queries)
            if query.text_vector is not None or query.tag_profile or not query.is_blank
        ]
        if coded:
            nearest = retriever.retrieve_nearest(np.stack([queries[index].code for index in coded]))
            for index, candidates in zip(coded, nearest, strict=True):
                sets[index].append(candidates)
        merged = [parts[0] if len(parts) == 1 else CandidateSet.merge(parts) for parts in sets]
        return list(zip(queries, merged, strict=True))

    def _retrieve_lexical(
        self, retriever: CandidateRetriever, query: EncodedQuery
    ) -> tuple[EncodedQuery, list[CandidateSet]]:
        if not self.options.rerank:  # only a query without a code is answered by its matches
            if not query.is_blank or query.text_vector is not None:
                return query, []
            return query, [retriever.retrieve_matching(query.code, query.lexical, [range(len(query.lexical.weights))])]
        matches = retriever.retrieve_matches(query.code, query.lexical)
        if query.text_vector is None and not query.is_blank:
            return query, [matches]
        codes = self.searcher.fetch_codes(matches.rows)
        query = apply_relevance_feedback(self.live.encoder, query, matches, codes)
        return query, [matches.with_distances(query.code, codes)]

    def _retrieve_drifted(self, retriever: CandidateRetriever, code: Array, record_code: Array) -> CandidateSet:
        """Find the records that are out of distribution like the query, which `code` doesn't lead to."""
        (candidates,) = retriever.retrieve_nearest(record_code[None])
        candidates = candidates.take(candidates.rows.distances < MAX_DRIFTED_DISTANCE * self.live.encoder.bits)
        return candidates.with_distances(code, self.searcher.fetch_codes(candidates.rows))

    def _needs_more_candidates(self, candidates: CandidateSet, scores: Array) -> bool:
        """Whether the best rows are so near the last distance that better ones are likely to lie beyond it."""
        if candidates.is_complete:
            return False
        mask = candidates.first_tier_mask
        distances = candidates.rows.distances[mask]
        distances = distances[np.lexsort((-distances, scores[mask]))].tolist()
        last_distance, best_distance = max(distances, default=0), sum(distances[-MIN_TIER_RANKS:]) / MIN_TIER_RANKS
        deviation = (last_distance * (1 - last_distance / self.live.encoder.bits)) ** 0.5
        return bool(last_distance - best_distance < MIN_DISTANCE_MARGIN * deviation)

    def _rank_page(
        self, blocks: list[tuple[int, int]], query: EncodedQuery, candidates: CandidateSet, scores: Array
    ) -> _Page:
        options, rows, exact_vector = self.options, candidates.rows, query.exact_vector
        unranked_mask = rows.distances <= (np.inf if options.radius is None else options.radius)
        if query.record_id is not None:
            unranked_mask &= np.array(rows.keys, str) != self.searcher.get_keys([query.record_id])[0]
        ranked, is_stale = list[tuple[int, float]](), False
        for tier_index, end_rank in blocks:
            if len(ranked) >= self._rank_count:
                break
            (indices,) = (unranked_mask & (candidates.tiers <= tier_index)).nonzero()
            block_scores = scores[indices]
            if exact_vector is not None:
                count = end_rank - len(ranked)
                cosines, is_missing = compute_exact_cosines(
                    self.live, exact_vector, rows.take(indices), block_scores, count
                )
                indices, block_scores = indices[~np.isnan(cosines)], cosines[~np.isnan(cosines)]
                is_stale |= is_missing
            best = self._sort_best(rows, indices, block_scores, min(end_rank, self._rank_count) - len(ranked))
            unranked_mask[[index for index, _ in best]] = False
            ranked += best
        lacks_vectors = exact_vector is not None and len(ranked) < self._rank_count and options.radius is None
        if exact_vector is None:  # a later tier may find a row that an earlier one missed; its score is capped
            ranked = list(accumulate(ranked, lambda previous, current: (current[0], min(previous[1], current[1]))))
        page = [pair for pair in ranked[options.offset :] if options.min_score is None or pair[1] >= options.min_score]
        return _Page(rows.take([index for index, _ in page]), [score for _, score in page], is_stale, lacks_vectors)

    def _sort_best(self, rows: SearchResult, indices: Array, scores: Array, count: int) -> list[tuple[int, float]]:
        """Return the best `count` of `indices`, each with its score: by score, then by distance, then by id."""
        if len(indices) > count:
            mask = scores >= scores[scores.argpartition(-count)[-count]]
            indices, scores = indices[mask], scores[mask]
        sort_keys = list(zip((-scores).tolist(), rows.distances[indices].tolist(), strict=True))
        has_ties = len(set(sort_keys)) < len(sort_keys)
        ids = self.searcher.fetch_ids(rows.take(indices)) if has_ties else repeat("", len(indices))
        best = sorted(zip(sort_keys, ids, indices.tolist(), strict=True))[:count]
        return [(index, round(-negated_score, 6)) for (negated_score, _), _, index in best]
