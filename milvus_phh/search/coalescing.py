"""Answers concurrent searches as one batch, since most of a search's cost in Milvus is that of the request."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from milvus_phh.threads import CORE_COUNT

MAX_RUNNING_BATCHES = max(CORE_COUNT // 2, 1)
"""More would only make each batch smaller, once the cores are busy."""


@dataclass
class _Batch[T, R]:
    items: list[T] = field(default_factory=list)
    results: Future[list[R]] = field(default_factory=Future)


@dataclass
class _Queue[T, R]:
    """It exists only while some thread is using it."""

    slots: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_RUNNING_BATCHES))
    open_batch: _Batch[T, R] | None = None


class Coalescer[T, R]:
    """A call runs at once unless MAX_RUNNING_BATCHES with its key are running. Calls that then wait run together.

    A call never joins a batch that has started, so it sees every write that returned before it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues = WeakValueDictionary[Hashable, _Queue[T, R]]()

    def submit(self, key: Hashable, item: T, process_batch: Callable[[list[T]], list[R]]) -> R:
        """Return the result for `item`. The first caller of a batch runs its own `process_batch` for all of them.

        An exception from `process_batch` is raised in every caller of the batch.
        """
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
            batch = queue.open_batch = queue.open_batch or _Batch()
            index = len(batch.items)
            batch.items.append(item)
        if index == 0:
            self._run_batch(queue, batch, process_batch)
        try:
            return batch.results.result()[index]
        except CancelledError:  # the first caller was interrupted
            return process_batch([item])[0]

    def _run_batch(self, queue: _Queue[T, R], batch: _Batch[T, R], process_batch: Callable[[list[T]], list[R]]) -> None:
        try:
            with queue.slots:
                self._close_batch(queue, batch)
                batch.results.set_result(process_batch(batch.items))
        except Exception as error:
            batch.results.set_exception(error)
        finally:
            self._close_batch(queue, batch)
            batch.results.cancel()  # no effect unless this thread was interrupted

    def _close_batch(self, queue: _Queue[T, R], batch: _Batch[T, R]) -> None:
        with self._lock:
            if queue.open_batch is batch:
                queue.open_batch = None
