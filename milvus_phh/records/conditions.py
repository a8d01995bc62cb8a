"""Conditions on records, as a tree of values. Untrusted text is safe in them, since they are never parsed."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

Value = str | int | float | bool

TEXT_FIELDS = ("id", "title")
"""In a comparison, these name a record's own fields. Any other name is that of metadata."""
ORDERING_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Comparison:
    """It holds if the value called `name`, or any element of a list, satisfies `operator`."""

    name: str
    operator: str
    values: tuple[Value, ...]
    """`==` matches any of them. An ordering operator has exactly one."""

    @cached_property
    def values_by_type(self) -> dict[type, set[Value]]:
        groups: dict[type, set[Value]] = {}
        for _, run in groupby(self.values, type):
            values = list(run)
            groups.setdefault(get_value_type(values[0]), set()).update(values)
        return groups

    def evaluate(self, stored_values: Iterable[Any]) -> list[bool]:
        """Return whether it holds for each of `stored_values`."""
        groups = self.values_by_type | {int: self.values_by_type.get(float, set())}
        compare = ORDERING_OPERATORS.get(self.operator)

        def matches(value: Any) -> bool:
            if values := groups.get(type(value)):
                return compare(value, self.values[0]) if compare else value in values
            return type(value) is list and any(type(item) is not list and matches(item) for item in value)

        return list(map(matches, stored_values))


@dataclass(frozen=True)
class Contains:
    """It holds if any of `items` is among a record's normalized tags ("terms") or its tokens ("words")."""

    list_name: Literal["terms", "words"]
    items: tuple[str, ...]


@dataclass(frozen=True)
class And:
    operands: tuple[Condition, ...]


@dataclass(frozen=True)
class Or:
    operands: tuple[Condition, ...]


@dataclass(frozen=True)
class Not:
    operand: Condition


type Condition = Comparison | Contains | And | Or | Not
TRUE = And(())


@dataclass(frozen=True)
class ScopeValue:
    """A metadata value that every record of a scope has. Unlike in a comparison, a list doesn't match."""

    name: str
    value: Value

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        stored_value = metadata.get(self.name)
        return get_value_type(stored_value) is get_value_type(self.value) and stored_value == self.value


def combine_conditions(*conditions: Condition) -> And:
    """Return the conjunction of `conditions`, without nested conjunctions."""
    groups = (combine_conditions(*item.operands).operands if isinstance(item, And) else (item,) for item in conditions)
    return And(tuple(operand for group in groups for operand in group))


def iter_leaves(condition: Condition, is_negated: bool = False) -> Iterator[tuple[Comparison | Contains, bool]]:
    """Yield each leaf of `condition`, and whether it is under an odd number of negations."""
    match condition:
        case And(operands) | Or(operands):
            for operand in operands:
                yield from iter_leaves(operand, is_negated)
        case Not(operand):
            yield from iter_leaves(operand, not is_negated)
        case _:
            yield condition, is_negated


def list_metadata_names(condition: Condition, *, only_negated: bool = False) -> list[str]:
    leaves = (leaf for leaf, is_negated in iter_leaves(condition) if is_negated or not only_negated)
    names = (leaf.name for leaf in leaves if isinstance(leaf, Comparison) and leaf.name not in TEXT_FIELDS)
    return list(dict.fromkeys(names))


def get_value_type(value: Any) -> type:
    """Return the type by which `value` is compared. Integers and floats both count as float."""
    return float if type(value) is int else type(value)
