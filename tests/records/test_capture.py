"""Tests for capture metadata: dates, cameras, albums and places."""

import json
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational
from support import read_rows

from milvus_phh import ImageIndex
from milvus_phh.records.directories.gazetteer import find_nearest_town

PARIS_GPS = {1: "N", 2: (48.0, 51.0, 30.0), 3: "E", 4: (2.0, 17.0, 40.0)}
PARIS_METADATA = {"place": "Paris", "country": "France"}
EXIF_METADATA = {"taken": "2019-12-31T23:30:05", "year": 2019, "camera": "NIKON D90"} | PARIS_METADATA


def write_image(
    name, taken="2019:12:31 23:30:05", gps=PARIS_GPS, make="NIKON CORPORATION", model="NIKON D90\0 ", image=None
):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = make, model
    exif[ExifTags.IFD.Exif], exif[ExifTags.IFD.GPSInfo] = {ExifTags.Base.DateTimeOriginal: taken}, gps
    (path := Path("lib", name)).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.linear_gradient("L").convert("RGB")).save(path, exif=exif.tobytes())


def read_metadata():
    rows, errors = read_rows("lib")
    assert not errors
    return {row["id"]: json.loads(row["metadata"]) for row in rows}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_read_capture_metadata_from_exif(suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    write_image(f"a.{suffix}"), write_image(f"2019/Trip/a.{suffix}")
    assert read_metadata() == {f"a.{suffix}": EXIF_METADATA, f"2019/Trip/a.{suffix}": EXIF_METADATA | {"album": "Trip"}}


@pytest.mark.parametrize("taken", ["0000:00:00 00:00:00", "    :  :     :  :  ", "", "2019:13:45 00:00:00"])
@pytest.mark.parametrize("degrees", [(0.0, 0.0, 0.0), (IFDRational(0, 0),) * 3, (200.0, 0.0, 0.0)])
def test_read_ignores_placeholder_date_and_coordinates(taken, degrees):
    write_image("a.jpg", taken, PARIS_GPS | {2: degrees, 4: degrees}, "Apple", "iPhone 12")
    assert read_metadata() == {"a.jpg": {"camera": "Apple iPhone 12"}}


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ((40.758, -73.985), ("New York City", "United States")),
        ((40.744, -74.032), ("Hoboken", "United States")),
        ((-33.857, 151.215), ("Sydney", "Australia")),
        ((-22.952, -43.21), ("Rio de Janeiro", "Brazil")),
        ((51.501, -0.125), ("London", "United Kingdom")),
        ((-16.6, -179.99), ("Labasa", "Fiji")),
        ((30, -40), ()),
    ],
)
def test_find_nearest_town_returns_name_and_country(position, expected):
    assert (find_nearest_town(*position) or ())[:2] == expected


def test_sidecars_override_exif_capture_metadata():
    takeout = {"photoTakenTime": {"timestamp": "1577838605"}, "geoData": {"latitude": 0.0, "longitude": 0.0}}
    rome_coordinates = {"latitude": 41.89, "longitude": 12.492}
    flickr = {"id": "12345", "name": "", "date_taken": "2008-05-06 07:08:09", "albums": [{"title": "Italy"}]}
    xmp = '<a GPSLatitude="33,51.4S" GPSLongitude="151,12.9E"><DateCreated xmlns="x">2001-02-03</DateCreated></a>'
    sidecars = {
        "zone.jpg.json": takeout,
        "moved.jpg.json": takeout | {"photoTakenTime": {"timestamp": "86400"}, "geoDataExif": rome_coordinates},
        "photo_12345.json": flickr | {"geo": [{"latitude": "41890000", "longitude": "12492000"}]},
        "tool.json": [{"SourceFile": "", "GPSLatitude": "22 deg 57' 7\" S", "GPSLongitude": "43 deg 12' 36\" W"}],
        "own.json": {"taken": "1999-01-02", "place": "Home", "camera": None},
    }
    for name in ("zone", "moved", "a_12345_o", "tool", "own", "adobe"):
        write_image(f"{name}.jpg")
    for name, values in sidecars.items():
        Path("lib", name).write_text(json.dumps(values))
    Path("lib/adobe.xmp").write_text(xmp)
    metadata_by_id, rome_metadata = read_metadata(), {"place": "Rome", "country": "Italy"}
    assert "latitude" not in str(metadata_by_id)
    assert {
        name: {key: values[key] for key in values.keys() - {"photoTakenTime"}}
        for name, values in metadata_by_id.items()
    } == {
        "zone.jpg": EXIF_METADATA,
        "moved.jpg": EXIF_METADATA | rome_metadata | {"taken": "1970-01-02T01:00:00", "year": 1970},
        "a_12345_o.jpg": EXIF_METADATA
        | rome_metadata
        | {"taken": "2008-05-06T07:08:09", "year": 2008, "album": "Italy"},
        "tool.jpg": EXIF_METADATA | {"place": "Rio de Janeiro", "country": "Brazil"},
        "own.jpg": EXIF_METADATA | {"taken": "1999-01-02", "year": 1999, "place": "Home"},
        "adobe.jpg": EXIF_METADATA
        | {"taken": "2001-02-03T00:00:00", "year": 2001, "place": "Sydney", "country": "Australia"},
    }


def test_read_title_from_caption_sidecar():
    for name, text in {
        "a.txt": "\ufeffA dog.\r\n",
        "b.jpg.txt": "1984",
        "c.txt": "0 0.5 0.5 0.2 0.2\n",
        "d.txt": "",
    }.items():
        write_image(f"{name[0]}.jpg"), Path("lib", name).write_text(text)
    assert [row["title"] for row in read_rows("lib")[0]] == ["A dog.", "1984", None, None]


def test_only_directory_ingest_adds_capture_metadata_without_reembedding(image_directory, decoded_images):
    for image_path in sorted(image_directory.glob("*.jpg"))[:12]:
        write_image(image_path.name, image=Image.open(image_path))
    rows = [{"id": path.name, "file": path.resolve()} for path in sorted(Path("lib").iterdir())]
    with ImageIndex("a.db") as index:
        index.ingest(
            [rows[0] | {"year": 1990}, *rows[1:], {"id": "up", "image": rows[0]["file"].read_bytes()}], visual="sift"
        )
        assert index.get("up").metadata == index.get(rows[1]["id"]).metadata == {}
        decoded_images.clear()
        assert (index.ingest("lib").stored, decoded_images) == (12, [])
        assert [index.get(row["id"]).metadata for row in rows[:2]] == [EXIF_METADATA | {"year": 1990}, EXIF_METADATA]
