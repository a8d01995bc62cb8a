"""Parsers for metadata arguments. A value is parsed like a spreadsheet cell, or as a string if it is quoted."""

import re
from typing import Any

import orjson

from milvus_phh.errors import InputError

_CONDITION_PATTERN = re.compile(r"\s*([^<>=!]+?)\s*(>=|<=|!=|==|=|<|>)(?![<>=])(.*)", re.DOTALL)


def parse_conditions(arguments: list[str] | None) -> dict[str, Any]:
    """Parse --where arguments, such as `year>=2019` and `camera=a`, into `{name: {operator: value}}`.

    The values of `==` and `!=` are lists: repeated `=` conditions on one name match any of their values. An
    argument may also be a JSON object, as `where` takes it in Python.

    Raises:
        InputError: If an argument is malformed, or repeats an ordering operator for the same name.
    """
    where: dict[str, Any] = {}
    for text in arguments or ():
        if text.lstrip().startswith("{"):
            where.setdefault("$and", []).append(_parse_json_condition(text))
            continue
        if not (match := _CONDITION_PATTERN.fullmatch(text)):
            raise InputError(
                f"--where expects a name, one of = != < <= > >=, and a value; got {text!r}. Quote the condition."
            )
        name, operator, value = match[1], "==" if match[2] == "=" else match[2], _parse_value(match[3])
        comparisons = where.setdefault(name, {})
        if operator in ("==", "!="):  # 123 may be stored as a number or as a string, so compare with both.
            raw_value = match[3].strip()
            is_text = value is None or name in ("id", "title", "tags")
            variants = [value] if isinstance(value, str) else [raw_value] if is_text else [value, raw_value]
            comparisons[operator] = [*comparisons.get(operator, ()), *variants]
        elif operator in comparisons:
            raise InputError(f"--where specifies {name}{operator} more than once.")
        else:
            comparisons[operator] = value
    return where


def parse_assignments(arguments: list[str]) -> dict[str, Any]:
    """Parse `name=value` arguments into a dictionary."""
    if invalid_arguments := [text for text in arguments if not text.partition("=")[0].strip() or "=" not in text]:
        raise InputError(f"Expected metadata as name=value, got {invalid_arguments[0]!r}.")
    return {name.strip(): _parse_value(value) for name, _, value in (text.partition("=") for text in arguments)}


def _parse_json_condition(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(f"--where starts with {{, but is not valid JSON: {error}.") from None


def _parse_value(text: str) -> Any:
    from milvus_phh.records.metadata import parse_cell

    quoted_match = re.fullmatch(r"""\s*(["'])(.*)\1\s*""", text, re.DOTALL)
    return quoted_match[2] if quoted_match else parse_cell(text.strip(), decimal_comma=False)
