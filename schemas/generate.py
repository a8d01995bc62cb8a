"""Generate the JSON schemas from the code: python schemas/generate.py"""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from milvus_phh.config import Config
from milvus_phh.encoding.encoder_file import Header
from milvus_phh.records import limits
from milvus_phh.store import catalog, row_codec
from milvus_phh.store.models import FORMAT_VERSION, State

StringList = Annotated[list[str], Field(max_length=limits.MAX_TAGS)] | str | None


class Record(BaseModel):
    """One photo. Any other key is metadata. Lengths are counted in bytes of UTF-8."""

    model_config = ConfigDict(extra="allow")

    id: Annotated[str, Field(min_length=1, max_length=limits.MAX_ID_BYTES)] | int
    file: str | None = Field(None, max_length=limits.MAX_PATH_BYTES)
    title: str | None = Field(None, max_length=limits.MAX_TITLE_BYTES)
    tags: StringList = None
    labels: StringList = None
    embedding: list[float] | None = Field(None, max_length=limits.MAX_VECTOR_DIMENSION)
    bow: list[Annotated[float, Field(ge=0)]] | None = Field(None, max_length=limits.MAX_VECTOR_DIMENSION)


def build_schemas() -> dict[str, Any]:
    """Return the content of each schema file, by file name."""
    collection = {
        "version": FORMAT_VERSION,
        "tables": {
            "NAME__catalog": dict(catalog.SCHEMA.scalars),
            "NAME__codes_TOKEN": row_codec.SCALAR_FIELDS | {"code_FINGERPRINT": "BinaryVector"},
            "NAME__vectors_TOKEN": {"key": "VarChar", "vector": "FloatVector"},
        },
        "state": State.model_json_schema(),
    }
    models = {"config": Config, "record": Record, "encoder-header": Header}
    return {f"{name}.schema.json": model.model_json_schema() for name, model in models.items()} | {
        "collection.json": collection
    }


if __name__ == "__main__":
    for file_name, schema in build_schemas().items():
        Path(__file__).with_name(file_name).write_text(json.dumps(schema, indent=2) + "\n", encoding="utf-8")
