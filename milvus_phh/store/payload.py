"""The field `payload`, which holds all that a search reads of a candidate. Each further field would slow the search.

It is text, since before Milvus 2.4 only one field can hold bytes. Its parts are:

    1. in base 85, the part of the code that scoring reads, and the binary part of the rerank data. A search can't
       return the code itself: Lite gives another row's, and a server makes a second request.
    2. the ASCII part of the rerank data
    3. if the generation packs records, the record as a JSON array of RECORD_FIELDS; or `null`, if that is too long
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from milvus_phh.records import Batch
from milvus_phh.records.batch import to_binary_array
from milvus_phh.store import base85
from milvus_phh.store.models import GenerationSpec

RECORD_FIELDS = ("id", "file", "title", "tags", "metadata")
MAX_RECORD_BYTES = 1500
"""It keeps the payloads of the most candidates within Milvus's limit for a reply."""


def encode_payloads(rows: Batch, tags_json: pa.Array, spec: GenerationSpec) -> list[str]:
    """Return each row's payload. `tags_json` has each row's tags as a JSON array."""
    binary_data, ascii_data = np.split(rows.to_byte_matrix("payload"), [spec.payload_bytes - spec.ascii_bytes], axis=1)
    prefixes = rows.to_byte_matrix("code")[:, : spec.code_bytes - spec.omitted_code_bytes]
    characters = np.hstack([base85.encode_digits(np.hstack([prefixes, binary_data])), ascii_data])
    payloads = to_binary_array(characters).cast(pa.binary()).cast(pa.string())
    if spec.packs_records:
        payloads = pc.binary_join_element_wise(payloads, _pack_records(rows, tags_json), "")
    return list(payloads.to_pylist())


def decode_payloads(payloads: Sequence[str], spec: GenerationSpec) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the code prefixes and the rerank data, as uint8 matrices with a row for each payload."""
    digit_count, length = base85.count_digits(spec.base85_bytes), _get_record_offset(spec)
    text = "".join([payload[:length] for payload in payloads])
    characters = np.frombuffer(text.encode(), np.uint8).reshape(len(payloads), length)
    decoded = base85.decode_digits(characters[:, :digit_count], spec.base85_bytes)
    prefix_bytes = spec.code_bytes - spec.omitted_code_bytes
    rerank_data = np.concatenate([decoded[:, prefix_bytes:], characters[:, digit_count:]], axis=1)
    return np.ascontiguousarray(decoded[:, :prefix_bytes]), rerank_data


def decode_records(payloads: Sequence[str], spec: GenerationSpec) -> list[list[Any] | None]:
    """Return the values of RECORD_FIELDS in each payload; None where it has no record."""
    offset = _get_record_offset(spec)
    records: list[list[Any] | None] = orjson.loads(
        f"[{','.join([payload[offset:] or 'null' for payload in payloads])}]"
    )
    return records


def _get_record_offset(spec: GenerationSpec) -> int:
    return base85.count_digits(spec.base85_bytes) + spec.ascii_bytes


def _pack_records(rows: Batch, tags_json: pa.Array) -> pa.Array:
    texts = zip(*(rows[field].to_pylist() for field in RECORD_FIELDS[:3]), strict=True)
    open_arrays = pa.array([orjson.dumps(values)[:-1] for values in texts], pa.string())
    records = pc.binary_join_element_wise(open_arrays, ",", tags_json, ",", rows["metadata"], "]", "")
    return pc.if_else(pc.less_equal(pc.binary_length(records), MAX_RECORD_BYTES), records, "null")
