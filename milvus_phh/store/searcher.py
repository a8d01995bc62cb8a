"""Searches of the records that pass a filter, and reads of the fields that a search left out.

Milvus parses a filter and scans JSON for each request, which takes several times as long as the search. So if many
records pass `where`, the nearest rows are first requested without it, and tested here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from milvus_phh.errors import InputError
from milvus_phh.records.conditions import TRUE, Contains, iter_leaves
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.errors import ReplyTooLargeError
from milvus_phh.store.filter_evaluation import evaluate_condition, list_condition_fields, select_passing_rows
from milvus_phh.store.filters import NEVER, RecordFilter
from milvus_phh.store.generation import Generation
from milvus_phh.store.hamming_index import SearchParameters
from milvus_phh.store.keys import KEY, compute_record_keys, find_key_indices
from milvus_phh.store.nearest import MAX_LIMIT, MIN_ROWS_PER_CANDIDATE, NearestSearch
from milvus_phh.store.payload import RECORD_FIELDS, decode_records
from milvus_phh.store.search_result import SearchResult
from milvus_phh.store.user_expressions import translate_filter_errors

KEYS_PER_QUERY = 1024
MIN_PASS_RATE = 0.2
UNFILTERED_MARGINS, FILTERED_FACTORS = (1.3, 3), (6, 24)
"""Successive requests ask for these multiples: of the rows that are expected to suffice, and of those to return."""


class StoredRecord(NamedTuple):
    id: str
    file: str | None
    title: str | None
    tags: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Searcher:
    generation: Generation
    record_filter: RecordFilter

    get_keys = staticmethod(compute_record_keys)

    def get_search_parameters(self, limit: int, effort: float) -> SearchParameters:
        """Return a value that is equal for two searches only if the larger one's result starts with the other's."""
        parameters = self._unfiltered_search.get_search_parameters(limit, effort)
        is_shared = self.record_filter.where == TRUE or not self.generation.spec.lists
        return parameters if is_shared else parameters._replace(breadth=limit)

    def search(self, codes: NDArray[np.uint8], limit: int, columns: Sequence[str], effort: float) -> list[SearchResult]:
        """Return the `limit` nearest rows for each code. Milvus chooses arbitrarily among those that tie for last.

        An `effort` of 1 suits a search by a vector. Blank records are found only by their tags and words.
        """
        with translate_filter_errors(self.record_filter), _translate_size_error(limit):
            if self.record_filter.where == TRUE:
                return self._unfiltered_search.search(codes, limit, columns, effort)
            with suppress(ReplyTooLargeError):  # the metadata may be large
                return self._search_passing_rows(codes, limit, [*columns, *self._condition_fields], effort)
            return self._exact_search.search(codes, limit, columns, effort)

    def search_ties(
        self, code: NDArray[np.uint8], distance: int, count: int, limit: int, columns: Sequence[str]
    ) -> SearchResult:
        """Return the `count` rows with the lowest keys among those at `distance` from `code`.

        A search for `limit` rows was cut among them.
        """
        with suppress(ReplyTooLargeError):
            ties = self._filtered_search.search_ties(code, distance, count, limit, [*columns, *self._condition_fields])
            if len(passing_ties := self._select_passing_rows(ties)) == len(ties) or len(ties) < count:
                return passing_ties
        with _translate_size_error(count):
            return self._exact_search.search_ties(code, distance, count, limit, columns)

    def fetch_ids(self, result: SearchResult) -> list[str]:
        """Return each row's id; an empty one if the record has been deleted since the search."""
        if "id" in result.columns:
            return result.get_values("id")
        fields = self.generation.table.get(result.keys, [KEY, "id"])
        ids = dict(zip(fields[KEY], fields["id"], strict=True))
        return [ids.get(key, "") for key in result.keys]

    def fetch_codes(self, result: SearchResult) -> NDArray[np.uint8]:
        """Return each row's whole code; zeros if the record has been deleted since the search."""
        spec = self.generation.spec
        if not spec.omitted_code_bytes:
            return result.code_prefixes
        fields = self.generation.table.get(result.keys, [KEY, spec.field])
        codes = np.vstack([fields[spec.field], np.zeros(spec.code_bytes, np.uint8)])
        return codes[find_key_indices(result.keys, fields[KEY])]

    def fetch_records(self, results: Sequence[SearchResult]) -> list[StoredRecord | None]:
        """Return the record of each row of all `results`. One that its payload doesn't hold is read by its key.

        A record is None if it has been deleted since the search, or no longer passes the selection.
        """
        payloads = [payload for result in results for payload in result.get_values("payload")]
        records = decode_records(payloads, self.generation.spec)
        if None in records:
            keys = [key for result in results for key in result.keys]
            fetched = dict(self._query_records({key for key, record in zip(keys, records, strict=True) if not record}))
            records = [record or fetched.get(key) for key, record in zip(keys, records, strict=True)]
        return [self._create_record(*values) if values else None for values in records]

    @cached_property
    def _condition_fields(self) -> list[str]:
        return list_condition_fields(self.record_filter.where)

    @cached_property
    def _unfiltered_search(self) -> NearestSearch:
        """It ignores `where`."""
        return self._create_search(self.generation.filter_compiler.compile(replace(self.record_filter, where=TRUE)))

    @cached_property
    def _filtered_search(self) -> NearestSearch:
        """It applies the part of `where` that Milvus can test."""
        return self._create_search(self.generation.filter_compiler.compile(self.record_filter))

    @cached_property
    def _exact_search(self) -> NearestSearch:
        """It is restricted to the keys of the rows that pass, which takes a pass over the collection."""
        generation, table = self.generation, self.generation.table
        pages = (
            generation.row_reader.query_fields(self.record_filter, [KEY], keys, "eventual")
            for keys in table.iter_key_ranges()
        )
        passing_keys = [key for page in pages for key in page[KEY]]
        return self._create_search(table.build_key_filter(passing_keys) if passing_keys else NEVER)

    def _create_search(self, condition: str) -> NearestSearch:
        operands = self.record_filter.where.operands
        requires_tag = any(isinstance(operand, Contains) and operand.list_name == "terms" for operand in operands)
        return NearestSearch(self.generation, condition, requires_tag or self.record_filter.matching != TRUE)

    def _search_passing_rows(
        self, codes: NDArray[np.uint8], limit: int, columns: Sequence[str], effort: float
    ) -> list[SearchResult]:
        results, indices = dict[int, SearchResult](), list(range(len(codes)))
        for nearest, factor, is_exact in self._iter_attempts(limit):
            count, incomplete_indices = min(int(factor * limit), MAX_LIMIT), []
            for index, rows in zip(
                indices, nearest.search(codes[indices], count, columns, factor * effort), strict=True
            ):
                results[index] = self._select_passing_rows(rows).take(slice(limit))
                # Without a condition, an approximate index may return too few rows although there are more.
                if len(results[index]) < limit and not (is_exact or (nearest.condition and len(rows) < count)):
                    incomplete_indices.append(index)
            if not (indices := incomplete_indices):
                break
        return [results[index] for index in range(len(codes))]

    def _iter_attempts(self, limit: int) -> Iterator[tuple[NearestSearch, float, bool]]:
        """Yield ever more costly searches, each with its multiple of `limit` and whether all its rows pass."""
        generation, where = self.generation, self.record_filter.where
        is_large = not generation.scope and generation.estimate_size() > MIN_ROWS_PER_CANDIDATE * limit
        if is_large and (pass_rate := generation.estimate_pass_rate(where)) >= MIN_PASS_RATE:
            yield from ((self._unfiltered_search, margin / pass_rate, False) for margin in UNFILTERED_MARGINS)
        first_factor = UNFILTERED_MARGINS[0] if any(is_negated for _, is_negated in iter_leaves(where)) else 1
        yield from ((self._filtered_search, factor, False) for factor in (first_factor, *FILTERED_FACTORS))
        yield self._exact_search, 1, True

    def _select_passing_rows(self, rows: SearchResult) -> SearchResult:
        columns = {name: rows.get_values(name) for name in self._condition_fields}
        return rows.take(evaluate_condition(self.record_filter.where, columns | {KEY: range(len(rows))}))

    def _query_records(self, keys: set[str]) -> Iterator[tuple[str, list[Any]]]:
        table, names = self.generation.table, [KEY, *RECORD_FIELDS]
        # The scope is tested here, since it may be a second list of keys.
        rest = replace(self.generation.filter_compiler, scope=()).compile(replace(self.record_filter, where=TRUE))
        for chunk in split_into_chunks(list(keys), KEYS_PER_QUERY):
            condition = " and ".join(filter(None, [table.build_key_filter(chunk), rest]))
            fields = select_passing_rows(self.record_filter.where, table.query(condition, names))
            for key, *texts, tags, metadata_json in zip(*(fields[name] for name in names), strict=True):
                metadata = orjson.loads(metadata_json)
                if all(item.matches(metadata) for item in self.generation.scope):
                    yield key, [*texts, orjson.loads(tags)["given"], metadata]

    def _create_record(
        self, record_id: str, file: str | None, title: str | None, tags: list[str], metadata: dict[str, Any]
    ) -> StoredRecord:
        return StoredRecord(
            record_id, self.generation.uploads.resolve_path(file) if file else None, title or None, tags, metadata
        )


@contextmanager
def _translate_size_error(row_count: int) -> Iterator[None]:
    try:
        yield
    except ReplyTooLargeError:
        raise InputError(
            f"The tags of {row_count:,} candidates exceed Milvus's limit for a reply. Lower `k` or `candidate_count`."
        ) from None
