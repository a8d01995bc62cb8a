"""File locks between the threads and processes that share a Lite file. The system frees them when a holder dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from milvus_phh.errors import UnavailableError
from milvus_phh.files import PRIVATE_FILE_MODE


@contextmanager
def acquire_file_lock(path: Path, timeout: float) -> Iterator[None]:
    """Hold an exclusive lock on `path`. A waiter holds a second lock, so that a busy holder can't starve it."""
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        with try_file_lock(Path(f"{path}-queue"), fcntl.LOCK_EX, timeout) as is_next:
            if not (is_next and stack.enter_context(try_file_lock(path, fcntl.LOCK_EX, deadline - time.monotonic()))):
                raise UnavailableError(
                    f"Timed out after {timeout:g} s waiting for another process to finish"
                    " writing to the Milvus Lite file. Try again."
                )
        yield


@contextmanager
def try_file_lock(path: Path, mode: int, timeout: float) -> Iterator[bool]:
    """Yield whether `path` could be locked in `mode`, LOCK_SH or LOCK_EX, within `timeout` seconds."""
    descriptor, deadline = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE), time.monotonic() + timeout
    try:
        while not (is_locked := _try_flock(descriptor, mode)) and time.monotonic() < deadline:
            time.sleep(0.001)
        yield is_locked
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing isn't enough if a forked child has the descriptor too
        os.close(descriptor)


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
