"""A table in Milvus Lite, whose own upsert is a delete and an insert in separate commits.

So the key of a replaceable row ends in a slot, 0 or 1. A new version is inserted into the free slot before the old
one is erased, and the marker file tells readers which of the two to exclude meanwhile.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.backend import Columns, Consistency, IndexDescription, SearchReply
from milvus_phh.store.errors import ReplyTooLargeError, RequestError
from milvus_phh.store.hamming_index import EXACT_INDEX, HammingIndex, SearchParameters
from milvus_phh.store.keys import KEY, KEY_CHARACTERS, KeyRange, build_key_filter, split_key_space
from milvus_phh.store.lite import sqlite, term_dictionary
from milvus_phh.store.lite.database import LiteDatabase
from milvus_phh.store.milvus.table import MilvusTable

ROWS_PER_INSERT, KEYS_PER_QUERY, KEYS_PER_DELETE = 2**14, 2**15, 2**17
MAX_HIDDEN_ROWS = 8000
"""Fewer than Lite evaluates at a time, so that a list of keys may follow the hidden ones: see `build_key_filter`."""
INDEX_LOOKUP_THRESHOLD = 1024
"""For more keys, the file's index finds their slots sooner than Lite parses both of each."""


@dataclass(frozen=True)
class LiteTable:
    """It implements RecordTable. Every read is strong."""

    database: LiteDatabase
    table: MilvusTable

    @property
    def name(self) -> str:
        return self.table.name

    def create(self, hamming_index: HammingIndex = EXACT_INDEX) -> None:
        with self.database.lock_writes():
            self.table.create()
            sqlite.create_key_index(self.database.path, self.name)

    def load(self, template: str | None = None) -> None:
        self.database.client.retry(partial(self.database.synchronize_table, self.name))

    def wait_until_visible(self, new_row_count: int = 0) -> None:
        """A write is visible at once, and there is no index to build."""

    def describe_index(self) -> IndexDescription:
        return IndexDescription("BIN_FLAT")

    def put(self, columns: Columns, *, is_new: bool = False) -> None:
        with self.database.lock_writes():
            sqlite.upgrade_file(self.database.path)  # in case that failed when Lite started
            if "tags" in columns:
                term_dictionary.add_terms(self.database.path, columns["tags"])
            self.database.client.retry(partial(self._put, columns))

    def delete(self, keys: Sequence[str]) -> None:
        with self.database.lock_writes():
            for chunk in split_into_chunks(self._find_stored_keys(keys), KEYS_PER_DELETE):
                self.database.client.retry(partial(self._delete, chunk))

    def get(self, keys: Sequence[str], fields: Sequence[str], consistency: Consistency = "eventual") -> Columns:
        def read_rows(hidden_keys: Sequence[str]) -> Columns:
            slot_keys = None
            if consistency != "eventual" or len(keys) > INDEX_LOOKUP_THRESHOLD:
                slot_keys = sqlite.read_optimistically(self.database.path, partial(self._find_stored_keys, keys))
            if self.database.marker_file.read().table == self.name:  # its rows may be erased before it is dropped
                slot_keys = None
            hidden = set(hidden_keys)
            visible_keys = [
                key for key in (self._get_slot_keys(keys) if slot_keys is None else slot_keys) if key not in hidden
            ]
            chunks = split_into_chunks(visible_keys, KEYS_PER_QUERY)
            return self.table.concatenate([self._query_keys(chunk, fields) for chunk in chunks], fields)

        return self._remove_slots(self.database.read_table(self.name, read_rows))

    def query(
        self, condition: str, fields: Sequence[str], consistency: Consistency = "eventual", limit: int = 0
    ) -> Columns:
        def read_rows(visible: str) -> Columns:
            try:
                return self.table.query(visible, fields, "eventual", limit)
            except ReplyTooLargeError:
                return self._query_keys(list(self.table.query(visible, [KEY], "eventual", limit)[KEY]), fields)

        return self._remove_slots(self._read(condition, read_rows))

    def count(self, condition: str = "", consistency: Consistency = "eventual") -> int:
        return self._read(condition, self.table.count)

    def search(
        self, codes: NDArray[np.uint8], limit: int, condition: str, fields: Sequence[str], parameters: SearchParameters
    ) -> SearchReply:
        reply = self._read(condition, lambda visible: self.table.search(codes, limit, visible, fields, parameters))
        return reply._replace(columns=self._remove_slots(reply.columns))

    def iter_key_ranges(self, consistency: Consistency = "eventual") -> Iterator[KeyRange]:
        return split_key_space(self.count(), KEYS_PER_QUERY)

    def build_key_filter(self, keys: Sequence[str], operator: str = "in") -> str:
        return build_key_filter(self._get_slot_keys(keys), operator)

    def _read[T](self, condition: str, read: Callable[[str], T]) -> T:
        """Return the result of `read` for `condition`, restricted to the rows that aren't hidden."""

        def read_visible(hidden_keys: Sequence[str]) -> T:
            if not hidden_keys:
                return read(condition)
            return read(build_key_filter(hidden_keys, "not in") + (f" and ({condition})" if condition else ""))

        return self.database.read_table(self.name, read_visible)

    def _query_keys(self, stored_keys: Sequence[str], fields: Sequence[str]) -> Columns:
        """A reply that is too large is requested again in halves."""
        try:
            return self.table.query(build_key_filter(stored_keys), fields, "eventual")
        except ReplyTooLargeError:
            halves = split_into_chunks(stored_keys, (len(stored_keys) + 1) // 2)
            return self.table.concatenate([self._query_keys(half, fields) for half in halves], fields)

    def _put(self, columns: Columns) -> None:
        keys, stored_keys = list(columns[KEY]), set(self._find_current_keys(columns[KEY]))
        order = sorted(range(len(keys)), key=keys.__getitem__)  # so that each commit touches little of the index
        if self.table.schema.is_mutable:
            first, second = sqlite.SLOTS
            keys = [key + (second if key + first in stored_keys else first) for key in keys]
        else:
            order = [index for index in order if keys[index] not in stored_keys]
        old_keys = {key[:-1]: key for key in stored_keys} if self.table.schema.is_mutable else {}
        for indices in split_into_chunks(order, MAX_HIDDEN_ROWS if old_keys else ROWS_PER_INSERT):
            chunk = {name: _take(values, indices) for name, values in (columns | {KEY: keys}).items()}
            for request in self.table.build_insert_requests(chunk):
                new_keys = request.fields_data[0].scalars.string_data.data
                self._insert(request, {key: old_keys[key[:-1]] for key in new_keys if key[:-1] in old_keys})

    def _insert(self, request: Any, old_key_by_new_key: dict[str, str]) -> None:
        """Insert the rows of `request`, and erase the old versions that some of them replace."""
        database, last_key = self.database, request.fields_data[0].scalars.string_data.data[-1]
        sqlite.require_writable(database.path, request.ByteSize(), len(old_key_by_new_key))
        self.database.load_table(self.name)
        with database.change_table(self.name, list(old_key_by_new_key)):
            reason = ""
            try:
                database.client.send("Insert", request)
            except RequestError as error:
                reason = f" {error}"
            if not sqlite.find_stored_keys(database.path, self.name, [last_key]):  # Lite may report success regardless
                raise RequestError(
                    f"Milvus Lite could not write to {database.path}, and the records are unchanged.{reason}\n"
                    "Its disk or quota is full, or another program has the file open."
                )
            self._wait_until_visible(last_key)
            if old_keys := list(old_key_by_new_key.values()):
                database.marker_file.publish(self.name, old_keys)
                self._erase(old_keys, only_if_replaced=True)

    def _delete(self, stored_keys: Sequence[str]) -> None:
        self.database.load_table(self.name)
        with self.database.change_table(self.name):
            self._erase(stored_keys, only_if_replaced=False)

    def _erase(self, stored_keys: Sequence[str], *, only_if_replaced: bool) -> None:
        """Erase rows from the file, and then from Lite's memory."""
        byte_count = sqlite.erase_rows(self.database.path, self.name, stored_keys, only_if_replaced=only_if_replaced)
        self.table.send("Delete", expr=build_key_filter(stored_keys))
        self.database.collect_garbage(self.name, len(stored_keys), byte_count)

    def _wait_until_visible(self, stored_key: str) -> None:
        """Lite dates rows a millisecond ahead for each 262,144 that it has inserted, and hides them until then."""
        for _ in range(1000):
            if self.table.count(build_key_filter([stored_key])):
                return
            time.sleep(0.001)

    def _find_stored_keys(self, keys: Sequence[str]) -> list[str]:
        return sqlite.find_stored_keys(self.database.path, self.name, self._get_slot_keys(keys))

    def _find_current_keys(self, keys: Sequence[str]) -> list[str]:
        """As `_find_stored_keys`, but first erase old versions if a late insert has left a record in both slots."""
        stored_keys = self._find_stored_keys(keys)
        if not self.table.schema.is_mutable or len({key[:-1] for key in stored_keys}) == len(stored_keys):
            return stored_keys
        with self.database.change_table(self.name):
            sqlite.erase_superseded_rows(self.database.path)
            self.database.reload_table(self.name)
        return self._find_stored_keys(keys)

    def _get_slot_keys(self, keys: Sequence[str]) -> list[str]:
        return [key + slot for key in keys for slot in sqlite.SLOTS] if self.table.schema.is_mutable else list(keys)

    def _remove_slots(self, columns: Columns) -> Columns:
        if KEY in columns and self.table.schema.is_mutable:
            return columns | {KEY: [key[:KEY_CHARACTERS] for key in columns[KEY]]}
        return columns


def _take(values: Any, indices: Sequence[int]) -> Any:
    return values[indices] if isinstance(values, np.ndarray) else [values[index] for index in indices]
