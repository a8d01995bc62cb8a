"""One Milvus Lite server for each database file, shared by all of the user's processes."""

import fcntl
import os
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from milvus_phh.errors import InputError, StoreError, UnavailableError
from milvus_phh.files import open_private_file
from milvus_phh.store.lite import process, sqlite
from milvus_phh.store.lite.marker import MarkerFile

_open_files: weakref.WeakValueDictionary[Path, LiteFile] = weakref.WeakValueDictionary()
_open_files_lock = threading.Lock()


def open_lite_file(path: Path) -> LiteFile:
    """Return this process's only handle for `path`. A server that it started stops when the handle is collected."""
    with _open_files_lock:
        return _open_files.setdefault(path, LiteFile(path))


def get_sibling_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def get_marker_file(path: Path) -> MarkerFile:
    return MarkerFile(get_sibling_path(path, "pending"))


class LiteFile:
    def __init__(self, path: Path) -> None:
        self.path, self.verification_log = path, _VerificationLog(path)
        self._start_lock, self._server_stack = threading.Lock(), ExitStack()
        weakref.finalize(self, _stop_server, self._server_stack, os.getpid())

    def find_or_start_server(self, timeout: float) -> str:
        """Return the URI of the file's server, which is started here unless another process runs one."""
        deadline = time.monotonic() + timeout
        if not self.path.parent.is_dir():
            raise InputError(f"The folder {self.path.parent} doesn't exist. Create it, or choose another --uri.")
        with self._start_lock:
            while time.monotonic() < deadline:
                # This file names the server's directory, and is locked for as long as the server runs.
                with open(
                    get_sibling_path(self.path, "server"), "a+", encoding="utf-8", opener=open_private_file
                ) as file:
                    file.seek(0)
                    directory = Path(file.read().strip())
                    # The lock is tested first: an unlocked copy of this file names the original database's server.
                    if self._try_start_server(file, directory):
                        continue
                    if process.is_listening(directory):
                        return process.get_socket_uri(directory)
                time.sleep(0.01)
        raise UnavailableError(f"{self.path} is held by a process that doesn't answer, or by another user's. Stop it.")

    def _try_start_server(self, server_file: IO[str], stale_directory: Path) -> bool:
        try:
            fcntl.flock(server_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._server_stack.close()
        process.remove_stale_directory(stale_directory)
        server_file.truncate(0)  # so that no other process follows the old contents while this one starts
        marker_file = get_marker_file(self.path)
        with sqlite.lock_journal(self.path):
            directory, stack = process.start_server(
                self.path, server_file.fileno(), self._prepare_file, lambda: marker_file.read().table is not None
            )
        self._server_stack.callback(self.verification_log.record_clean_close)
        self._server_stack.push(stack)
        print(directory, file=server_file, flush=True)
        return True

    def _prepare_file(self) -> None:
        """Create, check, repair and upgrade the file, as far as it needs."""
        path, marker_file = self.path, get_marker_file(self.path)
        sqlite.create_or_validate_file(path)
        if not self.verification_log.matches_file():
            sqlite.check_integrity(path)
            sqlite.erase_superseded_rows(path)
            self.verification_log.reset()
        marker_file.remove()
        with suppress(StoreError):  # a file on a read-only or full disk can still be read
            sqlite.upgrade_file(path)


class _VerificationLog:
    """It identifies the file as it was last closed, and lists the collections in it that are known to be complete.

    A file that differs has been copied, or was open in a crash. It is checked before it is used.
    """

    def __init__(self, database_path: Path) -> None:
        self._database_path, self._path = database_path, get_sibling_path(database_path, "checked")

    def __contains__(self, collection: str) -> bool:
        return collection in self._read_lines()[1:]

    def add(self, collection: str) -> None:
        self._write_lines("a", collection)

    def matches_file(self) -> bool:
        return self._read_lines()[:1] == [self._get_file_version()]

    def reset(self) -> None:
        self._write_lines("w", "open")

    def record_clean_close(self) -> None:
        with suppress(OSError):
            if get_marker_file(self._database_path).read().table is None:
                self._write_lines("w", self._get_file_version(), *self._read_lines()[1:])

    def _get_file_version(self) -> str:
        status = self._database_path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"

    def _read_lines(self) -> list[str]:
        return self._path.read_text(encoding="utf-8").splitlines() if self._path.exists() else []

    def _write_lines(self, mode: str, *lines: str) -> None:
        """An error is ignored, since the log only saves time."""
        with suppress(OSError), open(self._path, mode, encoding="utf-8", opener=open_private_file) as file:
            file.writelines(f"{line}\n" for line in lines)


def _stop_server(server_stack: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must leave its parent's server running
        server_stack.close()
