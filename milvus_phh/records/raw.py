"""Unvalidated rows from a reader, and the mapping of column names to record fields."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from milvus_phh.records.batch import RowError
from milvus_phh.records.locations import Location

RecordField = Literal["id", "file", "tags", "title", "bow", "embedding", "labels"]
FIELDS: tuple[str, ...] = get_args(RecordField)
ROWS_PER_BATCH = 4096
IN_MEMORY = "records"
"""The source name of rows that the caller passed as Python objects."""
ABSENT = object()
"""The sentinel for a row that lacks a column's key, as opposed to a null value."""

_PANDAS_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")


class ReadOptions(BaseModel):
    """How to read records."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: dict[RecordField, str] = Field({}, description="Your column's name for each field that it differs from.")
    tag_separator: Literal["auto", ",", ";", "|", "space"] = Field(
        "auto", description='What separates tags written as one text; "auto" is any of , ; and |.'
    )
    encoding: str = Field("utf-8-sig", description="The encoding of text files.")

    def resolve_column(self, column: str) -> str | None:
        """Return the record field that `column` maps to, else its metadata key, or None for a pandas index."""
        normalized_name = _normalize_column_name(column)
        for mapped_field, mapped_column in self.columns.items():
            if normalized_name == _normalize_column_name(mapped_column):
                return mapped_field
        field_name = "file" if normalized_name == "file_name" and "file" not in self.columns else normalized_name
        if field_name in FIELDS:
            return f"{field_name}_column" if field_name in self.columns else field_name
        return None if _PANDAS_INDEX.fullmatch(normalized_name) else column.strip()


@lru_cache(maxsize=4096)
def _normalize_column_name(column: str) -> str:
    return "_".join(column.strip("\ufeff").casefold().split())


@dataclass
class RawBatch:
    """Unvalidated rows from one source, stored by column."""

    source: str
    base_directory: Location
    """The directory that `file` values are relative to."""
    rows: Sequence[int]
    """The row numbers in the source."""
    columns: Mapping[str, Any]
    """Arrow arrays or lists of Python values, keyed by resolved column name."""
    errors: list[RowError] = field(default_factory=list)
    is_first_batch: bool = False
    """Whether this is the first batch of its source, for which the column names are validated."""
    ids_are_paths: bool = False
    listed: Sequence[bool | None] | None = None
    doubted: Sequence[bool] | None = None
    """`listed` and `doubted` are set for images from a directory, and become the Batch columns of those names."""


type Part = RawBatch | Callable[[], RawBatch]
"""A RawBatch, or a small task that reads one in the process that calls it."""

type Row = dict[str, Any] | str
"""A row's values keyed by resolved column name, or the reason that the row is unreadable."""


def load_part(part: Part) -> RawBatch:
    return part if isinstance(part, RawBatch) else part()


def map_columns(row: Any, read_options: ReadOptions) -> Row:
    """Return `row` keyed by resolved column name, or the reason that it is invalid."""
    if not isinstance(row, Mapping):
        return f"is {type(row).__name__}, not an object with fields"
    values: dict[str, Any] = {}
    for column, value in row.items():
        if (name := read_options.resolve_column(str(column))) in values:
            return f"has two fields that both map to {name!r}"
        if name is not None:
            values[name] = value
    return values


def build_raw_batch(
    source: str, base_directory: Location, rows: Iterable[tuple[int, Row]], *, first: bool = False
) -> RawBatch:
    """Transpose (row number, row) pairs into a RawBatch. Unreadable rows go to its `errors`."""
    numbered_rows = list(rows)
    valid_rows = [(row_number, row) for row_number, row in numbered_rows if isinstance(row, dict)]
    column_names = dict.fromkeys(name for _, row in valid_rows for name in row)
    columns = {name: [row.get(name, ABSENT) for _, row in valid_rows] for name in column_names}
    errors = [RowError(source, row_number, None, "", row) for row_number, row in numbered_rows if isinstance(row, str)]
    return RawBatch(source, base_directory, [row_number for row_number, _ in valid_rows], columns, errors, first)


def batch_rows(source: str, base_directory: Location, rows: Iterable[tuple[int, Row, int]]) -> Iterator[RawBatch]:
    """Group (row number, row, size in the source) triples into RawBatches of bounded size."""
    pending_rows: list[tuple[int, Row]] = []
    pending_size, is_first, column_names = 0, True, set[str]()
    for row_number, row, row_size in rows:
        pending_rows.append((row_number, row))
        pending_size += row_size
        column_names.update(row if isinstance(row, dict) else ())
        if len(pending_rows) == ROWS_PER_BATCH or pending_size > 2**23 or len(pending_rows) * len(column_names) > 2**21:
            yield build_raw_batch(source, base_directory, pending_rows, first=is_first)
            pending_rows, pending_size, is_first, column_names = [], 0, False, set()
    if pending_rows:
        yield build_raw_batch(source, base_directory, pending_rows, first=is_first)
