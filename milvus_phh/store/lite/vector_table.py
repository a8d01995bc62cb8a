"""Vectors in a plain table of Lite's SQLite file. They are only fetched by key, so Lite need not hold them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh.store.backend import Consistency
from milvus_phh.store.keys import KeyRange
from milvus_phh.store.lite import sqlite
from milvus_phh.store.lite.database import LiteDatabase


@dataclass(frozen=True)
class LiteVectorTable:
    """It implements VectorTable."""

    database: LiteDatabase
    name: str
    dimension: int

    def create(self) -> None:
        with self.database.lock_writes(), sqlite.open_transaction(self.database.path) as connection:
            connection.execute(f"create table if not exists {self._quoted_name} (key text primary key, vector blob)")

    def put(self, keys: Sequence[str], vectors: NDArray[np.float32], *, is_new: bool = False) -> None:
        vectors = np.ascontiguousarray(vectors, "<f4")
        rows = ((keys[index], vectors[index].data) for index in sorted(range(len(keys)), key=keys.__getitem__))
        with self.database.lock_writes(), sqlite.open_transaction(self.database.path, vectors.nbytes) as connection:
            connection.executemany(f"insert or ignore into {self._quoted_name} values (?, ?)", rows)

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self.database.lock_writes(), sqlite.open_transaction(self.database.path) as connection:
                connection.execute(
                    f"delete from {self._quoted_name} where key {sqlite.IN_JSON_LIST}", [json.dumps(keys)]
                )

    def get(self, keys: Sequence[str], consistency: Consistency) -> tuple[Sequence[str], NDArray[np.float32]]:
        rows = self._select(
            f"select key, vector from {self._quoted_name} where key {sqlite.IN_JSON_LIST}", json.dumps(keys)
        )
        values = np.frombuffer(b"".join([vector for _, vector in rows]), "<f4")
        # A row may be longer than `dimension`: a server's table has at least two values, and so have old files.
        return [key for key, _ in rows], values.reshape(len(rows), -1 if rows else self.dimension)[:, : self.dimension]

    def list_keys(self, key_range: KeyRange) -> Sequence[str]:
        rows = self._select(f"select key from {self._quoted_name} where ? <= key and key < ?", *key_range)
        return [key for (key,) in rows]

    @property
    def _quoted_name(self) -> str:
        return sqlite.quote_side_table(self.name)

    def _select(self, statement: str, *parameters: str) -> list[Any]:
        select_rows = partial(sqlite.select_rows, self.database.path, statement, *parameters)
        if (rows := sqlite.read_optimistically(self.database.path, select_rows)) is not None:
            return rows
        with self.database.lock_writes():
            return select_rows()
