"""Evaluation of conditions in Python. This defines their meaning, on which Milvus's releases disagree."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from milvus_phh.records.conditions import TEXT_FIELDS, And, Comparison, Condition, Contains, Not, Or, iter_leaves
from milvus_phh.store.backend import Columns
from milvus_phh.store.filters import escape_term
from milvus_phh.store.keys import KEY


def list_condition_fields(condition: Condition) -> list[str]:
    """Return the fields that `evaluate_condition` reads."""
    names = ("tags" if isinstance(leaf, Contains) else leaf.name for leaf, _ in iter_leaves(condition))
    return list(dict.fromkeys(name if name in ("tags", *TEXT_FIELDS) else "metadata" for name in names))


def evaluate_condition(condition: Condition, columns: Columns) -> NDArray[np.bool_]:
    """Return the mask of the rows of `columns` that pass `condition`."""
    return ConditionEvaluator(columns).evaluate(condition)


def select_passing_rows(condition: Condition, columns: Columns) -> Columns:
    if (mask := evaluate_condition(condition, columns)).all():
        return columns
    indices = np.flatnonzero(mask).tolist()
    return {
        name: values[mask] if isinstance(values, np.ndarray) else [values[index] for index in indices]
        for name, values in columns.items()
    }


def parse_json_rows(values: Sequence[bytes]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = orjson.loads(b"[%b]" % b",".join(values))
    return rows


class ConditionEvaluator:
    """It parses the rows' JSON once, for any number of conditions."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._row_count = columns, len(columns[KEY])

    def evaluate(self, condition: Condition) -> NDArray[np.bool_]:
        match condition:
            case And(operands):
                return reduce(np.logical_and, map(self.evaluate, operands), np.ones(self._row_count, bool))
            case Or(operands):
                return reduce(np.logical_or, map(self.evaluate, operands), np.zeros(self._row_count, bool))
            case Not(operand):
                return ~self.evaluate(operand)
            case Contains(list_name, items):
                escaped_items = set(map(escape_term, items))
                return np.array([not escaped_items.isdisjoint(row.get(list_name, ())) for row in self._tags], bool)
            case Comparison(name):
                values = self._columns[name] if name in TEXT_FIELDS else [row.get(name) for row in self._metadata]
                return np.array(condition.evaluate(values), bool)

    @cached_property
    def _tags(self) -> list[dict[str, Any]]:
        return parse_json_rows(self._columns["tags"])

    @cached_property
    def _metadata(self) -> list[dict[str, Any]]:
        return parse_json_rows(self._columns["metadata"])
