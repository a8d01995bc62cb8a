"""Conversion of a RawBatch to a Batch: each field is validated, and an invalid row is rejected with a reason.

A column that already has the expected Arrow type is validated as a whole. Any other is first converted cell by cell.
"""

import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from milvus_phh.errors import InputError
from milvus_phh.records import inline_images, limits, metadata, tags
from milvus_phh.records.batch import SCHEMA, Batch, RowErrors, get_list_lengths, to_list_array
from milvus_phh.records.cells import to_caption, to_identifier, to_python_values, to_title, to_vector
from milvus_phh.records.locations import is_remote
from milvus_phh.records.raw import ABSENT, FIELDS, IN_MEMORY, Part, RawBatch, ReadOptions, load_part

MAX_VECTOR_VALUE = 1e15  # keeps a float32 sum of squares from overflowing
CAPTION_COLUMNS = ("caption", "captions", "text", "txt")
MAX_CAPTION_BYTES = 1000  # applies to the title; the metadata keeps the full caption
_CONTENT_FIELDS = {"file", "tags", "bow", "embedding"}


def validate_part(part: Part, read_options: ReadOptions, *, require_ids: bool, unique_ids: bool = False) -> Batch:
    """Load `part` and convert it to a Batch. Invalid rows are moved to the batch's `errors`.

    Args:
        part: The raw rows, or a task that reads them.
        read_options: The options with which the source is read.
        require_ids: Reject a row that has no id or file. If False, such a row gets its row number as its id.
        unique_ids: Prefix those generated ids with the name of the source.

    Raises:
        InputError: If the source lacks a required column, or its tags appear to be separated by spaces.
    """
    raw_batch, inline_cells = inline_images.split_inline_images(load_part(part))
    if raw_batch.is_first_batch and raw_batch.columns and not (inline_cells and "id" in raw_batch.columns):
        _check_columns(raw_batch, read_options, require_ids)
    converter = _FieldConverter(raw_batch)
    row_numbers = pa.array(np.asarray(raw_batch.rows, np.int64))
    files = converter.convert_text("file", to_identifier, limits.MAX_PATH_BYTES)
    ids = converter.convert_text("id", to_identifier, limits.MAX_ID_BYTES)
    if "id" not in raw_batch.columns:
        ids = files
    if require_ids:
        converter.add_errors("id", np.asarray(ids.is_null()), "is missing")
    else:
        id_prefix = raw_batch.source[-200:].encode(errors="replace").decode() + ":" if unique_ids else ""
        ids = pc.coalesce(ids, pc.binary_join_element_wise(id_prefix, row_numbers.cast(pa.string()), ""))
    converter.add_errors(
        "id", _get_byte_lengths(ids) > limits.MAX_ID_BYTES, f"is longer than {limits.MAX_ID_BYTES:,} bytes"
    )
    original_tags, terms = converter.convert_tags("tags", read_options.tag_separator)
    columns = {
        "row": row_numbers,
        "id": ids,
        "file": converter.resolve_paths(files),
        "image": pa.array(
            converter.convert_cells("image", inline_cells, inline_images.to_image_bytes), pa.large_binary()
        ),
        "outline": pa.repeat(0, len(row_numbers)),
        "title": (titles := converter.convert_titles()),
        "tags": original_tags,
        "terms": terms,
        "labels": converter.convert_tags("labels", "auto")[1],
        "embedding": converter.convert_vectors("embedding"),
        "bow": converter.convert_vectors("bow"),
        "metadata": converter.convert_metadata(),
        "clears_tags": pa.array(converter.get_supplied_mask("tags") & (get_list_lengths(terms) == 0)),
        "clears_title": pa.array(converter.get_supplied_mask("title") & np.asarray(titles.is_null())),
        "listed": pa.array(raw_batch.listed or np.zeros(len(row_numbers), bool), pa.bool_()),
        "doubted": pa.array(raw_batch.doubted or np.zeros(len(row_numbers), bool), pa.bool_()),
    }
    ids_are_paths = raw_batch.ids_are_paths or "id" not in raw_batch.columns
    batch = Batch(
        pa.record_batch(columns, SCHEMA), raw_batch.source, list(raw_batch.errors), ids_are_paths=ids_are_paths
    )
    return batch.reject(converter.row_errors)


def _check_columns(raw_batch: RawBatch, read_options: ReadOptions, require_ids: bool) -> None:
    column_summary = f"Its columns are: {', '.join(list(raw_batch.columns)[:40])}."
    remedy = "Map your column in the config under [records.columns], as in"
    if require_ids and not {"id", "file"} & raw_batch.columns.keys():
        raise InputError(f'{raw_batch.source} has no id or file column. {column_summary}\n{remedy} id = "photo_id".')
    if (
        len(raw_batch.columns) > ("id" in raw_batch.columns)
        and raw_batch.source != IN_MEMORY
        and not _CONTENT_FIELDS & {*raw_batch.columns}
    ):
        raise InputError(
            f'{raw_batch.source} has no tags, file, bow or embedding. {column_summary}\n{remedy} tags = "keywords".'
        )
    tag_cells = raw_batch.columns.get("tags", [])
    if (
        read_options.tag_separator == "auto"
        and not _is_list_array(tag_cells)
        and tags.is_space_separated(to_python_values(tag_cells))
    ):
        raise InputError(
            f"The tags in {raw_batch.source} appear to be separated by spaces.\n"
            'Set tag_separator (under [records], or in read_records) to "space", or to "," for one tag per row.'
        )


class _FieldConverter:
    """Converts the columns of a RawBatch, and collects the first error of each row in `row_errors`."""

    def __init__(self, raw_batch: RawBatch) -> None:
        self.raw_batch, self.row_count = raw_batch, len(raw_batch.rows)
        self.row_errors: RowErrors = {}

    def add_errors(self, field_name: str, invalid_mask: NDArray[np.bool_], reason: str) -> None:
        for row_index in np.flatnonzero(invalid_mask).tolist():
            self.row_errors.setdefault(row_index, (field_name, reason))

    def get_supplied_mask(self, field_name: str) -> NDArray[np.bool_]:
        """Return a mask of the rows in which the caller gave the field, even as None.

        It is all False for a file, where an empty cell is indistinguishable from an omitted one.
        """
        column = self.raw_batch.columns.get(field_name)
        if column is None or self.raw_batch.source != IN_MEMORY:
            return np.zeros(self.row_count, bool)
        if isinstance(column, pa.Array):
            return np.ones(self.row_count, bool)
        return np.array([cell is not ABSENT for cell in column], bool)

    def convert_cells(self, field_name: str, cells: Any, convert_cell: Callable[[Any], Any]) -> list[Any]:
        """Apply `convert_cell` to each cell. A missing cell becomes None; so does an invalid one, with an error."""
        converted: list[Any] = [None] * self.row_count
        for row_index, cell in enumerate(to_python_values(cells)):
            if cell is ABSENT or metadata.is_missing(cell):
                continue
            try:
                if isinstance(cell, ValueError):
                    raise cell
                converted[row_index] = convert_cell(cell)
            except UnicodeError:
                self.row_errors.setdefault(row_index, (field_name, "isn't valid Unicode"))
            except ValueError as error:
                self.row_errors.setdefault(row_index, (field_name, str(error)))
        return converted

    def convert_text(self, field_name: str, convert_cell: Callable[[Any], str], max_bytes: int) -> pa.Array:
        if (column := self.raw_batch.columns.get(field_name)) is None:
            return pa.nulls(self.row_count, pa.string())
        if not (_is_valid_string_array(column) or (isinstance(column, pa.Array) and pa.types.is_integer(column.type))):
            column = pa.array(
                self.convert_cells(field_name, column, lambda cell: convert_cell(cell).encode()), pa.binary()
            )
        column = column.cast(pa.string())
        self.add_errors(field_name, _get_byte_lengths(column) > max_bytes, f"is longer than {max_bytes:,} bytes")
        # Replace empty strings with null. Avoid pc.if_else: some Arrow releases corrupt a sliced string array in it.
        return column.take(pa.array(np.arange(self.row_count), mask=_get_byte_lengths(column) == 0))

    def convert_titles(self) -> pa.Array:
        """Convert the title column. A row without a title uses its caption."""
        titles = self.convert_text("title", to_title, limits.MAX_TITLE_BYTES)
        for column in (column for name, column in self.raw_batch.columns.items() if name.lower() in CAPTION_COLUMNS):
            captions = [to_caption(cell, MAX_CAPTION_BYTES) for cell in to_python_values(column)]
            titles = pc.coalesce(titles, pa.array(captions, pa.string()))
        return titles

    def resolve_paths(self, files: pa.Array) -> pa.Array:
        """Resolve the relative paths in `files` against the batch's base directory."""
        if files.null_count == self.row_count:
            return files
        self.add_errors(
            "file", np.asarray(pc.match_substring(files, "\0").fill_null(False)), "contains a NUL character"
        )
        # Tables written on Windows use backslashes. Paths from a directory listing are absolute, and stay unchanged.
        relative_paths = pc.replace_substring_regex(pc.replace_substring(files, "\\", "/"), r"^(\./)+", "")
        separator = "/" if is_remote(self.raw_batch.base_directory) else os.sep
        absolute_mask = pc.match_substring_regex(files, r"^(/|\\\\|[A-Za-z]:[/\\]|\w+://)")
        directory = str(self.raw_batch.base_directory).encode(errors="replace").decode()
        if directory != str(self.raw_batch.base_directory):
            self.add_errors(
                "file", ~np.asarray(absolute_mask.fill_null(True)), "is in a directory whose name isn't valid Unicode"
            )
        return pc.if_else(
            absolute_mask, files, pc.binary_join_element_wise(directory.rstrip(separator), relative_paths, separator)
        )

    def convert_tags(self, field_name: str, separator: str) -> tuple[pa.Array, pa.Array]:
        """Return each row's tags in their original spelling, and their normalized terms."""
        if (column := self.raw_batch.columns.get(field_name)) is None:
            return (to_list_array(pa.nulls(0, pa.string()), np.zeros(self.row_count, np.int32)),) * 2
        if field_name == "labels":
            column = cast(Any, tags.convert_indicator_labels(to_python_values(column)))
        if not (_is_list_array(column) and _is_valid_string_array(column.flatten())):
            parsed = self.convert_cells(
                field_name, column, lambda cell: [tag.encode() for tag in tags.parse_tags(cell, separator)]
            )
            column = pa.array(parsed, pa.list_(pa.binary()))
        original_tags, terms, stored_bytes = tags.normalize_tag_lists(
            to_list_array(column.flatten().cast(pa.string()), get_list_lengths(column))
        )
        self.add_errors(
            field_name, get_list_lengths(terms) > limits.MAX_TAGS, f"exceed the limit of {limits.MAX_TAGS:,} per row"
        )
        self.add_errors(
            field_name, stored_bytes > limits.MAX_STORED_TAG_BYTES, "exceed the limit of about 15,000 bytes per row"
        )
        return original_tags, terms

    def convert_vectors(self, field_name: str) -> pa.Array:
        column = self.raw_batch.columns.get(field_name)
        if column is None:
            return pa.nulls(self.row_count, pa.list_(pa.float32()))
        if _is_list_array(column) and pa.types.is_primitive(column.type.value_type):
            lengths, flat_values = get_list_lengths(column), column.flatten().to_numpy(zero_copy_only=False)
        else:
            rows = [np.empty(0) if row is None else row for row in self.convert_cells(field_name, column, to_vector)]
            lengths, flat_values = np.array([len(row) for row in rows], np.int64), np.concatenate([np.empty(0), *rows])
        with np.errstate(over="ignore"):
            values = flat_values.astype(np.float32, copy=False)
        self.add_errors(
            field_name, lengths > limits.MAX_VECTOR_DIMENSION, f"has more than {limits.MAX_VECTOR_DIMENSION:,} values"
        )

        def get_row_mask(value_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
            return np.isin(
                np.arange(self.row_count), np.searchsorted(np.cumsum(lengths), np.flatnonzero(value_mask), "right")
            )

        min_value, max_value = values.min(initial=0), values.max(initial=0)
        if not -MAX_VECTOR_VALUE < min_value <= max_value < MAX_VECTOR_VALUE:
            self.add_errors(
                field_name,
                get_row_mask(~(np.abs(values) < MAX_VECTOR_VALUE)),
                f"contains a value that is missing, not finite or at least {MAX_VECTOR_VALUE:g} in magnitude",
            )
        if field_name == "bow" and not min_value >= 0:
            self.add_errors(field_name, get_row_mask(values < 0), "contains a negative count")
        return to_list_array(values, lengths, empty_is_null=True)

    def convert_metadata(self) -> pa.Array:
        """Serialize the columns that are not record fields as one JSON object per row."""
        extra_columns = {
            name: to_python_values(column) for name, column in self.raw_batch.columns.items() if name not in FIELDS
        }
        if not extra_columns:
            return pa.repeat("{}", self.row_count)
        rows = [
            {name: value for name, value in zip(extra_columns, row, strict=True) if value is not ABSENT}
            for row in zip(*extra_columns.values(), strict=True)
        ]
        return pa.array(self.convert_cells("metadata", rows, metadata.to_metadata_json), pa.string())


def _get_byte_lengths(texts: pa.Array) -> NDArray[np.int32]:
    return np.asarray(pc.binary_length(texts).fill_null(0))


def _is_valid_string_array(column: Any) -> bool:
    if not isinstance(column, pa.StringArray | pa.LargeStringArray):
        return False
    try:
        column.validate(full=True)  # a Parquet string column may contain invalid UTF-8, such as Latin-1
    except pa.ArrowInvalid:
        return False
    return True


def _is_list_array(column: Any) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
