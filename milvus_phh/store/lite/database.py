"""A Lite file and its server. The file is authoritative, and this keeps Lite's copy in memory consistent with it.

Writers exclude each other by a file lock. Readers take none: see `marker`.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc

from milvus_phh.errors import PHHError, StoreError, UnavailableError
from milvus_phh.store.address import Address
from milvus_phh.store.errors import BusyError, TableNotFoundError
from milvus_phh.store.lite import sqlite
from milvus_phh.store.lite.file import LiteFile, get_marker_file, get_sibling_path, open_lite_file
from milvus_phh.store.lite.locks import acquire_file_lock
from milvus_phh.store.lite.marker import Marker
from milvus_phh.store.milvus.rpc import CHANNEL_OPTIONS, RpcClient
from milvus_phh.store.milvus.table import MilvusTable
from milvus_phh.store.milvus.wire import common_pb2

MAX_REQUEST_BYTES = 2**24
ORPHAN_REQUEST_SECONDS = 1.0
"""Lite goes on with a request whose sender has died. No request takes this long to reach its table."""
MIN_GARBAGE_BYTES = 2**23


class LiteDatabase:
    def __init__(self, address: Address) -> None:
        self.path = Path(address.uri)
        # The timeout is longer, since Lite reads a whole table from disk inside one call.
        self.client = RpcClient(address, self._open_channel, 10 * address.timeout, MAX_REQUEST_BYTES)
        self.marker_file = get_marker_file(self.path)
        self._file: LiteFile | None = None
        self._loaded_tables = set[str]()
        self._writer_thread_id: int | None = None

    @property
    def file(self) -> LiteFile:
        file = self._file = self._file or open_lite_file(self.path)
        return file

    def close(self) -> None:
        self.client.close()
        self._file = None

    @contextmanager
    def lock_writes(self) -> Iterator[None]:
        """Exclude other writers, in every process. It is reentrant. While it is held, Lite writes only on request."""
        if self._writer_thread_id == threading.get_ident():
            yield
            return
        self.client.connect()
        with acquire_file_lock(get_sibling_path(self.path, "write"), self.client.timeout):
            self._writer_thread_id = threading.get_ident()
            try:
                if self.marker_file.read().table:  # its writer has died
                    time.sleep(ORPHAN_REQUEST_SECONDS)
                self._repair()
                yield
            finally:
                self._writer_thread_id = None

    @contextmanager
    def change_table(self, table: str, hidden_keys: Sequence[str] = ()) -> Iterator[None]:
        """Publish a change to `table`. If the block fails or its process dies, the table is repaired."""
        self.marker_file.publish(table, hidden_keys)
        try:
            yield
        except UnavailableError:  # Lite may still execute the request, so the next writer repairs the table
            raise
        except PHHError:
            with suppress(PHHError):  # then the next writer does it
                self._repair()
            raise
        self.marker_file.publish(None)

    def read_table[T](self, table: str, read: Callable[[Sequence[str]], T]) -> T:
        """Return the result of `read`, which is given the keys that it must exclude."""

        def read_visible_rows(marker: Marker) -> T:
            return read(marker.hidden_keys if marker.table == table else ())

        def load_and_read() -> T:
            self.load_table(table)  # in each attempt, since Lite may have restarted
            try:
                return self.marker_file.read_consistently(read_visible_rows)
            except TableNotFoundError:
                if MilvusTable(self.client, table).exists():  # Lite reports that if a reload overlaps the request
                    raise BusyError(f"Milvus Lite is reloading {table}. Try again.") from None
                raise

        return self.client.retry(load_and_read)

    def load_table(self, table: str) -> None:
        """Lite would load a table at its first use, but takes it for empty if the file is locked just then."""
        self.client.connect()
        if table not in self._loaded_tables:
            if MilvusTable(self.client, table).call("GetLoadState").state == common_pb2.LoadStateNotLoad:
                self.synchronize_table(table)
            self._loaded_tables.add(table)

    def synchronize_table(self, table: str) -> None:
        """Load `table`, and again if Lite's row count for it differs from the file's."""
        with self.lock_writes():
            if not self._matches_file(table):
                self.reload_table(table)

    def collect_garbage(self, table: str, row_count: int, byte_count: int) -> None:
        """Account for deleted rows. Lite keeps them in memory, so `table` is reloaded once they outweigh the others."""
        previous_rows, previous_bytes = self.marker_file.read().garbage.get(table, (0, 0))
        row_count, byte_count = previous_rows + row_count, previous_bytes + byte_count
        if byte_count > MIN_GARBAGE_BYTES and (
            byte_count > self.path.stat().st_size or row_count > sqlite.count_rows(self.path, table)
        ):
            self.reload_table(table)
        else:
            self.marker_file.set_garbage(table, row_count, byte_count)

    def _repair(self) -> None:
        """Undo or finish an interrupted change, if there is one."""
        sqlite.rollback_interrupted_commit(self.path)
        marker = self.marker_file.read()
        if marker.table:
            if MilvusTable(self.client, marker.table).exists():
                if marker.hidden_keys:
                    sqlite.erase_rows(self.path, marker.table, marker.hidden_keys, only_if_replaced=True)
                self.reload_table(marker.table)
            self.marker_file.publish(None)

    def reload_table(self, table: str) -> None:
        MilvusTable(self.client, table).call("ReleaseCollection")
        if not self._matches_file(table):
            MilvusTable(self.client, table).call("ReleaseCollection")
            raise StoreError(
                f"Milvus Lite could not read all of {self.path}. Close any other program that has it open."
            )
        self.marker_file.set_garbage(table, 0, 0)

    def _matches_file(self, table: str) -> bool:
        return MilvusTable(self.client, table).count() == sqlite.count_rows(self.path, table)

    def _open_channel(self) -> grpc.Channel:
        uri, self._loaded_tables = self.file.find_or_start_server(self.client.timeout), set()
        return grpc.insecure_channel(uri, CHANNEL_OPTIONS)
