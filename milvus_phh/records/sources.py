"""Selection of the reader for a source."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa

from milvus_phh.errors import InputError, validate_values
from milvus_phh.records import inline_images, metadata
from milvus_phh.records.arrays import is_array
from milvus_phh.records.batch import RowError
from milvus_phh.records.directories.reader import is_image_name, read_directory_parts, walk_visible_files
from milvus_phh.records.formats import arrow, coco, npy, text, webdataset
from milvus_phh.records.formats.matrix import convert_matrix_to_table
from milvus_phh.records.locations import (
    Location,
    expand_pattern,
    get_file_type,
    get_pattern_root,
    get_relative_path,
    is_directory,
    parse_user_location,
)
from milvus_phh.records.raw import (
    FIELDS,
    IN_MEMORY,
    Part,
    RawBatch,
    ReadOptions,
    RecordField,
    batch_rows,
    load_part,
    map_columns,
)

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_AUXILIARY_FILE = re.compile(
    r"(.*/)?(_.*|.*\.txt(\.\w+)?|\d+_stats\.json|dataset_infos?\.json|sizes\.json)", re.IGNORECASE
)
"""Non-data files that Spark, img2dataset and Hugging Face write in a directory of tables."""
HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Reader(ABC):
    """A source other than files or in-memory rows. Its `str` must be a stable name for the source."""

    @abstractmethod
    def iter_parts(self, read_options: ReadOptions) -> Iterator[Part]: ...


@dataclass(frozen=True)
class Records:
    """A source and its read options. The records are read lazily."""

    source: Any
    read_options: ReadOptions

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Location | Reader) else "the input"

    def iter_parts(self, *, sharded: bool = False) -> Iterator[Part]:
        """Yield the records as parts, in source order.

        If `sharded`, Parquet and tar files yield tasks, so that the worker that receives a part reads it.
        """
        source = self.source
        if isinstance(source, Reader):
            yield from source.iter_parts(self.read_options)
        elif not isinstance(source, Location):
            yield from self._iter_memory_parts(source, sharded)
        elif self.image_directory:
            yield from read_directory_parts(source, self.read_options)
        else:
            for path in _find_table_files(source):
                partition_columns = _parse_partition_columns(path, self.read_options)
                for part in self._iter_file_parts(path, sharded):
                    yield partial(_load_with_constant_columns, part, partition_columns) if partition_columns else part

    @cached_property
    def image_directory(self) -> Location | None:
        """The resolved source path if it is a directory that contains images, else None."""
        if isinstance(self.source, Location) and is_directory(self.source):
            names = (name for _, names in walk_visible_files(self.source, []) for name in names)
            if any(map(is_image_name, names)):
                return self.source.resolve()
        return None

    def _iter_file_parts(self, path: Location, sharded: bool) -> Iterator[Part]:
        suffix = text.get_format_suffix(path)
        if suffix in PARQUET_SUFFIXES:
            return (arrow.list_parquet_shards if sharded else arrow.read_parquet_chunks)(path, self.read_options)
        if suffix == ".tar":
            return webdataset.read_tar_parts(path, self.read_options, sharded=sharded)
        if suffix == ".npy":
            root = self.source if is_directory(self.source) else get_pattern_root(self.source)
            return npy.read_npy_parts(path, path.name if path == self.source else get_relative_path(path, root))
        if suffix == ".json" and coco.is_coco(path, self.read_options):
            return coco.read_coco_chunks(path, self.read_options)
        return batch_rows(str(path), path.parent.resolve(), text.read_text_rows(path, self.read_options))

    def _iter_memory_parts(self, source: Any, sharded: bool) -> Iterator[Part]:
        if isinstance(source, pa.RecordBatch):
            return arrow.read_table_chunks([source], self.read_options, copied=sharded)
        if is_pandas := hasattr(source, "reset_index") and hasattr(source, "columns"):
            index_levels = [name for name in source.index.names if name is not None and name not in source]
            source = (source.reset_index(index_levels) if index_levels else source).reset_index(drop=True)
            if source.columns.has_duplicates:
                raise InputError("The data frame has two columns with the same name. Rename one.")
        if hasattr(source, "__arrow_c_stream__"):  # pyarrow, pandas, Polars, DuckDB
            try:
                return arrow.read_table_chunks(
                    pa.RecordBatchReader.from_stream(source), self.read_options, copied=sharded
                )
            except (pa.ArrowException, OverflowError, TypeError) as error:
                if not is_pandas:
                    raise InputError(f"The table can't be read: {error}") from None
                source = source.to_dict("records")  # a pandas column may mix types, unlike an Arrow column
        rows = (
            (row_number, map_columns(row, self.read_options), inline_images.estimate_image_bytes(row))
            for row_number, row in enumerate(source, 1)
        )
        return batch_rows(IN_MEMORY, Path.cwd(), rows)


type Source = str | os.PathLike[str] | pa.Table | Iterable[Mapping[str, Any]] | Records


def read_records(
    source: Source,
    *,
    columns: Mapping[RecordField, str] | None = None,
    tag_separator: Literal["auto", ",", ";", "|", "space"] = "auto",
    encoding: str = "utf-8-sig",
) -> Records:
    """Describe a source of records, which is read lazily.

    Args:
        source: Table or shard files, a directory of images, in-memory rows, or a matrix of embeddings whose ids are
            the row numbers. A path may be a bucket URL.
        columns: A mapping from record fields to your column names, as in `{"id": "photo_id"}`.
        tag_separator: The separator of tags that are written as one string; "auto" accepts any of , ; and |.
        encoding: The encoding of text files.

    Raises:
        InputError: If an option is invalid, or `source` does not exist or has an unsupported type.
    """
    if isinstance(source, Records):
        return source
    read_options = validate_values(
        ReadOptions, {"columns": columns or {}, "tag_separator": tag_separator, "encoding": encoding}
    )
    if isinstance(source, str | os.PathLike):
        records = Records(parse_user_location(source), read_options)
        if not records.image_directory:
            _find_table_files(records.source)
        return records
    if is_array(source):
        return Records(convert_matrix_to_table(source), ReadOptions())
    if isinstance(source, Mapping) or not (hasattr(source, "__iter__") or hasattr(source, "__arrow_c_stream__")):
        raise InputError(f"Records must be a path, an Arrow table or a list of dicts, not {type(source).__name__}.")
    return Records(source, read_options)


def _find_table_files(path: Location) -> list[Location]:
    """Return the table files of a file, pattern or directory. Raise InputError if they are missing or unsupported."""
    if not is_directory(path):
        if not (paths := [path] if get_file_type(path) else expand_pattern(path)):
            raise InputError(f"{path} doesn't exist.")
        if unsupported_paths := [path for path in paths if not _is_table_file(path)]:
            raise InputError(
                f"{unsupported_paths[0]} has an unsupported format: use Parquet, JSON, CSV, TSV, tar, npy"
                " or a directory."
            )
        return paths
    errors: list[RowError] = []
    files = [directory / name for directory, names in walk_visible_files(path, errors) for name in names]
    if errors:
        raise InputError(f"{errors[0].source} {errors[0].reason}.")
    if any(file.name == "state.json" for file in files) and any(file.suffix == ".arrow" for file in files):
        raise InputError(f"{path} was written by save_to_disk. Write it with the data set's to_parquet instead.")
    paths = [
        file for file in files if _is_table_file(file) and not _AUXILIARY_FILE.fullmatch(get_relative_path(file, path))
    ]
    tar_stems = {(file.parent, file.stem) for file in paths if text.get_format_suffix(file) == ".tar"}
    # A Parquet file with the same stem as a tar file is that shard's index.
    paths = [file for file in paths if file.suffix != ".parquet" or (file.parent, file.stem) not in tar_stems]
    if len(suffixes := sorted({text.get_format_suffix(path) for path in paths})) > 1:
        raise InputError(
            f"{path} contains multiple formats ({', '.join(suffixes)}). Select one, as in '{path}/*{suffixes[-1]}'."
        )
    if not paths:
        raise InputError(f"{path} contains no images and no tables.")
    return paths


def _parse_partition_columns(table_path: Location, read_options: ReadOptions) -> dict[str, Any]:
    """Return the column values that a partitioned data set encodes in directory names, as in year=2020."""
    pairs = [
        part.partition("=") for part in takewhile(lambda part: "=" in part, table_path.absolute().parent.parts[::-1])
    ]
    partition_values = {
        read_options.resolve_column(unquote(column)): unquote(value) for column, _, value in pairs[::-1]
    }
    return {
        name: None
        if value == HIVE_NULL_PARTITION
        else value
        if name in FIELDS
        else metadata.parse_cell(value, decimal_comma=False)
        for name, value in partition_values.items()
        if name is not None
    }


def _load_with_constant_columns(part: Part, constants: dict[str, Any]) -> RawBatch:
    raw_batch = load_part(part)
    added_columns = {
        name: [value] * len(raw_batch.rows) for name, value in constants.items() if name not in raw_batch.columns
    }
    return replace(raw_batch, columns={**raw_batch.columns, **added_columns})


def _is_table_file(path: Location) -> bool:
    is_binary_table = path.suffix.lower() in (*PARQUET_SUFFIXES, ".npy")
    return is_binary_table or text.get_format_suffix(path) in (*text.JSON_SUFFIXES, *text.CSV_SUFFIXES, ".tar")
