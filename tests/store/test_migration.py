"""Migration of format 1 collections. test_crashes.py covers crashes during a migration."""

import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from pymilvus import MilvusClient
from support import (
    SERVER,
    TOKEN,
    assert_index_contains,
    get_id_distance_pairs,
    get_stored_records,
    strip_vectors,
    unpack_format_1,
)
from xxhash import xxh3_128_hexdigest

from milvus_phh import ImageIndex
from milvus_phh.errors import StoreError


def copy_to_server(index_options, collection_name):
    """Copy the tables of `collection_name` from test.db to the collection of `index_options`, and return those."""
    target, prefix = MilvusClient(SERVER, token=TOKEN or ""), index_options["collection"]
    with ImageIndex("test.db", "unused") as lite:
        source = MilvusClient(lite.milvus_uri)
        for table in (table for table in source.list_collections() if table.startswith(collection_name)):
            schema, indexes = target.create_schema(), target.prepare_index_params()
            for field in source.describe_collection(table)["fields"]:
                field_options = {"is_primary": field["name"] == "key", "description": field["description"]}
                schema.add_field(field["name"], field["type"], **field_options, **field["params"])
            indexes.add_index(field["name"], "BIN_FLAT", "hamming", metric_type="HAMMING")
            rows = [row | {field["name"]: row[field["name"]][0]} for row in source.query(table, 'key != ""', ["*"])]
            for row in rows if "catalog" in table else []:
                row |= {key: row[key].replace(f"{collection_name}__", f"{prefix}__") for key in ("key", "value")}
            target.create_collection(
                target_table := table.replace(collection_name, prefix), schema=schema, index_params=indexes
            )
            target.insert(target_table, rows)
            target.query(target_table, 'key == ""', consistency_level="Strong")
    return index_options


@pytest.mark.milvus
@pytest.mark.parametrize("collection_name", ["stored", "bare"])
def test_migration_keeps_records_and_rollback(index_options, collection_name):
    released = unpack_format_1("test.db")
    expected, query = released["collections"][collection_name], released["query"]
    records = expected["records"]
    with ImageIndex(
        **copy_to_server(index_options, collection_name) if SERVER else index_options | {"collection": collection_name}
    ) as index:
        assert index.encoder.fingerprint == expected["live"]
        assert get_stored_records(index, ["r0", *strip_vectors(records)]) == strip_vectors(records)
        assert get_id_distance_pairs(index.search(**query, k=8, rerank=False)) == [
            tuple(hit) for hit in expected["answer"]
        ]
        assert get_id_distance_pairs(index.search(**query, k=1)) == [tuple(expected["reranked"][0])]
        for _ in range(2):
            assert index.ingest(records).unchanged == len(records)

        client = MilvusClient(index.milvus_uri, token=TOKEN or "")
        collection_tables = [table for table in client.list_collections() if table.startswith(index.info().collection)]
        field_names = [
            field["name"] for table in collection_tables for field in client.describe_collection(table)["fields"]
        ]
        assert field_names.count(index.encoder.field) == 1

        assert index.swap(rollback=True).after == expected["previous"]
        assert_index_contains(index, records, query)
        index.swap(None if collection_name == "stored" else records, hasher="lsh", bits=24)
        assert_index_contains(index, records, query)
        index.ingest([records[0] | {"year": None}])
        assert index.get(records[0]["id"]).metadata == {}


def test_first_ingest_after_migration_keeps_fields_without_provenance():
    unpack_format_1("a.db")
    Path("a.db").chmod(0o644)
    with ImageIndex("a.db", "stored") as index:
        index.ingest([{"id": "r5", "tags": ["t1-1"]}])
        assert get_stored_records(index, ["r5"])["r5"] == {
            "id": "r5",
            "tags": ["t1-1"],
            "title": "a title",
            "year": 2005,
        }
    assert stat.S_IMODE(Path("a.db").stat().st_mode) == 0o600


def test_migration_keeps_records_present_in_one_table():
    released = unpack_format_1("a.db")
    records = released["collections"]["stored"]["records"]
    with closing(sqlite3.connect("a.db")) as database, database:
        for table_type, record_id in (("codes", b"r1"), ("features", b"r3")):
            for (table,) in database.execute(
                f"select name from sqlite_master where name like 'stored__{table_type}%'"
            ).fetchall():
                database.execute(f'delete from "{table}" where milvus_id = ?', [xxh3_128_hexdigest(record_id)])
    with ImageIndex("a.db", "stored") as index:
        assert_index_contains(index, records, released["query"])
        with pytest.raises(StoreError, match="'r3' would be lost"):
            index.swap(bits=24)
        assert index.ingest(records).stored == 1
        index.swap(hasher="lsh")
        assert_index_contains(index, records, released["query"])
