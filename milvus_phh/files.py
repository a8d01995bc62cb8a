"""Atomic file writes, and files and directories that only their owner can access."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from milvus_phh.errors import InputError

PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE = 0o600, 0o700


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, return a path like `~draft.csv` as is if no such user exists."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def open_private_file(path: str, flags: int) -> int:
    """Open `path`, creating it with owner-only permissions. Pass this as the `opener` argument of `open`."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def create_private_directory(path: Path) -> None:
    """Create `path` and its missing parents with owner-only permissions."""
    for directory in [*reversed(path.parents), path]:
        if not directory.is_dir():
            directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block exits without an exception."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"The output path {target} is a directory. Specify a file path.")
    create_private_directory(target.parent)
    temporary_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with open(temporary_path, "xb", opener=open_private_file) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
