"""The Milvus Lite process.

pymilvus's own launcher is not used. It rejects a second process but deletes the lock file as it does, which lets
a third write beside the first; and it leaves the socket and the logs in a public directory.
"""

import fcntl
import importlib.util
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from milvus_phh.errors import StoreError
from milvus_phh.files import PRIVATE_FILE_MODE

DIRECTORY_PREFIX = "milvus-phh-"
LOCK_POLL_SECONDS, EXIT_POLL_SECONDS, MAX_WRITE_SECONDS = 0.05, 0.1, 30


def start_server(
    path: Path, inherited_descriptor: int, prepare_file: Callable[[], None], is_writing: Callable[[], bool]
) -> tuple[Path, ExitStack]:
    """Serve the database at `path` until the returned stack is closed or this process dies.

    Args:
        path: The database file.
        inherited_descriptor: The server keeps it open for as long as it runs.
        prepare_file: It is called before the server starts, once no other server can have the file.
        is_writing: Whether a write is in progress, which the server may finish before it is killed.

    Returns:
        The server's private directory, which holds its socket, and the stack.
    """
    library_directory = _find_library_directory()
    with ExitStack() as stack:
        client_lock = _PlainClientLock(path)
        stack.callback(client_lock.release)
        prepare_file()
        is_short = len(os.fsencode(tempfile.gettempdir())) < 75  # a socket's path may have about 100 bytes
        directory = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX, dir=None if is_short else "/tmp"))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        parent_lock = stack.enter_context((directory / "parent").open("w"))
        fcntl.lockf(parent_lock, fcntl.LOCK_EX)  # Lite waits for this lock, and exits once it gets it
        with (directory / "log").open("w") as log:
            server = subprocess.Popen(
                [library_directory / "milvus", path, get_socket_uri(directory), "ERROR", parent_lock.name],
                env=_build_environment(library_directory, directory),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[inherited_descriptor],
                start_new_session=True,  # other processes may be using it, so Ctrl-C here must not reach it
            )
        stack.callback(_wait_for_exit, server, is_writing)
        stack.callback(parent_lock.close)
        stack.callback(client_lock.release)  # first, or the next owner would mistake this process for a plain client
        while not is_listening(directory):
            if server.poll() is not None:
                output = (directory / "log").read_text(errors="replace").strip()[-200:]
                raise StoreError(f"Milvus Lite could not open {path}: {output}")
            time.sleep(0.005)
        return directory, stack.pop_all()


def get_socket_uri(directory: Path) -> str:
    return f"unix:{directory / 'socket'}"


def is_listening(directory: Path) -> bool:
    """Whether a server of this user accepts connections in `directory`."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(directory / "socket")) == 0 and directory.stat().st_uid == os.getuid()


def remove_stale_directory(directory: Path) -> None:
    """Remove the directory of a server whose parent was killed."""
    if directory.name.startswith(DIRECTORY_PREFIX) and (directory / "log").exists() and not is_listening(directory):
        shutil.rmtree(directory, ignore_errors=True)


def _build_environment(library_directory: Path, directory: Path) -> dict[str, str]:
    return os.environ | {
        "HOME": str(directory),  # it deletes ~/.cache/milvus, and fails permanently if another Lite is doing so
        "GLOG_logtostderr": "1",  # or it logs every request, to files that it never removes
        "GLOG_minloglevel": "2",
        "LD_LIBRARY_PATH": str(library_directory),
        "DYLD_LIBRARY_PATH": str(library_directory),
    }


def _wait_for_exit(server: subprocess.Popen[bytes], is_writing: Callable[[], bool]) -> None:
    """Lite finishes its current requests, but after a large reply its gRPC then idles for up to 10 s."""
    deadline = time.monotonic() + MAX_WRITE_SECONDS
    while server.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            server.wait(EXIT_POLL_SECONDS)
        if not is_writing() or time.monotonic() > deadline:
            server.kill()


class _PlainClientLock:
    """The lock file that a MilvusClient checks. It is recreated whenever a rejected client deletes it."""

    def __init__(self, database_path: Path) -> None:
        self._path, self._release_event = database_path.with_name(f".{database_path.name}.lock"), threading.Event()
        self._descriptor_lock = threading.RLock()
        try:
            self._descriptor = _open_locked(self._path)
        except BlockingIOError:
            raise StoreError(f"{database_path} is open in a plain MilvusClient. End that program first.") from None
        threading.Thread(target=self._restore_when_deleted, daemon=True).start()

    def release(self) -> None:
        with self._descriptor_lock:
            if not self._release_event.is_set():
                self._release_event.set()
                _set_lock(self._descriptor, fcntl.F_UNLCK)  # closing isn't enough if a forked child has the descriptor
                os.close(self._descriptor)

    def _restore_when_deleted(self) -> None:
        while not self._release_event.wait(LOCK_POLL_SECONDS):
            with self._descriptor_lock, suppress(OSError):
                if not (self._release_event.is_set() or os.fstat(self._descriptor).st_nlink):
                    old_descriptor, self._descriptor = self._descriptor, _open_locked(self._path)
                    os.close(old_descriptor)


def _open_locked(path: Path) -> int:
    # If this fails the file stays open on purpose: closing it would release the lock of a MilvusClient in this process.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, PRIVATE_FILE_MODE)
    _set_lock(descriptor, fcntl.F_WRLCK)
    return descriptor


def _set_lock(descriptor: int, lock_type: int) -> None:
    if sys.platform == "linux":  # unlike lockf, this also excludes a MilvusClient in the same process
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi", lock_type, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.lockf(descriptor, fcntl.LOCK_UN if lock_type == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _find_library_directory() -> Path:
    package = importlib.util.find_spec("milvus_lite")
    if package is None or package.origin is None:
        raise StoreError("Milvus Lite is not installed: run pip install milvus-lite==2.5.1, or give a server's URI.")
    return Path(package.origin).parent / "lib"
