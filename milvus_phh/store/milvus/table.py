"""Requests for one Milvus collection, written and read as columns. Both backends build their tables on this."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh.store.backend import Columns, Consistency, SearchReply, TableSchema
from milvus_phh.store.errors import RequestError
from milvus_phh.store.hamming_index import EXACT_INDEX, HammingIndex, SearchParameters
from milvus_phh.store.keys import KEY
from milvus_phh.store.milvus.rpc import RpcClient
from milvus_phh.store.milvus.wire import common_pb2, milvus_pb2, schema_pb2

MANAGED_MARKER = "Made by milvus-phh"
HAMMING_INDEX_NAME = "hamming"
MAX_TEXT_BYTES = 65_535
MMAP = {"mmap.enabled": "true"}
_DATA_ATTRIBUTES = {"VarChar": "string_data", "JSON": "json_data", "Int64": "long_data"}
_EMPTY_FIELD = schema_pb2.FieldData()


@dataclass(frozen=True)
class MilvusTable:
    client: RpcClient
    name: str
    schema: TableSchema = field(default_factory=TableSchema)

    def call(self, method: str, **fields: Any) -> Any:
        """Send an idempotent request for this table, with retries."""
        return self.client.call(method, collection_name=self.name, **fields)

    def send(self, method: str, **fields: Any) -> Any:
        """Send a request for this table once."""
        return self.client.send(method, getattr(milvus_pb2, f"{method}Request")(collection_name=self.name, **fields))

    def exists(self) -> bool:
        return bool(self.call("HasCollection").value)

    def describe(self) -> Any:
        return self.call("DescribeCollection")

    def is_managed(self) -> bool:
        return any(field.description == MANAGED_MARKER for field in self.describe().schema.fields)

    def create(self, hamming_index: HammingIndex = EXACT_INDEX) -> None:
        """Create the table and its vector index, or finish doing so."""
        schema = self.schema
        if not self.exists():
            self.call(
                "CreateCollection",
                schema=self._build_schema().SerializeToString(),
                shards_num=1,
                consistency_level="Strong",
                properties=[] if schema.is_binary else to_pairs(**MMAP),
            )
        if schema.is_binary:
            self._create_hamming_index(hamming_index)
        else:
            self.create_index(schema.vector_field, "flat", index_type="FLAT", metric_type="IP")

    def create_index(self, field_name: str, index_name: str, **parameters: str) -> None:
        self.call("CreateIndex", field_name=field_name, index_name=index_name, extra_params=to_pairs(**parameters))

    def build_insert_requests(self, columns: Columns) -> Iterator[Any]:
        """Yield requests that together hold `columns`, each within the client's size limit."""
        if not (row_count := len(columns[KEY])):
            return
        schema, request = self.schema, milvus_pb2.InsertRequest(collection_name=self.name, num_rows=row_count)
        for name, field_type in schema.scalars.items():
            scalars = request.fields_data.add(field_name=name, type=field_type).scalars
            getattr(scalars, _DATA_ATTRIBUTES[field_type]).data.extend(columns[name])
        vectors = request.fields_data.add(field_name=schema.vector_field, type=schema.vector_type).vectors
        vectors.dim = schema.dimension
        data = columns[schema.vector_field].tobytes() if schema.vector_field in columns else bytes(row_count)
        if schema.is_binary:
            vectors.binary_vector = data
        else:  # packed floats and a first field of bytes are the same on the wire, and this needs no Python floats
            vectors.float_vector.ParseFromString(schema_pb2.BytesArray(data=[data]).SerializeToString())
        if row_count > 1 and request.ByteSize() > self.client.max_request_bytes:
            for half in (slice(row_count // 2), slice(row_count // 2, None)):
                yield from self.build_insert_requests({name: values[half] for name, values in columns.items()})
        else:
            yield request

    def query_field_data(self, condition: str, fields: Sequence[str], consistency: Consistency, limit: int = 0) -> Any:
        """Return the FieldData messages of one Query request."""
        return self.call(
            "Query",
            expr=condition,
            output_fields=fields,
            consistency_level="Eventually" if consistency == "eventual" else "Strong",
            guarantee_timestamp=consistency if isinstance(consistency, int) else 0,
            query_params=to_pairs(limit=limit) if limit else [],
        ).fields_data

    def query(self, condition: str, fields: Sequence[str], consistency: Consistency, limit: int = 0) -> Columns:
        return self._decode_columns(self.query_field_data(condition, fields, consistency, limit), fields)

    def count(self, condition: str = "", consistency: Consistency = "eventual") -> int:
        return int(self.query_field_data(condition, ["count(*)"], consistency)[0].scalars.long_data.data[0])

    def search(
        self, codes: NDArray[np.uint8], limit: int, condition: str, fields: Sequence[str], parameters: SearchParameters
    ) -> SearchReply:
        queries = common_pb2.PlaceholderValue(tag="$0", type="BinaryVector", values=[code.tobytes() for code in codes])
        results = self.call(
            "Search",
            dsl=condition,
            dsl_type="BoolExprV1",
            nq=len(codes),
            placeholder_group=common_pb2.PlaceholderGroup(placeholders=[queries]).SerializeToString(),
            output_fields=fields,
            search_params=to_pairs(
                anns_field=self.schema.vector_field,
                topk=limit,
                metric_type="HAMMING",
                params=f'{{"nprobe": {parameters.probe_count}, "ef": {max(parameters.breadth, limit)}}}',
                round_decimal=-1,
            ),
            consistency_level="Eventually",
        ).results
        columns = self._decode_columns(results.fields_data, fields) | {KEY: results.ids.str_id.data}
        return SearchReply(list(results.topks) or [0] * len(codes), np.array(results.scores[:], np.int64), columns)

    def concatenate(self, pages: list[Columns], fields: Sequence[str]) -> Columns:
        """Join the `fields` of several replies."""
        pages = pages or [self._decode_columns([], fields)]
        return {
            name: np.vstack([page[name] for page in pages])
            if name == self.schema.vector_field
            else [value for page in pages for value in page[name]]
            for name in fields
        }

    def _build_schema(self) -> Any:
        schema = self.schema
        fields = [
            schema_pb2.FieldSchema(
                name=name,
                data_type=field_type,
                is_primary_key=name == KEY,
                description=MANAGED_MARKER if name == KEY else "",
                type_params=(to_pairs(max_length=MAX_TEXT_BYTES) if field_type == "VarChar" else [])
                + (to_pairs(**MMAP) if name in schema.mapped_fields else []),
            )
            for name, field_type in schema.scalars.items()
        ]
        vector_field = schema_pb2.FieldSchema(
            name=schema.vector_field, data_type=schema.vector_type, type_params=to_pairs(dim=schema.dimension)
        )
        return schema_pb2.CollectionSchema(name=self.name, description=MANAGED_MARKER, fields=[*fields, vector_field])

    def _create_hamming_index(self, hamming_index: HammingIndex) -> None:
        """Create the first of its index types that Milvus accepts."""
        create_index = partial(self.create_index, self.schema.vector_field, HAMMING_INDEX_NAME, metric_type="HAMMING")
        *preferred, last = (
            {"index_type": index_type, "params": json.dumps(parameters)}
            for index_type, parameters in hamming_index.get_build_parameters().items()
        )
        for parameters in preferred:
            with suppress(RequestError):
                return create_index(**parameters)
        return create_index(**last)

    def _decode_columns(self, field_data: Any, fields: Sequence[str]) -> Columns:
        data_by_name = {data.field_name: data for data in field_data}
        return {name: self._decode_column(name, data_by_name.get(name, _EMPTY_FIELD)) for name in fields}

    def _decode_column(self, name: str, data: Any) -> Any:
        if name != self.schema.vector_field:
            return getattr(data.scalars, _DATA_ATTRIBUTES[self.schema.scalars[name]]).data
        buffer = data.vectors.binary_vector if self.schema.is_binary else get_float_bytes(data.vectors)
        return np.frombuffer(buffer, np.uint8).reshape(-1, self.schema.vector_bytes)


def get_float_bytes(vectors: Any) -> bytes:
    """Return the floats of a VectorField message. Packed floats and a first field of bytes are equal on the wire."""
    return b"".join(schema_pb2.BytesArray.FromString(vectors.float_vector.SerializeToString()).data)


def to_pairs(**values: object) -> list[Any]:
    return [common_pb2.KeyValuePair(key=key, value=str(value)) for key, value in values.items()]
