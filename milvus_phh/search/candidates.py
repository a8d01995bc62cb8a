"""Retrieval of each tier's candidates. They depend neither on the page requested nor on how Milvus breaks ties."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from milvus_phh.matrices import Array
from milvus_phh.records.conditions import And
from milvus_phh.search.lexical import RARE_MATCH_COUNT, LexicalQuery
from milvus_phh.search.plan import Plan, Tier
from milvus_phh.store import Searcher, SearchParameters, SearchResult

MIN_TIED_CANDIDATES = 1024
"""Of more rows than this at one distance, a tier may take only those with the lowest keys."""
MAX_CONJUNCTION_CLAUSES = 4


@dataclass(frozen=True)
class CandidateSet:
    rows: SearchResult
    tiers: Array
    """For each row, the index of the first tier that may rank it."""
    is_complete: bool = False
    """The first tier holds every row that passed the filter."""

    @classmethod
    def merge(cls, sets: Sequence[CandidateSet]) -> CandidateSet:
        """Keep each record once, in its earliest tier. The order is by key, so that sums don't depend on the page."""
        rows = SearchResult.concatenate([candidates.rows for candidates in sets])
        tiers = np.concatenate([candidates.tiers for candidates in sets])
        earliest = {rows.keys[index]: index for index in np.argsort(-tiers, kind="stable").tolist()}
        indices = [earliest[key] for key in sorted(earliest)]
        return cls(rows.take(indices), tiers[indices], all(candidates.is_complete for candidates in sets))

    @property
    def first_tier_mask(self) -> Array:
        """The rows that every page retrieves. Only they may affect the scores of other rows."""
        return np.asarray(self.tiers == 0)

    def take(self, mask: Array) -> CandidateSet:
        return CandidateSet(self.rows.take(mask), self.tiers[mask])

    def with_distances(self, query_code: Array, row_codes: Array) -> CandidateSet:
        distances = np.bitwise_count(row_codes ^ query_code).sum(axis=1, dtype=np.int64)
        return CandidateSet(replace(self.rows, distances=distances), self.tiers)


@dataclass(frozen=True)
class CandidateRetriever:
    searcher: Searcher
    plan: Plan
    rank_count: int
    """The page's offset plus its size."""

    def retrieve_nearest(self, codes: Array) -> list[CandidateSet]:
        """Return the candidates for each of the uint8 (queries, bytes) `codes`."""
        tiers, sets = self.plan.get_tiers(self.rank_count), [list[CandidateSet]() for _ in codes]
        for _, group in groupby(range(len(tiers)), lambda index: self._get_search_parameters(tiers[index])):
            indices = list(group)
            limit = tiers[indices[-1]].candidate_count
            results = self.searcher.search(codes, limit, self.plan.columns, self._get_effort(tiers[indices[-1]]))
            for code, result, query_sets in zip(codes, results, sets, strict=True):
                for index in indices:
                    rows = self._select_tier(code, result, tiers[index], limit)
                    is_complete = len(result) < tiers[0].candidate_count
                    query_sets.append(CandidateSet(rows, np.full(len(rows), index), is_complete))
        return [CandidateSet.merge(query_sets) if len(tiers) > 1 else query_sets[0] for query_sets in sets]

    def retrieve_matches(self, code: Array, lexical: LexicalQuery) -> CandidateSet:
        """Return the rows nearest to `code` that match any clause, each rare clause, and the common ones together."""
        clauses = np.argsort(lexical.weights, kind="stable")[::-1].tolist()
        requested, candidates = clauses, CandidateSet.merge([self.retrieve_matching(code, lexical, [clauses])])
        if (is_complete := candidates.is_complete) or len(clauses) == 1:
            return candidates
        # The rows of common clauses may have crowded out those of rare ones.
        rare = _find_rare_clauses(candidates, lexical, clauses)
        while rare and rare != requested and not is_complete:
            requested, matches = rare, self.retrieve_matching(code, lexical, [rare])
            is_complete, candidates = matches.is_complete, CandidateSet.merge([candidates, matches])
            rare = _find_rare_clauses(candidates, lexical, rare)
        if len(common := [clause for clause in clauses if clause not in rare]) > 1:
            conjunction = [[clause] for clause in common[:MAX_CONJUNCTION_CLAUSES]]
            candidates = CandidateSet.merge([candidates, self.retrieve_matching(code, lexical, conjunction)])
        return candidates

    def retrieve_matching(self, code: Array, lexical: LexicalQuery, groups: Sequence[Sequence[int]]) -> CandidateSet:
        """Return the rows nearest to `code` that match at least one clause from each of `groups`."""
        record_filter = replace(self.searcher.record_filter, matching=And(tuple(map(lexical.build_condition, groups))))
        retriever = replace(self, searcher=replace(self.searcher, record_filter=record_filter))
        return retriever.retrieve_nearest(code[None])[0]

    def _get_search_parameters(self, tier: Tier) -> SearchParameters:
        """Tiers with equal parameters share a request. Those of an approximate index differ."""
        return self.searcher.get_search_parameters(tier.candidate_count, self._get_effort(tier))

    def _get_effort(self, tier: Tier) -> float:
        return self.plan.effort * tier.candidate_count / self.plan.candidate_count

    def _select_tier(self, code: Array, result: SearchResult, tier: Tier, limit: int) -> SearchResult:
        """Milvus returns an arbitrary part of the rows at the last distance. They are dropped, or else completed."""
        if len(result) < tier.candidate_count:
            return result
        last_distance = int(result.distances[tier.candidate_count - 1])
        nearer = result.take(slice(result.distances.searchsorted(last_distance)))
        if len(nearer) > tier.end_rank:  # one more, as a stored query's own record doesn't count
            return nearer
        tie_count = max(tier.candidate_count - len(nearer), MIN_TIED_CANDIDATES)
        if len(result) < limit or result.distances[-1] > last_distance:
            ties = result.take_ties(last_distance, tie_count)
        else:
            ties = self.searcher.search_ties(code, last_distance, tie_count, limit, self.plan.columns)
        return SearchResult.concatenate([nearer, ties])


def _find_rare_clauses(candidates: CandidateSet, lexical: LexicalQuery, clauses: list[int]) -> list[int]:
    counts = lexical.match(candidates.rows, candidates.first_tier_mask).count_matches()
    return [clause for clause in clauses if counts[clause] < RARE_MATCH_COUNT]
