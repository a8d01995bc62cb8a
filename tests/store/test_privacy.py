"""Upload lifetime, file permissions, and erasure of deleted records."""

import io
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import run_command
from PIL import Image
from support import make_records

from milvus_phh import ImageIndex


@pytest.fixture
def rows(image_directory):
    return [
        {"id": str(n), "image": (image_directory / f"{n:03}.jpg").read_bytes(), "tags": f"t{n % 2}"} for n in range(8)
    ]


def read_uploads(directory="milvus-phh-uploads"):
    return sorted(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.suffix)


def test_ingest_accepts_every_image_input_type(rows, image_directory):
    image_path = image_directory / "020.jpg"
    image_inputs = [
        image_path,
        str(image_path),
        Image.open(image_path),
        bytearray(image_path.read_bytes()),
        {"bytes": image_path.read_bytes()},
    ]
    image_inputs.append({"bytes": None, "path": str(image_path)})
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")
    with ImageIndex() as index:
        index.ingest("t.parquet", visual="sift")
        assert (
            index.ingest(
                [{"id": f"form{n}", "image": image_input} for n, image_input in enumerate(image_inputs)]
            ).stored
            == 6
        )
        hits = index.search(image=image_path, k=6)
        assert {(hit.id[:4], hit.distance, len(hit.metadata)) for hit in hits} == {("form", 0, 0)}
        assert index.search(image=rows[3]["image"])[0].id == "3"
        index.ingest([{"id": "link", "tags": "t1", "image": "https://example.org/a.jpg"}])
        assert index.get("link").metadata == {"image": "https://example.org/a.jpg"}
        invalid_images = [
            b"not a photo",
            np.zeros((9, 9, 3), np.uint8),
            io.BytesIO(),
            "nowhere.jpg",
            [rows[0]["image"]],
        ]
        assert len(index.ingest([{"id": n, "image": image} for n, image in enumerate(invalid_images)]).rejects) == 5
    assert len(read_uploads()) == 3  # images in a Parquet file are not copied


@pytest.mark.milvus
def test_upload_exists_while_record_references_it(index_options, cli_flags, rows, image_directory, monkeypatch):
    images = sorted(row["image"] for row in rows)
    with ImageIndex(**index_options, uploads="kept") as index:
        index.ingest(rows, visual="sift")
        assert index.ingest(rows).unchanged == 8
        index.ingest([{"id": "0", "tags": "edited"}])
        assert read_uploads("kept") == images
        index.ingest([{"id": "0", "tags": "again", "file": f"kept/../{os.path.relpath(index.get('0').file)}"}])
        assert read_uploads("kept") == images
        Path(index.get("0").file).unlink()
        index.ingest(rows[:1])
        assert read_uploads("kept") == images
        index.ingest([{"id": "0", "file": image_directory / "000.jpg"}, rows[1] | {"image": rows[7]["image"]}])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run_command("delete", "0", "2", "3", *cli_flags)
    assert read_uploads("../kept") == sorted(row["image"] for row in [*rows[4:], rows[7]])
    assert (image_directory / "000.jpg").exists()


def test_databases_in_same_directory_share_no_uploads(rows):
    with ImageIndex("a.db") as first, ImageIndex("b.db") as second:
        for index in (first, second):
            index.ingest(rows, visual="none")
        first.delete("0")
        assert Path(second.get("0").file).read_bytes() == rows[0]["image"]


def test_database_copy_deletes_uploads_only_after_original_is_removed(rows):
    with ImageIndex("a.db") as index:
        index.ingest(rows, visual="none")
    shutil.copy("a.db", "b.db")
    with ImageIndex("b.db") as copy:
        copy.delete("0")
        assert len(read_uploads()) == 8
        Path("a.db").unlink()
        copy.delete("1")
        assert len(read_uploads()) == 7


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_directory_owns_its_uploads(rows, transfer):
    Path("first").mkdir()
    with ImageIndex("first/a.db") as index:
        index.ingest(rows, visual="sift")
    transfer("first", "second")
    with ImageIndex("second/a.db") as index:
        for hit in (index.get("1"), next(index.scan(with_tags="t1")), index.search(id="0")[0]):
            assert Path(hit.file).is_relative_to(Path("second").resolve())
        index.export("a.parquet")
        assert sorted(pq.read_table("a.parquet")["image"].to_pylist()) == read_uploads("second/milvus-phh-uploads")
        assert index.ingest(rows).unchanged == index.ingest("a.parquet").unchanged == 8
        index.update("1", title="kept")
        index.swap(visual="none")
        index.swap(visual="sift")
        index.delete("0")
        assert read_uploads("second/milvus-phh-uploads") == sorted(row["image"] for row in rows[1:])
        index.drop()
    assert read_uploads("second/milvus-phh-uploads") == []
    assert len(read_uploads("first/milvus-phh-uploads")) == (8 if transfer is shutil.copytree else 0)


@pytest.mark.parametrize("dropped_path", ["a.db", "old.db"])
def test_new_database_at_renamed_path_shares_no_uploads(rows, dropped_path):
    for should_rename in (True, False):
        with ImageIndex("a.db") as index:
            index.ingest(rows, visual="none")
        if should_rename:
            Path("a.db").rename("old.db")
    with ImageIndex(dropped_path) as index:
        index.drop()
    with ImageIndex("old.db" if dropped_path == "a.db" else "a.db") as index:
        assert sorted(Path(hit.file).read_bytes() for hit in index.scan()) == read_uploads()


def test_export_reports_missing_upload(rows):
    with ImageIndex("a.db") as index:
        index.ingest(rows, visual="none")
        Path(index.get("3").file).unlink()
    assert "(id '3'): is exported without" in run_command("export", "a.parquet", "--uri", "a.db", status=3).stderr
    assert pq.read_table("a.parquet")["image"].null_count == 1


def test_created_files_have_owner_only_permissions(rows):
    previous_umask = os.umask(0)
    try:
        with ImageIndex("a.db") as index:
            index.ingest(rows, visual="sift")
            index.encoder.save("models/e.safetensors")
            index.swap(seed=1)
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*")}
    assert {"a.db", "e.safetensors", "milvus-phh-uploads"} <= modes.keys()
    assert {name for name, mode in modes.items() if mode & 0o077} == set()


@pytest.mark.parametrize("changes_encoder", [True, False])
def test_swap_erases_deleted_text_from_database_file(changes_encoder):
    private_records = [
        row | {"title": "Private", "tags": ["Private"], "street": "Private"} for row in make_records(200, start=40)
    ]
    with ImageIndex("a.db", retrain=False) as index:
        index.ingest(make_records(40), hasher="lsh")
        index.ingest(private_records)
        if changes_encoder:
            index.swap(seed=1)
        index.delete([row["id"] for row in private_records])
        assert index.swap().switched == changes_encoder
        assert b"private" not in Path("a.db").read_bytes().lower()


def test_rollback_encoder_redacts_deleted_tags_and_keeps_codes():
    records = [*make_records(40), *({"id": n, "tags": ["lawyer-visit", "any1"]} for n in range(3))]
    with ImageIndex("a.db") as index:
        index.ingest(records)
        original_encoder = index.encoder
        index.delete(range(3))
        index.swap()
    with ImageIndex("a.db") as index:
        index.swap(rollback=True)
        assert b"lawyer" in original_encoder.to_bytes()
        assert b"lawyer" not in index.encoder.to_bytes()
        assert index.encoder.fingerprint == original_encoder.fingerprint
        assert index.encoder.encode_documents(records) == original_encoder.encode_documents(records)


@pytest.mark.milvus
def test_deleted_tag_appears_in_no_hint(index_options):
    def find_tag_in_hints():
        feature_names = [driver.name for bit in index.describe_bits(100) for driver in bit.drivers]
        hints = [index.unknown_tags(["lawyer-vist"]), index.complete_tag("la"), feature_names]
        return ["lawyer-visit" in hint for hint in hints]

    with ImageIndex(**index_options) as index:
        index.ingest([*make_records(40), *({"id": n, "tags": ["lawyer-visit", "any1"]} for n in range(3))], bits=16)
        index.delete(["0", "1"])
        assert find_tag_in_hints() == [True] * 3
        index.delete("2")
        assert find_tag_in_hints() == [False] * 3
