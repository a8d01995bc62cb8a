"""An ingest removes only what its own source supplied."""

import json
import shutil
from pathlib import Path

import pytest
from commands import run_command
from support import assert_index_contains, make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError


@pytest.fixture
def library(image_directory):
    Path("lib").mkdir()
    for number in range(8):
        shutil.copy(image_directory / f"{number:03}.jpg", f"lib/{number}.jpg")
    with ImageIndex() as index:
        yield index


def get_record_fields(index, record_id="1.jpg"):
    hit = index.get(record_id)
    return hit.title, hit.tags, hit.metadata


def write_csv(path, columns, cells):
    Path(path).write_text(f"id,file,{columns}\n" + "".join(f"{n}.jpg,lib/{n}.jpg,{cells}\n" for n in range(8)))
    return path


def test_directory_merges_with_table_and_removes_only_own_fields(library, decoded_images):
    library.ingest(write_csv("t.csv", "tags,owner,title", '"a,b",ann,Hers'), visual="sift")
    decoded_images.clear()
    assert library.ingest("lib").unchanged == 8
    Path("lib/1.json").write_text(json.dumps({"tags": ["A", "c"], "owner": "bob", "year": 1, "title": "His"}))
    assert library.ingest("lib").stored == 1
    assert get_record_fields(library) == ("Hers", ["a", "b", "c"], {"owner": "ann", "year": 1})
    assert [library.ingest(source).stored for source in ("t.csv", "lib")] == [0, 0]
    Path("lib/1.json").unlink()
    library.ingest("lib")
    assert get_record_fields(library) == ("Hers", ["a", "b"], {"owner": "ann"})
    assert not decoded_images


def test_table_replaces_supplied_fields_and_removes_only_own(library):
    library.ingest(write_csv("tags.csv", "tags,owner", "a,ann"), visual="sift")
    library.ingest(write_csv("ratings.csv", "tags,owner,rating", ",,5"))
    assert get_record_fields(library) == (None, ["a"], {"owner": "ann", "rating": 5})
    library.ingest(write_csv("other.csv", "tags", "b"))
    assert get_record_fields(library)[1] == ["b"]
    library.ingest(write_csv("tags.csv", "tags", "a"))
    assert get_record_fields(library) == (None, ["a"], {"rating": 5})


def test_overridden_values_return_after_table_drops_them(library):
    Path("lib/1.json").write_text('{"tags": ["sky"], "owner": "bob"}')
    library.ingest("lib", visual="none")
    library.ingest(write_csv("t.csv", "tags,owner", "fav,ann"))
    library.ingest(write_csv("t.csv", "tags,owner", ","))
    library.ingest("lib")
    assert get_record_fields(library) == (None, ["sky"], {"owner": "bob"})


def test_api_edit_keeps_image_and_survives_directory_reingest(library, decoded_images):
    Path("lib/1.json").write_text('{"tags": ["a"], "year": 1}')
    library.ingest("lib", visual="sift")
    file, decoded_images[:] = library.get("1.jpg").file, []
    for tags in (["b"], []):
        assert library.ingest([{"id": "1.jpg", "tags": tags}]).stored == 1
        assert library.ingest("lib").unchanged == 8
        assert (get_record_fields(library), library.get("1.jpg").file) == ((None, tags, {"year": 1}), file)
    library.swap(seed=1)
    assert not decoded_images
    assert library.search(image=file)[0].id == "1.jpg"


@pytest.mark.parametrize("line", ["1.jpg,sky,sea,ann", ",sky,ann", "l.jpg,sky,ann", "2.jpg,sky,ann", "1.jpg;sky;ann"])
def test_invalid_metadata_csv_line_changes_no_record(library, line):
    lines = ["file_name,tags,owner", *(f"{n}.jpg,sky,ann" for n in range(7))]
    Path("lib/metadata.csv").write_text("\n".join(lines))
    Path("lib/1.json").write_text('{"tags": ["overruled"]}')
    library.ingest("lib", visual="sift")
    Path("lib/metadata.csv").write_text("\n".join([*lines[:2], line, *lines[3:]]))
    Path("lib/7.json").write_text('{"tags": ["never listed"]}')
    assert library.ingest("lib").stored == 1
    assert (get_record_fields(library), get_record_fields(library, "7.jpg")[1]) == (
        (None, ["sky"], {"owner": "ann"}),
        ["never listed"],
    )
    Path("lib/metadata.csv").write_text("\n".join([*lines[:2], *lines[3:]]))
    library.ingest("lib")
    assert get_record_fields(library) == (None, ["overruled"], {})


@pytest.mark.milvus
def test_ingest_without_vector_keeps_stored_vector(index, records):
    assert index.ingest([{"id": "r0", "tags": ["t1-1"]}, {"id": "r1", "bow": [1, 2], "tags": ["any2"]}]).stored == 2
    edited_records = [records[0] | {"tags": ["t1-1"]}, records[1] | {"tags": ["any2"]}, *records[2:]]
    assert_index_contains(index, edited_records)
    index.swap(hasher="lsh")
    assert_index_contains(index, edited_records)


def test_edit_needing_unstored_vector_is_rejected(records):
    with ImageIndex(store_features=False) as index:
        index.ingest(records, bits=16)
        summary = index.ingest([{"id": "r0", "tags": ["t1-1"]}, {"id": "r1", "tags": records[1]["tags"], "year": 1}])
        assert [(error.id, error.field) for error in summary.rejects] == [("r0", "embedding")]
        assert index.get("r1").metadata == {"year": 1}
        assert_index_contains(index, records)


def test_merged_metadata_over_size_limit_is_rejected(index):
    Path("t.jsonl").write_text(json.dumps({"id": "r0", "tags": None, "first": "x" * 40_000}))
    index.ingest("t.jsonl")
    (error,) = index.ingest([{"id": "r0", "second": "x" * 40_000}]).rejects
    assert "the limit is 60,000" in error.reason
    assert index.get("r0").metadata.keys() == {"year", "first"}


@pytest.mark.parametrize("is_declared_at_creation", [True, False])
def test_vectors_of_different_embedding_model_are_rejected(is_declared_at_creation):
    def open_with_model(model):
        Path("c.toml").write_text(f'[features]\nembedding_model = "{model}"\n')
        return ImageIndex(config="c.toml")

    rows = make_records(30)
    with open_with_model("example/a") if is_declared_at_creation else ImageIndex() as index:
        index.ingest(rows, bits=8)
    with open_with_model("example/a") as index:
        index.ingest(rows)
    with open_with_model("example/b") as index:
        for call in (lambda: index.ingest(make_records(5, start=30)), index.swap, lambda: index.search(image=b"")):
            with pytest.raises(InputError, match="come from example/a, not example/b"):
                call()
        assert len(index) == 30
    open_with_model("").close()
    run_command("swap", "--config", "c.toml")
    with open_with_model("example/b") as index:
        assert index.ingest(make_records(5, start=30)).stored == 5


def test_caller_ingest_and_update_are_one_source(index, records):
    def get_values():
        hit = index.get("r0")
        return hit.tags, hit.title, hit.metadata

    record = records[0] | {"title": "A", "user": "ann", "public": False}
    index.ingest([record])
    index.ingest([{"id": "r0", "tags": ["x"]}])
    assert get_values() == (["x"], "A", {"year": 2000, "user": "ann", "public": False})
    index.update("r0", metadata={"public": True})
    assert [index.ingest([record]).stored for _ in range(2)] == [1, 0]
    assert get_values() == (record["tags"], "A", {"year": 2000, "user": "ann", "public": False})
    index.ingest([{"id": "r0", "tags": None, "title": None, "year": None}])
    assert get_values() == ([], None, {"user": "ann", "public": False})
    assert index.search(embedding=record["embedding"], exact=True)[0].id == "r0"


@pytest.mark.parametrize("owner", [{}, {"user": "ann"}])
def test_table_is_merged_even_if_caller_gave_same_row(owner):
    with ImageIndex() as collection:
        index = collection.scoped(**owner) if owner else collection
        Path("t.jsonl").write_text('{"id": "p", "tags": ["x"], "year": 1}')
        index.ingest("t.jsonl", bits=16)
        index.ingest([{"id": "p", "tags": ["y"], "public": False}])
        index.update("p", metadata={"public": True})
        Path("t.jsonl").write_text('{"id": "p", "tags": ["y"], "public": false}')
        assert index.ingest("t.jsonl").stored == 1
        assert get_record_fields(index, "p") == (None, ["y"], {"public": False, **owner})
