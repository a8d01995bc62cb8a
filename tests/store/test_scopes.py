"""Tenant isolation: a scoped index can neither read nor modify the records of another scope."""

import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from commands import run_command
from support import SERVER, make_records

from milvus_phh import Encoder, ImageIndex
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.operations.restore import Export

OWNERS = ['o"Neil\\', "two\nlines", 1, "1"]


def get_secret(owner):
    return f"secret-{OWNERS.index(owner)}x"


def collect_visible_data(scoped_index, vector):
    """Call the read methods of `scoped_index`. Return all hits, and the repr of every result."""
    hits = [
        *scoped_index.scan(),
        *scoped_index.search(embedding=vector, k=99),
        *scoped_index.search(embedding=vector, exact=True),
    ]
    hits += [
        hit
        for owner in OWNERS
        for hit in scoped_index.search(text=get_secret(owner)) + scoped_index.search(with_tags=get_secret(owner))
    ]
    hits += scoped_index.search(tags="any1", filter='id != "" or id == ""') + scoped_index.copies(embedding=vector)
    tag_results = [
        scoped_index.complete_tag("s"),
        scoped_index.suggest_tags(embedding=vector, k=99),
        scoped_index.unknown_tags(["secret-9x"]),
    ]
    return hits, repr(
        [
            hits,
            tag_results,
            scoped_index.describe_bits(3),
            scoped_index.info(),
            [scoped_index.explain(hit.id, tags="any1") for hit in hits[:2]],
        ]
    )


@pytest.mark.parametrize("key", [pytest.param("user", marks=pytest.mark.milvus), "team"])
@pytest.mark.slow
def test_random_scoped_operations_match_reference_model(index_options, key):
    rng, rows, owner_by_id = random.Random(key), make_records(24), {}
    with ImageIndex(**index_options) as index:
        for step in range(14 if SERVER else 60):
            owner, sample = rng.choice(OWNERS), rng.sample(rows, 6)
            scoped_index, record_id = index.scoped(**{key: owner}), sample[0]["id"]
            writable_ids = [row["id"] for row in sample if owner_by_id.get(row["id"], owner) == owner]
            action = rng.choice(["ingest", "ingest", "update", "delete", "delete where"]) if step > 3 else "ingest"
            if step % 25 == 9:
                index.swap(seed=step)
            if action == "ingest":
                summary = scoped_index.ingest([row | {"tags": [*row["tags"], get_secret(owner)]} for row in sample])
                assert len(summary.rejects) == 6 - len(writable_ids)
                owner_by_id |= dict.fromkeys(writable_ids, owner)
            elif action == "update" and owner_by_id.get(record_id) == owner:
                scoped_index.update(record_id, title=get_secret(owner), metadata={key: None})
            elif action == "update":
                for operation in (
                    scoped_index.get,
                    scoped_index.update,
                    lambda record_id, scoped_index=scoped_index: scoped_index.search(id=record_id),
                ):
                    with pytest.raises(NotFoundError, match="no record"):
                        operation(record_id)
            else:
                target_ids = {row["id"] for row in (sample if action == "delete" else rows[:8])}
                delete_options = (
                    {"ids": target_ids}
                    if action == "delete"
                    else {"where": {"year": [row["year"] for row in rows[:8]]}}
                )
                target_ids |= {row["id"] for row in rows[20:] if action != "delete"}
                assert scoped_index.delete(**delete_options) == sum(
                    owner_by_id[record_id] == owner for record_id in target_ids & owner_by_id.keys()
                )
                owner_by_id = {
                    record_id: record_owner
                    for record_id, record_owner in owner_by_id.items()
                    if record_id not in target_ids or record_owner != owner
                }

            assert {hit.id: hit.metadata[key] for hit in index.scan()} == owner_by_id
            hits, visible_text = collect_visible_data(scoped_index, sample[1]["embedding"])
            assert {hit.id for hit in hits} == {
                record_id for record_id in owner_by_id if owner_by_id[record_id] == owner
            }
            assert len(scoped_index) == scoped_index.info().rows == list(owner_by_id.values()).count(owner)
            assert [other for other in OWNERS if get_secret(other) in visible_text and other != owner] == []


@pytest.mark.milvus
def test_scoped_index_cannot_access_other_scopes(index, cli_flags):
    index_a, index_b = index.scoped(user="a"), index.scoped(user="b")
    index_a.ingest([{"id": "m", "tags": "any1, rare"}])
    index_b.ingest([{"id": "t", "tags": "lawyer"}])
    index.swap()
    assert index_a.ingest([{"id": "n", "user": "b"}, {"id": "t", "user": "a"}, {"id": "r1"}]).stored == 0
    assert list(index_a.scan(where={"user": "b"})) == []
    assert (index_a.complete_tag(""), index_a.unknown_tags(["lawyer", "rare"])) == (["any1", "rare"], "'lawyer'")
    for operation in (
        index_a.drop,
        index_a.swap,
        lambda: index_a.encoder,
        lambda: index_a.update("m", metadata={"user": "b"}),
        lambda: list(index_a.scan(filter='id == "") or (id != ""')),
        index.scoped,
        lambda: index_a.scoped(user="b"),
        lambda: index.scoped(user=None),
        lambda: index.scoped(user=["a", "b"]),
    ):
        with pytest.raises(InputError):
            operation()
    assert index_a.search(tags="lawyer") == index_a.search(text="lawyer") == []
    index.ingest([{"id": "t", "tags": "lawyer"}])  # an unscoped ingest keeps the record's owner
    index_a.close()
    assert run_command("list", "--scope", "user=b", *cli_flags).stdout == "t\tlawyer\n"

    index_a.export("export.parquet")
    assert pq.read_table("export.parquet")["id"].to_pylist() == ["m"]
    encoder: Encoder = Export.from_records(index.config.read("export.parquet")).encoder
    assert encoder.header.vocabulary == ["any1", "rare"]
    assert index_b.ingest("export.parquet").stored == 0


@pytest.mark.parametrize("visual_field", ["embedding", pytest.param("file", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row_count", [0, 1, 30])
def test_scoped_export_is_independent_of_other_scopes(index_options, image_directory, visual_field, row_count):
    image_paths, records = sorted(image_directory.glob("*.jpg")), make_records(60)
    visual_inputs = [
        str(image_paths[n]) if visual_field == "file" else record["embedding"] for n, record in enumerate(records)
    ]
    records = [
        {"id": f"r{n}", "tags": record["tags"], visual_field: visual_inputs[n]} for n, record in enumerate(records)
    ]
    with ImageIndex(**index_options, retrain=False) as index:
        index.scoped(user="b").ingest(records[30:45], visual="sift" if visual_field == "file" else None)
        scoped_index, encoders = index.scoped(user="a"), []
        if row_count:
            scoped_index.ingest(records[:row_count])
        for other_records in (records[45:50], [record | {"tags": "lawyer"} for record in records[50:]]):
            index.scoped(user="b").ingest(other_records)
            index.swap()
            assert scoped_index.export("export.parquet") == row_count
            encoders.append(Export.from_records(index.config.read("export.parquet")).encoder.to_bytes())
        assert encoders[0] == encoders[1]
    with ImageIndex("restored.db") as restored:
        assert restored.ingest("export.parquet").stored == row_count
        query = {"image" if visual_field == "file" else visual_field: visual_inputs[0]}
        assert [hit.id for hit in restored.search(**query, k=1)] == ["r0"][:row_count]


@pytest.mark.milvus
def test_scoped_restore_records_owner_beside_other_sources(index_options):
    Path("t.jsonl").write_text('{"id": "m", "tags": ["a"], "year": 1}\n{"id": "n", "tags": ["b"], "year": 1}')
    with ImageIndex(uri="source.db") as source:
        source.ingest("t.jsonl", bits=16)
        source.update("m", title="edited")
        source.export("e.parquet")
    with ImageIndex(**index_options) as index:
        index.scoped(user="bob").ingest("e.parquet")
        assert index.update("m", tags=["c"]).metadata == {"year": 1, "user": "bob"}
        Path("t.jsonl").write_text('{"id": "n", "tags": ["b"], "year": 2}')
        index.ingest("t.jsonl")
        assert index.get("n").metadata == {"year": 2, "user": "bob"}


def test_refused_strict_restore_stores_nothing(index, encoder):
    with ImageIndex(uri="source.db", encoder=encoder) as source:
        source.ingest([row | {"user": "bob"} for row in make_records(10, start=300)])
        source.update("r305", metadata={"user": "ann"})
        source.export("e.parquet")
    with pytest.raises(InputError, match="another user"):
        index.scoped(user="bob").ingest("e.parquet", strict=True)
    assert len(index) == 300


def test_refused_strict_ingest_does_not_decide_visual_input(index_options):
    with ImageIndex(**index_options) as index:
        index.scoped(user="ann").ingest([{"id": "a", "tags": ["x"]}], bits=16)
        with pytest.raises(InputError, match="not available"):
            index.scoped(user="eve").ingest([{"id": "a", "embedding": [1, 2, 3]}], strict=True)
        assert index.ingest([{"id": "b", "embedding": list(range(8))}], strict=True).stored == 1
