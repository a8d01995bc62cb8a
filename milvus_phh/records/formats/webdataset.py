"""Reader for WebDataset tar shards, as written by img2dataset.

The members of one sample share a key: their path up to the first dot of the file name.
"""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from milvus_phh.errors import InputError
from milvus_phh.records import image_io, limits, packed
from milvus_phh.records.directories import keywords
from milvus_phh.records.formats.grouping import group_by_key
from milvus_phh.records.locations import Location
from milvus_phh.records.raw import Part, RawBatch, ReadOptions, Row, batch_rows, build_raw_batch

SIDECAR_SUFFIXES = (".txt", ".caption", ".xmp", ".json", ".cls")
"""In increasing order of precedence."""
type _Member = tuple[str, str | bytes | None]
"""A tar member's name and content: a reference for an image, bytes for a sidecar, and None for anything else."""


def read_tar_parts(path: Location, read_options: ReadOptions, *, sharded: bool) -> Iterator[Part]:
    """Yield the shard's rows in chunks or, if `sharded` is true, one task that reads the whole shard."""
    if sharded:
        yield partial(_read_shard, path.resolve(), read_options)
    else:
        yield from map(_mark_ids_as_paths, batch_rows(str(path), path.parent, _read_rows(path, read_options)))


def _read_shard(path: Location, read_options: ReadOptions) -> RawBatch:
    return _mark_ids_as_paths(
        build_raw_batch(str(path), path.parent, (row[:2] for row in _read_rows(path, read_options)))
    )


def _mark_ids_as_paths(chunk: RawBatch) -> RawBatch:
    return replace(chunk, ids_are_paths=True)


def _read_rows(path: Location, read_options: ReadOptions) -> Iterator[tuple[int, Row, int]]:
    """Yield one row per image. Its id is the sample's key, or the member's name if the sample has several images."""
    row_number, error_messages = 0, list[str]()
    for row_number, (key, members) in enumerate(group_by_key(_read_members(path, error_messages)), 1):
        if not (images := [(name, content) for name, content in members if isinstance(content, str)]):
            yield row_number, f"has no image, only {', '.join(name for name, _ in members)[:200]}", 0
        for name, reference in images:
            # With several images in a sample, a.left.jpg uses a.left.* if there are any, and otherwise all of a.*.
            image_members = [member for member in members if member[0].startswith(posixpath.splitext(name)[0] + ".")]
            values = _parse_sidecars(
                path, image_members if len(images) > 1 and len(image_members) > 1 else members, read_options
            )
            yield row_number, values | {"id": key if len(images) == 1 else name, "file": reference}, 2**13
    yield from ((row_number + 1, message, 0) for message in error_messages)


def _parse_sidecars(path: Location, members: list[_Member], read_options: ReadOptions) -> dict[str, Any]:
    """Return the merged record fields and metadata of the sidecars among `members`."""
    sidecar_members = [
        (name, content) for suffix in SIDECAR_SUFFIXES for name, content in members if name.lower().endswith(suffix)
    ]
    sidecars = [
        (f"{path}/{name}", partial(bytes, content)) for name, content in sidecar_members if isinstance(content, bytes)
    ]
    return keywords.read_sidecars(sidecars, read_options).values


def _read_members(path: Location, error_messages: list[str]) -> Iterator[tuple[str, _Member]]:
    """Yield each member with its sample's key.

    If the shard is truncated or corrupt, yield the members before that point and append to `error_messages`.

    Raises:
        InputError: If not even the first member can be read.
    """
    shard_path, member_count = path.resolve(), 0
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # otherwise tarfile caches every header
                name, member_count = posixpath.normpath(member.name), member_count + 1
                directory, file_name = posixpath.split(name)
                if (member.isfile() or member.islnk() or member.issym()) and not file_name.startswith("."):
                    key = posixpath.join(directory, file_name.partition(".")[0])
                    yield key, (name, _read_member_content(tar, member, shard_path))
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("missing end-of-archive marker")
    except (tarfile.TarError, OSError) as error:
        if not member_count:
            raise InputError(
                f"{path} can't be read as an uncompressed tar file: {error}. If it is compressed, decompress it."
            ) from None
        error_messages.append(f"can't be read: the shard is truncated or corrupt ({error})")


def _read_member_content(tar: tarfile.TarFile, member: tarfile.TarInfo, shard_path: Location) -> str | bytes | None:
    name = member.name.lower()
    if not (
        member.isfile()
        and name.endswith((*image_io.IMAGE_SUFFIXES, *SIDECAR_SUFFIXES))
        and (file := tar.extractfile(member))
    ):
        return None
    if name.endswith(SIDECAR_SUFFIXES):
        return file.read(limits.MAX_LINE_CHARACTERS + 1)
    return packed.format_tar_reference(shard_path, member.offset_data, file.read())
