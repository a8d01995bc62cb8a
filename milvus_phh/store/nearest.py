"""Hamming searches of one generation under a Milvus expression, with any of its indexes."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from milvus_phh.records.batch import COVERAGE_NONE
from milvus_phh.store import row_codec
from milvus_phh.store.errors import ReplyTooLargeError
from milvus_phh.store.generation import Generation
from milvus_phh.store.hamming_index import (
    FILTER_EFFORT,
    GRAPH_SCAN_RANGES,
    MAX_GRAPH_TIES,
    MAX_LISTS,
    HammingIndex,
    SearchParameters,
)
from milvus_phh.store.keys import KEY, split_key_space
from milvus_phh.store.search_result import SearchResult

MAX_LIMIT, ROWS_PER_SEARCH = 16_384, 8192
MIN_ROWS_PER_CANDIDATE = 20
"""In a smaller collection, a search is likely to reach the distance of the blank code."""


@dataclass(frozen=True)
class NearestSearch:
    generation: Generation
    condition: str
    includes_blank: bool
    """Whether blank records may be returned. They have no meaningful code."""

    def get_search_parameters(self, limit: int, effort: float) -> SearchParameters:
        """Return how much of the index to read for `limit` rows. An `effort` of 1 suits a search by a vector."""
        generation, hamming_index = self.generation, self._index
        if not hamming_index.list_count:  # a server may have indexed even a table that was meant to be scanned
            return SearchParameters()
        effort *= FILTER_EFFORT if self.condition else 1
        parameters = hamming_index.get_search_parameters(
            generation.estimate_size(), generation.spec.code_bytes, limit, effort
        )
        if self.condition:  # the few rows that pass may be in any list
            return parameters._replace(probe_count=MAX_LISTS)
        # A server that indexes automatically chooses `nlist` itself. The same fraction of its lists is read.
        list_ratio = (generation.index_description.list_count or MAX_LISTS) / hamming_index.list_count
        return parameters._replace(
            probe_count=generation.probe_count or min(math.ceil(parameters.probe_count * list_ratio), MAX_LISTS)
        )

    def search(self, codes: NDArray[np.uint8], limit: int, columns: Sequence[str], effort: float) -> list[SearchResult]:
        """Return the `limit` nearest rows for each code. Milvus chooses arbitrarily among those that tie for last."""
        results = self._search_nonblank(codes, limit, columns, self.get_search_parameters(limit, effort))
        if not self._index.prefers_graph:
            return results
        return [
            self._scan(code, limit, columns, self._nonblank_condition) if self._is_trapped(result, limit) else result
            for code, result in zip(codes, results, strict=True)
        ]

    def search_ties(
        self, code: NDArray[np.uint8], distance: int, count: int, limit: int, columns: Sequence[str]
    ) -> SearchResult:
        """Return the `count` rows with the lowest keys among those at `distance` from `code`.

        A search for `limit` rows was cut among them. While more rows tie than a reply holds, the highest of the
        best `count` keys so far bounds the next request.
        """
        condition, max_limit = self._nonblank_condition, min(limit + 2 * count, MAX_LIMIT)
        limit = min(4 * limit, max_limit)  # usually few rows tie
        while True:
            result = self._scan(code, limit, columns, condition)
            ties = result.take_ties(distance, count)
            if len(result) < limit or result.distances.max() > distance or (limit == max_limit and len(ties) < count):
                return ties
            if len(ties) == count:
                condition = _join(self._nonblank_condition, f'{KEY} < "{ties.keys[-1]}~"')
            limit = max_limit

    @cached_property
    def _index(self) -> HammingIndex:
        return self.generation.spec.hamming_index

    @property
    def _nonblank_condition(self) -> str:
        return self.condition if self.includes_blank else _join(self.condition, f"known > {COVERAGE_NONE}")

    def _has_many_more_rows(self, limit: int) -> bool:
        return not self.condition and self.generation.estimate_size() > MIN_ROWS_PER_CANDIDATE * limit

    def _search_nonblank(
        self, codes: NDArray[np.uint8], limit: int, columns: Sequence[str], parameters: SearchParameters
    ) -> list[SearchResult]:
        if self._has_many_more_rows(limit):
            # Any filter costs a pass over the rows. Blank ones share a code, which so short a list seldom reaches.
            results = list(self._request(codes, limit, columns, parameters, ""))
            blank_distances = np.bitwise_count(codes ^ self.generation.encoder.blank_code).sum(axis=1).tolist()
            pairs = zip(results, blank_distances, strict=True)
            if not any(distance in result.distances.tolist() for result, distance in pairs):
                return results
        return list(self._request(codes, limit, columns, parameters, self._nonblank_condition))

    def _is_trapped(self, result: SearchResult, limit: int) -> bool:
        """Whether a graph search ended among equal codes. Many of those link only to each other, or are unreachable."""
        distances = result.distances[: 2 * MAX_GRAPH_TIES].tolist()
        has_many_ties = any(map(operator.eq, distances, distances[MAX_GRAPH_TIES:], strict=False))
        return has_many_ties or (len(result) < limit and self._has_many_more_rows(limit))

    def _scan(self, code: NDArray[np.uint8], limit: int, columns: Sequence[str], condition: str) -> SearchResult:
        """Return the `limit` nearest rows exactly, whatever the index."""
        ranges = (
            [keys.condition for keys in split_key_space(GRAPH_SCAN_RANGES, 1)] if self._index.prefers_graph else [""]
        )
        requests = (
            self._request(code[None], limit, columns, SearchParameters(), _join(condition, keys)) for keys in ranges
        )
        rows = SearchResult.concatenate(list(chain.from_iterable(requests)))
        return rows.take(np.argsort(rows.distances, kind="stable")[:limit])

    def _request(
        self, codes: NDArray[np.uint8], limit: int, columns: Sequence[str], parameters: SearchParameters, condition: str
    ) -> Iterator[SearchResult]:
        """A reply that is too large is requested again for fewer codes."""
        table, fields = self.generation.table, row_codec.get_scalar_fields(columns)
        start, step = 0, max(ROWS_PER_SEARCH // limit, 1)
        while len(chunk := codes[start : start + step]):
            try:
                reply = table.search(chunk, limit, condition, fields, parameters)
            except ReplyTooLargeError:
                if len(chunk) == 1:
                    raise
                step = len(chunk) // 2
                continue
            yield from SearchResult.split_reply(reply, self.generation.spec)
            start += len(chunk)


def _join(*conditions: str) -> str:
    return " and ".join(filter(None, conditions))
