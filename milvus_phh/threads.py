"""Thread-based parallelism. NumPy, Arrow, OpenCV, torch and gRPC all release the GIL, so threads use every core."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice

import numpy  # noqa: F401 (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import OpenBLASController, ThreadpoolController

from milvus_phh.errors import PHHError

CORE_COUNT = os.process_cpu_count() or 1
# One more than the cores, because tasks also wait for Milvus. Capped, because each thread holds a batch in memory.
BATCH_THREAD_COUNT = min(CORE_COUNT + 1, 8)

# Listed at import time, because listing loaded libraries can deadlock with a thread that is importing one.
_BLAS_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers


class _ProcessState:
    """State shared by all threads. A forked child inherits none of the threads, so the state is reset after a fork."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.pool = ThreadPoolExecutor(CORE_COUNT, "milvus-phh")
        self.blas_lock, self.blas_limit_count, self.saved_thread_counts = threading.RLock(), 0, list[int]()


class _ThreadState(threading.local):
    """The cancellation event of the `map_batches` call that owns the current thread."""

    cancel_event = threading.Event()


_process_state, _thread_state = _ProcessState(), _ThreadState()


def map_batches[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in input order, using a dedicated thread pool. For long-running tasks.

    If the iterator is closed or a task fails, `map_parallel` calls inside the other tasks raise `CancelledError`.
    """
    remaining_items = iter(items)
    if len(first_items := list(islice(remaining_items, 2))) < 2:
        yield from map(function, first_items)
        return
    cancel_event = threading.Event()
    pool = ThreadPoolExecutor(
        BATCH_THREAD_COUNT, initializer=setattr, initargs=(_thread_state, "cancel_event", cancel_event)
    )
    with limit_blas_threads():
        try:
            yield from pool.map(function, chain(first_items, remaining_items), buffersize=BATCH_THREAD_COUNT + 1)
        finally:
            cancel_event.set()
            pool.shutdown(cancel_futures=True)


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in input order, using the shared thread pool. For short CPU-bound tasks.

    The pool has one thread per core, so `function` must not call `map_parallel`: that could deadlock.
    """
    with limit_blas_threads():
        for result in _process_state.pool.map(function, items, buffersize=2 * CORE_COUNT):
            if _thread_state.cancel_event.is_set():
                raise CancelledError
            yield result


@contextmanager
def run_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` on a background thread every `interval_seconds` while the block runs.

    A `PHHError` is ignored, because the next call may succeed.
    """
    stop_event = threading.Event()

    def run_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            with suppress(PHHError):
                function()

    (thread := threading.Thread(target=run_until_stopped, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread while the block runs.

    This avoids oversubscription while other threads use every core, and makes floating-point sums independent of the
    core count. The limit is process-wide, so the first caller to enter sets it and the last to exit removes it.
    """
    with _process_state.blas_lock:
        if not _process_state.blas_limit_count:
            _process_state.saved_thread_counts = [library.num_threads for library in _BLAS_LIBRARIES]
            _set_blas_threads([1] * len(_BLAS_LIBRARIES))
        _process_state.blas_limit_count += 1
    try:
        yield
    finally:
        with _process_state.blas_lock:
            _process_state.blas_limit_count -= 1
            if not _process_state.blas_limit_count:
                _set_blas_threads(_process_state.saved_thread_counts)


def _set_blas_threads(thread_counts: list[int]) -> None:
    """Set each BLAS library's thread count.

    `ThreadpoolController.limit` is avoided because it first queries each library's info, which would slow every search.
    """
    # threadpoolctl obeys only the first thread that sets a limit, but here one thread may remove another's limit.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, thread_count in zip(_BLAS_LIBRARIES, thread_counts, strict=True):
        library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()
