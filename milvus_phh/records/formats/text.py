"""Readers for text tables: JSON Lines, JSON arrays, CSV and TSV, optionally compressed."""

import csv
import io
import json
import logging
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from milvus_phh.errors import InputError
from milvus_phh.records import limits, metadata
from milvus_phh.records.image_io import IMAGE_SUFFIXES
from milvus_phh.records.locations import Location
from milvus_phh.records.raw import FIELDS, ReadOptions, Row, map_columns

logger = logging.getLogger(__name__)

AMBIGUOUS_VALUE_WARNING = (
    "%s, row %d: %s has values like %r, which are stored as text. To filter by them, write 1234.5 or 2024-01-31."
)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4")
MAX_HEADER_SEARCH_LINES = 50
_COMMENT_OR_RULE = re.compile(r"# .*|[-=+]{3,}")

type Rows = Iterator[tuple[int, Row, int]]
"""For each row: its 1-based number, its values or an error message, and its approximate size in the source."""


def get_format_suffix(path: Location) -> str:
    """Return the lowercase suffix that identifies the format, ignoring compression: ".csv" for a.csv.gz."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSION_SUFFIXES else suffix


def read_text_rows(path: Location, read_options: ReadOptions) -> Rows:
    """Yield the rows of a JSON or CSV file, with an error message in place of each malformed row.

    Raises:
        InputError: If the file as a whole can't be read or parsed.
    """
    with open_text(path, read_options.encoding) as file:
        read_rows = _read_json_rows if get_format_suffix(path) in JSON_SUFFIXES else _read_csv_rows
        yield from read_rows(file, path, read_options)


@contextmanager
def open_text(path: Location, encoding: str) -> Iterator[IO[str]]:
    """Open a text file, decompressed according to its suffix. Decoding and I/O errors are raised as `InputError`."""
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(path.suffix.lower())
    try:
        with path.open("rb") as file:
            stream = lzma.open(file) if path.suffix.lower() == ".xz" else pa.input_stream(file, codec)  # noqa: SIM115
            yield io.TextIOWrapper(stream, encoding, newline="")
    except UnicodeError, LookupError:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or set `encoding` under"
            ' [records] in the config, for example to "cp1252" or "utf-16".'
        ) from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"{path} can't be read: {error}") from None


def _read_lines(file: IO[str], path: Location, prefix: str = "") -> Iterator[str]:
    """Yield lines of bounded length. `prefix` is the start of the first line, already consumed from `file`."""
    line_number = 0
    while line := prefix + file.readline(limits.MAX_LINE_CHARACTERS + 1):
        prefix, line_number = "", line_number + 1
        if len(line) > limits.MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {line_number}: longer than the limit of {limits.MAX_LINE_CHARACTERS:,} characters."
            )
        yield line


def _read_json_rows(file: IO[str], path: Location, read_options: ReadOptions) -> Rows:
    """Yield the rows of a JSON array or of JSON Lines, depending on the first non-whitespace character."""
    blank_line_count = 0
    while (first_character := file.read(1)).isspace():
        blank_line_count += first_character == "\n"
    if first_character == "[":
        yield from _parse_json_array(first_character + file.read(limits.MAX_JSON_ARRAY_CHARACTERS), path, read_options)
        return
    for line_number, line in enumerate(_read_lines(file, path, first_character), blank_line_count + 1):
        if line.strip() == "{":
            raise InputError(
                f"{path} contains a multi-line JSON object. Write an array of records, or one record per line."
            )
        if line.strip():
            try:
                row = map_columns(json.loads(line), read_options)
            except RecursionError:
                row = f"is nested more than {limits.MAX_METADATA_DEPTH} levels deep"
            except ValueError as error:
                row = f"isn't valid JSON ({getattr(error, 'msg', error)})"
            yield line_number, row, len(line)


def _parse_json_array(text: str, path: Location, read_options: ReadOptions) -> Rows:
    if len(text) > limits.MAX_JSON_ARRAY_CHARACTERS:
        raise InputError(f"{path} is a JSON array of over 128 MB. Save it as JSON Lines, which has no limit.")
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} isn't valid JSON: {error}") from None
    for row_number, row in enumerate(rows, 1):
        yield row_number, map_columns(row, read_options), len(text) // len(rows)


def _read_csv_rows(file: IO[str], path: Location, read_options: ReadOptions) -> Rows:
    """Yield the rows after the detected header, skipping blank rows and repeated headers."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    lines = _read_lines(file, path)
    first_lines = list(islice(lines, MAX_HEADER_SEARCH_LINES))
    if not any(line.strip() for line in first_lines):
        return
    header_index, delimiter = _find_header(first_lines, read_options)
    reader = csv.reader(
        chain(first_lines[header_index:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    row_number = header_index + 1
    try:
        header = next(reader)
        column_names = [read_options.resolve_column(column) for column in header]
        if duplicate := next(
            (name for name in column_names if name is not None and column_names.count(name) > 1), None
        ):
            raise InputError(f"{path} has two columns that map to {duplicate!r}. Rename one.")
        # Each metadata column gets at most one warning about ambiguous values.
        columns_to_check = {name for name in column_names if name is not None and name not in FIELDS}
        for row_number, cells in enumerate(reader, header_index + 2):
            if any(cell.strip() for cell in cells) and cells != header:
                row = _parse_csv_row(column_names, cells, delimiter)
                for name in [
                    name for name in columns_to_check if isinstance(row, dict) and metadata.is_ambiguous_cell(row[name])
                ]:
                    columns_to_check.remove(name)
                    logger.warning(AMBIGUOUS_VALUE_WARNING, path, row_number, name, cells[column_names.index(name)])
                yield row_number, row, sum(map(len, cells))
    except csv.Error as error:
        # After a stray quote the row boundaries are ambiguous, so the rest of the file can't be parsed.
        raise InputError(
            f"{path}, row {row_number + 1}: a quotation mark is unclosed or misplaced ({error})."
        ) from None


def _find_header(lines: list[str], read_options: ReadOptions) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter.

    The pair that yields the most record fields is chosen. Ties go to the earliest line that has a record field or
    several columns, and then to the delimiter that yields the most columns.
    """

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        line_index, delimiter = candidate
        cells = [cell.strip().strip('"') for cell in lines[line_index].split(delimiter, 1000)]
        field_count = len({read_options.resolve_column(cell) for cell in cells if len(cell) < 100} & {*FIELDS})
        position_score = -line_index if field_count or len(cells) > 1 else -MAX_HEADER_SEARCH_LINES
        return field_count, position_score, len(cells)

    candidates = ((index, delimiter) for index in range(len(lines)) if lines[index].strip() for delimiter in ",\t;|")
    return max(candidates, key=score_candidate)


def _parse_csv_row(column_names: list[str | None], cells: list[str], delimiter: str) -> Row:
    # A trailing delimiter adds an unnamed column. Counting it would hide the extra cell of an unquoted delimiter.
    column_count = max(position for position, name in enumerate(column_names, 1) if name is not None or position == 1)
    if any(cell.strip() for cell in cells[column_count:]):
        return f"has {len(cells)} cells for {column_count} columns; quote any cell that contains {delimiter!r}"
    if column_count > 1 and column_names[0] != "file" and _is_stray_line(column_names[:column_count], cells):
        return f"looks like a stray line, not a row of {column_count} cells: {delimiter.join(cells)[:60]!r}"
    row: dict[str, Any] = {}
    for name, cell in zip(column_names, cells + [""] * len(column_names), strict=False):
        if name in FIELDS:
            row[name] = cell.strip() or None
        elif name is not None:
            row[name] = metadata.parse_cell(cell, decimal_comma=delimiter == ";")
    return row


def _is_stray_line(column_names: list[str | None], cells: list[str]) -> bool:
    """Whether `cells` are a footer, a comment, a rule or part of a wrapped cell, rather than a record."""
    first_cell, is_lone = cells[0].strip(), not any(cell.strip() for cell in cells[1:])
    if len(cells) == 1 or _COMMENT_OR_RULE.fullmatch(first_cell):
        return True
    if not {"embedding", "bow"}.isdisjoint(column_names if is_lone else column_names[len(cells) :]):
        return True
    is_prose = column_names[0] == "id" and " " in first_cell and not first_cell.lower().endswith(IMAGE_SUFFIXES)
    return is_prose and (is_lone or len(cells) < len(column_names))
