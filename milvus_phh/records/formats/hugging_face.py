"""Support for Parquet files that contain image bytes, as written by Hugging Face and img2dataset."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from milvus_phh.records import packed
from milvus_phh.records.batch import RowError, get_list_lengths, to_list_array
from milvus_phh.records.cells import to_python_values
from milvus_phh.records.locations import Location
from milvus_phh.records.raw import RawBatch, ReadOptions

logger = logging.getLogger(__name__)

IMAGE_COLUMN_NAMES = ("file", "image", "img", "photo", "picture", "image_bytes", "jpg", "jpeg", "png", "webp")
"""In order of preference."""


def find_image_column(schema: pa.Schema, read_options: ReadOptions) -> str | None:
    """Return the name of the column that contains image bytes, or None.

    A column in `IMAGE_COLUMN_NAMES` is preferred to one that is only declared as a Hugging Face `Image` feature.
    """
    candidates = {
        str(read_options.resolve_column(field.name)).lower(): field
        for field in schema
        if _is_file_content_type(field.type)
    }
    if "file" in candidates and not (pa.types.is_struct(candidates["file"].type) or "file" in read_options.columns):
        del candidates["file"]  # some writers store strings as binary, so this may be a column of paths
    named_fields = [candidates[name] for name in IMAGE_COLUMN_NAMES if name in candidates]
    declared_fields = [
        field for field in candidates.values() if _get_features(schema).get(field.name, {}).get("_type") == "Image"
    ]
    return next((field.name for field in named_fields + declared_fields), None)


def replace_images_with_references(
    chunk: RawBatch, schema: pa.Schema, shard_path: Location, read_options: ReadOptions
) -> RawBatch:
    """Return `chunk` with its image column replaced by a `file` column of references into `shard_path`.

    A row without an id gets its image's digest as id. Additional image columns are dropped with a warning.
    """
    image_column, columns = find_image_column(schema, read_options), dict(chunk.columns)
    for field in schema:
        value_type = getattr(field.type, "value_type", field.type)
        if field.name != image_column and pa.types.is_struct(value_type) and _is_file_content_type(value_type):
            columns.pop(read_options.resolve_column(field.name) or "", None)
            if chunk.is_first_batch:
                logger.warning("%s: column %r is skipped, as a record has only one image.", chunk.source, field.name)
    if image_column is None:
        return replace(chunk, columns=columns)
    if isinstance(json_column := columns.get("json"), pa.StructArray):  # a WebDataset converted to Parquet
        json_fields = zip(
            map(read_options.resolve_column, json_column.type.names), columns.pop("json").flatten(), strict=True
        )
        columns = {
            f"{name}_column" if name in ("id", "file") else name: values for name, values in json_fields if name
        } | columns
    cells = columns.pop(read_options.resolve_column(image_column) or "").to_pylist()
    cells = [cell if isinstance(cell, dict) else {"bytes": cell} for cell in cells]
    file_names = to_python_values(columns.get("file", [None] * len(cells)))
    files = [
        packed.format_parquet_reference(shard_path, row_number - 1, schema.names.index(image_column), cell["bytes"])
        if cell["bytes"]
        else cell.get("path") or file_name
        for row_number, cell, file_name in zip(chunk.rows, cells, file_names, strict=True)
    ]
    source_ids = to_python_values(columns.get("id", columns.get("__key__", file_names)))
    ids = [
        packed.parse_digest(file) or file if source_id is None else source_id
        for source_id, file in zip(source_ids, files, strict=True)
    ]
    if any(paths := [cell.get("path") if cell["bytes"] else None for cell in cells]):
        columns.setdefault(f"{image_column}_path", paths)
    columns.pop("exif", None)  # written by img2dataset; contains GPS coordinates, which are never stored
    has_derived_ids = "id" not in columns
    chunk = replace(chunk, columns=columns | {"id": ids, "file": files}, ids_are_paths=has_derived_ids)
    return _reject_failed_downloads(chunk)


def decode_class_labels(values: pa.Array, column: str, schema: pa.Schema) -> pa.Array:
    """Convert a Hugging Face `ClassLabel` column from class indices to names; return other columns unchanged.

    The index -1, which means no class, becomes null.
    """
    feature, is_list = _get_features(schema).get(column, {}), pa.types.is_list(values.type)
    class_names, class_indices = feature.get("feature", feature).get("names"), values.flatten() if is_list else values
    if not (isinstance(class_names, list) and pa.types.is_integer(class_indices.type)):
        return values
    name_by_index = dict(enumerate(map(str, class_names)))
    labels = pa.array([name_by_index.get(index) for index in class_indices.to_pylist()], pa.string())
    return to_list_array(labels, get_list_lengths(values)) if is_list else labels


def _reject_failed_downloads(chunk: RawBatch) -> RawBatch:
    """Replace rows that have neither an image nor an id with row errors."""
    valid_indices = [index for index, record_id in enumerate(chunk.columns["id"]) if record_id is not None]
    if len(valid_indices) == len(chunk.rows):
        return chunk
    row_numbers = [chunk.rows[index] for index in valid_indices]
    errors = [
        RowError(chunk.source, row_number, None, "", "has no image")
        for row_number in sorted({*chunk.rows} - {*row_numbers})
    ]
    values_by_column = {name: to_python_values(column) for name, column in chunk.columns.items()}
    columns = {name: [values[index] for index in valid_indices] for name, values in values_by_column.items()}
    return replace(chunk, rows=row_numbers, columns=columns, errors=errors)


def _is_file_content_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is binary, or a Hugging Face struct of `bytes` and an optional `path`."""
    if pa.types.is_struct(data_type):
        return {field.name for field in data_type} in ({"bytes", "path"}, {"bytes"})
    return bool(
        pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type)
    )


def _get_features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the Hugging Face feature declarations by column name; empty if they are missing or malformed."""
    return _parse_features((schema.metadata or {}).get(b"huggingface", b"{}"))


@lru_cache(8)
def _parse_features(metadata_json: bytes) -> dict[str, dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(metadata_json)["info"]["features"].items()
        # A list column is declared either as [feature] or as {"feature": feature}.
        normalized = {
            name: {"feature": feature[0]} if isinstance(feature, list) else feature for name, feature in features
        }
        return {name: feature for name, feature in normalized.items() if isinstance(feature.get("feature", {}), dict)}
    return {}
