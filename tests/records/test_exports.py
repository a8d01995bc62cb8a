"""Tests for reading libraries written by Google Takeout, Flickr, NAS devices and photo managers."""

import io
import json
import random
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin
from support import read_rows

from milvus_phh import ImageIndex
from milvus_phh.records.image_io import ImageError, decode_image

LONG_NAME = "Screenshot_2021-03-04-05-06-07-890_com.example.app"


def write_image(name, **options):
    (path := Path("lib", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.linear_gradient("L").convert("RGB").save(path, **options)


def write_file(name, value):
    (path := Path("lib", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))


def read_tags():
    rows, errors = read_rows("lib")
    assert errors == []
    return {row["id"]: row["tags"] for row in rows}


def test_takeout_sidecars_match_their_images():
    sidecars = {  # sidecar name: (its `title` field, the images that it describes)
        "a.jpg.supplemental-metadata.json": ("a.jpg", ["a.jpg", "a-edited.jpg", "a-modifie\u0301.jpg"]),
        "a.jpg.supplemental-metadata(1).json": ("a.jpg", ["a(1).jpg", "a-edited(1).jpg", "a(1)-edited.jpg"]),
        "b.JPG(2).json": ("b.JPG", ["b(2).JPG"]),
        "c(1).jpg.suppl.json": ("c(1).jpg", ["c(1).jpg"]),
        "d.png..json": ("d.png", ["d.png"]),
        f"{LONG_NAME[:44]}.j.json": (f"{LONG_NAME[:44]}.jpg", [f"{LONG_NAME[:44]}.jpg"]),
        f"{LONG_NAME[:46]}.json": (f"{LONG_NAME[:46]}Y and more.jpg", [f"{LONG_NAME[:46]}Y.jpg"]),
        f"{LONG_NAME[:46]}(1).json": (f"{LONG_NAME[:46]}X and more.jpg", [f"{LONG_NAME[:46]}X.jpg"]),
    }
    expected = {name: [] for name in ("a(3).jpg", "a-other.jpg", "b.JPG", "d.jpg", f"{LONG_NAME[:46]}Z.jpg")}
    for sidecar, (title, image_names) in sidecars.items():
        write_file(sidecar, {"title": title, "photoTakenTime": {}, "people": [{"name": sidecar}]})
        expected |= {image_name: [sidecar] for image_name in image_names}
    for image_name in expected:
        write_image(image_name)
    assert read_tags() == expected


def test_flickr_sidecars_match_across_directories():
    flickr_ids = {"one/20190101_boat_4000000001_o.jpg": 4000000001, "two/4000000002_0a1b2c3d4e_o.png": 4000000002}
    for name, flickr_id in flickr_ids.items():
        write_image(name)
        write_file(
            f"part1/photo_{flickr_id}.json",
            {"id": str(flickr_id), "name": "Boat", "tags": [{"tag": str(flickr_id)}], "geo": [1]},
        )
    assert read_tags() == {name: [str(flickr_id)] for name, flickr_id in flickr_ids.items()}
    assert {(row["title"], *json.loads(row["metadata"])) for row in read_rows("lib")[0]} == {("Boat", "album")}


@pytest.mark.parametrize(
    ("sidecar", "content"),
    [
        ("a.xmp", ""),
        ("a.jpg.xmp", "<x"),
        ("a.json", "{"),
        ("a.json", [1, 2]),
        ("a.json", {"tags": [{"name": "x"}]}),
        ("a.json", {"title": {"en": "x"}}),
        ("a.json", {"labels": [{"box": 1}]}),
        ("a.json", {"pixels": "x" * 70_000}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_sidecar_is_logged_without_rejecting_image(sidecar, content, caplog):
    write_image("a.jpg")
    write_file(sidecar, content)
    assert read_tags() == {"a.jpg": []}
    assert sidecar in caplog.text


def test_ingest_keeps_stored_tags_while_sidecar_is_corrupt():
    write_image("a.jpg")
    with ImageIndex("a.db") as index:
        for content, expected in [({"tags": "sea"}, ["sea"]), ("", ["sea"]), ({"tags": [{}]}, ["sea"]), ({}, [])]:
            write_file("a.json", content)
            index.ingest("lib", visual="none")
            assert index.get("a.jpg").tags == expected


def test_read_tags_from_exiftool_json_and_png_iptc():
    write_image("a.jpg")
    write_file("a.jpg.json", [{"SourceFile": "a.jpg", "IPTC:Keywords": ["sea", 2020]}])
    fields = b"".join(b"\x1c\x02\x19\0" + bytes([len(tag)]) + tag for tag in (b"c\x9cur", "été".encode()))
    for name, data in {"b.png": fields, "c.png": b"8BIM\x04\x04\0\0" + len(fields).to_bytes(4) + fields}.items():
        (info := PngImagePlugin.PngInfo()).add_text("Raw profile type iptc", f"\niptc\n{len(data)}\n{data.hex()}\n")
        write_image(name, pnginfo=info)
    assert read_tags() == {"a.jpg": ["sea", "2020"], "b.png": ["cœur", "été"], "c.png": ["cœur", "été"]}


def test_read_skips_system_directories_and_logs_skipped_files(caplog):
    pillow_heif.register_heif_opener()
    expected_ids = ["DSC1.HIF", "Photos.photoslibrary/originals/0/a.jpg", "recycled/a.jpg"]
    skipped_directories = [
        "@Recycle",
        "#snapshot/1",
        "@Recently-Snapshot",
        "My Previews.lrdata",
        "Photos.photoslibrary/resources",
    ]
    for name in [*expected_ids, *(f"{directory}/a.jpg" for directory in skipped_directories)]:
        write_image(name, format="HEIF" if name.endswith("HIF") else "JPEG")
    write_file("a.jxl", "")
    write_file("b.CR3", "")
    write_file("../metadata.csv", "file_name,tags\n")
    assert sorted(read_tags()) == expected_ids
    assert all(fragment in caplog.text for fragment in ("1 .jxl", "1 .cr3", "metadata.csv is skipped"))


@pytest.mark.parametrize(
    "trailer", [b"", b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(9000)], ids=["none", "video"]
)
def test_decode_jpeg_requires_all_pixels_but_no_end_marker(image_directory, trailer):
    Image.open(image_directory / "001.jpg").save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()
    assert decode_image(data[:-2] + trailer, 999).tobytes() == decode_image(data, 999).tobytes()
    with pytest.raises(ImageError):
        decode_image(data[:-200], 999)
