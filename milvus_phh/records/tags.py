"""Parsing of tags in their various text forms, and normalization of tags for comparison."""

import ast
import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.errors import InputError
from milvus_phh.records.batch import get_list_lengths, to_list_array

_ITEM = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?\d++(?:\.\d++)?|null|None|nan)"""
# Commas are optional: pandas writes the arrays that it read from Parquet as ['a' 'b'].
_LIST = re.compile(rf"[\[({{]\s*+(?:{_ITEM}\s*+,?\s*+)*+[\])}}]", re.DOTALL)
_LIST_PREFIX = re.compile(r"""\[\s*['"]""")
_SEPARATORS = {"auto": r"[,;|\n]", ",": ",", ";": ";", "|": r"\|"}


@lru_cache(maxsize=2**16)
def normalize_tag(tag: str) -> str:
    """Return the term for `tag`, which is independent of case, Unicode form, whitespace and leading #."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", tag).casefold())
    return " ".join(folded.split()).lstrip("# ")


def parse_tags(cell: Any, separator: str = "auto") -> list[str]:
    """Parse one row's tags from a list or a string. Raise InputError if `cell` is malformed."""
    cell = cell.decode() if isinstance(cell, bytes) else cell
    if isinstance(cell, str):
        return _split_tag_string(cell.strip(), separator)
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)
    items = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    items = [item.decode() if isinstance(item, bytes) else item for item in items]
    if any(not isinstance(item, str | int | float | np.number | None) for item in items):
        raise InputError("must be a list of strings, or one string")
    return [str(item) for item in items if item is not None and item == item]


def _split_tag_string(text: str, separator: str) -> list[str]:
    if _LIST.fullmatch(text):
        items = re.findall(_ITEM, text, re.DOTALL)
        return [_parse_list_item(item) for item in items if item not in ("null", "None", "nan")]
    if _LIST_PREFIX.match(text):
        raise InputError("starts with a list literal that is incomplete or malformed")
    if unquoted_list := re.fullmatch(r"\[([^\[\]]*)\]|\{([^{}]*)\}", text):  # as Spark and PostgreSQL write lists
        return [item.strip().strip('"') for item in (unquoted_list[1] or unquoted_list[2] or "").split(",")]
    if separator == "space":  # Flickr puts a tag of several words in double quotes
        return [quoted or unquoted for quoted, unquoted in re.findall(r'"([^"]*)"|(\S+)', text)]
    hashtag_pattern = r"|\s(?=#)" if separator == "auto" and text.startswith("#") else ""
    return re.split(_SEPARATORS[separator] + hashtag_pattern, text)


def _parse_list_item(item: str) -> str:
    if item[0] not in "'\"":
        return item
    try:
        return str(json.loads(item))
    except ValueError:
        try:
            return str(ast.literal_eval(item))
        except SyntaxError, ValueError:
            raise InputError(f"contains an invalid string literal: {item[:40]}") from None


def is_space_separated(cells: list[Any]) -> bool:
    """Return whether the string cells average several words each, and almost none contains a separator."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    separated_count = sum(bool(re.search(r"[,;|\n]|^\s*[#\[]", text)) for text in texts)
    word_count = sum(len(text.split()) for text in texts)
    return len(texts) > 1 and separated_count <= len(texts) // 50 and word_count >= 2.5 * len(texts)


def normalize_tag_lists(lists: pa.Array) -> tuple[pa.Array, pa.Array, NDArray[np.float64]]:
    """Normalize each row's tags, and remove empty and duplicate ones.

    Returns:
        Per row: the tags in their original spelling, their terms, and an upper bound on their bytes in Milvus.
    """
    encoded_tags = lists.flatten().fill_null("").dictionary_encode()
    distinct_tags = [tag.strip() for tag in encoded_tags.dictionary.to_pylist()]
    terms = pa.array([normalize_tag(tag) for tag in distinct_tags], pa.string())
    encoded_terms = terms.dictionary_encode()
    stored_bytes = np.array([_estimate_stored_bytes(tag) for tag in distinct_tags], np.int64)

    row_indices = np.repeat(np.arange(len(lists)), get_list_lengths(lists))
    tag_indices = np.asarray(encoded_tags.indices)
    # Keep the first occurrence of each (row, term) pair, unless the term is empty.
    pair_keys = row_indices * len(distinct_tags) + np.asarray(encoded_terms.indices)[tag_indices]
    first_indices = np.sort(np.unique(pair_keys, return_index=True)[1])
    first_indices = first_indices[stored_bytes[tag_indices[first_indices]] > 0]
    row_indices, tag_indices = row_indices[first_indices], tag_indices[first_indices]
    tag_counts = np.bincount(row_indices, minlength=len(lists))
    return (
        to_list_array(pa.array(distinct_tags, pa.string()).take(tag_indices), tag_counts),
        to_list_array(terms.take(tag_indices), tag_counts),
        np.bincount(row_indices, stored_bytes[tag_indices], len(lists)).astype(np.float64),
    )


@lru_cache(maxsize=2**16)
def _estimate_stored_bytes(tag: str) -> int:
    """Return an upper bound on the bytes that `tag` occupies in Milvus, or 0 if its term is empty."""
    term = normalize_tag(tag).encode()
    return len(term) and len(json.dumps(tag, ensure_ascii=False).encode()) + 3 * len(term) + 4


def convert_indicator_labels(cells: list[Any]) -> list[Any]:
    """Convert 0/1 indicator vectors to the indices of their ones. Return `cells` unchanged if any has other values."""
    indicator_values = {
        "0": False,
        "0.0": False,
        "0.": False,
        "false": False,
        "1": True,
        "1.0": True,
        "1.": True,
        "true": True,
    }
    vectors: dict[int, list[bool]] = {}
    for row_index, cell in enumerate(cells):
        items = re.findall(r"[^\s,;|\[\]()]+", cell) if isinstance(cell, str) else cell
        if isinstance(items, list | tuple | np.ndarray) and len(items):
            if len(items) < 2 or not all(str(item).lower() in indicator_values for item in items):
                return cells
            vectors[row_index] = [indicator_values[str(item).lower()] for item in items]
    return [
        [str(label_index) for label_index in np.flatnonzero(vectors[row_index])] if row_index in vectors else cell
        for row_index, cell in enumerate(cells)
    ]
