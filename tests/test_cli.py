import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import run_command
from PIL import Image
from support import search_brute_force

from milvus_phh import Encoder


@pytest.fixture
def table_path(records):
    pq.write_table(pa.Table.from_pylist(records), "records.parquet")
    return "records.parquet"


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_encode_uses_trained_encoder_and_reports_invalid_rows(table_path, records, encoder):
    assert run_command("train", table_path, "--bits", 64, "--out", "e").stdout == ""
    assert Encoder.load("e").fingerprint == encoder.fingerprint
    Path("q.csv").write_text("id,tags\nb,any1\na,unheard of\n,any2\nb,any3\n")
    assert (
        "q.csv, row 4: id is missing"
        in run_command("encode", "q.csv", "--encoder", "e", "--out", "c.parquet", status=3).stderr
    )
    codes = encoder.encode_documents(["any1", "", "any3"])
    assert pq.read_table("c.parquet").to_pydict() == {
        "id": ["b", "a", "b"],
        "code": codes,
        "blank": [False, True, False],
    }
    run_command("encode", "q.csv", "--encoder", "e", "--out", "strict.parquet", "--strict", status=1)
    assert not Path("strict.parquet").exists()


@pytest.mark.milvus
def test_collection_lifecycle(cli_flags, table_path, records, encoder):
    run_command("ingest", table_path, "--bits", 64, *cli_flags)
    hits = parse_json_lines(run_command("search", "--tags", "t1-1,any2", "-k", 4, "--no-rerank", "--json", *cli_flags))
    assert [(hit["id"], hit["distance"]) for hit in hits] == search_brute_force(
        encoder, records, {"tags": "t1-1,any2"}, 4
    )
    assert hits[0].keys() == {"id", "score", "weak", "distance", "tags", "metadata", "file", "title"}

    Path("q.jsonl").write_text('{"id": "q1", "tags": ["t1-1"]}\n{"id": "q2", "tags": []}\n')
    filter_flags = "--with-tag", "any1", "--filter", 'metadata["year"] < 2010', "--radius", 30
    result = run_command("search", "--queries", "q.jsonl", "--json", *filter_flags, *cli_flags, status=3)
    assert {
        (hit["query"], "any1" in hit["tags"], hit["metadata"]["year"] < 2010) for hit in parse_json_lines(result)
    } == {("q1", True, True)}
    assert "q2" in result.stderr

    result = run_command("search", "--tags", "t1-1,anny2", *cli_flags)
    assert "'anny2' (did you mean 'any2'?)" in result.stderr
    Path("new.csv").write_text('id,tags\nr2,"any1,Grandma"\n')
    run_command("ingest", "new.csv", *cli_flags)
    assert parse_json_lines(run_command("search", "grandma", "--json", *cli_flags))[0]["id"] == "r2"
    assert [
        hit["id"] for hit in parse_json_lines(run_command("search", "--with-tag", "grandma", "--json", *cli_flags))
    ] == ["r2"]

    assert "1 not found" in run_command("delete", "r1", "nobody", *cli_flags).stderr
    Path("milvus-phh.toml").write_text('[hasher]\nname = "itq"\nbits = 16\n')
    assert "milvus-phh swap" in run_command("ingest", table_path, *cli_flags, status=1).stderr
    run_command("swap", *cli_flags)
    (info,) = parse_json_lines(run_command("info", "--json", *cli_flags))
    assert (info["rows"], info["hasher"], info["bits"]) == (299, "itq", 16)
    assert "r7" not in run_command("search", "--id", "r7", *cli_flags).stdout.split()
    assert "hasher is phh, not itq" in run_command("swap", "--rollback", *cli_flags).stderr


def test_config_precedence_is_flag_then_environment_then_file(table_path):
    Path("milvus-phh.toml").write_text('[hasher]\nname = "LSH"\nbits = 8\nseed = 1\n', encoding="utf-8-sig")
    run_command("train", table_path, "--out", "e", "--seed", 3, MILVUS_PHH_SEED="2", MILVUS_PHH_BITS="16")
    header = Encoder.load("e").header
    assert (header.hasher, header.settings) == ("lsh", {"bits": 16, "seed": 3})


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("", ["ingest", "nowhere"], "nowhere doesn't exist"),
        ("", ["search", "--tags", "a"], "milvus-phh ingest"),
        ("", ["search"], "Search by words"),
        ("", ["train", "records.parquet", "--out", "records.parquet"], "would be overwritten"),
        ("", ["train", "records.parquet", "--out", "e", "--visual", "sift"], "has a `file`"),
        ("", ["info", "--config", "other.toml"], "other.toml"),
        ("[hasher]\nbitz = 3", ["train", "records.parquet", "--out", "e"], "bitz: there is no such setting"),
        ('[milvus]\ntokn = "secret"', ["info"], "milvus-phh.toml: milvus.tokn"),
        ("[milvus", ["info"], "valid TOML"),
    ],
)
def test_invalid_input_prints_short_error(table_path, config, arguments, message):
    Path("milvus-phh.toml").write_text(config)
    result = run_command(*arguments, status=1)
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert "secret" not in result.stderr


def test_explain_describes_bits_and_compares_records(table_path, records):
    run_command("train", table_path, "--hasher", "ssh", "--bits", 8, "--out", "e")
    (bits,) = parse_json_lines(run_command("explain", "--encoder", "e", "--json"))
    assert len(bits) == 8
    assert {driver["name"] for bit in bits for driver in bit["drivers"]} & set(records[0]["tags"] + records[1]["tags"])
    (explanation,) = parse_json_lines(
        run_command("explain", "r0", "r0", "--encoder", "e", "--records", table_path, "--json")
    )
    assert (explanation["distance"], explanation["shared_tags"]) == (0, records[0]["tags"])
    assert explanation["likeness"] > 0.9


@pytest.mark.slow
def test_demo_prints_hits_and_writes_contact_sheet():
    result = run_command("demo")
    assert "synthetic" in result.stderr
    assert "boat" in result.stdout.splitlines()[3]
    assert Image.open("milvus-phh-demo/results.png").width > 1000
    assert "other files" in run_command("demo", "--folder", ".", status=1).stderr


def test_cli_import_skips_heavy_dependencies():
    code = "import sys, milvus_phh.cli; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "pyarrow", "pydantic", "pymilvus", "scipy"} & set(loaded_modules)


def test_version_flag_prints_package_version():
    assert run_command("--version").stdout == f"milvus-phh {version('milvus-phh')}\n"
