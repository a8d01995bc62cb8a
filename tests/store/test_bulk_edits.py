"""`update_many`, `rename_tag` and `get_vectors`."""

import json

import numpy as np
import pytest
from commands import run_command
from support import assert_index_contains, get_stored_records, strip_vectors

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.operations import bulk_edits, upsert


def assert_records_equal(index, records):
    assert get_stored_records(index, [record["id"] for record in records]) == strip_vectors(records)
    assert_index_contains(index, records)


@pytest.mark.milvus
def test_edits_match_plain_python_and_can_be_repeated(index, records, monkeypatch):
    monkeypatch.setattr(bulk_edits, "ROWS_PER_BATCH", 100)
    changes = {"add_tags": "New, any1", "remove_tags": ["ANY2", "t0-1"], "metadata": {"seen": True, "year": None}}
    expected = [dict(record) for record in records]
    for record in (record for record in expected if record["year"] < 2010):
        kept_tags = [tag for tag in record["tags"] if tag not in ("any2", "t0-1")]
        record |= {"tags": list(dict.fromkeys([*kept_tags, "New", "any1"])), "seen": True}
        del record["year"]
    assert index.update_many(where={"year": {"<": 2010}}, **changes) == 150
    assert index.update_many(where={"seen": True}, **changes) == 0
    renamed_count = sum("any1" in record["tags"] for record in expected)
    assert [index.rename_tag("Any1", "any3") for _ in range(2)] == [renamed_count, 0]
    for record in expected:
        record["tags"] = list(dict.fromkeys(tag.replace("any1", "any3") for tag in record["tags"]))
    assert_records_equal(index, expected)


@pytest.mark.milvus
def test_concurrent_write_is_kept_and_tested_again(index, index_options, monkeypatch):
    put_records = upsert.put_records

    def write_first(*arguments):
        monkeypatch.setattr(upsert, "put_records", put_records)
        with ImageIndex(**index_options) as other:
            other.update("r0", tags=["meanwhile"])
            other.update("r20", metadata={"year": 1999})
            other.delete("r40")
        return put_records(*arguments)

    monkeypatch.setattr(upsert, "put_records", write_first)
    assert index.update_many(where={"year": 2000}, add_tags="x") == 13
    assert (index.get("r0").tags, "x" in index.get("r20").tags, len(index)) == (["meanwhile", "x"], False, 299)


def test_interrupted_rename_finishes_on_rerun(index, records, monkeypatch):
    monkeypatch.setattr(bulk_edits, "ROWS_PER_BATCH", 10)
    put_records, calls = upsert.put_records, []

    def fail_after_first(*arguments):
        calls.append(1)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return put_records(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(upsert, "put_records", fail_after_first)
        with pytest.raises(KeyboardInterrupt):
            index.rename_tag("any1", "one")
    assert 0 < index.rename_tag("any1", "one") < sum("any1" in record["tags"] for record in records)
    assert_records_equal(index, [r | {"tags": [tag.replace("any1", "one") for tag in r["tags"]]} for r in records])


def test_rename_embeds_nothing_and_survives_directory_ingest(index_options, image_directory, decoded_images, cli_flags):
    with ImageIndex(**index_options, retrain=False) as index:
        index.ingest(image_directory, visual="sift")
        count = len(list(index.scan(with_tags="boat")))
        decoded_images.clear()
        assert index.rename_tag("boat", "ship") == count > 0
        assert (index.ingest(image_directory).stored, decoded_images) == (0, [])
        assert f"Updated {count} records" in run_command("rename-tag", "ship", "vessel", *cli_flags).stderr
        flags = "--with-tag vessel --add-tags a,b --remove-tags vessel --set seen=true --json".split()  # noqa: SIM905
        assert json.loads(run_command("update", *cli_flags, *flags).stdout) == {"updated": count}
        run_command("update", "000.jpg", *cli_flags, "--add-tags", "one")
        assert "either an id" in run_command("update", *cli_flags, "--add-tags", "all", status=1).stderr
        assert len(list(index.scan(with_tags=["a", "b"], where={"seen": True}))) == count
        assert [hit.id for hit in index.scan(with_tags="one")] == ["000.jpg"]


def test_scope_limits_edits(index):
    scoped = index.scoped(year=2003)
    assert scoped.update_many(add_tags="mine") == len(list(index.scan(with_tags="mine"))) == 15
    with pytest.raises(InputError, match="another year"):
        scoped.update_many(metadata={"year": 2004})


def test_invalid_edits_are_refused(index):
    for arguments, message in (
        ({"add_tags": "x"}, "Select the records"),
        ({"add_tags": "x", "where": {}}, "Select the records"),
        ({"where": {"year": 2000}}, "nothing to change"),
        ({"add_tags": "x", "remove_tags": "X", "with_tags": "any1"}, "in both"),
        ({"add_tags": "x", "where": {"owner": {"!=": "me"}}}, "Nothing was changed"),
    ):
        with pytest.raises(InputError, match=message):
            index.update_many(**arguments)
    index.update("r0", metadata={"text": "a" * 40_000})
    with pytest.raises(InputError, match=r"1 records were not changed, and 14 were\. The metadata of 'r0'"):
        index.update_many(where={"year": 2000}, metadata={"more": "b" * 40_000})


@pytest.mark.milvus
def test_get_vectors_returns_given_values_in_order(index, records, cli_flags):
    vectors = index.get_vectors(["r7", "r3", "r7"])
    assert (vectors.dtype, vectors.tolist()) == (np.float32, [records[n]["embedding"] for n in (7, 3, 7)])
    assert index.get_vectors([]).shape == (0, 24)
    assert json.loads(run_command("vectors", "r3", *cli_flags).stdout)["vector"] == records[3]["embedding"]
    for read in (
        lambda: index.get_vectors(["r1", "none"]),
        lambda: index.get_vectors("r1", where={"year": 2002}),
        lambda: index.scoped(year=2002).get_vectors("r1"),
    ):
        with pytest.raises(NotFoundError):
            read()
    index.ingest([{"id": "bare", "tags": ["any1"]}])
    with pytest.raises(InputError, match="'bare' has no vector"):
        index.get_vectors(["r1", "bare"])
