"""Reading external collections, which other programs wrote with pymilvus."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from shards import create_float_collection
from support import SERVER, TOKEN, make_records, read_rows

from milvus_phh import ImageIndex, read_collection
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.store.external import fields

pytestmark = pytest.mark.milvus


@pytest.fixture
def source(index_options, tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "MAX_PAGE_SIZE", 7)
    return {"uri": SERVER or str(tmp_path / "theirs.db"), "name": f"{index_options['collection']}_theirs"}


def test_read_collection_handles_arbitrary_fields_and_keys(source):
    keys = [f"{prefix}{n}" for prefix in ("", 'a"b', "it's", "C:\\x\\", "日本", "🙂", "a\nb", "%") for n in range(9)]
    vectors = np.random.default_rng(0).random((len(keys), 24), np.float32)
    field_values = {
        "id": 5,
        "Tags": ["a", "b"],
        "text": "A dog",
        "metadata": {"year": 2020},
        "share": 0.1,
        "seen": True,
    }
    rows = [{"pk": key, "vector": vector, **field_values} for key, vector in zip(keys, vectors, strict=True)]
    field_types = {
        "id": "INT8",
        "Tags": "ARRAY",
        "text": "VARCHAR",
        "metadata": "JSON",
        "share": "FLOAT",
        "seen": "BOOL",
    }
    create_float_collection(**source, rows=[rows[0] | {"title": "Mine", "more": [1]}, *rows[1:]], **field_types)
    actual_rows, errors = read_rows(read_collection(**source, token=TOKEN))
    rows_by_id = {row["id"]: row for row in actual_rows}
    assert (errors, len(actual_rows)) == ([], len(keys))
    assert np.array_equal([rows_by_id[key]["embedding"] for key in keys], vectors)
    assert [(rows_by_id[key]["title"], rows_by_id[key]["tags"]) for key in keys[:2]] == [
        ("Mine", ["a", "b"]),
        ("A dog", ["a", "b"]),
    ]
    expected = {"id_column": 5, "text": "A dog", "year": 2020, "share": 0.1, "seen": True}
    assert [json.loads(rows_by_id[key]["metadata"]) for key in keys[:2]] == [expected | {"more": [1]}, expected]


def test_reingest_applies_changes_and_leaves_source_unmodified(source, index_options, cli_flags):
    records = make_records(60)
    rows = [{"n": n - 9, "vector": row["embedding"], "keywords": row["tags"]} for n, row in enumerate(records)]
    client = create_float_collection(**source, rows=rows, key=("n", "INT64"))
    source_bytes = None if SERVER else Path(source["uri"]).read_bytes()
    Path("milvus-phh.toml").write_text('[records.columns]\ntags = "keywords"')
    uri_flags = () if SERVER else ("--from-uri", source["uri"])
    assert "Stored 60" in run_command("ingest", *cli_flags, "--from-collection", source["name"], *uri_flags).stderr
    assert SERVER or Path(source["uri"]).read_bytes() == source_bytes
    client.upsert(source["name"], [rows[3] | {"keywords": ["new"]}])
    client.delete(source["name"], ids=[7])
    with ImageIndex(**index_options) as index:
        index.ingest([records[0] | {"id": "other"}])
        summary = index.ingest(read_collection(**source, token=TOKEN, columns={"tags": "keywords"}), prune=True)
        assert (summary.stored, summary.unchanged, summary.removed, len(index)) == (1, 58, 1, 60)
        assert index.get("-6").tags == ["new"]
        assert index.search(embedding=records[20]["embedding"], exact=True, k=1)[0].id == "11"


@pytest.mark.skipif(bool(SERVER), reason="Milvus 2.3 allows one vector field per collection")
def test_read_collection_with_several_vectors_requires_column(source):
    vectors = ("a", "FLOAT_VECTOR"), ("b", "FLOAT16_VECTOR")
    create_float_collection(
        **source, rows=[{"pk": "x", "a": [1, 2], "b": np.float16([3, 0.5])}], vectors=vectors, width=2
    )
    with pytest.raises(InputError, match="has the vectors a, b"):
        read_rows(read_collection(**source))
    rows, _ = read_rows(read_collection(**source, columns={"embedding": "b"}))
    assert [(row["embedding"], row["metadata"]) for row in rows] == [([3, 0.5], "{}")]


def test_command_on_external_collection_suggests_from_collection(source, cli_flags):
    create_float_collection(**source, rows=[{"pk": "a", "vector": [1.0] * 24}])
    if not SERVER:  # the MilvusClient still locks the original file
        source["uri"] = shutil.copy(source["uri"], "copy.db")
    stderr = run_command("info", "--uri", source["uri"], "--collection", source["name"], status=1).stderr
    assert f"--from-collection {source['name']}" in stderr


def test_missing_source_raises_and_is_not_created(source):
    with pytest.raises(NotFoundError, match="--from-"):
        read_rows(read_collection(**source, token=TOKEN))
    assert not list(Path().glob("*.db"))


@pytest.mark.skipif(not SERVER, reason="Milvus Lite collections need no loading")
def test_released_source_is_not_loaded(source):
    create_float_collection(**source, rows=[{"pk": "x", "vector": [1, 2]}], width=2).release_collection(source["name"])
    with pytest.raises(InputError, match="Load it first"):
        read_rows(read_collection(**source, token=TOKEN))


@pytest.mark.parametrize("metric", ["L2", "IP"])
def test_metric_with_other_order_is_refused_and_then_measured(source, index_options, cli_flags, metric):
    rng = np.random.default_rng(0)
    vectors = np.float32(rng.standard_normal((230, 24)) * rng.lognormal(0, 0.7, (230, 1)))
    np.save("queries.npy", queries := vectors[200:])
    rows = [{"n": number, "vector": vector} for number, vector in enumerate(vectors[:200])]
    create_float_collection(**source, rows=rows, key=("n", "INT64"), index=("FLAT", metric))
    flags = *cli_flags, "--from-collection", source["name"], *(() if SERVER else ("--from-uri", source["uri"]))
    assert f"has the metric {metric}" in run_command("ingest", *flags, status=1).stderr
    assert f"metric is {metric}" in run_command("ingest", *flags, "--ignore-metric").stderr
    output = run_command("evaluate", *flags, "--queries", "queries.npy", "--json", "--report", "report").stdout
    recall_by_order = {row["order"]: row["recall@10"] for row in json.loads(output)}
    scores = queries @ vectors[:200].T - (metric == "L2") * np.sum(vectors[:200] ** 2, axis=1) / 2
    with ImageIndex(**index_options) as index:
        results = [[int(hit.id) for hit in hits] for _, hits in index.search_many(queries, exact=True)]
        assert index.evaluate(queries).exact == 1
    expected = np.mean([np.isin(ids, np.argsort(-row)[:10]).mean() for ids, row in zip(results, scores, strict=True)])
    assert (recall_by_order["exact"], recall_by_order["FLAT default"]) == (pytest.approx(expected, abs=1e-3), 1)
    assert expected < 0.8
    assert Path("report/report.html").read_text().count("<img") == 1


def test_unit_vectors_are_accepted_under_any_metric(source):
    rows = [{"pk": str(number), "vector": vector} for number, vector in enumerate(np.eye(24, dtype=np.float32))]
    create_float_collection(**source, rows=rows, index=("FLAT", "L2"))
    assert len(read_rows(read_collection(**source, token=TOKEN))[0]) == 24
