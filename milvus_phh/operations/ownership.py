"""Records that are written through a scope get its owner."""

from collections.abc import Sequence
from typing import Any

import orjson
import pyarrow as pa

from milvus_phh.records import Batch
from milvus_phh.records.batch import RowErrors
from milvus_phh.records.conditions import ScopeValue
from milvus_phh.records.metadata import serialize_metadata


def get_owner(scope: Sequence[ScopeValue]) -> dict[str, Any]:
    return {item.name: item.value for item in scope}


def reject_other_owners(scope: Sequence[ScopeValue], batch: Batch) -> Batch:
    errors = RowErrors()
    for index, metadata in enumerate(map(orjson.loads, batch["metadata"].to_pylist()) if scope else ()):
        for item in scope:
            if metadata.get(item.name) is not None and not item.matches(metadata):
                errors[index] = "metadata", f"gives another {item.name} than the scope's"
    return batch.reject(errors)


def assign_owner(scope: Sequence[ScopeValue], batch: Batch) -> Batch:
    """Add the scope's values to the metadata of rows that have no provenance yet. Reject those of another owner."""
    if not scope:
        return batch
    batch, owner, errors = reject_other_owners(scope, batch), get_owner(scope), RowErrors()
    texts = batch["metadata"].to_pylist()
    for index, metadata in enumerate(map(orjson.loads, texts)):
        try:
            texts[index] = serialize_metadata(metadata | owner)
        except ValueError as error:
            errors[index] = "metadata", str(error)
    return batch.with_columns(metadata=pa.array(texts, pa.string())).reject(errors)
