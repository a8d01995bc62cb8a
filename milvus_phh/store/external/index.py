"""The vector index of another program's collection, and searches through it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh.store.external.fields import FieldMapping, decode_field_data
from milvus_phh.store.milvus.table import MilvusTable, to_pairs
from milvus_phh.store.milvus.wire import common_pb2

EFFORTS_BY_TYPE_PREFIX = {"HNSW": ("ef", (16, 32, 64, 256)), "IVF": ("nprobe", (4, 16, 64, 256))}


@dataclass(frozen=True)
class SourceIndex:
    """A collection without an index has neither `index_type` nor `metric`."""

    index_type: str | None
    metric: str | None
    parameters: dict[str, Any]

    @classmethod
    def from_pairs(cls, pairs: Iterable[Any]) -> SourceIndex:
        """Read the KeyValuePair messages that describe an index."""
        values = {pair.key: pair.value for pair in pairs}
        values |= json.loads(values.pop("params", "{}"))
        return cls(values.get("index_type"), str(values.get("metric_type", "")).upper() or None, values)

    def list_efforts(self) -> list[dict[str, int]]:
        """Return search parameters that span the index's range of recall."""
        for prefix, (name, values) in EFFORTS_BY_TYPE_PREFIX.items():
            if str(self.index_type).startswith(prefix):
                limit = int(self.parameters.get("nlist", max(values)))
                return [{name: value} for value in dict.fromkeys(min(value, limit) for value in values)]
        return [{}]

    def estimate_row_bytes(self, dimension: int) -> int:
        """Return the size of a row's vector in the index, with any links. An unknown type counts as plain floats."""
        match self.index_type:
            case "HNSW":
                return 4 * dimension + 8 * int(self.parameters.get("M", 30))
            case "IVF_SQ8":
                return dimension
            case "IVF_PQ":
                return int(self.parameters.get("m", dimension // 2)) * int(self.parameters.get("nbits", 8)) // 8
        return 4 * dimension


@dataclass(frozen=True)
class SourceSearcher:
    table: MilvusTable
    mapping: FieldMapping
    index: SourceIndex

    def search(self, vector: NDArray[np.float32], limit: int, effort: dict[str, int]) -> list[str]:
        """Return the record ids of the `limit` rows that the collection's own index finds for `vector`."""
        mapping = self.mapping
        (id_field,) = [name for name, column in mapping.column_by_field.items() if column == "id"] or [
            mapping.key_field
        ]
        query = common_pb2.PlaceholderValue(tag="$0", type=mapping.vector_type, values=[self._encode_vector(vector)])
        results = self.table.call(
            "Search",
            dsl_type="BoolExprV1",
            nq=1,
            placeholder_group=common_pb2.PlaceholderGroup(placeholders=[query]).SerializeToString(),
            output_fields=[id_field],
            search_params=to_pairs(
                anns_field=mapping.vector_field,
                topk=limit,
                metric_type=self.index.metric,
                params=json.dumps(effort),
                round_decimal=-1,
            ),
            consistency_level="Eventually",
        ).results
        return [
            str(value)
            for data in results.fields_data
            if data.field_name == id_field
            for value in decode_field_data(data)
        ]

    def _encode_vector(self, vector: NDArray[np.float32]) -> bytes:
        if self.mapping.vector_type == "BFloat16Vector":
            return (vector.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        return vector.astype(
            {"Float16Vector": "<f2", "Int8Vector": "i1"}.get(self.mapping.vector_type, "<f4")
        ).tobytes()
