"""Updating, listing, deleting by metadata values, exporting and dropping."""

import datetime
import json
import shutil
import subprocess
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from commands import build_command, run_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import assert_index_contains, make_records, save_edited_copy

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.features import extractor


def get_sorted_ids(hits):
    return sorted(hit.id for hit in hits)


def get_contents_by_id(index):
    return {hit.id: (hit.tags, hit.title, hit.metadata) for hit in index.scan()}


@pytest.mark.milvus
def test_unknown_metadata_name_gives_hint_and_deletes_nothing(index, cli_flags):
    for name, hint in (("Yaer", "did you mean 'year'"), ("tag", "did you mean 'tags'")):
        with pytest.raises(InputError, match=hint):
            index.delete(where={name: {"!=": "r1"}})
        for arguments in (["search", "any1"], ["list"], ["delete"]):
            assert hint in run_command(*arguments, "--where", f"{name}=r1", *cli_flags).stderr
    assert (len(index), index.unknown_names(["year"])) == (300, "")
    assert "metadata" not in run_command("list", "--where", "year=1", *cli_flags).stderr
    with pytest.raises(InputError, match="give ids as text") as error_info:
        index.delete(filter="id in [1, 2]")
    assert "Assert" not in str(error_info.value)


def test_export_of_empty_collection_has_no_rows(index_options):
    with ImageIndex(**index_options) as index:
        assert index.export("none.parquet") == 0
    assert pq.read_table("none.parquet").select(["id", "tags"]).num_rows == 0


@pytest.mark.milvus
def test_update_changes_only_named_fields_and_survives_table_ingest(index, records, cli_flags):
    def ingest_table(rows):
        Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return index.ingest("table.jsonl")

    ingest_table(records)
    index.update("r1", title="Dawn", metadata={"rating": 5, "kept": [1]})
    hit = index.update("r1", tags="t2-1, Sea", metadata={"rating": None, "year": None})
    assert (hit.tags, hit.title, hit.metadata) == (["t2-1", "Sea"], "Dawn", {"kept": [1]})
    assert ingest_table(records).unchanged == 300
    ingest_table([{"id": "r1", "tags": records[1]["tags"]}])  # the row has changed, but not its tags
    ingest_table(records)
    assert index.get("r1") == hit
    assert_index_contains(index, [records[0], records[1] | {"tags": hit.tags}, *records[2:]])

    for tags in (["new"], records[1]["tags"]):
        ingest_table([records[1] | {"tags": tags}])
        assert (index.get("r1").tags, index.get("r1").metadata) == (tags, {"kept": [1]})

    run_command("update", "r1", "--title", "", "--set", "rating=4", "--set", "kept=", "--set", 'code="4"', *cli_flags)
    assert (index.get("r1").title, index.get("r1").metadata) == (None, {"rating": 4, "code": "4"})
    for changes, message in [
        ({"tag": "a"}, "no argument 'tag'"),
        ({"title": [1]}, "one text"),
        ({"metadata": 3}, "by their"),
    ]:
        with pytest.raises(InputError, match=message):
            index.update("r1", **changes)
    with pytest.raises(NotFoundError):
        index.update("nobody", title="a")


def test_update_survives_directory_ingest_but_not_caller_ingest(index_options, image_directory, decoded_images):
    directory = shutil.copytree(image_directory, "photos")
    rows = [
        {"id": "upload", "image": (image_directory / "001.jpg").read_bytes(), "tags": "old"},
        {"id": "bare", "tags": []},
    ]
    with ImageIndex(**index_options) as index:
        index.ingest(directory, visual="sift")
        index.ingest(rows)
        for record_id in ("001.jpg", "upload", "bare"):
            index.update(record_id, tags="mine")
        assert (index.ingest(directory).stored, index.ingest(rows).stored, len(decoded_images)) == (0, 2, 61)
        Path("photos/001.jpg").touch()
        index.ingest(directory)
        assert [index.get(record_id).tags for record_id in ("001.jpg", "bare", "upload")] == [["mine"], [], ["old"]]


@pytest.mark.milvus
def test_concurrent_updates_all_take_effect(index):
    threads = [threading.Thread(target=index.update, args=["r1"], kwargs={"metadata": {key: 1}}) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert index.get("r1").metadata.keys() == {"year", *"abcd"}


@pytest.mark.milvus
def test_where_filters_scan_search_and_delete(index, records, cli_flags):
    index.ingest(
        [{"id": "blank", "year": 2019.0, "day": datetime.date(2020, 1, 2), "ok": True}, {"id": 7, "year": "2019"}]
    )
    recent_ids = sorted(["blank", *(row["id"] for row in records if row["year"] >= 2018)])
    assert (
        get_sorted_ids(index.scan(where={"year": {">=": 2018}}))
        == get_sorted_ids(index.scan(where={"year": [2018, 2019]}))
        == recent_ids
    )
    assert get_sorted_ids(index.search(tags="any1", k=99, where={"year": {">": 2017, "<": 3000}})) == recent_ids[1:]
    assert get_sorted_ids(index.scan(where={"day": {"<": datetime.date(2020, 1, 3)}, "ok": True})) == ["blank"]
    assert get_sorted_ids(index.scan(where={"ok": 1})) == get_sorted_ids(index.scan(where={"year": []})) == []
    output_lines = run_command("list", "--where", "year=2019", "--json", *cli_flags).stdout.splitlines()
    assert len(output_lines) == 15 + 2

    all_hits = list(index.scan())
    assert len(all_hits) == 302
    assert list(index.scan(after=all_hits[99].id)) == all_hits[100:]
    for invalid_arguments in (
        {},
        {"where": {}},
        {"filter": " "},
        {"ids": "r1", "where": {"year": 1}},
        {"where": {"year": None}},
    ):
        with pytest.raises(InputError):
            index.delete(**invalid_arguments)
    assert index.delete(where={"year": {">=": 2018}}) == len(recent_ids)
    assert "Deleted 15 " in run_command("delete", "--filter", 'metadata["year"] == 2000', *cli_flags).stderr
    assert len(index) == 302 - len(recent_ids) - 15


TEXT_STRATEGY = st.text(max_size=4) | st.text("\"'\\\n\r%] or", max_size=5)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["user", "note", "a b"]) | TEXT_STRATEGY,
    texts=st.lists(TEXT_STRATEGY, min_size=12, max_size=12),
)
@pytest.mark.milvus
def test_where_matches_arbitrary_text_exactly(index, name, texts):
    index.ingest([{"id": f"p{n}", "tags": "any1", "metadata": {name: text}} for n, text in enumerate(texts)])
    for text in texts:
        equal_ids, greater_ids = (
            sorted(f"p{n}" for n, stored_text in enumerate(texts) if predicate(stored_text))
            for predicate in (text.__eq__, text.__lt__)
        )
        assert (
            get_sorted_ids(index.scan(where={name: text}))
            == get_sorted_ids(index.search(tags="any1", k=20, where={name: [text, "other"]}))
            == equal_ids
        )
        assert get_sorted_ids(index.scan(where={name: {">": text}})) == greater_ids


@pytest.mark.parametrize("store_features", [True, False])
@pytest.mark.milvus
def test_export_restores_collection_without_decoding_images(
    index_options, image_directory, store_features, monkeypatch
):
    directory, upload = shutil.copytree(image_directory, "photos"), (image_directory / "001.jpg").read_bytes()
    Path("first").mkdir()
    with ImageIndex("first/a.db", store_features=store_features) as original:
        original.ingest(directory, visual="sift")
        original.ingest(
            [{"id": "upload", "image": upload, "nested": {"a": [1.5, None]}}, {"id": "blank", "title": "é"}]
        )
        original.update("002.jpg", tags="mine")
        assert original.export("backup.parquet") == 62
        expected_contents, expected_hits = get_contents_by_id(original), original.search(id="003.jpg", k=61)
        original.drop()
    assert [path.name for path in Path("first").iterdir() if "a.db" not in path.name] == []

    monkeypatch.setattr(extractor, "decode_image", None)
    with ImageIndex(**index_options) as index:
        assert [index.ingest("backup.parquet").stored for _ in range(2)] == [62, 0]
        assert index.ingest(directory).unchanged == 60
        assert get_contents_by_id(index) == expected_contents
        assert [(hit.id, hit.score) for hit in index.search(id="003.jpg", k=61)] == [
            (expected_hit.id, expected_hit.score) for expected_hit in expected_hits
        ]
        assert Path(index.get("upload").file).read_bytes() == upload


def test_export_keeps_unused_vectors_and_rejects_invalid_import(index, records, cli_flags):
    index.swap(visual="none")
    run_command("export", "backup.parquet", *cli_flags)
    with ImageIndex("b.db") as copy, ImageIndex("c.db") as other:
        copy.ingest("backup.parquet")
        copy.swap(visual="embedding")
        assert_index_contains(copy, records)
        other.ingest(make_records(9, width=5))
        with pytest.raises(InputError, match="new collection"):
            other.ingest("backup.parquet")
        table = pq.read_table("backup.parquet")
        pq.write_table(table.drop_columns("history"), "cut.parquet")
        with pytest.raises(InputError, match="damaged"):
            copy.ingest("cut.parquet")


def test_export_without_vectors_is_rejected_by_other_encoder(records):
    with ImageIndex(store_features=False) as index:
        index.ingest(records[:20])
        index.export("a.parquet")
        index.swap(records[:20], bits=64)
        with pytest.raises(InputError, match="into a new one"):
            index.ingest("a.parquet")


@pytest.mark.parametrize("store_features", [True, False])
def test_restored_tags_only_collection_accepts_vectors(index_options, records, store_features):
    with ImageIndex("a.db", store_features=store_features) as original, ImageIndex(**index_options) as index:
        original.ingest([{"id": "a", "tags": "x"}])
        original.export("a.parquet")
        index.ingest("a.parquet")
        index.ingest(records[:3])
        assert (get_sorted_ids(index.search(tags="x", k=1)), index.info().float_bytes) == (["a"], 96)


@pytest.mark.milvus
def test_export_during_writes_has_one_consistent_version_per_record(index, records):
    versions = [[row | {"title": str(seed)} for row in make_records(300, seed=seed)] for seed in (1, 2)]
    index.ingest(versions[0])
    stop_event = threading.Event()

    def ingest_until_stopped():
        while not stop_event.is_set():
            versions.reverse()
            index.ingest(versions[0])

    valid_versions = {(row["id"], row["title"], tuple(row["embedding"])) for rows in versions for row in rows}
    (writer := threading.Thread(target=ingest_until_stopped)).start()
    try:
        for _ in range(4):
            index.export("a.parquet")
            rows = pq.read_table("a.parquet").to_pylist()
            assert (
                len({(row["id"], row["title"], tuple(row["embedding"])) for row in rows} & valid_versions)
                == len(rows)
                == 300
            )
    finally:
        stop_event.set()
        writer.join()


@pytest.mark.milvus
def test_drop_requires_confirmation_and_deletes_only_own_data(index_options, cli_flags, image_directory):
    rows = [
        {"id": "a", "tags": "x", "file": image_directory / "001.jpg"},
        {"id": "b", "image": (image_directory / "002.jpg").read_bytes()},
    ]
    with (
        ImageIndex(**index_options) as index,
        ImageIndex(**index_options | {"collection": index_options["collection"] + "_2"}) as other,
    ):
        for target in (index, other):
            target.ingest(rows, visual="none")
        index.swap(seed=1)
        upload_path = Path(index.get("b").file)
        assert (
            subprocess.run(build_command("drop", *cli_flags), input=b"n\n", capture_output=True, check=False).returncode
            == 1
        )
        assert len(index) == 2
        run_command("drop", "--yes", *cli_flags)
        table_names = index._store.backend.list_tables()
        assert [name for name in table_names if name.startswith(index_options["collection"] + "__")] == []
        assert (len(index), upload_path.exists(), rows[0]["file"].exists()) == (0, False, True)
        assert Path(other.get("b").file).exists()
        other.drop()
        assert index.ingest(make_records(5)).stored == 5


@pytest.mark.milvus
def test_copies_matches_by_vector(index, records):
    assert get_sorted_ids(index.copies(embedding=records[5]["embedding"])) == ["r5"]
    assert index.copies(id="r5") == index.copies(embedding=make_records(1, seed=9)[0]["embedding"]) == []


def test_copies_matches_by_pixels(index_options, cli_flags, image_directory):
    with ImageIndex(**index_options) as index:
        index.ingest([{"id": n, "file": image_directory / f"{n:03}.jpg"} for n in range(40)], visual="sift")
        index.ingest([{"id": f"again{n}", "file": image_directory / "009.jpg"} for n in range(15)])
        for n in range(5):
            copy = Path(save_edited_copy(image_directory / f"{n:03}.jpg", "copy.jpg")).read_bytes()
            assert (
                get_sorted_ids(index.copies(image=copy)),
                index.copies(image=image_directory / f"{40 + n:03}.jpg"),
            ) == (
                [str(n)],
                [],
            )
        assert len(index.copies(id="9")) == 15
        assert index.copies(image=Image.new("RGB", (99, 99), "white")) == []
    assert json.loads(run_command("copies", "--image", "copy.jpg", "--json", *cli_flags).stdout)["id"] == "4"
