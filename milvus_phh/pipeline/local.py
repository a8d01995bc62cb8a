"""A runner that executes tasks on local threads."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import IO, Any

import pyarrow as pa

from milvus_phh.pipeline.runner import Runner, Task
from milvus_phh.records import Batch
from milvus_phh.threads import map_batches

MAX_MEMORY_BYTES = 2**27


@dataclass(frozen=True)
class _SpilledBatch:
    """The location of a serialized batch in the spill file."""

    empty_batch: Batch
    """The batch with its schema and attributes, but no rows."""
    offset: int
    byte_count: int


class LocalRunner(Runner):
    """Caches batches in memory up to `MEMORY_BYTES`, and spills the rest to a temporary file.

    The file is unlinked, so a killed process can't leave it behind. Once `stop_event` is set, each task that starts
    raises `CancelledError`.
    """

    def __init__(self, stop_event: threading.Event | None = None) -> None:
        self._stop_event, self._cached_bytes = stop_event, 0
        self._spill_file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def run[T](self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        return map_batches(self._run_task, tasks)

    def run_and_cache[T](self, tasks: Iterable[Task[tuple[Batch, T]]]) -> Iterator[tuple[Any, T]]:
        def run_and_cache_task(task: Task[tuple[Batch, T]]) -> tuple[Any, T]:
            batch, result = self._run_task(task)
            return self._cache_batch(batch), result

        return self.run((lambda task=task: run_and_cache_task(task), []) for task in tasks)

    def close(self) -> None:
        if self._spill_file:
            self._spill_file.close()

    def _run_task[T](self, task: Task[T]) -> T:
        if self._stop_event and self._stop_event.is_set():
            raise CancelledError
        function, handles = task
        return function(*map(self._load_batch, handles))

    def _cache_batch(self, batch: Batch) -> Batch | _SpilledBatch:
        with self._lock:
            self._cached_bytes += batch.table.nbytes
            if self._cached_bytes <= MAX_MEMORY_BYTES:
                return batch
        data = batch.table.serialize()
        with self._lock:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115 (closed with the runner)
            offset = self._spill_file.seek(0, os.SEEK_END)
            self._spill_file.write(data)
        empty_batch = replace(batch, table=pa.RecordBatch.from_pylist([], batch.table.schema))
        return _SpilledBatch(empty_batch, offset, data.size)

    def _load_batch(self, handle: Batch | _SpilledBatch) -> Batch:
        if isinstance(handle, Batch):
            return handle
        assert self._spill_file
        with self._lock:
            self._spill_file.seek(handle.offset)
            data = self._spill_file.read(handle.byte_count)
        return replace(handle.empty_batch, table=pa.ipc.read_record_batch(data, handle.empty_batch.table.schema))
