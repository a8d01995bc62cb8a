"""Packed images, which are read directly from their shard.

A record's `file` is a reference that contains the shard, the image's position in it, and the image's digest:

00000.tar#at=000000001536,size=20417,sha=…
train.parquet#row=000000000017,column=0,sha=…
"""

import hashlib
import posixpath
import re
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from milvus_phh.records.locations import Location, parse_location

_REFERENCE = re.compile(r"(.+)#(at|row)=(\d{12}),(?:size|column)=(\d+),sha=([0-9a-f]{16})", re.DOTALL)
ROWS_PER_WINDOW, MAX_CURSORS = 8, 9


def compute_digest(image_bytes: bytes) -> str:
    return hashlib.sha256(image_bytes).hexdigest()[:16]


def format_tar_reference(shard: Location, offset: int, image_bytes: bytes) -> str:
    return f"{shard}#at={offset:012},size={len(image_bytes)},sha={compute_digest(image_bytes)}"


def format_parquet_reference(shard: Location, row_index: int, column_index: int, image_bytes: bytes) -> str:
    return f"{shard}#row={row_index:012},column={column_index},sha={compute_digest(image_bytes)}"


def parse_digest(file: object) -> str | None:
    """Return the digest in a packed image reference, or None if `file` is not such a reference."""
    match = isinstance(file, str) and ",sha=" in file and _REFERENCE.fullmatch(file)
    return match[5] if match else None


def derive_alternate_id(record_id: str, file: str | None) -> str:
    """Return an id that distinguishes a packed image from others with `record_id`.

    Return `record_id` unchanged if `file` is not a packed image reference.
    """
    if not (file and (digest := parse_digest(file))):
        return record_id
    return f"{record_id}-{(compute_digest(posixpath.basename(file).encode()) if record_id == digest else digest)[:8]}"


def get_container_path(file: str) -> str:
    """Return the shard path of a packed image reference, or any other `file` unchanged."""
    return file.rpartition("#")[0] if parse_digest(file) else file


def read_packed_image(reference: str) -> bytes:
    """Read a packed image. Raise OSError or ValueError if the shard no longer contains it at that position."""
    match = _REFERENCE.fullmatch(reference)
    assert match
    shard, position, size_or_column = parse_location(match[1]), int(match[3]), int(match[4])
    if match[2] == "at":
        with shard.open("rb") as stream:
            stream.seek(position)
            image_bytes = stream.read(size_or_column)
    else:
        with suppress(OSError, ValueError):
            if compute_digest(image_bytes := _window_cache.read_cell(shard, size_or_column, position)) == match[5]:
                return image_bytes
        _window_cache.clear()  # the cache may be from an earlier version of the shard
        image_bytes = _window_cache.read_cell(shard, size_or_column, position)
    if compute_digest(image_bytes) != match[5]:
        raise ValueError("its shard has changed, and must be ingested again")
    return image_bytes


@dataclass
class _Cursor:
    column_chunk: tuple[Location, int, int]
    """The shard, the column index and the row group."""
    batches: Iterator[pa.RecordBatch]
    read_window_count: int = 0


class _ParquetWindowCache:
    """Reads Parquet cells in cached windows of ROWS_PER_WINDOW rows.

    A row group can only be read from its start, so cursors stay open at their positions for subsequent rows.
    """

    def __init__(self) -> None:
        self._lock, self._cursors = threading.Lock(), deque[_Cursor](maxlen=MAX_CURSORS)
        self._get_footer, self._get_window = lru_cache(256)(_read_footer), lru_cache(2 * MAX_CURSORS)(self._read_window)

    def read_cell(self, shard: Location, column_index: int, row_index: int) -> bytes:
        """Return the image bytes in a cell, or empty bytes if the cell does not exist or contains no image."""
        with self._lock:
            row_group_starts = self._get_footer(shard)[1]
            row_group = bisect_right(row_group_starts, row_index) - 1
            window_index, window_offset = divmod(row_index - row_group_starts[row_group], ROWS_PER_WINDOW)
            cells = (
                self._get_window((shard, column_index, row_group), window_index)
                if row_index < row_group_starts[-1]
                else []
            )
        cell = cells[window_offset] if window_offset < len(cells) else None
        image_bytes = cell.get("bytes") if isinstance(cell, dict) else cell
        return image_bytes if isinstance(image_bytes, bytes) else b""

    def clear(self) -> None:
        with self._lock:
            self._cursors.clear()
            self._get_footer.cache_clear()
            self._get_window.cache_clear()

    def _read_window(self, column_chunk: tuple[Location, int, int], window_index: int) -> list[Any]:
        if usable_cursors := [
            cursor
            for cursor in self._cursors
            if cursor.column_chunk == column_chunk and cursor.read_window_count <= window_index
        ]:
            self._cursors.remove(cursor := max(usable_cursors, key=lambda cursor: cursor.read_window_count))
        else:
            cursor = _Cursor(column_chunk, self._iter_batches(*column_chunk))
        for batch in cursor.batches:
            cursor.read_window_count += 1
            if cursor.read_window_count > window_index:
                self._cursors.append(cursor)
                return list(batch.column(0).to_pylist())
        return []

    def _iter_batches(self, shard: Location, column_index: int, row_group: int) -> Iterator[pa.RecordBatch]:
        with shard.open("rb") as stream:
            parquet_file = pq.ParquetFile(
                stream, metadata=self._get_footer(shard)[0], pre_buffer=False, buffer_size=2**20
            )
            column_names = parquet_file.schema_arrow.names[column_index : column_index + 1]
            yield from parquet_file.iter_batches(ROWS_PER_WINDOW, [row_group], column_names, use_threads=False)


def _read_footer(shard: Location) -> tuple[pq.FileMetaData, list[int]]:
    """Return the Parquet footer, and the first row index of each row group followed by the total row count."""
    with shard.open("rb") as stream:
        footer = pq.read_metadata(stream)
    return footer, [0, *accumulate(footer.row_group(row_group).num_rows for row_group in range(footer.num_row_groups))]


_window_cache = _ParquetWindowCache()
