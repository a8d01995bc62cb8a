"""Parsing of the arguments `where` and `scope` into conditions."""

import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import orjson

from milvus_phh.errors import InputError
from milvus_phh.records.cells import to_record_id
from milvus_phh.records.conditions import (
    ORDERING_OPERATORS,
    And,
    Comparison,
    Condition,
    Contains,
    Not,
    Or,
    ScopeValue,
    Value,
    combine_conditions,
)
from milvus_phh.records.metadata import to_json_value
from milvus_phh.records.tags import normalize_tag

MAX_CLAUSES, MAX_DEPTH, MAX_VALUES, MAX_BYTES = 256, 16, 10_000, 2_000_000
OPERATORS = ("==", "!=", *ORDERING_OPERATORS)
END_OF_DAY = "~"
"""After an ISO date, it sorts after every time of that day."""
_DAY_OR_MONTH = re.compile(r"\d{4}-\d\d(-\d\d)?")


def parse_where(where: Mapping[str, Any] | None) -> And:
    """Parse a filter such as {"year": {">=": 2019}, "$or": [{"public": True}, {"user": ["u1", "u2"]}]}.

    Raises:
        InputError: If it is malformed or exceeds a limit.
    """
    return _WhereParser().parse_mapping(where or {}, 0)


def parse_scope(scope: Mapping[str, Any]) -> list[ScopeValue]:
    """Parse a scope, which has one value per key. Reads require these values, and writes assign them."""
    values = {str(name): _convert_value(value) for name, value in scope.items()}
    if not values or not all(isinstance(value, Value) for value in values.values()):
        raise InputError('A scope needs at least one key, and a string or a number for each, as in user="u1".')
    _count_bytes([*values, *values.values()])
    return [ScopeValue(name, value) for name, value in values.items()]


class _WhereParser:
    """It counts as it parses, so that input beyond a limit is refused before it is converted."""

    def __init__(self) -> None:
        self._clause_count = self._value_count = self._byte_count = 0

    def parse_mapping(self, where: Any, depth: int) -> And:
        if not isinstance(where, Mapping):
            raise InputError('In `where`, $not takes a filter, as in {"id": "a"}; $and and $or take a list of filters.')
        if depth > MAX_DEPTH:
            raise InputError(f"`where` nests $and, $or and $not more than {MAX_DEPTH} deep.")
        self._count_clause()
        return combine_conditions(*(self._parse_item(str(name), operand, depth) for name, operand in where.items()))

    def _parse_item(self, name: str, operand: Any, depth: int) -> Condition:
        if name == "$not":
            return Not(self.parse_mapping(operand, depth + 1))
        if name in ("$and", "$or"):
            items = operand if isinstance(operand, list | tuple) else [None]
            return (And if name == "$and" else Or)(tuple(self.parse_mapping(item, depth + 1) for item in items))
        if name.startswith("$"):
            raise InputError(f"In `where`, {name[:40]!r} is not one of $and $or $not.")
        return And(tuple(self._parse_comparisons(name, operand)))

    def _parse_comparisons(self, name: str, comparisons: Any) -> Iterator[Condition]:
        is_explicit = isinstance(comparisons, Mapping) and comparisons
        for symbol, operand in comparisons.items() if is_explicit else [("==", comparisons)]:
            if symbol not in OPERATORS:
                raise InputError(f"In `where`, {str(symbol)[:40]!r} is not one of {' '.join(OPERATORS)}.")
            self._count_clause()
            values = self._parse_values(name, operand)
            if symbol in ORDERING_OPERATORS:
                yield _create_bound(name, symbol, operand, values)
            else:
                yield _create_equality(name, values) if symbol == "==" else Not(_create_equality(name, values))

    def _parse_values(self, name: str, operand: Any) -> list[Value]:
        self._value_count += len(operand) if _is_collection(operand) else 1
        if self._value_count > MAX_VALUES:
            raise InputError(f"`where` exceeds the limit of {MAX_VALUES:,} values.")
        items = operand if _is_collection(operand) else [operand]
        values = [item if type(item) is str else _convert_value(item) for item in items]
        if not all(issubclass(value_type, Value) for value_type in set(map(type, values))):
            raise InputError(f"In `where`, {name[:80]!r} must be compared with strings, numbers, dates or booleans.")
        self._byte_count += _count_bytes([name, *values])
        if self._byte_count > MAX_BYTES:
            raise InputError(f"`where` exceeds the limit of {MAX_BYTES:,} bytes of text.")
        return values

    def _count_clause(self) -> None:
        self._clause_count += 1
        if self._clause_count > MAX_CLAUSES:
            raise InputError(
                f"`where` exceeds the limit of {MAX_CLAUSES} filters and comparisons."
                ' Give alternatives as a list, as in {"user": ["u1", "u2"]}.'
            )


def _create_equality(name: str, values: list[Value]) -> Condition:
    if name == "tags":
        return Contains("terms", tuple(normalize_tag(str(value)) for value in values))
    return Comparison(name, "==", tuple(map(to_record_id, values) if name == "id" else values))


def _create_bound(name: str, symbol: str, operand: Any, values: list[Value]) -> Comparison:
    if name == "tags":
        raise InputError("In `where`, tags take only == and !=.")
    if _is_collection(operand) or isinstance(bound := values[0], bool):
        raise InputError(f"In `where`, {name[:80]!r} {symbol} takes one string, number or date.")
    if symbol in ("<=", ">") and isinstance(bound, str) and _DAY_OR_MONTH.fullmatch(bound):
        bound += END_OF_DAY
    return Comparison(name, symbol, (bound,))


def _is_collection(operand: Any) -> bool:
    """Whether `operand` is a list, a set, an array or the like."""
    is_scalar = isinstance(operand, str | bytes | Mapping) or getattr(operand, "ndim", 1) == 0
    return isinstance(operand, Sized) and not is_scalar


def _convert_value(value: Any) -> Any:
    """Convert a scalar as in a record's metadata; for example, a date becomes a string. A container gives None."""
    try:
        return orjson.loads(orjson.dumps(to_json_value(value, -1)))
    except ValueError, orjson.JSONEncodeError:
        return None


def _count_bytes(values: Sequence[Any]) -> int:
    try:
        return len("".join([value for value in values if type(value) is str]).encode())
    except UnicodeError:
        raise InputError("`where` contains text that isn't valid Unicode.") from None
