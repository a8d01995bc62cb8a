"""The conversion of any Milvus schema's fields to a record's columns."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from milvus_phh.errors import InputError
from milvus_phh.records import ReadOptions
from milvus_phh.records.batch import VECTOR_FIELDS, to_list_array
from milvus_phh.records.raw import ABSENT, RawBatch
from milvus_phh.store.milvus.table import get_float_bytes
from milvus_phh.store.milvus.wire import schema_pb2

logger = logging.getLogger(__name__)

DYNAMIC_FIELD = "$meta"
DENSE_TYPES = ("FloatVector", "Float16Vector", "BFloat16Vector", "Int8Vector")
FIRST_USER_FIELD_ID = 100
VALUES_PER_PAGE, MIN_PAGE_SIZE, MAX_PAGE_SIZE = 2**21, 64, 4096


@dataclass(frozen=True)
class FieldMapping:
    source: str
    read_options: ReadOptions
    key_field: str
    vector_field: str
    vector_type: str
    dimension: int
    column_by_field: dict[str, str]
    """The record column for each field that is read."""

    @classmethod
    def from_schema(cls, schema: Any, source: str, read_options: ReadOptions) -> FieldMapping:
        """The key becomes the id and the only dense vector the embedding, unless `read_options` names others."""
        resolve_column, fields = (
            read_options.resolve_column,
            [f for f in schema.fields if f.fieldID >= FIRST_USER_FIELD_ID],
        )
        types = {field.name: schema_pb2.DataType.Name(field.data_type) for field in fields}
        vector_field = _choose_vector_field(
            [name for name in types if types[name] in DENSE_TYPES], source, read_options
        )
        (key_field,) = (field.name for field in fields if field.is_primary_key)
        reserved = {vector_field: "bow" if resolve_column(vector_field) == "bow" else "embedding"}
        reserved |= {} if "id" in read_options.columns else {key_field: "id"}
        columns = {name: resolve_column(name) or name for name in types if "Vector" not in types[name]}
        columns = {
            name: f"{column}_column" if column in reserved.values() else column for name, column in columns.items()
        }
        columns |= reserved | ({DYNAMIC_FIELD: DYNAMIC_FIELD} if schema.enable_dynamic_field else {})
        if names := [field.name for field in schema.struct_array_fields]:
            logger.warning("The %s has arrays of structs, which are not copied: %s.", source, ", ".join(names))
        parameters = {
            pair.key: pair.value for field in fields if field.name == vector_field for pair in field.type_params
        }
        return cls(source, read_options, key_field, vector_field, types[vector_field], int(parameters["dim"]), columns)

    @property
    def page_size(self) -> int:
        return min(max(VALUES_PER_PAGE // self.dimension, MIN_PAGE_SIZE), MAX_PAGE_SIZE)

    def build_raw_batch(self, field_data: Iterable[Any], first_row_number: int) -> RawBatch:
        """Convert FieldData messages, of which a field may have several."""
        values_by_field: dict[str, list[Any]] = {name: [] for name in self.column_by_field}
        for data in field_data:
            if data.field_name in values_by_field:
                values_by_field[data.field_name] += decode_field_data(data)
        dynamic_values, vectors = values_by_field.pop(DYNAMIC_FIELD, []), values_by_field.pop(self.vector_field)
        columns: dict[str, Any] = {self.column_by_field[name]: values for name, values in values_by_field.items()}
        sizes = np.array([0 if vector is None else self.dimension for vector in vectors], np.int64)
        flat_values = np.concatenate([np.empty(0, np.float32), *(vector for vector in vectors if vector is not None)])
        columns[self.column_by_field[self.vector_field]] = to_list_array(flat_values, sizes, empty_is_null=True)
        dynamic_rows, declared_columns = [row if isinstance(row, dict) else {} for row in dynamic_values], set(columns)
        for name in sorted({name for row in dynamic_rows for name in row}):
            column = self.read_options.resolve_column(name) or name
            columns[f"{column}_column" if column in declared_columns else column] = [
                row.get(name, ABSENT) for row in dynamic_rows
            ]
        row_numbers = range(first_row_number, first_row_number + len(sizes))
        return RawBatch(self.source, Path.cwd(), row_numbers, columns, is_first_batch=first_row_number == 1)


def decode_field_data(data: Any) -> list[Any]:
    """Return a column's values, with None for nulls. Servers omit those from some columns, and not from others."""
    container = data.vectors if data.HasField("vectors") else data.scalars
    values = _decode_vectors(container) if data.HasField("vectors") else _decode_scalars(container)
    if not (validity := data.valid_data or getattr(container, "valid_data", ())):
        return list(values)
    valid_values = iter(values) if len(values) < len(validity) else compress(values, validity)
    return [next(valid_values) if is_valid else None for is_valid in validity]


def _choose_vector_field(dense_fields: list[str], source: str, read_options: ReadOptions) -> str:
    fields = [name for name in dense_fields if read_options.resolve_column(name) in VECTOR_FIELDS] or dense_fields
    if not fields:
        raise InputError(f"The {source} has no float vectors. To copy a collection of milvus-phh, `export` it.")
    if len(fields) > 1 or (
        read_options.columns.get("embedding") and read_options.resolve_column(fields[0]) != "embedding"
    ):
        raise InputError(
            f"The {source} has the vectors {', '.join(dense_fields)}.\n"
            f'Name one in the config under [records.columns], as in embedding = "{dense_fields[0]}".'
        )
    return fields[0]


def _decode_scalars(scalars: Any) -> Sequence[Any]:
    attribute = scalars.WhichOneof("data")
    values = list(getattr(scalars, attribute).data) if attribute else []
    if attribute == "json_data":
        return [json.loads(text or "null") for text in values]
    if attribute == "float_data":  # as it was written: 0.1, not 0.10000000149
        return [float(str(np.float32(value))) for value in values]
    return [_decode_scalars(items) for items in values] if attribute == "array_data" else values


def _decode_vectors(vectors: Any) -> Any:
    attribute = vectors.WhichOneof("data")
    if attribute is None:
        return []
    if attribute == "float_vector":
        values = np.frombuffer(get_float_bytes(vectors), "<f4")
    elif attribute == "bfloat16_vector":
        values = (np.frombuffer(vectors.bfloat16_vector, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(getattr(vectors, attribute), "<f2" if attribute == "float16_vector" else "i1").astype(
            "<f4"
        )
    return values.reshape(-1, vectors.dim)
