"""Tests of bucket sources against a real S3-compatible server."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shards
from commands import run_command
from fastapi.testclient import TestClient
from support import read_rows

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError
from milvus_phh.records import locations
from milvus_phh.web import create_app


def test_read_from_bucket_matches_local_read(image_directory, upload):
    image_paths = sorted(image_directory.glob("*.jpg"))[:6]
    shutil.copytree(image_directory, "all/my photos/50% #1")
    shards.write_hugging_face_parquet("all/hub/year=2020/a.parquet", image_paths)
    shards.write_img2dataset("all/tars", image_paths)
    shards.write_img2dataset("all/tars", image_paths, 1)
    shards.write_coco("all/coco", image_paths)
    np.save("all/v.npy", np.eye(3))
    Path("all/a.csv").write_text(f"id;file\na;coco/val2017/{image_paths[0].name}")
    bucket, local_directory = upload("all"), str(Path("all").resolve())
    sources = (
        "my photos/",
        "hub",
        "hub/**/*.parquet",
        "tars",
        "tars/{00000..00001}.tar",
        "t*/*1.tar",
        "coco/annotations",
    )
    for source in (*sources, "v.npy", "a.csv"):
        rows, errors = read_rows(f"{bucket}/{source}")
        assert rows
        assert not errors
        assert [
            row | {"file": row["file"] and row["file"].replace(bucket, local_directory)} for row in rows
        ] == read_rows(f"all/{source}")[0]


def test_bucket_source_supports_search_thumbnails_prune_and_restore(image_directory, upload, decoded_images):
    bucket = upload(image_directory)
    with ImageIndex("a.db") as index:
        assert index.ingest(bucket, visual="sift").stored == 60
        decoded_images.clear()
        assert (index.ingest(bucket).unchanged, decoded_images) == (60, [])
        assert index.search(image=f"{bucket}/003.jpg", k=1)[0].file == f"{bucket}/003.jpg"
        client = TestClient(create_app(index, writes=True), base_url="http://localhost")
        assert client.get("/thumbnail", params={"id": "003.jpg"}).content[:2] == b"\xff\xd8"
        for field in ("file", "image"):
            assert client.post("/search", json={field: f"{bucket}/003.jpg"}).status_code == 422
            assert (
                client.post("/records", json={"records": [{"id": "a", field: f"{bucket}/003.jpg"}]}).status_code == 422
            )
        client.post("/records", json={"records": [{"id": "a", "tags": "x", "metadata": {"file": f"{bucket}/003.jpg"}}]})
        assert client.get("/thumbnail", params={"id": "a"}).status_code == 404
        upload.files.delete_file(f"{bucket[5:]}/003.jpg")
        assert index.ingest(bucket, prune=True).removed == 1
        Path("out").mkdir()
        index.export("out/all.parquet")
    with ImageIndex("b.db") as restored:
        assert restored.ingest(f"{upload('out')}/all.parquet").stored == 60
        assert restored.get("004.jpg").metadata == index.get("004.jpg").metadata


def test_read_reports_missing_object_and_credential_errors(image_directory, upload):
    bucket = upload(image_directory)
    with pytest.raises(InputError, match="doesn't exist"):
        read_rows(f"{bucket}/none.parquet")
    with pytest.raises(InputError, match="in the environment") as error_info:
        read_rows("s3://key:secret@bucket/a.parquet")
    assert "secret@" not in str(error_info.value)
    assert (
        "your credentials"
        in run_command("ingest", f"{bucket}/metadata.jsonl", status=1, AWS_SECRET_ACCESS_KEY="no").stderr
    )


def test_endpoint_without_credentials_is_read_anonymously(monkeypatch):
    for name in [name for name in os.environ if name.startswith(locations.AWS_CREDENTIAL_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setattr("pyarrow.fs.S3FileSystem", dict)
    create_file_system = locations._get_file_system.__wrapped__
    assert create_file_system("s3://bucket")["anonymous"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    assert not create_file_system("s3://bucket")["anonymous"]
