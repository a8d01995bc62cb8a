"""The tokens that are stored with a record, by which a filter finds its words and values.

A token without a prefix is the stem of a word of the title or of a tag. A change here, or in `words`, needs a new
TOKEN_VERSION, which makes `migrations.tokens` rewrite stored rows.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from milvus_phh.records.words import fold_text, split_stems, split_words, stem_word

TOKEN_VERSION = 1
PLACE_PREFIX, VALUE_PREFIX = "@", "="
"""Before the stem of a word of a place, and of other metadata or of the file name."""
FILE_PREFIX, DATE_PREFIX, FOLDED_TAG_PREFIX, LIST_PREFIX = "/", "#", "~", "["

PLACE_NAMES = frozenset({"place", "country", "city", "town", "state", "region", "location"})
MAX_TEXT_CHARACTERS = 100
LIST_TOKEN_COUNT = 64
FILE_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")

_DATE = re.compile(r"\d{4}(-\d\d){0,2}(?![\d-])")
_DATE_OR_ADDRESS = re.compile(r"\d{4}-\d\d-\d\d|\w+://|/")


def iter_record_tokens(
    record_id: str, file: str | None, title: str | None, terms: Sequence[str], metadata: Mapping[str, Any]
) -> Iterator[str]:
    """Yield a record's tokens, the most important first. Some may repeat."""
    yield from (get_list_token(name) for name, value in metadata.items() if isinstance(value, list))
    if date := get_record_date(metadata):
        yield from (DATE_PREFIX + date[:length] for length in (4, 7, 10))
    for file_name in {get_file_name(record_id): 0, get_file_name(file or ""): 0}:
        if words := split_words(file_name):
            yield FILE_PREFIX + "".join(words)
            yield from (VALUE_PREFIX + stem_word(word) for word in words if word.isalpha() and len(word.encode()) > 2)
    for name, text in iter_short_texts(metadata):
        yield from _get_value_tokens(get_value_prefix(name), text)
    yield from split_stems(title or "")
    for term in terms:
        yield from _get_tag_tokens(term)


def iter_short_texts(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each short text in `metadata`, at any depth, with its name. Dates, URLs and paths are left out."""
    for name, value in metadata.items():
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, dict):
                yield from iter_short_texts(item)
            elif isinstance(item, str) and len(item) <= MAX_TEXT_CHARACTERS and not _DATE_OR_ADDRESS.match(item):
                yield name, item


def get_record_date(metadata: Mapping[str, Any]) -> str | None:
    """Return the ISO year, month or day of `taken`; or else of the first full date; or else of `year`."""
    if match := _DATE.match(str(metadata.get("taken"))):
        return match[0]
    for value in metadata.values():
        if isinstance(value, str) and (match := _DATE.match(value)) and len(match[0]) == len("2000-01-01"):
            return match[0]
    return match[0] if (match := _DATE.match(str(metadata.get("year")))) else None


def get_file_name(path: str) -> str:
    """Return the last component of `path`, without its extension."""
    return FILE_EXTENSION.sub("", path.rpartition("/")[2].rpartition("\\")[2])[:MAX_TEXT_CHARACTERS]


def get_value_prefix(name: str) -> str:
    return PLACE_PREFIX if name.lower() in PLACE_NAMES else VALUE_PREFIX


def get_list_token(name: str) -> str:
    """Return the token of the records in which the metadata `name` is a list. Other names share it."""
    return f"{LIST_PREFIX}{zlib.crc32(name.encode()) % LIST_TOKEN_COUNT}"


def get_folded_tag_token(term: str) -> str:
    return FOLDED_TAG_PREFIX + "".join(split_words(term))


@lru_cache(maxsize=2**14)
def _get_value_tokens(prefix: str, text: str) -> tuple[str, ...]:
    return tuple(prefix + stem for stem in split_stems(text))


@lru_cache(maxsize=2**16)
def _get_tag_tokens(term: str) -> tuple[str, ...]:
    return split_stems(term) + (() if fold_text(term) == term else (get_folded_tag_token(term),))
