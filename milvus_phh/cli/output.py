"""Command output. Results are written to stdout, and messages to stderr."""

import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from milvus_phh.search.hits import Hit, ParsedText, QueryPart

MAX_DISPLAYED_TAGS = 10
ROW_ERRORS_EXIT_STATUS = 3
"""The exit status of a command that completed, but had errors in some rows."""


class MessageHandler(logging.Handler):
    """A logging handler that prints each record as a message on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that user data cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: match[0].encode("unicode_escape").decode(), text)


def print_message(message: str) -> None:
    print("\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)


def exit_with_error(message: str) -> NoReturn:
    print_message(f"Error: {message}")
    sys.exit(1)


def exit_on_row_errors(row_errors: Sized, outcome: str = "rejected") -> None:
    """If there are `row_errors`, print their count with `outcome` and exit with `ROW_ERRORS_EXIT_STATUS`."""
    if len(row_errors):
        print_message(f"{format_count(len(row_errors), 'row')} {outcome}, as listed above.")
        sys.exit(ROW_ERRORS_EXIT_STATUS)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def show_json(value: Any) -> None:
    print(json.dumps(value, default=dataclasses.asdict))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def show_hits(hits: list[Hit], *, as_json: bool, query: str | None = None) -> None:
    if as_json:
        for hit in hits:
            show_json(dataclasses.asdict(hit) | ({} if query is None else {"query": query}))
        return
    if query is not None:
        print(f"\n{escape_control_characters(query)}")
    if not hits:
        print_message("No records match the query.")
        return
    rows = ((f"{hit.score:.3f}", hit.distance, hit.id, _format_tags(hit.tags)) for hit in hits)
    show_table(("score", "distance", "id", "tags"), rows)


def show_parsed_text(parsed: ParsedText | None) -> None:
    """Print how a query's text was read, unless all of it was taken as a description."""
    if parsed and parsed.parts:
        descriptions = [*[repr(parsed.text)] * bool(parsed.text), *map(_describe_query_part, parsed.parts)]
        print_message(f"Searching for {', '.join(descriptions)}.")


def show_hint(hint: str | None) -> None:
    if hint:
        print_message(hint)


def _describe_query_part(part: QueryPart) -> str:
    if part.kind == "correction":
        return f"with {part.name!r} corrected to {part.value!r}"
    label = "" if part.kind == "subject" else f"{part.name or part.kind} "
    return f"{'without ' * part.is_negated}{label}{part.value!r}"


def _format_tags(tags: list[str]) -> str:
    return ", ".join([*tags[:MAX_DISPLAYED_TAGS], "…"] if len(tags) > MAX_DISPLAYED_TAGS else tags)
