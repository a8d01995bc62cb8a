import json
import runpy
from pathlib import Path

from milvus_phh.records.raw import FIELDS

SCHEMA_DIRECTORY = Path(__file__).parents[1] / "schemas"


def test_saved_schemas_match_generated_schemas():
    generated_schemas = runpy.run_path(str(SCHEMA_DIRECTORY / "generate.py"))["build_schemas"]()
    saved_schemas = {
        path.name: json.loads(path.read_text(encoding="utf-8")) for path in SCHEMA_DIRECTORY.glob("*.json")
    }
    assert saved_schemas == generated_schemas, "Run python schemas/generate.py"
    assert generated_schemas["record.schema.json"]["properties"].keys() == set(FIELDS)
