"""Readers for Parquet files and in-memory Arrow tables."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from milvus_phh.errors import InputError
from milvus_phh.records.formats import hugging_face
from milvus_phh.records.locations import Location
from milvus_phh.records.raw import IN_MEMORY, Part, RawBatch, ReadOptions

MIN_CHUNK_ROWS, MAX_CHUNK_ROWS, VALUES_PER_CHUNK = 256, 16_384, 6 * 2**20
MIN_IMAGES_PER_CHUNK, IMAGE_BYTES_PER_CHUNK = 16, 2**24
TARGET_SHARDS_PER_FILE, MAX_CHUNKS_PER_SHARD = 32, 8
_MISSING_INDEX_MESSAGE = (
    "{} doesn't store the row values of the pandas index {!r}. Call reset_index() on the DataFrame first."
)


def read_table_chunks(
    batches: Iterable[pa.RecordBatch], read_options: ReadOptions, *, copied: bool = False
) -> Iterator[RawBatch]:
    """Split in-memory record batches into chunks of bounded size.

    Chunks share the table's buffers unless `copied` is true, which is required to send them to another process.

    Raises:
        InputError: If the table has a named pandas RangeIndex, or two columns that resolve to the same name.
    """
    start_row = 0
    for batch in batches:
        if index_name := _find_named_range_index(batch.schema).get("name"):
            raise InputError(_MISSING_INDEX_MESSAGE.format("The table", index_name))
        chunk_size = _compute_chunk_size(batch.num_rows, batch.nbytes // 4)
        for offset in range(0, batch.num_rows, chunk_size):
            batch_slice = batch.slice(offset, chunk_size)
            if copied or batch.get_total_buffer_size() >= 2**31:  # offsets into larger buffers overflow 32 bits
                batch_slice = pa.concat_batches([batch_slice])
            yield _build_chunk(batch_slice, IN_MEMORY, Path.cwd(), start_row + offset, read_options)
        start_row += batch.num_rows


def read_parquet_chunks(path: Location, read_options: ReadOptions) -> Iterator[RawBatch]:
    start_row = 0
    with open_parquet(path) as file:
        for batch in file.iter_batches(_compute_parquet_chunk_size(file, read_options), use_threads=False):
            yield _build_parquet_chunk(batch, path, start_row, file.metadata.num_rows, read_options)
            start_row += batch.num_rows


def list_parquet_shards(path: Location, read_options: ReadOptions) -> Iterator[Part]:
    """Yield tasks that each read one range of rows, planned from the Parquet footer alone.

    A file with an image column and large row groups is read here instead, and yielded as chunks.
    """
    with open_parquet(path) as file:
        group_sizes = [file.metadata.row_group(group_index).num_rows for group_index in range(file.num_row_groups)]
        shard_size = _compute_parquet_chunk_size(file, read_options)
        image_column = hugging_face.find_image_column(file.schema_arrow, read_options)
    if not image_column:
        shard_size = min(
            max(sum(group_sizes) // TARGET_SHARDS_PER_FILE, MIN_CHUNK_ROWS), MAX_CHUNKS_PER_SHARD * shard_size
        )
    elif max(group_sizes, default=0) > MAX_CHUNKS_PER_SHARD * shard_size:
        # A row group is read from its start, so each task would reread all the images before its own rows.
        yield from read_parquet_chunks(path, read_options)
        return
    start_row = 0
    for group_index, group_size in enumerate(group_sizes):
        for offset in range(0, group_size, shard_size):
            yield partial(
                _read_shard,
                path.absolute(),
                group_index,
                offset // shard_size,
                shard_size,
                start_row + offset,
                read_options,
            )
        start_row += group_size


def _read_shard(
    path: Location, group_index: int, shard_index: int, shard_size: int, start_row: int, read_options: ReadOptions
) -> RawBatch:
    """Read one shard. `shard_index` is relative to the row group, and `start_row` to the file."""
    with open_parquet(path) as file:
        batches = file.iter_batches(shard_size, row_groups=[group_index])
        batch = next(batch for index, batch in enumerate(batches) if index == shard_index)
        return _build_parquet_chunk(batch, path, start_row, file.metadata.num_rows, read_options)


def _compute_chunk_size(row_count: int, value_count: int) -> int:
    """Return the number of rows per chunk, given that `row_count` rows contain `value_count` values."""
    return min(max(VALUES_PER_CHUNK * row_count // max(value_count, 1), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)


def _compute_parquet_chunk_size(file: pq.ParquetFile, read_options: ReadOptions) -> int:
    """Return the number of rows per chunk, estimated from the first row group."""
    if not file.num_row_groups:
        return MAX_CHUNK_ROWS
    group = file.metadata.row_group(0)
    if hugging_face.find_image_column(file.schema_arrow, read_options):
        image_count = IMAGE_BYTES_PER_CHUNK * group.num_rows // max(group.total_byte_size, 1)
        return int(min(max(image_count, MIN_IMAGES_PER_CHUNK), 2048))
    value_count = sum(group.column(column_index).num_values for column_index in range(group.num_columns))
    return _compute_chunk_size(group.num_rows, value_count)


@contextmanager
def open_parquet(path: Location) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file for streaming. Arrow and I/O errors in the `with` block are raised as `InputError`."""
    try:
        # Without `pre_buffer` and `buffer_size`, a whole row group, by default a million rows, is read at once.
        with (
            pa.OSFile(os.fsencode(path)) if isinstance(path, Path) else path.open("rb") as stream,
            pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20) as file,
        ):
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} can't be read as Parquet: {error}") from None


def _find_named_range_index(schema: pa.Schema) -> dict[str, Any]:
    """Return the descriptor of the schema's named pandas RangeIndex, or an empty dict.

    pandas stores a RangeIndex as `start`, `stop` and `step`, not as a column. An unnamed one carries no user data.
    """
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return next((index for index in indexes if isinstance(index, dict) and isinstance(index["name"], str)), {})


def _build_parquet_chunk(
    batch: pa.RecordBatch, path: Location, start_row: int, file_row_count: int, read_options: ReadOptions
) -> RawBatch:
    """Build a chunk, with a named pandas RangeIndex as a column and with images replaced by references."""
    if range_index := _find_named_range_index(batch.schema):
        values = range(range_index["start"], range_index["stop"], range_index["step"])
        if len(values) != file_row_count:  # the file contains a subset of the DataFrame's rows
            raise InputError(_MISSING_INDEX_MESSAGE.format(path, range_index["name"]))
        batch = batch.append_column(
            range_index["name"], pa.array(values[start_row : start_row + batch.num_rows], pa.int64())
        )
    chunk = _build_chunk(batch, str(path), path.parent.resolve(), start_row, read_options)
    return hugging_face.replace_images_with_references(chunk, batch.schema, path.resolve(), read_options)


def _build_chunk(
    batch: pa.RecordBatch, source: str, base_directory: Location, start_row: int, read_options: ReadOptions
) -> RawBatch:
    """Build a chunk with resolved column names. `start_row` is 0-based; the chunk's row numbers are 1-based."""
    columns = {}
    for column, values in zip(batch.schema.names, batch.columns, strict=True):
        if (resolved_name := read_options.resolve_column(column)) in columns:
            raise InputError(f"{source} has two columns that map to {resolved_name!r}. Rename one.")
        if resolved_name is not None:
            columns[resolved_name] = hugging_face.decode_class_labels(values, column, batch.schema)
    row_numbers = range(start_row + 1, start_row + 1 + batch.num_rows)
    return RawBatch(source, base_directory, row_numbers, columns, is_first_batch=start_row == 0)
