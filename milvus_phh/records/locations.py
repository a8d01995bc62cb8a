"""Local files and bucket objects, behind the subset of the `Path` interface that readers use."""

import errno
import glob
import io
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow.fs

from milvus_phh.errors import InputError
from milvus_phh.files import expand_user_path

_BUCKET_URL = re.compile(r"((?:s3a?|gs|gcs)://[^/]*)/?(.*)", re.IGNORECASE | re.DOTALL)
READ_BUFFER_BYTES, MAX_CONCURRENT_REQUESTS = 2**18, 16
AWS_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CONFIG_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_",
    "AWS_EC2_METADATA_SERVICE_",
)
"""Prefixes of the environment variables that lead to credentials."""


class _StatResult(NamedTuple):
    st_mode: int
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class BucketPath:
    """A path such as s3://bucket/key.

    Credentials and endpoints come from the environment, as they do for the providers' own tools.
    """

    bucket: str
    key: PurePosixPath

    def __str__(self) -> str:
        return "/".join([self.bucket, *self.key.parts])

    def __truediv__(self, name: str) -> BucketPath:
        return BucketPath(self.bucket, PurePosixPath(posixpath.normpath(self.key / name)))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket, *self.key.parts

    @property
    def parent(self) -> BucketPath:
        return BucketPath(self.bucket, self.key.parent)

    @property
    def parents(self) -> list[BucketPath]:
        return [BucketPath(self.bucket, key) for key in self.key.parents]

    def resolve(self) -> BucketPath:
        return self

    absolute, as_posix = resolve, __str__

    def stat(self) -> _StatResult:
        file_info = _get_file_system(self.bucket).get_file_info(self._file_system_path)
        if file_info.type == pyarrow.fs.FileType.NotFound:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return _StatResult(
            stat.S_IFREG if file_info.is_file else stat.S_IFDIR, file_info.size or 0, file_info.mtime_ns or 0
        )

    lstat = stat

    def open(self, mode: str) -> IO[bytes]:
        return io.BufferedReader(
            _get_file_system(self.bucket).open_input_file(self._file_system_path), READ_BUFFER_BYTES
        )

    def read_bytes(self) -> bytes:
        with _get_file_system(self.bucket).open_input_file(self._file_system_path) as file:
            return bytes(file.read())

    def list_entries(self) -> tuple[list[str], list[str]]:
        """Return the names of the subdirectories, and the names of the files."""
        entries = _get_file_system(self.bucket).get_file_info(pyarrow.fs.FileSelector(self._file_system_path))
        return (
            [entry.base_name for entry in entries if not entry.is_file],
            [entry.base_name for entry in entries if entry.is_file],
        )

    @property
    def _file_system_path(self) -> str:
        return str(self).partition("://")[2]


Location = Path | BucketPath


def parse_location(text: str | os.PathLike[str]) -> Location:
    """Parse `text` as a BucketPath if it is a bucket URL, and otherwise as a local Path."""
    match = _BUCKET_URL.fullmatch(os.fspath(text))
    return BucketPath(match[1], PurePosixPath(match[2].lstrip("/"))) if match else Path(text)


def parse_user_location(text: str | os.PathLike[str]) -> Location:
    """Parse a user-supplied location, expanding `~`. Raise InputError for a URL with credentials or options."""
    if isinstance(path := parse_location(text), Path):
        return expand_user_path(path)
    if "@" in path.bucket or re.search(r"\?\w+=", str(path)):  # they would be stored in each image's path
        raise InputError(
            "Set a bucket's credentials and endpoint in the environment, not in its URL:"
            " AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return path


def is_remote(location: object) -> bool:
    return isinstance(location, str | BucketPath) and _BUCKET_URL.match(str(location)) is not None


def get_file_type(path: Location) -> int | None:
    """Return the file type, such as stat.S_IFREG or stat.S_IFDIR, or None if `path` does not exist.

    Raises:
        InputError: If a request to the bucket fails.
    """
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except (OSError, ValueError) as error:
        if isinstance(path, Path) or isinstance(error, FileNotFoundError):
            return None
        raise InputError(f"{path} can't be read. Check its name, and your credentials: {error}") from None


def is_directory(path: Location) -> bool:
    return get_file_type(path) == stat.S_IFDIR


def is_file(path: Location) -> bool:
    return get_file_type(path) == stat.S_IFREG


def get_relative_path(path: Location, directory: Location) -> str:
    """Return `path` relative to `directory`, with / as the separator."""
    return "/".join(path.parts[len(directory.parts) :])


def walk_tree(
    root: Location, on_error: Callable[[Location, OSError], None]
) -> Iterator[tuple[Location, list[str], list[str]]]:
    """Walk the tree under `root` like os.walk, following symbolic links."""
    try:
        directory_names, file_names = (
            root.list_entries() if isinstance(root, BucketPath) else next(os.walk(root, onerror=_raise_error))[1:]
        )
    except OSError as error:
        on_error(root, error)
        return
    yield root, directory_names, file_names
    for name in directory_names:
        yield from walk_tree(root / name, on_error)


def expand_pattern(pattern: Location) -> list[Location]:
    """Return the files that match a glob, or a shard range such as {000..127}."""
    if range_match := re.search(r"\{(\d{1,9})\.\.(\d{1,9})\}", text := str(pattern)):
        shard_numbers = (
            f"{number:0{len(range_match[1])}}" for number in range(int(range_match[1]), int(range_match[2]) + 1)
        )
        return [
            path
            for number in shard_numbers
            for path in _expand_required_pattern(parse_location(text.replace(range_match[0], number, 1)))
        ]
    if isinstance(pattern, Path):
        return [Path(name) for name in sorted(glob.glob(text, recursive=True))]  # noqa: PTH207
    root = get_pattern_root(pattern)
    return sorted(_iter_matching_objects(root, pattern.parts[len(root.parts) :]) if is_directory(root) else [], key=str)


def get_pattern_root(pattern: Location) -> Location:
    """Return the deepest parent directory of `pattern` whose path contains no wildcard."""
    literal_part_count = len(list(takewhile(lambda part: not re.search(r"[*?\[{]", part), pattern.parts[:-1])))
    return pattern.parents[len(pattern.parts) - literal_part_count - 1]


def map_requests[T, R](function: Callable[[T], R], items: Sequence[T], *, remote: bool) -> Iterable[R]:
    """Apply `function` to `items` like `map`. If `remote`, use threads, because bucket requests are I/O-bound."""
    if not remote:
        return map(function, items)
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))


def _expand_required_pattern(pattern: Location) -> list[Location]:
    if paths := [pattern] if is_file(pattern) else expand_pattern(pattern):
        return paths
    raise InputError(f"{pattern} doesn't exist.")


def _iter_matching_objects(directory: Location, patterns: Sequence[str]) -> Iterator[Location]:
    first_pattern, *remaining_patterns = patterns
    _, directory_names, file_names = next(walk_tree(directory, lambda _, error: _raise_error(error)))
    if first_pattern == "**":
        yield from _iter_matching_objects(directory, remaining_patterns or ["*"])
    for name in directory_names if remaining_patterns else file_names:
        if not name.startswith(".") and PurePosixPath(name).match(first_pattern.replace("**", "*")):
            if remaining_patterns:
                yield from _iter_matching_objects(
                    directory / name, patterns if first_pattern == "**" else remaining_patterns
                )
            else:
                yield directory / name


def _raise_error(error: OSError) -> None:
    raise error


@cache
def _get_file_system(bucket: str) -> Any:
    scheme, _, bucket_name = bucket.lower().partition("://")
    if scheme.startswith("g"):
        return pyarrow.fs.GcsFileSystem(retry_time_limit=timedelta(seconds=30))
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        # Without credentials, Arrow would wait for EC2's metadata service before each request.
        return pyarrow.fs.S3FileSystem(endpoint_override=endpoint, anonymous=not _has_aws_credentials())
    region = pyarrow.fs.resolve_s3_region(bucket_name)
    return pyarrow.fs.S3FileSystem(region=region, anonymous=not (_has_aws_credentials() or _is_on_ec2()))


def _has_aws_credentials() -> bool:
    """Whether the environment or a file names credentials. EC2's metadata service may have others."""
    has_variable = any(name.startswith(AWS_CREDENTIAL_VARIABLES) and value for name, value in os.environ.items())
    return has_variable or any(expand_user_path(f"~/.aws/{name}").exists() for name in ("credentials", "config"))


def _is_on_ec2() -> bool:
    """Whether the firmware names Amazon: as the vendor, or on Xen in the BIOS version."""
    paths = [Path("/sys/class/dmi/id", name) for name in ("sys_vendor", "bios_version")]
    return any(path.exists() and "amazon" in path.read_text().lower() for path in paths)
