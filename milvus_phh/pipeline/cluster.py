"""A runner for a Dask cluster. Cached batches stay on the workers, and Dask recomputes them if a worker dies."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import distributed
from distributed.comm import CommClosedError

from milvus_phh.errors import PHHError, UnavailableError
from milvus_phh.pipeline.runner import Runner, Task
from milvus_phh.records import Batch

CONNECT_TIMEOUT_SECONDS, WORKER_TIMEOUT_SECONDS = 10, 60


class ClusterRunner(Runner):
    is_remote = True

    def __init__(self, scheduler: str) -> None:
        self._address = scheduler
        try:
            self._client = distributed.Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except OSError, ValueError:
            raise UnavailableError(f"Can't reach a Dask scheduler at {scheduler}. Check --scheduler.") from None
        try:
            self._wait_for_workers()
        except BaseException:
            self.close()
            raise

    def run[T](self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        with self._translate_errors():
            yield from map(self._wait_for_result, _prefetch(map(self._submit_task, tasks), self._get_prefetch_count()))

    def run_and_cache[T](self, tasks: Iterable[Task[tuple[Batch, T]]]) -> Iterator[tuple[Any, T]]:
        with self._translate_errors():
            futures = map(self._submit_task, tasks)
            # Each task returns (batch, result). Splitting it on the worker means that only the result is transferred.
            future_pairs = (
                [self._client.submit(operator.getitem, future, index) for index in (0, 1)] for future in futures
            )
            for batch_future, result_future in _prefetch(future_pairs, self._get_prefetch_count()):
                yield batch_future, self._wait_for_result(result_future)

    def run_on_all_workers(self, function: Callable[[], None]) -> None:
        function()
        with self._translate_errors():
            self._client.run(function, on_error="ignore")

    def close(self) -> None:
        self._client.close()

    def _submit_task(self, task: Task[Any]) -> Any:
        function, handles = task
        return self._client.submit(function, *handles, pure=False)

    def _get_prefetch_count(self) -> int:
        return 2 * max(int(sum(self._client.nthreads().values())), 1)

    def _wait_for_result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(WORKER_TIMEOUT_SECONDS / 6)
            except TimeoutError:  # the task is slow, or no workers remain
                if future.status == "error":
                    raise
                self._wait_for_workers()

    def _wait_for_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise UnavailableError(
                f"The Dask scheduler at {self._address} has no workers after {WORKER_TIMEOUT_SECONDS} s. Start one."
            ) from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the errors caused by dead workers or a lost scheduler connection to `PHHError`."""
        try:
            yield
        except distributed.KilledWorker:
            raise PHHError(
                "Several Dask workers died while processing the same batch. Give them more memory, and retry."
            ) from None
        except Exception as error:  # a client that has lost its scheduler raises many exception types
            if self._client.status == "running" and not isinstance(error, distributed.CancelledError | CommClosedError):
                raise
            raise UnavailableError(
                f"Lost the connection to the Dask scheduler at {self._address}. Retry when it is running again."
            ) from None


def _prefetch[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the lazy `items` in order, reading only `count` items ahead, so that memory use stays bounded."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > count:
            yield buffer.popleft()
    yield from buffer
