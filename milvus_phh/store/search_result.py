"""The rows that a Hamming search returned. Their fields are decoded only on demand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from milvus_phh.records import Batch
from milvus_phh.store import filters, row_codec
from milvus_phh.store.backend import Columns, SearchReply
from milvus_phh.store.filter_evaluation import parse_json_rows
from milvus_phh.store.keys import KEY
from milvus_phh.store.models import GenerationSpec
from milvus_phh.store.payload import decode_payloads


@dataclass(frozen=True)
class SearchResult:
    """The results of one request share its reply's `columns`, and each has the `offsets` of its rows in them.

    If the payload was requested, it is also there decoded, as the matrices `code_prefix` and `rerank_data`.
    """

    distances: NDArray[np.int64]
    columns: Columns
    offsets: NDArray[np.intp]

    @classmethod
    def split_reply(cls, reply: SearchReply, spec: GenerationSpec) -> Iterator[SearchResult]:
        """Yield the result of each query in `reply`, nearest row first."""
        columns, offsets, start = dict(reply.columns), np.arange(len(reply.distances)), 0
        if "payload" in columns:
            columns["payload"] = columns["payload"][:]  # a list, in which each string is created only once
            columns["code_prefix"], columns["rerank_data"] = decode_payloads(columns["payload"], spec)
        for size in reply.sizes:
            rows = slice(start, start := start + size)
            yield cls(reply.distances[rows], columns, offsets[rows])

    @classmethod
    def concatenate(cls, results: Sequence[SearchResult]) -> SearchResult:
        """Keep the columns that all `results` have."""
        columns: Columns = {}
        for name in set.intersection(*(set(result.columns) for result in results)):
            if isinstance(results[0].columns[name], np.ndarray):
                columns[name] = np.concatenate([result.columns[name][result.offsets] for result in results])
            else:
                columns[name] = [value for result in results for value in result.get_values(name)]
        distances = np.concatenate([result.distances for result in results])
        return cls(distances, columns, np.arange(len(distances)))

    def __len__(self) -> int:
        return len(self.distances)

    def take(self, indices: NDArray[Any] | slice | list[int]) -> SearchResult:
        """Select rows by their indices, or by a mask."""
        return SearchResult(self.distances[indices], self.columns, self.offsets[indices])

    def take_ties(self, distance: int, count: int) -> SearchResult:
        """Select the `count` rows with the lowest keys among those at `distance`, in the order of their keys."""
        ties = self.take(self.distances == distance)
        return ties.take(sorted(range(len(ties)), key=ties.keys.__getitem__)[:count])

    @property
    def code_prefixes(self) -> NDArray[np.uint8]:
        """uint8 (rows, bytes): the part of each code that scoring reads."""
        return np.asarray(self.columns["code_prefix"].take(self.offsets, axis=0))

    @property
    def rerank_data(self) -> NDArray[np.uint8]:
        return np.asarray(self.columns["rerank_data"].take(self.offsets, axis=0))

    def get_values(self, field: str) -> list[Any]:
        column = self.columns[field]
        return [column[offset] for offset in self.offsets.tolist()]

    @cached_property
    def keys(self) -> list[str]:
        return self.get_values(KEY)

    @cached_property
    def terms_and_words(self) -> tuple[list[list[str]], list[list[str]]]:
        """Each row's tags, in the form that `escape_term` gives, and its tokens."""
        rows = parse_json_rows(self.get_values("tags"))
        return [row["terms"] for row in rows], [row.get("words", ()) for row in rows]

    def get_tags(self) -> list[list[str]]:
        """Return each row's tags as they were given."""
        return [orjson.loads(tags)["given"] for tags in self.get_values("tags")]

    escape_term = staticmethod(filters.escape_term)

    def get_perceptual_hashes(self) -> NDArray[np.int64]:
        return row_codec.decode_system_numbers(self.get_values("history"))["outline"]

    def get_vector_digests(self) -> Batch:
        """Return the columns by which `Generation.fetch_vectors` finds these rows' vectors."""
        columns = row_codec.decode_public_fields({"id": self.get_values("id")}) | row_codec.decode_system_columns(
            self.get_values("history")
        )
        return row_codec.build_stored_batch(columns, len(self), "")
