"""Milvus 2.4.24 to 3.0.8 misread Han characters above U+FFFF in a filter, unless they are escaped."""

import re

from milvus_phh.store.filters import STRING_LITERAL

_SUPPLEMENTARY_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
_SUBSCRIPT_OR_LITERAL = re.compile(rf"(?:metadata|tags|\])\s*\[\s*(?:{STRING_LITERAL})|({STRING_LITERAL})")


def escape_supplementary_characters(condition: str) -> str:
    """Write the characters above U+FFFF in string values as `\\UXXXXXXXX`. A JSON key's escapes aren't decoded."""
    if condition.isascii():
        return condition

    def escape_literal(match: re.Match[str]) -> str:
        return _SUPPLEMENTARY_CHARACTER.sub(lambda found: f"\\U{ord(found[0]):08X}", match[1]) if match[1] else match[0]

    return _SUBSCRIPT_OR_LITERAL.sub(escape_literal, condition)
