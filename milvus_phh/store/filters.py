"""Which records a read applies to, and the building blocks of Milvus's filter expressions."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from milvus_phh.records.batch import COVERAGE_NONE
from milvus_phh.records.conditions import TRUE, And, Condition, Value, combine_conditions

TERM_LISTS = ("terms", "words")
"""The lists in the field `tags` that a filter searches."""
NEVER, ALWAYS = f"known < {COVERAGE_NONE}", f"known >= {COVERAGE_NONE}"
NO_OWNER, LIST_OWNER = 0, -1
"""The field `owner` of a record that lacks the owner's name, and of one that has a list for it."""
STRING_LITERAL = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""

_UNSAFE_CHARACTER = re.compile(r"""[%"'\\\x00-\x1f\x7f]""")


@dataclass(frozen=True)
class RecordFilter:
    """The conditions that a record must all pass. By default there are none.

    Attributes:
        where: It is tested in Python, on each row that Milvus returns.
        filter: The user's own Milvus expression.
        matching: A condition on tags and tokens, without negation, which Milvus alone tests.
        is_tagged: It has at least one tag.
    """

    where: And = TRUE
    filter: str | None = None
    matching: Condition = TRUE
    is_tagged: bool = False

    def with_conditions(self, *conditions: Condition) -> RecordFilter:
        return replace(self, where=combine_conditions(self.where, *conditions))


NO_FILTER = RecordFilter()


def escape_term(term: str) -> str:
    """Return a term as it is stored and queried. Lite and servers unescape differently, so it has no backslash."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", term)


def format_value(value: Value | list[Value]) -> str:
    """Return the literal for a value or list that has no control character."""
    return json.dumps(value, ensure_ascii=False)


def join_conditions(operator: Literal["and", "or"], conditions: Sequence[str]) -> str:
    """Join `conditions` as a balanced tree, since Milvus's parsers recurse. ALWAYS and NEVER are simplified."""
    neutral, decisive = (ALWAYS, NEVER) if operator == "and" else (NEVER, ALWAYS)
    conditions = [decisive] if decisive in conditions else [item for item in conditions if item != neutral]
    if len(conditions) <= 1:
        return conditions[0] if conditions else neutral
    half = len(conditions) // 2
    return f"({join_conditions(operator, conditions[:half])} {operator} {join_conditions(operator, conditions[half:])})"


@lru_cache(maxsize=2**16, typed=True)
def hash_owner(value: Value) -> int:
    """Return the positive value of the field `owner`. The hash is cryptographic, as users may choose their names."""
    canonical = int(value) if isinstance(value, float) and value.is_integer() else value
    return int.from_bytes(hashlib.sha256(json.dumps(canonical).encode()).digest()[:8]) >> 1 or 1
