"""Disk-backed grouping by key, for formats in which the items of one record need not be adjacent."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby


def group_by_key[T](pairs: Iterable[tuple[str, T]]) -> Iterator[tuple[str, list[T]]]:
    """Yield each key, in sorted order, with its values in input order. The values must be picklable."""
    # An empty path opens a private temporary database, which SQLite deletes on close.
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("create table pairs (key blob, value blob)")
        rows = ((key.encode(errors="surrogatepass"), pickle.dumps(value)) for key, value in pairs)
        database.executemany("insert into pairs values (?, ?)", rows)
        for key, group in groupby(database.execute("select * from pairs order by key, rowid"), lambda row: row[0]):
            yield key.decode(errors="surrogatepass"), [pickle.loads(value) for _, value in group]
