"""Validation of the Milvus expressions that users give as `filter`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from milvus_phh.errors import InputError
from milvus_phh.store.errors import RequestError
from milvus_phh.store.filters import STRING_LITERAL, RecordFilter, join_conditions

MAX_CHARACTERS, MAX_DEPTH, MAX_OPERATORS = 20_000, 16, 200

_STRING = re.compile(STRING_LITERAL)
_LIST_ITEM = rf"{STRING_LITERAL}|[-+.\w]++"
_CONTAINS_LIST = re.compile(
    rf"{STRING_LITERAL}|(?i:(?:json|array)_contains_(any|all))\s*+\(((?:{STRING_LITERAL}|[^,\"'])++),"
    rf"\s*+\[((?:\s*+(?:{_LIST_ITEM})\s*+,?)++)\s*+\]\s*+\)"
)
_OPERATOR = re.compile(r"(?i)[!~+*/%&|^<>=]|(?<![,\[])(?<!, )-|\b(?:not|and|or)\b")
_UNSAFE_DIVISION = re.compile(r"[/%](?!\s*+[1-9][0-9]{0,8}+(?:\.[0-9]++)?+\s*+(?![*.\w]))")


def validate_expression(expression: str) -> str:
    """Return `expression` in a form that can't crash Milvus, or raise InputError."""
    if len(expression) > MAX_CHARACTERS:
        raise InputError(f"The filter is longer than the limit of {MAX_CHARACTERS:,} characters.")
    without_strings, depth = _STRING.sub("s", expression), 0
    if '"' in without_strings or "'" in without_strings:
        raise InputError("The filter has an unclosed quotation mark.")
    for bracket in re.findall(r"[()\[\]]", without_strings):
        depth += 1 if bracket in "([" else -1
        if not 0 <= depth <= MAX_DEPTH:
            break
    if depth:
        raise InputError(f"The filter's brackets don't match, or nest more than {MAX_DEPTH} deep.")
    if len(_OPERATOR.findall(without_strings)) > MAX_OPERATORS:
        raise InputError(f"The filter has more than {MAX_OPERATORS} operators. Use `in [...]` for lists of values.")
    if _UNSAFE_DIVISION.search(without_strings):  # dividing by zero crashes both Lite and a server
        raise InputError("In a filter, / and % must be followed by a plain number of at least 1.")
    expression = _CONTAINS_LIST.sub(_expand_contains_list, expression)
    if re.search("(?i)_contains_a(ny|ll)", _STRING.sub("s", expression)):
        raise InputError("In a filter, json_contains_any and json_contains_all take a list of plain values.")
    return expression


@contextmanager
def translate_filter_errors(record_filter: RecordFilter) -> Iterator[None]:
    """Turn a refusal that has no other known cause into an InputError about the user's expression, if there is one."""
    try:
        yield
    except RequestError as error:
        if not record_filter.filter or type(error) is not RequestError:
            raise
        reason = "It compares values of different kinds." if "val_case" in str(error) else error
        raise InputError(
            f"The filter can't be used. {reason}\n"
            'Name metadata as in metadata["year"] >= 2020, and give ids as text, as in id in ["1", "2"].'
        ) from None


def _expand_contains_list(match: re.Match[str]) -> str:
    """Test each item separately, since Milvus Lite overruns a buffer when it is given a list of texts."""
    if not match[1]:  # a string literal
        return match[0]
    conditions = [f"json_contains({match[2]}, {item})" for item in re.findall(_LIST_ITEM, match[3])]
    return join_conditions("or" if match[1].lower() == "any" else "and", conditions)
