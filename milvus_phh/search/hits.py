"""What a search returns, and stored records in the same shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from milvus_phh.errors import NotFoundError
from milvus_phh.records import Batch
from milvus_phh.records.conditions import Comparison
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store import ALL_KEYS, NO_FILTER, Generation, RecordFilter

PUBLIC_COLUMNS = ("id", "tags", "metadata", "file", "title")
IDS_PER_QUERY = 4096


@dataclass(frozen=True, slots=True)
class Hit:
    id: str
    distance: int
    """Hamming distance from the query's code."""
    tags: list[str]
    metadata: dict[str, Any]
    file: str | None
    title: str | None
    score: float = 1.0
    """How good a match it is, from 1 down. Scores descend, except rarely in a long exact search."""
    weak: bool = False
    """It is only among the nearest, and more likely wrong than right."""


@dataclass(frozen=True)
class QueryPart:
    """A phrase of a query's text that was not taken as a description.

    Attributes:
        kind: A value of metadata, a date, a file name, an excluded subject, or a corrected typo.
        name: The metadata's name; or the word as it was typed, for a correction.
        value: The value, date, file name, subject or corrected word.
        is_negated: Whether records that match it are left out.
        remainder: A text that asks for the same without this part.
    """

    kind: Literal["metadata", "date", "file", "subject", "correction"]
    name: str | None
    value: str
    is_negated: bool
    remainder: str


@dataclass(frozen=True)
class ParsedText:
    text: str | None
    """The words that ranked the records. Without any, the newest come first."""
    parts: list[QueryPart]


class Hits(list[Hit]):
    """A page of hits.

    Attributes:
        parsed: How the query's text was read, if it had one.
        hint: If there are no hits: a value in the filter that no record has, with the nearest stored one.
    """

    def __init__(self, hits: Iterable[Hit] = (), parsed: ParsedText | None = None, hint: str | None = None) -> None:
        super().__init__(hits)
        self.parsed, self.hint = parsed, hint


def fetch_visible_row(live: Generation, record_id: str, record_filter: RecordFilter, *columns: str) -> Batch:
    """As `fetch_stored_row`, but a record that fails the filter is reported as if it weren't stored."""
    if record_filter == NO_FILTER:
        return fetch_stored_row(live, record_id, *columns)
    row = live.sample_rows(record_filter.with_conditions(Comparison("id", "==", (record_id,))), ["id", *columns], 1)
    if not len(row):
        raise _create_not_found_error(live, record_id)
    return row


def require_visible_ids(live: Generation, ids: Sequence[str], record_filter: RecordFilter) -> None:
    """Raise NotFoundError for the first of `ids` that fails the filter, as if it weren't stored."""
    for chunk in split_into_chunks(ids, IDS_PER_QUERY) if record_filter != NO_FILTER else ():
        chunk_filter = record_filter.with_conditions(Comparison("id", "==", tuple(chunk)))
        visible_ids = set(live.fetch_page(ALL_KEYS, ["id"], chunk_filter)["id"].to_pylist())
        if hidden_ids := [record_id for record_id in chunk if record_id not in visible_ids]:
            raise _create_not_found_error(live, hidden_ids[0])


def fetch_stored_row(live: Generation, record_id: str, *columns: str) -> Batch:
    """Return one record's `id` and `columns`, or raise NotFoundError."""
    return fetch_stored_rows(live, [record_id], *columns)


def fetch_stored_rows(live: Generation, ids: Sequence[str], *columns: str) -> Batch:
    """Return `id` and `columns` for each of `ids`, or raise NotFoundError for the first that isn't stored."""
    rows = live.fetch_rows(ids, ["id", *columns])
    if not (stored_mask := rows.get_valid_mask("id")).all():
        raise _create_not_found_error(live, ids[int(stored_mask.argmin())])
    return rows


def convert_to_hits(rows: Batch) -> list[Hit]:
    """Return stored `rows` as hits at distance 0."""
    records = rows.table.select(PUBLIC_COLUMNS).to_pylist()
    return [Hit(**record | {"metadata": orjson.loads(record["metadata"])}, distance=0) for record in records]


def _create_not_found_error(live: Generation, record_id: str) -> NotFoundError:
    return NotFoundError(f"There is no record with the id {record_id[:80]!r} in {live}.")
