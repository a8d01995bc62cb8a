"""The interface that the local and the cluster task runners implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from milvus_phh.records import Batch

type Task[T] = tuple[Callable[..., T], list[Any]]
"""A function, and the handles of the cached batches that are its arguments."""


class Runner(ABC):
    is_remote = False
    """Whether tasks run in other processes."""

    @abstractmethod
    def run[T](self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        """Run `tasks`, and yield their results in input order."""

    @abstractmethod
    def run_and_cache[T](self, tasks: Iterable[Task[tuple[Batch, T]]]) -> Iterator[tuple[Any, T]]:
        """Run `tasks` like `run`, but yield a handle instead of each batch.

        The batch stays cached on the machine that computed it, until the runner is closed.
        """

    def run_on_all_workers(self, function: Callable[[], None]) -> None:
        """Call `function` once in this process and once in each worker process."""
        function()

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
