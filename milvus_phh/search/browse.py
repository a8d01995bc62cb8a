"""A collection without a query: its newest records, and the values that they can be filtered by."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import orjson
from pydantic import Json

from milvus_phh.errors import InputError, validate_values
from milvus_phh.records import Batch
from milvus_phh.records.conditions import Comparison, Value, get_value_type
from milvus_phh.search.hits import PUBLIC_COLUMNS, Hit, convert_to_hits
from milvus_phh.store import RecordFilter, Store

SAMPLE_ROWS, COUNTED_ROWS = 1024, 50_000
STANDARD_NAMES = ("year", "album", "place", "country", "camera")
MAX_NAMES, MAX_VALUES, MAX_VALUE_LENGTH = 8, 1000, 100
_DATE = re.compile(r"\d{4}-\d\d-\d\d")

type _Dated = tuple[Any, str]
"""A date and an id."""
_CURSOR: Any = Annotated[tuple[str, str | int | float | None, str], Json]


@dataclass(frozen=True)
class Page:
    records: list[Hit]
    date: str
    """The metadata name that they are in order of."""
    after: str | None
    """The cursor for the next page; None at the end."""
    hint: str | None = None
    """If there are no records: a value in the filter that no record has, with the nearest stored one."""


@dataclass(frozen=True)
class Facets:
    values: dict[str, list[tuple[Value, int]]]
    """For each metadata name whose values recur: those, with their counts among the first 50,000 records."""
    date: str | None
    """The name that holds dates, if any does."""


def list_newest(store: Store, record_filter: RecordFilter, limit: int, after: str | None) -> Page:
    """Return up to `limit` records after the cursor `after`, newest first. Those without a date come last."""
    if after is None:
        name, last_date, last_id = (
            _find_date_name([row for _, row in _sample_metadata(store, record_filter)]) or "taken",
            None,
            None,
        )
    else:
        name, last_date, last_id = validate_values(_CURSOR, after, "`after`")
        if last_date is not None and not _is_dated({name: last_date}, name):
            raise InputError("`after` must be that of the page before.")
    dated_ids: list[_Dated] = []
    if last_id is None or last_date is not None:
        dated_ids = _find_newest_dated(
            store, record_filter, name, None if last_id is None else (last_date, last_id), limit + 1
        )
        last_id = None
    if len(dated_ids) <= limit:
        rows = _iterate_metadata(store.scan(record_filter, ["metadata"], SAMPLE_ROWS, after=last_id))
        dated_ids += islice(((None, id) for id, row in rows if not _is_dated(row, name)), limit + 1 - len(dated_ids))
    stored = store.run_on_live_generation(
        lambda live: live.fetch_rows([id for _, id in dated_ids[:limit]], PUBLIC_COLUMNS)
    )
    next_cursor = orjson.dumps([name, *dated_ids[limit - 1]]).decode() if len(dated_ids) > limit else None
    return Page(convert_to_hits(stored.filter_rows(stored.get_valid_mask("id"))), name, next_cursor)


def compute_facets(store: Store, record_filter: RecordFilter) -> Facets:
    counts, rows = defaultdict[str, Counter[tuple[type, Value]]](Counter), list[dict[str, Any]]()
    for _, row in islice(_iterate_metadata(store.scan(record_filter, ["metadata"])), COUNTED_ROWS):
        if len(rows) < SAMPLE_ROWS:
            rows.append(row)
        for name, value in row.items():
            for item in value if isinstance(value, list) else (value,):
                if isinstance(item, Value) and 0 < len(str(item)) <= MAX_VALUE_LENGTH:
                    counts[name][get_value_type(item), item] += 1
    date = _find_date_name(rows)
    recurring = [name for name, values in counts.items() if name != date and 1 < len(values) <= values.total() / 2]
    names = [name for name in STANDARD_NAMES if name in counts] + sorted(
        recurring, key=lambda n: (-counts[n].total(), n)
    )
    values = {name: _sort_values(counts[name]) for name in list(dict.fromkeys(names))[:MAX_NAMES]}
    return Facets(values, None if date == "year" else date)


def _sort_values(counts: Counter[tuple[type, Value]]) -> list[tuple[Value, int]]:
    """Sort numbers in descending order, and texts alphabetically."""
    common = [(value, count) for (_, value), count in counts.most_common(MAX_VALUES)]
    return sorted(common, key=lambda pair: (0, pair[0].casefold()) if isinstance(pair[0], str) else (-pair[0], ""))


def _find_date_name(rows: list[dict[str, Any]]) -> str | None:
    """`taken`; else the name that most often has a date; else `year`."""
    names = Counter(name for row in rows for name in row if _is_dated(row, name))
    return min(names, key=lambda name: (name != "taken", name == "year", -names[name], name), default=None)


def _is_dated(row: dict[str, Any], name: str) -> bool:
    value = row.get(name)
    if name == "year":
        return type(value) in (int, float) and row[name] >= 0
    return isinstance(value, str) and bool(_DATE.match(value))


def _find_newest_dated(
    store: Store, record_filter: RecordFilter, name: str, before: _Dated | None, count: int
) -> list[_Dated]:
    """Milvus can't sort. A sample tells from which date on there should be enough, and only those rows are read."""

    def add_bound(operator: str, date: Value) -> RecordFilter:
        return record_filter.with_conditions(Comparison(name, operator, (date,)))

    def iterate_dates(rows: Iterator[tuple[str, dict[str, Any]]]) -> Iterator[_Dated]:
        pairs = ((row[name], id) for id, row in rows if _is_dated(row, name))
        return (pair for pair in pairs if before is None or pair < before)

    record_filter = add_bound("<=", before[0]) if before else add_bound(">=", 0 if name == "year" else "0")
    sample = sorted(iterate_dates(_sample_metadata(store, record_filter)), reverse=True)
    rows = store.run_on_live_generation(lambda live: live.estimate_row_count(record_filter))
    if rows <= SAMPLE_ROWS:
        return sample[:count]
    if (bound_index := 2 * count * SAMPLE_ROWS // rows + 4) < len(sample):
        dated_ids = heapq.nlargest(
            count, iterate_dates(_iterate_metadata(store.scan(add_bound(">=", sample[bound_index][0]), ["metadata"])))
        )
        if len(dated_ids) == count:
            return dated_ids
    return heapq.nlargest(count, iterate_dates(_iterate_metadata(store.scan(record_filter, ["metadata"]))))


def _sample_metadata(store: Store, record_filter: RecordFilter) -> Iterator[tuple[str, dict[str, Any]]]:
    """Return the rows with the lowest keys, which are a random sample since keys are hashes."""
    return _iterate_metadata(islice(filter(len, store.scan(record_filter, ["metadata"], SAMPLE_ROWS)), 1))


def _iterate_metadata(pages: Iterator[Batch]) -> Iterator[tuple[str, dict[str, Any]]]:
    for page in pages:
        yield from zip(page["id"].to_pylist(), map(orjson.loads, page["metadata"].to_pylist()), strict=True)
