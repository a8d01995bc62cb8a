"""From a scope and a RecordFilter to a Milvus expression.

The scope is compiled exactly. For `where`, the expression only narrows the rows that Python then tests, so it leaves
out whatever some Milvus would misread. That includes negation: Lite has no `not`, and from 2.6.20 a server drops a row
under `not` if its value is missing or has another type.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from milvus_phh.errors import InputError
from milvus_phh.records.conditions import TEXT_FIELDS, And, Comparison, Condition, Contains, Not, Or, ScopeValue, Value
from milvus_phh.records.tokens import get_list_token
from milvus_phh.store.backend import Backend, Columns, RecordTable
from milvus_phh.store.filter_evaluation import parse_json_rows
from milvus_phh.store.filters import (
    ALWAYS,
    LIST_OWNER,
    NEVER,
    NO_OWNER,
    RecordFilter,
    escape_term,
    format_value,
    hash_owner,
    join_conditions,
)
from milvus_phh.store.keys import KEY, KeyRange
from milvus_phh.store.models import GenerationSpec
from milvus_phh.store.user_expressions import validate_expression

_PORTABLE_NAME = re.compile(r"(?!.*[\U00010000-\U0010ffff])[^\W\d][\w -]*")
_CONTROL_CHARACTER, _SURROGATE = re.compile(r"[\x00-\x1f]"), re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class FilterCompiler:
    backend: Backend
    table: RecordTable
    spec: GenerationSpec
    scope: Sequence[ScopeValue]

    def restrict_to_scope(self, *conditions: str, key_range: KeyRange | None = None) -> str:
        """Return the conjunction of the scope, which may be a list of keys, `conditions` and any `key_range`.

        It is empty if every row passes.
        """
        parts = [*self._compile_scope(key_range), key_range.condition if key_range else ALWAYS, *conditions]
        return NEVER if NEVER in parts else " and ".join(part for part in parts if part != ALWAYS)

    def compile(self, record_filter: RecordFilter, key_range: KeyRange | None = None) -> str:
        """Return a condition for the rows that pass `record_filter`, and for some that fail its `where`."""
        conditions = [self.compile_condition(record_filter.where), self.compile_condition(record_filter.matching)]
        if record_filter.is_tagged:
            conditions.append('tags["terms"][0] > ""')
        if record_filter.filter and record_filter.filter.strip():
            conditions.append(f"({validate_expression(record_filter.filter)})")
        if _SURROGATE.search("".join(conditions)):
            raise InputError("The filter isn't valid Unicode.")
        return self.restrict_to_scope(*conditions, key_range=key_range)

    def compile_condition(self, condition: Condition, is_negated: bool = False) -> str:
        """Return an expression that at least the rows pass for which `condition` holds, or fails if `is_negated`."""
        match condition:
            case And(operands) | Or(operands):
                parts = [self.compile_condition(operand, is_negated) for operand in operands]
                return join_conditions("and" if isinstance(condition, And) != is_negated else "or", parts)
            case Not(operand):
                return self.compile_condition(operand, not is_negated)
            case Comparison("id", "==", ids) if is_negated:  # not by key: see `build_key_filter`
                portable_ids = [record_id for record_id in ids if _is_portable("id", [record_id])]
                return f"id not in {format_value(portable_ids)}" if portable_ids else ALWAYS
            case _ if is_negated:
                return ALWAYS
            case Contains(list_name, items):
                return self.backend.build_term_filter(list_name, list(map(escape_term, items))) if items else NEVER
            case _:
                return self._compile_comparison(condition)

    def _compile_comparison(self, comparison: Comparison) -> str:
        name, values, has_list_tokens = comparison.name, comparison.values, self.spec.has_current_tokens
        if name == self.spec.owner_field and name not in TEXT_FIELDS and comparison.operator == "==":
            return f"owner in {[*map(hash_owner, values), LIST_OWNER if has_list_tokens else NO_OWNER]}"
        if not _is_portable(name, values):
            return ALWAYS
        if name in TEXT_FIELDS:
            texts = comparison.values_by_type.get(str)
            return _compare_scalar(name, comparison.operator, texts) if texts else NEVER
        field, groups = f'metadata["{name}"]', list(comparison.values_by_type.values())
        scalar_tests = [_compare_scalar(field, comparison.operator, group) for group in groups]
        list_test = self.backend.build_term_filter("words", [get_list_token(name)]) if has_list_tokens else ALWAYS
        if list_test != NEVER and comparison.operator == "==":
            # An integer literal matches no element that was stored as a float, but a float matches both.
            groups = [{float(value) if type(value) is int else value for value in group} for group in groups]
            element_tests = [self.backend.build_element_filter(field, list(group)) for group in groups]
            list_test = list_test if ALWAYS in element_tests else join_conditions("or", element_tests)
        return join_conditions("or", [*scalar_tests, list_test])

    def _compile_scope(self, key_range: KeyRange | None) -> list[str]:
        """If Milvus can't be given one of its values, they are tested here, and Milvus gets the keys that pass."""
        conditions = [
            f"owner in [{hash_owner(item.value)}]"
            if item.name == self.spec.owner_field
            else f'metadata["{item.name}"] == {format_value(item.value)}'
            for item in self.scope
            if item.name == self.spec.owner_field or _is_portable(item.name, [item.value])
        ]
        if len(conditions) == len(self.scope):
            return conditions
        keys = list[str]()
        for each_range in [key_range] if key_range else self.table.iter_key_ranges():
            columns = self.table.query(" and ".join([each_range.condition, *conditions]), [KEY, "metadata"])
            keys += filter(None, mask_unmatched_keys(columns, self.scope))
        return [self.table.build_key_filter(keys) if keys else NEVER]


def mask_unmatched_keys(columns: Columns, scope: Sequence[ScopeValue]) -> list[str]:
    """Return each row's key, or an empty string if it is outside `scope`."""
    rows = zip(columns[KEY], parse_json_rows(columns["metadata"]), strict=True)
    return [key if all(item.matches(metadata) for item in scope) else "" for key, metadata in rows]


def _is_portable(name: str, values: Iterable[Value]) -> bool:
    text = "".join([value for value in values if isinstance(value, str)])
    return bool(_PORTABLE_NAME.fullmatch(name)) and not _CONTROL_CHARACTER.search(text)


def _compare_scalar(field: str, operator: str, values: set[Value]) -> str:
    """`values` have one type.

    Milvus 2.6.8 to 2.6.25 lose rows or fail if a list mixes types, even integers with floats. They also merge
    alternative equalities into such a list, which the conjunction prevents.
    """
    if operator != "==":
        return f"{field} {operator} {format_value(next(iter(values)))}"
    literals: list[Value] = list(map(float, values) if float in map(type, values) else values)
    return f"({field} in {format_value(literals)} and {ALWAYS})"
