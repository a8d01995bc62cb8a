"""Images that were given as bytes. Each file belongs to one record, and is removed when that no longer refers to it."""

import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from milvus_phh.errors import InputError
from milvus_phh.files import write_atomically
from milvus_phh.records import image_io
from milvus_phh.store.address import Address

DIGEST_LENGTH = 32


class Upload(NamedTuple):
    record_id: str
    path: str


@dataclass(frozen=True)
class Uploads:
    directory: Path
    collection: str
    address: Address

    def generate_path(self, record_id: str, image: bytes) -> str:
        """Return a path that has never been used, since a copy of the database might refer to an earlier one."""
        if re.search(r"[\ud800-\udfff]", str(self.directory)):
            raise InputError(
                f"Uploads can't be kept in {self.directory}: that isn't valid Unicode. Set milvus.uploads."
            )
        with image_io.open_image(image) as header:
            file_name = f"{_hash(image)}-{self._database_id}-{secrets.token_hex(4)}.{str(header.format).lower()}"
        return str(self.directory / self._get_subdirectory_name(record_id) / file_name)

    def is_upload_of(self, record_id: str, file: str | None, image: bytes) -> bool:
        """Whether `file` exists, and is this record's upload of `image`."""
        paths = [Path(upload.path) for upload in self.select_uploads([record_id], [file])]
        return any(path.name.startswith(_hash(image)) and path.exists() for path in paths)

    def resolve_path(self, file: str) -> str:
        """Return the current path of a record's `file`. An upload may have been moved here with its directory."""
        parts = file.rsplit(os.sep, 2)
        if len(parts) < 3 or len(parts[1]) != DIGEST_LENGTH or parts[0] == str(self.directory):
            return file
        local_path = self.directory.joinpath(*parts[1:])
        return str(local_path) if os.path.lexists(local_path) else file

    def select_uploads(self, ids: Sequence[str | None], files: Sequence[str | None]) -> list[Upload]:
        """Return those of the records' `files` that are uploads, which the name of their subdirectory shows."""
        return [
            Upload(record_id, file)
            for record_id, file in zip(ids, files, strict=True)
            if record_id and file and file.split(os.sep)[-2:-1] == [self._get_subdirectory_name(record_id)]  # noqa: PTH206
        ]

    def is_shared(self, file: str) -> bool:
        """Whether the upload was made for a database that still exists, and of which this one is a copy."""
        directory, database_id = Path(file).parents[1], "".join(Path(file).stem.split("-")[1:2])
        with suppress(OSError):
            original = directory / os.fsdecode((directory / f".{database_id}").read_bytes())
            return (
                database_id != self._database_id and original.is_file() and original.resolve() != Path(self.address.uri)
            )
        return False

    @contextmanager
    def replace_files(self, old_uploads: list[Upload], new_images: dict[Upload, bytes]) -> Iterator[None]:
        """Write the new files before the block, and remove the old ones after it. A journal survives a crash."""
        if not (old_uploads or new_images):
            yield
            return
        journal_path = self.directory / f".{self._database_id}-{secrets.token_hex(8)}.json"
        with write_atomically(journal_path) as file:
            file.write(json.dumps([*old_uploads, *new_images]).encode())
        if new_images and self.address.is_lite:
            self._write_database_link()
        for upload, image in new_images.items():
            with write_atomically(upload.path) as file:
                file.write(image)
        yield
        _remove_files([upload.path for upload in old_uploads])
        journal_path.unlink()

    def require_writable(self) -> None:
        """Raise InputError if no upload could be written. The directory is not created."""
        existing_ancestor = next(path for path in (self.directory, *self.directory.parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=existing_ancestor).close()
        except OSError as error:
            raise InputError(
                f"Uploads can't be kept in {self.directory}: {error.strerror}. Choose another --uploads."
            ) from None

    def list_journals(self) -> list[Path]:
        return list(self.directory.glob(f".{self._database_id}-*.json"))

    def recover_pending_changes(self, fetch_files: Callable[[list[str]], list[str | None]]) -> None:
        """Remove each journaled file that isn't its record's, by `fetch_files`. No write may be in progress."""
        for journal_path in self.list_journals():
            ids, paths = zip(*json.loads(journal_path.read_bytes()), strict=True)
            pairs = zip(map(self.resolve_path, paths), fetch_files(list(ids)), strict=True)
            _remove_files([path for path, stored_path in pairs if path != stored_path])
            journal_path.unlink()

    def remove_directory(self) -> None:
        """Remove this database's link, and the directory if that leaves it empty."""
        (self.directory / f".{self._database_id}").unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()

    @property
    def _database_id(self) -> str:
        """It distinguishes the databases that share a directory. A Lite file keeps it when it is renamed."""
        identity: object = str(self.address)
        with suppress(FileNotFoundError):
            if self.address.is_lite:
                identity = attrgetter("st_dev", "st_ino")(Path(self.address.uri).stat())
        return _hash(ascii([identity, self.collection]).encode())[:8]

    def _write_database_link(self) -> None:
        """Record the Lite file's relative path, which stays valid when it and the uploads are moved together."""
        link_path = self.directory / f".{self._database_id}"
        relative_path = os.fsencode(os.path.relpath(self.address.uri, self.directory))
        if not (link_path.exists() and link_path.read_bytes() == relative_path):
            with write_atomically(link_path) as file:
                file.write(relative_path)

    def _get_subdirectory_name(self, record_id: str) -> str:
        return _hash(ascii([self.collection, record_id]).encode())


def _remove_files(paths: list[str]) -> None:
    """Remove each file, its temporary versions, and its directory if that is then empty."""
    for path in map(Path, paths):
        for file in (path, *path.parent.glob(f".{path.name}.*")):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]
