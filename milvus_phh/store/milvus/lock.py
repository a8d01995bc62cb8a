"""A write lock on a server, made of rows in the catalog. It relies only on a strong read seeing every earlier write.

A writer inserts a request that names its keys, and then reads. If no other request shares a key, it holds the lock:
of two conflicting writers, at least one sees the other. The later request is withdrawn, so the earlier never starves.

    lock/TIME-TOKEN/keysN    prefixes of the keys that a writer requests
    lock/TIME-TOKEN/TOKEN    a heartbeat of that writer
    lock/TIME-TOKEN/end      the request is being removed, so its writer must stop
    released/TIMESTAMP       a server timestamp that follows all writes of a previous holder
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from milvus_phh.errors import PHHError, UnavailableError
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.backend import CATALOG_CONDITION, WriteLock
from milvus_phh.store.keys import KEY
from milvus_phh.store.milvus.server_tables import ServerTable

HEARTBEAT_SECONDS, EXPIRY_SECONDS = 1.0, 8.0
"""A request is removed by a writer that has seen no heartbeat for EXPIRY_SECONDS."""
PREFIX_LENGTH, KEYS_PER_ROW, MAX_KEYS = 7, 8192, 32_768
ALL_KEYS = "*"
REQUEST_PREFIX, RELEASE_PREFIX = "lock/", "released/"


@contextmanager
def acquire_write_lock(table: ServerTable, keys: Sequence[str] | None) -> Iterator[WriteLock]:
    """Hold the lock on `keys`, in the catalog `table`. None, or more than MAX_KEYS, locks all keys."""
    waiter = _LockWaiter(table, keys)
    request, rows = waiter.acquire()
    # A read at this timestamp needs no wait of its own, since reading `rows` has already waited for it.
    timestamp = max([request.timestamp, *(int(key.removeprefix(RELEASE_PREFIX)) for key in _list_releases(rows))])
    try:
        with table.table.client.guard_writes(request.require_held):
            yield WriteLock(rows, timestamp, waiter.has_removed_expired_request)
        request.require_held()
    except UnavailableError:
        request.stop_heartbeat()  # a write that timed out may still be executed, so the lock is left to expire
        raise
    except BaseException:
        with suppress(PHHError):
            request.release(rows)
        raise
    request.release(rows)


class _LockRequest:
    def __init__(self, table: ServerTable, priority: str, key_prefixes: str) -> None:
        self.name = f"{REQUEST_PREFIX}{priority}-{secrets.token_hex(4)}"
        values = list(split_into_chunks(key_prefixes, PREFIX_LENGTH * KEYS_PER_ROW))
        self._table, self._row_keys = table, [f"{self.name}/keys{number}" for number in range(len(values))]
        self._renewed_at, self._may_have_expired, self._stop_event = _read_clocks(), False, threading.Event()
        table.put({KEY: self._row_keys, "value": values}, is_new=True)
        self.timestamp = self._renew()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)
        self._heartbeat_thread.start()

    def is_stored(self, rows: dict[str, str]) -> bool:
        return self._row_keys[0] in rows and _get_end_key(self.name) not in rows

    def require_held(self) -> None:
        """Raise UnavailableError if another writer has removed this request. With timely heartbeats, none can."""
        if self._may_have_expired or self._is_overdue():
            with self._table.table.client.guard_writes(None):
                self._renew()
            if not self.is_stored(_read_rows(self._table)):
                raise UnavailableError(
                    f"This process stalled for over {EXPIRY_SECONDS:g} s and lost its write lock. Run the write again."
                )

    def stop_heartbeat(self) -> None:
        self._stop_event.set()
        self._heartbeat_thread.join()

    def withdraw(self) -> None:
        """Remove a request that has never held the lock."""
        self.stop_heartbeat()
        self._table.delete([*self._row_keys, _get_end_key(self.name)])

    def release(self, rows: dict[str, str]) -> None:
        """Remove a request that has held the lock since it read the catalog's `rows`."""
        self.stop_heartbeat()
        timestamp = self._table.insert_empty_row(_get_end_key(self.name))
        _remove_request(self._table, [*self._row_keys, _get_end_key(self.name)], timestamp, rows)

    def _is_overdue(self) -> bool:
        elapsed = (now - then for now, then in zip(_read_clocks(), self._renewed_at, strict=True))
        return max(elapsed) > EXPIRY_SECONDS / 2

    def _renew(self) -> int:
        started_at, key = _read_clocks(), f"{self.name}/{secrets.token_hex(4)}"
        self._row_keys.append(key)
        timestamp = self._table.insert_empty_row(key)
        self._may_have_expired |= self._is_overdue()
        self._renewed_at = started_at
        return timestamp

    def _run_heartbeat(self) -> None:
        while not self._stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(PHHError):
                self._renew()


class _LockWaiter:
    def __init__(self, table: ServerTable, keys: Sequence[str] | None) -> None:
        self.has_removed_expired_request = False
        self._table, self._timeout = table, 10 * table.table.client.timeout
        self._deadline = time.monotonic() + self._timeout
        self._priority = f"{time.time_ns():020}"  # only for fairness: no write is lost if clocks disagree
        is_whole_table = keys is None or len(keys) > MAX_KEYS
        self._key_prefixes = ALL_KEYS if is_whole_table else "".join(key[:PREFIX_LENGTH] for key in keys or ())
        self._last_changes: dict[str, tuple[list[str], float]] = {}

    def acquire(self) -> tuple[_LockRequest, dict[str, str]]:
        """Return a request that holds the lock, and the catalog's rows at that moment."""
        while True:
            request = _LockRequest(self._table, self._priority, self._key_prefixes)
            try:
                if rows := self._wait_for_later_requests(request):
                    return request, rows
            except BaseException:
                with suppress(PHHError):
                    request.withdraw()
                raise
            request.withdraw()
            own_prefix = f"{REQUEST_PREFIX}{self._priority}"
            while any(name < own_prefix for name in self._read_conflicts()[1]):
                self._sleep()

    def _wait_for_later_requests(self, request: _LockRequest) -> dict[str, str] | None:
        """Return the catalog's rows once `request` has no conflict, or None if it must be withdrawn."""
        while True:
            rows, names = self._read_conflicts()
            conflicts = [name for name in names if name != request.name]
            if not request.is_stored(rows) or any(name < request.name for name in conflicts):
                return None
            if not conflicts:
                return rows
            self._sleep()

    def _read_conflicts(self) -> tuple[dict[str, str], list[str]]:
        """Return the catalog's rows and the requests that share a key with this writer. Remove any that has expired."""
        read_started_at = time.monotonic()  # a delay of the reply must not count as a time without heartbeats
        rows, conflicts = _read_rows(self._table), []
        for name in {key.rpartition("/")[0] for key in rows if key.startswith(REQUEST_PREFIX)}:
            row_keys = _list_request_rows(rows, name)
            if name not in self._last_changes or self._last_changes[name][0] != row_keys:
                self._last_changes[name] = row_keys, time.monotonic()
            elif read_started_at - self._last_changes[name][1] > EXPIRY_SECONDS:
                self._remove_expired_request(name, row_keys, rows)
            if _has_overlap(self._key_prefixes, "".join(rows[key] for key in row_keys)):
                conflicts.append(name)
        return rows, conflicts

    def _remove_expired_request(self, name: str, row_keys: list[str], rows: dict[str, str]) -> None:
        """If its writer resumes meanwhile, either that sees the end row, or this sees its heartbeat and leaves it."""
        timestamp = self._table.insert_empty_row(end_key := _get_end_key(name))
        if set(_list_request_rows(_read_rows(self._table), name)) <= {*row_keys, end_key}:
            _remove_request(self._table, [*row_keys, end_key], timestamp, rows)
            self.has_removed_expired_request = True

    def _sleep(self) -> None:
        if time.monotonic() > self._deadline:
            raise UnavailableError(
                f"Timed out after {self._timeout:g} s (10 times `timeout`) waiting for a swap or another write to"
                f" release the lock in {self._table.name}. Try again, or raise `timeout`."
            )
        time.sleep(0.02)


def _remove_request(table: ServerTable, row_keys: list[str], timestamp: int, rows: dict[str, str]) -> None:
    """Delete a request's rows, after storing a `timestamp` that follows its writes in place of those in `rows`."""
    table.insert_empty_row(f"{RELEASE_PREFIX}{timestamp}")
    table.delete([*row_keys, *_list_releases(rows)])


def _get_end_key(request_name: str) -> str:
    return f"{request_name}/end"


def _list_request_rows(rows: dict[str, str], request_name: str) -> list[str]:
    return sorted(key for key in rows if key.startswith(f"{request_name}/"))


def _list_releases(rows: dict[str, str]) -> list[str]:
    return [key for key in rows if key.startswith(RELEASE_PREFIX)]


def _read_rows(table: ServerTable) -> dict[str, str]:
    columns = table.query(CATALOG_CONDITION, [KEY, "value"], "strong")
    return dict(zip(columns[KEY], columns["value"], strict=True))


def _read_clocks() -> tuple[float, float]:
    """The monotonic clock stops while the machine is suspended, and the wall clock may be set back."""
    return time.monotonic(), time.time()


def _has_overlap(first_prefixes: str, second_prefixes: str) -> bool:
    if ALL_KEYS in (first_prefixes, second_prefixes):
        return bool(first_prefixes and second_prefixes)
    first, second = (set(split_into_chunks(prefixes, PREFIX_LENGTH)) for prefixes in (first_prefixes, second_prefixes))
    return not first.isdisjoint(second)
