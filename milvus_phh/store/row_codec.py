"""The fields of a record's row, and the conversion between them and a batch's columns.

Beside a record's own columns, a stored batch has `code`, `payload` and `known` from its encoder, and the system
columns, which the field `history` holds:

    version                 the time of the write, in nanoseconds. No two versions of a record share it.
    stamp, folder_stamp     a hash of the record as a table (or, inverted, the caller), and as a directory, last gave it
    photo_digest            a hash of its image's path, size and modification time, or of an upload's bytes
    own_digest              a hash of the user's vector. With the id, a digest gives the key of a stored vector.
    outline                 its image's perceptual hash
    listed                  whether a directory's manifest described it
    sources                 its provenance, which `operations.provenance` encodes
"""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from milvus_phh.records import Batch, tags
from milvus_phh.records.batch import SCHEMA, get_list_lengths, to_binary_array, to_list_array
from milvus_phh.records.conditions import Value
from milvus_phh.records.tokens import iter_record_tokens
from milvus_phh.store import base85
from milvus_phh.store.backend import Columns, TableSchema
from milvus_phh.store.filters import LIST_OWNER, NO_OWNER, escape_term, hash_owner
from milvus_phh.store.keys import KEY, compute_record_keys
from milvus_phh.store.models import GenerationSpec
from milvus_phh.store.payload import decode_payloads, encode_payloads

NO_DIGEST, UNKNOWN_DIGEST = 0, 1
"""In place of a digest: the record has no such input; or it has one, but no vector was stored for it."""

MAX_TOKEN_BYTES, MAX_TAG_FIELD_BYTES = 4000, 65_500

PUBLIC_FIELDS = {
    "id": "VarChar",
    "file": "VarChar",
    "title": "VarChar",
    "tags": "JSON",  # a server can index a path in it, and an ARRAY field costs Lite quadratic time
    "metadata": "JSON",
}
SCALAR_FIELDS = {
    KEY: "VarChar",  # a hash of the id, which never needs quoting and is distributed evenly
    **PUBLIC_FIELDS,
    "known": "Int64",
    "owner": "Int64",  # before Milvus 2.6, nothing inside `metadata` can be indexed
    "payload": "VarChar",
    "history": "VarChar",
}
SYSTEM_NUMBERS = np.dtype(  # those that are often zero come last, since trailing zeros aren't stored
    [
        ("version", "<i8"),
        ("stamp", "<i8"),
        ("own_digest", "<i8"),
        ("folder_stamp", "<i8"),
        ("photo_digest", "<i8"),
        ("outline", "<i8"),
        ("listed", "?"),
    ]
)
_NUMBER_COLUMNS = SYSTEM_NUMBERS.names or ()
SYSTEM_COLUMNS = (*_NUMBER_COLUMNS, "sources")
RECORD_COLUMNS = (*PUBLIC_FIELDS, *SYSTEM_COLUMNS)
ALL_COLUMNS = (*RECORD_COLUMNS, "known", "payload", "code")


def build_table_schema(spec: GenerationSpec) -> TableSchema:
    return TableSchema(
        SCALAR_FIELDS,
        spec.field,
        "BinaryVector",
        8 * spec.code_bytes,
        is_mutable=True,
        indexed_fields=["owner"],
        mapped_fields=["payload", "history"],
    )


def get_scalar_fields(columns: Iterable[str]) -> list[str]:
    """Return the scalar fields that hold `columns`."""
    fields = ("history" if name in SYSTEM_COLUMNS else "payload" if name == "code" else name for name in columns)
    return list(dict.fromkeys(fields))


def get_query_fields(columns: Iterable[str], spec: GenerationSpec) -> list[str]:
    """Return the fields that `decode_fields` needs for `columns`. It gives `code` and `payload` together."""
    fields = get_scalar_fields([KEY, *columns])
    return [*fields, spec.field] if "payload" in fields and spec.omitted_code_bytes else fields


def encode_fields(rows: Batch, spec: GenerationSpec) -> Columns:
    """Return all fields of `rows`, which have ALL_COLUMNS."""
    tags_json, terms_json = _to_json_arrays(rows["tags"], orjson.dumps), _to_json_arrays(rows["terms"], _quote_term)
    fields: Columns = {name: rows[name].fill_null("").to_pylist() for name in ("id", "file", "title")}
    metadata_json = rows["metadata"].cast(pa.binary()).to_pylist()
    metadata = list(map(orjson.loads, metadata_json))
    open_objects = pc.binary_join_element_wise('{"given":', tags_json, ',"terms":', terms_json, ',"words":', "")
    tokens = _encode_tokens(fields, rows["terms"].to_pylist(), metadata, pc.binary_length(open_objects).to_pylist())
    tag_objects = pc.binary_join_element_wise(open_objects, tokens, "}", "")
    return fields | {
        KEY: compute_record_keys(fields["id"]),
        "tags": tag_objects.cast(pa.binary()).to_pylist(),
        "metadata": metadata_json,
        "known": rows["known"].to_pylist(),
        "owner": [_hash_owner_value(values.get(spec.owner_field)) for values in metadata],
        "payload": encode_payloads(rows, tags_json, spec),
        "history": _encode_system_columns(rows),
        spec.field: rows.to_byte_matrix("code"),
    }


def decode_fields(fields: Columns, spec: GenerationSpec) -> dict[str, pa.Array]:
    """Return the columns that `fields` hold."""
    columns = decode_public_fields(fields)
    if "known" in fields:
        columns["known"] = pa.array(list(fields["known"]), pa.int64())
    if "payload" in fields:
        code_prefixes, rerank_data = decode_payloads(fields["payload"], spec)
        columns["code"] = to_binary_array(fields[spec.field] if spec.omitted_code_bytes else code_prefixes)
        columns["payload"] = to_binary_array(rerank_data)
    return columns | (decode_system_columns(fields["history"]) if "history" in fields else {})


def decode_public_fields(fields: Columns) -> dict[str, pa.Array]:
    columns = {name: pa.array(list(fields[name]), pa.string()) for name in fields.keys() & {"id", "metadata"}}
    for name in {"file", "title"} & fields.keys():
        columns[name] = pa.array([text or None for text in fields[name]], pa.string())
    if "tags" in fields:
        columns["tags"], columns["terms"], _ = tags.normalize_tag_lists(_decode_given_tags(fields["tags"]))
    return columns


def decode_system_columns(history_values: Sequence[str]) -> dict[str, pa.Array]:
    numbers = decode_system_numbers(history_values)
    sources = pa.array([text.partition(" ")[2] for text in history_values], pa.string())
    return {name: pa.array(numbers[name]) for name in _NUMBER_COLUMNS} | {"sources": sources}


def decode_system_numbers(history_values: Sequence[str]) -> NDArray[Any]:
    """Return a structured array of SYSTEM_NUMBERS, with an item for each value of the field `history`."""
    digit_count = base85.count_digits(SYSTEM_NUMBERS.itemsize)
    padded = [text[: text.index(" ")].ljust(digit_count, base85.ZERO) for text in history_values]
    return base85.decode(padded, SYSTEM_NUMBERS.itemsize).copy().view(SYSTEM_NUMBERS)[:, 0]


def build_stored_batch(columns: dict[str, pa.Array], row_count: int, source: str) -> Batch:
    """Return a batch of `columns`, with nulls in the other columns that every batch has."""
    nulls = {field.name: pa.nulls(row_count, field.type) for field in SCHEMA}
    return Batch(pa.record_batch(nulls | {"row": pa.array(np.arange(1, row_count + 1))} | columns), source)


def _encode_system_columns(rows: Batch) -> list[str]:
    numbers = np.zeros(len(rows), SYSTEM_NUMBERS)
    for name in _NUMBER_COLUMNS:
        numbers[name] = rows[name].to_numpy(zero_copy_only=False)
    digits = pc.ascii_rtrim(base85.encode(numbers.view(np.uint8).reshape(len(rows), -1)), base85.ZERO)
    return list(pc.binary_join_element_wise(digits, rows["sources"], " ").to_pylist())


def _decode_given_tags(tag_objects: Sequence[bytes]) -> pa.Array:
    schema = pa.schema({"given": SCHEMA.field("tags").type})
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    table = pyarrow.json.read_json(io.BytesIO(b"\n".join([*tag_objects, b"{}"])), parse_options=options)
    return table["given"].combine_chunks()[:-1]


def _hash_owner_value(value: Any) -> int:
    return hash_owner(value) if isinstance(value, Value) else LIST_OWNER if isinstance(value, list) else NO_OWNER


def _encode_tokens(fields: Columns, terms: list[list[str]], metadata: list[Any], used_bytes: list[int]) -> pa.Array:
    """Return each row's tokens as a JSON array, without those that are also its terms or that don't fit."""
    arrays = []
    for record_id, file, title, row_terms, row_metadata, byte_count in zip(
        fields["id"], fields["file"], fields["title"], terms, metadata, used_bytes, strict=True
    ):
        tokens = dict.fromkeys(iter_record_tokens(record_id, file, title, row_terms, row_metadata))
        array = orjson.dumps([token for token in tokens if token not in row_terms])
        if len(array) > (max_bytes := min(MAX_TOKEN_BYTES, MAX_TAG_FIELD_BYTES - byte_count)):
            array = array[: array.rindex(b'",', 0, max_bytes) + 1] + b"]"
        arrays.append(array)
    return pa.array(arrays, pa.string())


def _to_json_arrays(lists: pa.Array, quote: Callable[[str], bytes]) -> pa.Array:
    values = lists.flatten().dictionary_encode()
    quoted = pa.array([quote(text) for text in values.dictionary.to_pylist()], pa.string())
    items = pc.binary_join(to_list_array(quoted.take(values.indices), get_list_lengths(lists)), ",")
    return pc.binary_join_element_wise("[", items, "]", "")


@lru_cache(maxsize=2**16)
def _quote_term(term: str) -> bytes:
    return orjson.dumps(escape_term(term))
