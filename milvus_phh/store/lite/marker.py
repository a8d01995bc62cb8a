"""The marker file, in which a writer publishes the change that it is making, so that no reader has to wait for it.

During a replacement, Lite holds both versions of a record. The marker names those that readers must exclude. A reader
compares the marker's `revision` before and after its request, and repeats the request if that has changed.
"""

import fcntl
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson

from milvus_phh.files import open_private_file
from milvus_phh.store.lite.locks import try_file_lock

READER_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Marker:
    """The contents of the marker file.

    Attributes:
        table: The table that is being changed. If its writer dies, the next one loads it from the file again.
        hidden_keys: Keys in that table whose records are represented by their other slot.
        revision: It changes whenever `hidden_keys` does.
        garbage: By table, the count and the bytes of the deleted rows that Lite still holds in memory.
    """

    table: str | None = None
    hidden_keys: Sequence[str] = ()
    revision: str = ""
    garbage: dict[str, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class MarkerFile:
    path: Path

    def read(self) -> Marker:
        try:
            return Marker(**orjson.loads(self.path.read_bytes()))
        except FileNotFoundError:
            return Marker()

    def publish(self, table: str | None, hidden_keys: Sequence[str] = ()) -> None:
        """Record that `table` is being changed, or with None that no table is. The caller holds the write lock."""
        previous = self.read()
        marker = replace(previous, table=table, hidden_keys=hidden_keys)
        if not (hidden_keys or previous.hidden_keys):
            self._write(marker)
            return
        with try_file_lock(self._reader_lock_path, fcntl.LOCK_EX, READER_GRACE_SECONDS):
            self._write(replace(marker, revision=secrets.token_hex(8)))

    def set_garbage(self, table: str, row_count: int, byte_count: int) -> None:
        marker = self.read()
        garbage = marker.garbage | {table: (row_count, byte_count)}
        self._write(replace(marker, garbage={name: sizes for name, sizes in garbage.items() if any(sizes)}))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def read_consistently[T](self, read: Callable[[Marker], T]) -> T:
        """Return the result of a call of `read` during which the hidden keys didn't change.

        A repeated call holds a lock that delays the writer, so that it can't starve. Neither side depends on that lock.
        """
        marker = self.read()
        result = read(marker)
        while self.read().revision != marker.revision:
            with try_file_lock(self._reader_lock_path, fcntl.LOCK_SH, timeout=0.01):
                result = read(marker := self.read())
                if self.read().revision == marker.revision:
                    break
        return result

    @property
    def _reader_lock_path(self) -> Path:
        return Path(f"{self.path}-readers")

    def _write(self, marker: Marker) -> None:
        """Replace the file atomically. It needs no fsync, as it is discarded whenever Lite starts."""
        temporary_path = Path(f"{self.path}-new")
        with open(temporary_path, "wb", opener=open_private_file) as file:
            file.write(orjson.dumps(marker))
        temporary_path.replace(self.path)
