"""Digests of the tags and words that have ever been stored in a Lite file, so that a search asks only for those.

Lite scans every row for each term that a filter names.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import orjson
from xxhash import xxh32_intdigest

from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.errors import RequestError
from milvus_phh.store.filters import TERM_LISTS
from milvus_phh.store.lite import sqlite

TABLE = sqlite.quote_side_table("spellings")
ROWS_PER_PARSE = 256  # more would trigger Python's garbage collector


def add_terms(path: Path, tag_fields: Sequence[bytes]) -> None:
    """Add the terms in these values of the field `tags`. It must precede the insert of their rows."""
    terms = {list_name: set[str]() for list_name in TERM_LISTS}
    for chunk in split_into_chunks(tag_fields, ROWS_PER_PARSE):
        rows = orjson.loads(b"[%b]" % b",".join(chunk))
        for list_name in TERM_LISTS:
            terms[list_name].update(chain.from_iterable([row[list_name] for row in rows if list_name in row]))
    digests = [_hash_term(list_name, term) for list_name in TERM_LISTS for term in terms[list_name]]
    with sqlite.open_transaction(path) as database:
        database.execute(f"create table if not exists {TABLE} (digest integer primary key)")
        database.execute(f"insert or ignore into {TABLE} select value from json_each(?)", [json.dumps(digests)])


def drop_dictionary(path: Path) -> None:
    with sqlite.open_transaction(path) as database:
        database.execute(f"drop table if exists {TABLE}")


def filter_known_terms(path: Path, list_name: str, terms: Sequence[str]) -> list[str]:
    """Return those `terms` that some row may have in `list_name`. That is all of them if the file is being changed."""
    digests, rows = [_hash_term(list_name, term) for term in terms], None
    statement = f"select digest from json_each(?) join {TABLE} on digest = value"
    with suppress(RequestError):  # no record has been stored yet
        rows = sqlite.read_optimistically(path, partial(sqlite.select_rows, path, statement, json.dumps(digests)))
    known_digests = set(digests) if rows is None else {digest for (digest,) in rows}
    return [term for term, digest in zip(terms, digests, strict=True) if digest in known_digests]


def _hash_term(list_name: str, term: str) -> int:
    return xxh32_intdigest(f"{list_name} {term}".encode())
