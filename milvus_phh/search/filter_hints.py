"""Detection of misspelled names and values in a filter."""

import difflib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import orjson
from rapidfuzz.distance import OSA

from milvus_phh.errors import InputError
from milvus_phh.records.conditions import TEXT_FIELDS, And, Comparison, Condition, Contains, list_metadata_names
from milvus_phh.records.tokens import PLACE_NAMES
from milvus_phh.records.words import fold_text
from milvus_phh.search.browse import STANDARD_NAMES
from milvus_phh.search.hints import describe_unknown_tags
from milvus_phh.store import NO_FILTER, Generation, RecordFilter, Store

MIN_MISSPELLED_LENGTH, MIN_VALUE_SIMILARITY = 3, 0.72
MAX_SCANNED_ROWS, MAX_HINTED_VALUES = 50_000, 8
CACHE_TO_SCAN_TIME_RATIO = 20


class NameChecker:
    """Refuses a misspelled name where it would silently have no effect, as under a negation. All scopes share one."""

    def __init__(self) -> None:
        self._known_names = set[str]()
        self._complete_until = 0.0
        """Until then, a name that isn't known is taken to be absent from the collection."""

    def require_correct_names(self, store: Store, record_filter: RecordFilter, other_names: Sequence[str]) -> None:
        """Raise InputError if a negated name, or one of `other_names`, is stored only in a similar spelling."""
        names = [*list_metadata_names(record_filter.where, only_negated=True), *other_names]
        if self._known_names.issuperset(names) or not store.exists():
            return
        if (started_at := time.monotonic()) > self._complete_until:
            self._known_names |= (scanned_names := _scan_names(store.without_scope(), NO_FILTER, names))
            if not scanned_names.issuperset(names):
                self._complete_until = started_at + CACHE_TO_SCAN_TIME_RATIO * (time.monotonic() - started_at)
        for name in (name for name in names if name not in self._known_names):
            if _find_near_identical(name, [*self._known_names, "tags", *TEXT_FIELDS]):
                # The cached names may be outdated, or another owner's.
                visible_names = _scan_names(store, NO_FILTER, [name])
                if name not in visible_names and (
                    other := _find_near_identical(name, [*visible_names, "tags", *TEXT_FIELDS])
                ):
                    is_visible = other in ("tags", *TEXT_FIELDS) or other in _scan_names(store, record_filter, [other])
                    raise InputError(
                        f"No record has the metadata {name[:80]!r}, so "
                        + ("it would have no effect." if name in other_names else "its negation would exclude none.")
                        + (f" Did you mean {other!r}?" if is_visible else " Check its spelling.")
                    )


def describe_unknown_names(store: Store, names: Iterable[str], record_filter: RecordFilter = NO_FILTER) -> str:
    """Name those metadata `names` that no record has, each with the most similar existing name."""
    names = list(dict.fromkeys(names))
    existing_names = _scan_names(store, record_filter, names)
    suggested_names = [*existing_names, "tags", *TEXT_FIELDS]
    return ", ".join(
        repr(name[:80]) + _format_suggestion(name, suggested_names) for name in names if name not in existing_names
    )


def describe_empty_result(store: Store, record_filter: RecordFilter) -> str | None:
    """Return a sentence about a required value that no record has, with the nearest stored one.

    That one comes from the records that pass the rest of the filter. The owner's name gets none: it may be what hides
    other records from the caller.
    """
    if not (record_filter.where.operands and store.exists()):
        return None
    operands, owner_field = record_filter.where.operands, store.get_state().live.owner_field
    for operand in operands[:MAX_HINTED_VALUES]:
        rest = replace(record_filter, where=And(tuple(other for other in operands if other is not operand)))
        match operand:
            case Contains("terms", terms) if len(terms) <= MAX_HINTED_VALUES:
                if unknown_tags := store.run_on_live_generation(
                    partial(describe_unknown_tags, tags=terms, record_filter=rest)
                ):
                    return f"No matching record has the tag {unknown_tags}."
            case Comparison(name) if name not in TEXT_FIELDS:
                if hint := _describe_unmatched_comparison(store, operand, rest, is_private=name == owner_field):
                    return hint
    return None


def _describe_unmatched_comparison(
    store: Store, comparison: Comparison, record_filter: RecordFilter, *, is_private: bool
) -> str | None:
    name, names, texts = comparison.name, set[str](), set[str]()
    for metadata in islice(_iter_metadata(store, record_filter), MAX_SCANNED_ROWS):
        names.update(metadata)
        items = value if isinstance(value := metadata.get(name), list) else (value,)
        texts.update(item for item in items if isinstance(item, str))
    if names and name not in names and (unknown_name := describe_unknown_names(store, [name], record_filter)):
        return f"No record has the metadata {unknown_name}."
    is_descriptive = name.lower() in PLACE_NAMES.union(STANDARD_NAMES)
    is_hinted = comparison.operator == "==" and len(comparison.values) <= MAX_HINTED_VALUES and not is_private
    for value in comparison.values if is_hinted else ():
        # Another name may also hide records from the caller, so it gets only the same value in another spelling.
        alternatives = [text for text in texts if is_descriptive or fold_text(text) == fold_text(str(value))]
        # A value that some record has is no typo, and may be what hides the others.
        if (suggestion := _format_suggestion(str(value), alternatives)) and not _matches_any(store, comparison):
            return f"No record has the {name[:80]} {str(value)[:80]!r}{suggestion}."
    return None


def _matches_any(store: Store, condition: Condition) -> bool:
    record_filter = NO_FILTER.with_conditions(condition)

    def count_sample(live: Generation) -> int:
        return len(live.sample_rows(record_filter, ["id"], 1))

    return bool(store.run_on_live_generation(count_sample))


def _scan_names(store: Store, record_filter: RecordFilter, required_names: Sequence[str]) -> set[str]:
    """Return the metadata names of the records. The scan ends early once it has found all `required_names`."""
    names = set[str]()
    for metadata in _iter_metadata(store, record_filter) if required_names else ():
        names.update(metadata)
        if names.issuperset(required_names):
            break
    return names


def _iter_metadata(store: Store, record_filter: RecordFilter) -> Iterator[dict[str, Any]]:
    for page in store.scan(record_filter, ["metadata"]):
        yield from map(orjson.loads, page["metadata"].to_pylist())


def _find_near_identical(name: str, names: Iterable[str]) -> str | None:
    """Return the first of `names` that differs from `name` only by case and separators, or by one typo."""
    typed = _fold_name(name)
    max_distance = int(len(typed) >= MIN_MISSPELLED_LENGTH and not typed[-1].isdigit())  # flag2 isn't a typo of flag1
    return min((other for other in names if OSA.distance(typed, _fold_name(other)) <= max_distance), default=None)


def _fold_name(name: str) -> str:
    return "".join(filter(str.isalnum, fold_text(name))) or name


def _format_suggestion(text: str, alternatives: Collection[str]) -> str:
    alternative_by_folded = {fold_text(other): other for other in sorted(alternatives)}
    matches = difflib.get_close_matches(fold_text(text)[:100], alternative_by_folded, 1, MIN_VALUE_SIMILARITY)
    return f" (did you mean {alternative_by_folded[matches[0]][:200]!r}?)" if matches else ""
