"""Lite's SQLite file. Each collection is a table of (id, milvus_id, data), in which milvus_id is the row's key.

Lite neither waits for a lock nor reports that it met one. So a function here that changes the file must run while
Lite is idle or not running, and one that reads it takes no lock.

Rows are only ever deleted here, with `secure_delete`. Lite's own deletes would leave their text in the file.
"""

import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from milvus_phh.errors import InputError, StoreError
from milvus_phh.files import PRIVATE_FILE_MODE
from milvus_phh.migrations.lite_files import upgrade_lite_file
from milvus_phh.store.errors import RequestError
from milvus_phh.store.keys import KEY_CHARACTERS
from milvus_phh.store.lite.locks import acquire_file_lock
from milvus_phh.store.lite.page_gaps import erase_page_gaps, iter_journaled_pages

FILE_HEADER = b"SQLite format 3\0"
PAGE_BYTES = 32_768  # with SQLite's usual 4,096, a fifth of the space for vectors is unused
MIN_FREE_BYTES = 2**20
SLOTS = ("0", "1")
"""The key of a replaceable row ends in one of these."""
SIDE_TABLE_PREFIX = "milvus-phh:"
"""It starts the names of the tables that Lite doesn't know."""
DISK_FULL = "The disk that holds {} is full. Free some space and run again."
IN_JSON_LIST = "in (select value from json_each(?))"
JOURNAL_LOCK_SECONDS = 300


class _ThreadState(threading.local):
    holds_journal_lock = False


_thread_state = _ThreadState()


def create_or_validate_file(path: Path) -> None:
    """Create an empty database unless `path` has contents, which must then be SQLite's."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, PRIVATE_FILE_MODE), "rb") as file:
        header = file.read(len(FILE_HEADER))
    if not header:
        compact(path)
    elif header != FILE_HEADER:
        raise InputError(f"{path} is not a Milvus Lite 2 database. Choose another --uri.")


def check_integrity(path: Path) -> None:
    """Raise StoreError if the file is corrupt. Lite would read what it can, and report nothing."""
    try:
        with closing(sqlite3.connect(path)) as database:
            is_intact = database.execute("pragma integrity_check(1)").fetchone() == ("ok",)
    except sqlite3.OperationalError as error:
        raise StoreError(f"{path} can't be opened: {error}.") from None
    except sqlite3.DatabaseError:
        is_intact = False
    if not is_intact:
        raise StoreError(
            f"{path} is damaged. It may have been copied while it was being written."
            " Restore it, or copy it again when it is idle."
        )


def upgrade_file(path: Path) -> None:
    with open_connection(path) as database:
        upgrade_lite_file(database)


def require_writable(path: Path, byte_count: int, erased_row_count: int = 0) -> None:
    """Raise StoreError unless `byte_count` bytes of rows can be written, and then `erased_row_count` rows erased."""
    if not os.access(path, os.W_OK):
        raise StoreError(f"{path} is read-only, so nothing can be stored in it.")
    journal_bytes = min(2 * PAGE_BYTES * erased_row_count, path.stat().st_size)  # a page of rows and one of the index
    if shutil.disk_usage(path.parent).free < 3 * byte_count + journal_bytes + MIN_FREE_BYTES:
        raise StoreError(DISK_FULL.format(path))


def create_key_index(path: Path, table: str) -> None:
    """Without this index, each lookup and each delete would scan the table."""
    with open_transaction(path) as database:
        database.execute(f'create index if not exists "{table}:key" on "{table}" (milvus_id)')


def compact(path: Path) -> None:
    """Rewrite the file without its free pages."""
    with open_connection(path) as database:
        path.chmod(PRIVATE_FILE_MODE)
        database.executescript(f"pragma page_size = {PAGE_BYTES}; vacuum")


def find_stored_keys(path: Path, table: str, keys: Sequence[str]) -> list[str]:
    """Return those `keys` that the table has, in the order of their rows in the file."""
    statement = f'select milvus_id from json_each(?) join "{table}" on milvus_id = value order by "{table}".id'
    return [key for (key,) in select_rows(path, statement, json.dumps(sorted(keys)))] if keys else []


def count_rows(path: Path, table: str) -> int:
    return int(select_rows(path, f'select count(*) from "{table}"')[0][0])


def erase_rows(path: Path, table: str, keys: Sequence[str] | None, *, only_if_replaced: bool = False) -> int:
    """Delete and overwrite the rows with these `keys`, or with None all rows. Return their size in bytes.

    With `only_if_replaced`, a row stays unless its record also has a row in the other slot.
    """
    condition, parameters = ("true", []) if keys is None else (f"milvus_id {IN_JSON_LIST}", [json.dumps(keys)])
    if only_if_replaced:
        condition += f" and exists ({_select_other_slot(table)})"
    statement = f'delete from "{table}" where {condition} returning length(cast(data as blob))'
    root_statement = "select rootpage, page_size from sqlite_master, pragma_page_size() where name = ?"
    with lock_journal(path):
        with open_transaction(path) as database:
            byte_count = sum(size for (size,) in database.execute(statement, parameters))
            root_page, page_bytes = database.execute(root_statement, [table]).fetchone()
            page_numbers = set(iter_journaled_pages(Path(f"{path}-journal")) if _has_journal(path) else ())
        # Lite's inserts move rows only out of the root page. The commit has invalidated its cache of the pages.
        erase_page_gaps(path, {root_page, *page_numbers}, page_bytes)
    return byte_count


def erase_superseded_rows(path: Path) -> None:
    """Finish the replacements that a crash interrupted: of a record's two rows, keep the later."""
    for (table,) in select_rows(path, "select tbl_name from sqlite_master where type = 'index' and name like '%:key'"):
        condition = (
            f'length(milvus_id) = {KEY_CHARACTERS + 1} and exists ({_select_other_slot(table)} and id > "{table}".id)'
        )
        if keys := [key for (key,) in select_rows(path, f'select milvus_id from "{table}" where {condition}')]:
            erase_rows(path, table, keys, only_if_replaced=True)


def quote_side_table(name: str) -> str:
    return f'"{SIDE_TABLE_PREFIX}{name}"'


def list_side_tables(path: Path) -> list[str]:
    statement = "select name from sqlite_master where type = 'table' and name like ?"
    return [name.removeprefix(SIDE_TABLE_PREFIX) for (name,) in select_rows(path, statement, f"{SIDE_TABLE_PREFIX}%")]


@contextmanager
def open_transaction(path: Path, byte_count: int = 0) -> Iterator[sqlite3.Connection]:
    """Yield a connection that commits when the block ends. It is to write about `byte_count` bytes."""
    require_writable(path, byte_count)
    with open_connection(path) as database:
        database.execute("begin")
        yield database
        database.execute("commit")


@contextmanager
def open_connection(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with lock_journal(path), closing(sqlite3.connect(path, timeout=5, isolation_level=None)) as database:
            database.execute("pragma secure_delete = on")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise StoreError(DISK_FULL.format(path)) from None
        raise RequestError(f"Milvus Lite could not write to {path}: {error}.") from None


@contextmanager
def lock_journal(path: Path) -> Iterator[None]:
    """Exclude transactions and the start of Lite, in every thread and process. It is reentrant.

    SQLite's own locks are lost whenever a reader in the same process closes the file. A starting Lite would then take
    the journal of a running transaction for that of a crash, and roll it back.
    """
    if _thread_state.holds_journal_lock:
        yield
        return
    with acquire_file_lock(path.with_name(f".{path.name}.transaction"), JOURNAL_LOCK_SECONDS):
        _thread_state.holds_journal_lock = True
        try:
            yield
        finally:
            _thread_state.holds_journal_lock = False


def rollback_interrupted_commit(path: Path) -> None:
    """Undo the commit that a process was making when it died."""
    if _has_journal(path):
        with open_connection(path) as database:
            database.execute("pragma schema_version")


def select_rows(path: Path, statement: str, *parameters: str) -> list[Any]:
    """Run a query while no process writes to the file."""
    access = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"  # with a write-ahead log, a lock is harmless
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{access}", uri=True)) as database:
            return database.execute(statement, parameters).fetchall()
    except sqlite3.DatabaseError as error:
        raise RequestError(f"{path} can't be read: {error}.") from None


def read_optimistically[T](path: Path, read: Callable[[], T]) -> T | None:
    """Return the result of `read` if no commit overlapped it, and otherwise None."""
    if not (change_counter := _read_change_counter_if_idle(path)):
        return None
    try:
        result = read()
    except RequestError:
        if _read_change_counter_if_idle(path) == change_counter:
            raise
        return None
    return result if _read_change_counter_if_idle(path) == change_counter else None


def _read_change_counter_if_idle(path: Path) -> bytes | None:
    """Return SQLite's count of commits, or None while one is in progress."""
    with path.open("rb", 0) as file:
        counter = os.pread(file.fileno(), 4, 24)
        return counter if not _has_journal(path) and counter == os.pread(file.fileno(), 4, 24) else None


def _has_journal(path: Path) -> bool:
    return Path(f"{path}-journal").exists()


def _select_other_slot(table: str) -> str:
    """Return a subquery for the row that has the current row's key in the other slot."""
    other_key = f"""substr("{table}".milvus_id, 1, {KEY_CHARACTERS}) || (1 - substr("{table}".milvus_id, -1))"""
    return f'select 1 from "{table}" as other where other.milvus_id = {other_key}'
