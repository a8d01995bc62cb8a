"""Which index a server's table of codes gets, and how much of it a search reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MIN_INDEXED_BYTES = 4_000_000
"""A scan of fewer bytes of codes costs less than the request itself."""
COMPACT_CODE_BYTES = 64
"""Milvus scans codes of up to this length ten times as fast as longer ones, and they need too many candidates to
gain from a graph."""

MIN_LISTS, MAX_TRAINED_LISTS = 64, 256
MAX_LISTS = 1024
"""What a server that chooses the index itself uses."""
PROBES, LARGE_TABLE_PROBES, LARGE_ROW_COUNT = 40, 24, 400_000
"""In a large table, neighbours are nearer, and so in fewer lists."""

GRAPH_DEGREE, GRAPH_BUILD_BREADTH = 16, 64
MIN_BREADTH = 132
"""HNSW's `ef` at an effort of 1, unless more rows than that are to be returned."""
FILTER_EFFORT, MAX_GRAPH_EFFORT = 16, 64
MAX_GRAPH_TIES = 2 * GRAPH_DEGREE
"""This many equal codes fill each other's lists of links."""
GRAPH_SCAN_RANGES = 20
"""Milvus scans a segment, in place of its graph, if a filter passes under 7% of its rows: one such range of keys."""

EFFORT_EXPONENT = 0.6


class SearchParameters(NamedTuple):
    """`nprobe` and `ef`. A request has both, since a server may have built another index than the one requested."""

    probe_count: int = MAX_LISTS
    breadth: int = 0


@dataclass(frozen=True)
class HammingIndex:
    """The index that was requested for a table.

    Attributes:
        list_count: BIN_IVF_FLAT's `nlist`; 0 for BIN_FLAT.
        prefers_graph: HNSW was requested first. Milvus 2.5.0 to 2.6.2 refuse it, and then get BIN_IVF_FLAT.
    """

    list_count: int = 0
    prefers_graph: bool = False

    @classmethod
    def choose(cls, row_count: int, code_bytes: int, index_type: str | None) -> HammingIndex:
        """Return the index for `row_count` codes. If the setting `index_type` is None, their size decides."""
        if index_type == "BIN_FLAT" or (not index_type and row_count * code_bytes < MIN_INDEXED_BYTES):
            return cls()
        # Each segment has its own lists, and more would take much longer to train.
        list_count = min(max(int(2 ** round(math.log2(max(row_count, 1) ** 0.5))), MIN_LISTS), MAX_TRAINED_LISTS)
        return cls(list_count, index_type == "HNSW" or (not index_type and code_bytes > COMPACT_CODE_BYTES))

    @property
    def index_type(self) -> str:
        return next(iter(self.get_build_parameters()))

    def get_build_parameters(self) -> dict[str, dict[str, int]]:
        """Return the parameters for each index type to request, in order of preference."""
        if not self.list_count:
            return {"BIN_FLAT": {"nlist": 128}}
        graph = {"HNSW": {"M": GRAPH_DEGREE, "efConstruction": GRAPH_BUILD_BREADTH}} if self.prefers_graph else {}
        return graph | {"BIN_IVF_FLAT": {"nlist": self.list_count}}

    def get_search_parameters(self, row_count: int, code_bytes: int, limit: int, effort: float) -> SearchParameters:
        """Return those for `limit` results. An `effort` of 1 suits a default search by a vector."""
        probe_count: float = PROBES if row_count < LARGE_ROW_COUNT else LARGE_TABLE_PROBES
        if code_bytes <= COMPACT_CODE_BYTES:
            probe_count = self.list_count / 4
        probe_count = math.ceil(min(probe_count * effort**EFFORT_EXPONENT, MAX_LISTS))
        breadth = max(limit, int(MIN_BREADTH * min(effort, MAX_GRAPH_EFFORT) ** EFFORT_EXPONENT))
        return SearchParameters(probe_count, breadth if self.prefers_graph else 0)


EXACT_INDEX = HammingIndex()
