"""Reads of the rows that pass a filter: Milvus narrows them, and Python tests each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from milvus_phh.records.conditions import Contains, combine_conditions
from milvus_phh.store.backend import Columns, Consistency, RecordTable
from milvus_phh.store.filter_compiler import FilterCompiler
from milvus_phh.store.filter_evaluation import list_condition_fields, parse_json_rows, select_passing_rows
from milvus_phh.store.filters import ALWAYS, NEVER, NO_FILTER, RecordFilter, escape_term
from milvus_phh.store.keys import KEY, KeyRange
from milvus_phh.store.user_expressions import translate_filter_errors

MAX_FILTER_TERMS, TERM_SAMPLE_ROWS = 32, 1024


@dataclass(frozen=True)
class RowReader:
    table: RecordTable
    filter_compiler: FilterCompiler

    def query_fields(
        self, record_filter: RecordFilter, names: Sequence[str], key_range: KeyRange, consistency: Consistency
    ) -> Columns:
        """Return the fields `names` of the rows in `key_range` that pass the filter."""
        condition = self.filter_compiler.compile(record_filter, key_range)
        fields = self.table.query(condition, _add_condition_fields(names, record_filter), consistency)
        return {
            name: values for name, values in select_passing_rows(record_filter.where, fields).items() if name in names
        }

    def sample_fields(self, record_filter: RecordFilter, names: Sequence[str], limit: int) -> Columns:
        """Return the fields `names` of up to `limit` rows that pass the filter, and of at least one if any does."""
        condition = self.filter_compiler.compile(record_filter) or ALWAYS
        if condition == NEVER:
            return self.table.get([], names)
        with translate_filter_errors(record_filter):
            fields = self.table.query(condition, _add_condition_fields(names, record_filter), limit=limit)
        passing_fields = select_passing_rows(record_filter.where, fields)
        if len(fields[KEY]) == limit and not passing_fields[KEY]:
            pages = (self.query_fields(record_filter, names, keys, "eventual") for keys in self.table.iter_key_ranges())
            passing_fields = next((page for page in pages if page[KEY]), passing_fields)
        return {name: passing_fields[name][:limit] for name in names}

    def find_existing_terms(self, terms: Iterable[str], record_filter: RecordFilter = NO_FILTER) -> set[str]:
        """Return those of the normalized tags `terms` that a record which passes the filter has."""
        remaining, existing = set(terms), set[str]()
        if len(remaining) > 1:  # frequent tags are on the first rows, and a filter costs a scan for each term
            sample = self.sample_fields(record_filter, [KEY, "tags"], TERM_SAMPLE_ROWS)
            existing = set(_count_items(sample, "terms", remaining))
        if len(remaining := remaining - existing) <= MAX_FILTER_TERMS:
            return existing.union(self.count_items("terms", remaining, record_filter))
        for key_range in self.table.iter_key_ranges():
            page = self.query_fields(record_filter, ["tags"], key_range, "eventual")
            existing.update(_count_items(page, "terms", remaining))
        return existing

    def count_items(
        self, list_name: Literal["terms", "words"], items: Iterable[str], record_filter: RecordFilter
    ) -> Counter[str]:
        """Return those `items` that a record which passes the filter has in that list, with counts from a sample."""
        remaining, counts = set(items), Counter[str]()
        while remaining:
            matching = combine_conditions(record_filter.matching, Contains(list_name, tuple(remaining)))
            sample = self.sample_fields(replace(record_filter, matching=matching), [KEY, "tags"], TERM_SAMPLE_ROWS)
            counts += (sample_counts := _count_items(sample, list_name, remaining))
            if not sample_counts or (len(sample[KEY]) < TERM_SAMPLE_ROWS and not record_filter.where.operands):
                break
            remaining -= sample_counts.keys()
        return counts


def _count_items(fields: Columns, list_name: str, items: Iterable[str]) -> Counter[str]:
    item_by_escaped, rows = {escape_term(item): item for item in items}, parse_json_rows(fields["tags"])
    return Counter(item_by_escaped[item] for row in rows for item in item_by_escaped.keys() & row.get(list_name, ()))


def _add_condition_fields(names: Sequence[str], record_filter: RecordFilter) -> list[str]:
    return list(dict.fromkeys([KEY, *names, *list_condition_fields(record_filter.where)]))
