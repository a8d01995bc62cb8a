import io
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from support import read_rows

from milvus_phh.records.image_io import ImageError, decode_image

XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:subject><rdf:Bag><rdf:li>Été</rdf:li><rdf:li>cats &amp; dogs</rdf:li></rdf:Bag></dc:subject>
<dc:title><rdf:Alt><rdf:li xml:lang="x-default">A title</rdf:li></rdf:Alt></dc:title>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()
TAGS, TITLE = ["Été", "cats & dogs"], "A title"
GRAY_PIXELS = np.add.outer(np.arange(48) * 2, np.arange(64) * 2).astype(np.uint8)
IMAGE = Image.fromarray(GRAY_PIXELS).convert("RGB")


@pytest.fixture
def directory():
    Path("photos/trip").mkdir(parents=True)
    return Path("photos")


def write_png_with_trailing_xmp(path):
    """Write the XMP chunk after the pixel data, as older writers do."""
    IMAGE.save(path)
    data, chunk = path.read_bytes(), b"iTXtXML:com.adobe.xmp" + bytes(5) + XMP
    path.write_bytes(
        data[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + zlib.crc32(chunk).to_bytes(4) + data[-12:]
    )


def write_jpeg_with_iptc(path, encoding, trailing_bytes=b""):
    fields = [(25, TAGS[0]), (25, TAGS[1]), (5, TITLE)]
    data = b"".join(
        struct.pack(">BBBH", 28, 2, key, len(text.encode(encoding))) + text.encode(encoding) for key, text in fields
    )
    data += trailing_bytes
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(data)) + data + b"\0" * (len(data) % 2)
    IMAGE.save(path, extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)


METADATA_FILES = {
    "a.json": json.dumps({"tags": TAGS, "title": TITLE}).encode(),
    "a.jpg.json": json.dumps({"Tags": "Été; cats & dogs", "title": TITLE}).encode("utf-8-sig"),
    "a.XMP": XMP,
    "a.jpg.supplemental-metadata.json": json.dumps(
        {"title": "a.jpg", "description": TITLE, "photoTakenTime": {}, "people": [{"name": tag} for tag in TAGS]}
    ).encode(),
    "a.jpg.xmp": XMP,
    "metadata.jsonl": json.dumps({"file_name": "a.jpg", "tags": TAGS, "title": TITLE}).encode(),
    "../metadata.csv": "file_name;tags;title\r\ntrip\\a.jpg;Été, cats & dogs;A title\r\n".encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", METADATA_FILES)
def test_read_tags_from_sidecar_or_manifest(directory, name):
    IMAGE.save(directory / "trip/a.jpg")
    (directory / "trip" / name).write_bytes(METADATA_FILES[name])
    (row,), errors = read_rows(directory)
    assert (row["id"], row["tags"], row["title"], errors) == ("trip/a.jpg", TAGS, TITLE, [])


def test_read_tags_from_embedded_metadata(directory):
    IMAGE.save(directory / "xmp.jpg", xmp=XMP)
    IMAGE.save(directory / "xmp.webp", xmp=XMP)
    IMAGE.save(directory / "xmp.tif", tiffinfo={700: XMP})
    lightroom = b'lr:hierarchicalSubject xmlns:lr="http://ns.adobe.com/lightroom/1.0/">'
    hierarchical_xmp = XMP.replace(b"dc:subject>", lightroom, 1).replace(b"dc:subject", b"lr:hierarchicalSubject")
    IMAGE.save(directory / "lightroom.jpg", xmp=hierarchical_xmp.replace(b">cats", b">Nature|Pets|cats"))
    exif = Image.Exif()
    exif.update({0x9C9E: f"{';'.join(TAGS)}\0".encode("utf-16-le"), 0x9C9B: f"{TITLE}\0".encode("utf-16-le")})
    IMAGE.save(directory / "windows.jpg", exif=exif)
    write_png_with_trailing_xmp(directory / "trailing-xmp.png")
    write_jpeg_with_iptc(directory / "iptc.jpg", "utf-8")
    write_jpeg_with_iptc(directory / "old-iptc.jpg", "latin-1")
    rows, errors = read_rows(directory)
    assert ([(row["tags"], row["title"]) for row in rows], errors) == ([(TAGS, TITLE)] * 8, [])


def test_tag_precedence_is_manifest_then_sidecar_then_embedded(directory):
    for name in "abc":
        IMAGE.save(directory / f"{name}.jpg", xmp=XMP)
        (directory / f"{name}.json").write_text('{"tags": ["sidecar"]}' if name != "c" else "{}")
    (directory / "metadata.csv").write_text("file_name,tags,year\na.jpg,table,2020\nb.jpg,,2021\n")
    assert [row["tags"] for row in read_rows(directory)[0]] == [["table"], ["sidecar"], TAGS]


def test_read_skips_hidden_and_system_files(directory):
    for name in ("B.JPEG", "trip/a.Png", ".hidden/c.jpg", "._B.JPEG", "__MACOSX/d.jpg", "@eaDir/e.jpg"):
        (directory / name).parent.mkdir(exist_ok=True)
        IMAGE.save(directory / name, "PNG")
    (directory / "Thumbs.db").write_bytes(b"x")
    (directory / "again").symlink_to("trip")
    (directory / "trip/loop").symlink_to(directory.resolve())
    rows, errors = read_rows(directory)
    assert ([row["id"] for row in rows], errors) == (["B.JPEG", "trip/a.Png"], [])


def test_read_reports_invalid_files_and_unmatched_manifest_rows(directory):
    for name in ("good.jpg", os.fsdecode(b"\xff.jpg")):
        IMAGE.save(directory / name)
    (directory / "text.jpg").write_text("not a photo")
    (directory / "metadata.csv").write_text("file_name,tags\ngone.jpg,a\n")
    rows, errors = read_rows(directory)
    assert [row["id"] for row in rows] == ["good.jpg"]
    messages = " ".join(map(str, errors))
    assert len(errors) == 3
    assert all(fragment in messages for fragment in ("text.jpg is not a", "gone.jpg", "Unicode"))


def write_rotated_image(path):
    exif = Image.Exif()
    exif[274] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


IMAGE_WRITERS = {
    "a.jpg": IMAGE.save,
    "a.webp": IMAGE.save,
    "a.tiff": IMAGE.save,
    "a.avif": IMAGE.save,
    "a.gif": IMAGE.save,
    "a.heic": pillow_heif.from_pillow(IMAGE).save,
    "cmyk.jpg": IMAGE.convert("CMYK").save,
    "grey.png": IMAGE.convert("L").save,
    "uint16.png": Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257).save,
    "uint16.tif": Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257).save,
    "int32.tif": Image.fromarray(GRAY_PIXELS.astype(np.int32)).save,
    "float.tif": Image.fromarray(np.where(GRAY_PIXELS == 220, 1.02, GRAY_PIXELS / 255).astype(np.float32)).save,
    "transparent.png": Image.fromarray(np.dstack([GRAY_PIXELS * 0] * 3 + [255 - GRAY_PIXELS])).save,
    "rotated.jpg": write_rotated_image,
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_decode_returns_same_pixels_for_all_formats(name):
    IMAGE_WRITERS[name](name)
    image = decode_image(name, 64)
    assert (image.mode, image.size) == ("RGB", IMAGE.size)
    assert np.abs(np.asarray(image, float) - np.asarray(IMAGE)).mean() < 3


@pytest.mark.parametrize(("image_format", "mode"), [("JPEG", "RGB"), ("PNG", "RGB"), ("TIFF", "RGB"), ("TIFF", "L")])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_orientation_matches_pillow(image_format, mode, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    IMAGE.convert(mode).save("a", image_format, exif=exif)
    data = Path("a").read_bytes()
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB").tobytes()
    assert {decode_image(source, 64).tobytes() for source in ("a", data, Image.open(io.BytesIO(data)))} == {expected}


def test_malformed_metadata_does_not_reject_image(directory, caplog):
    entries = struct.pack(">HHIHH", 274, 3, 1, 6, 0) + struct.pack(">HHI4s", 296, 2, 2, b"x")
    IMAGE.save(directory / "a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entries + bytes(4), xmp=b"<broken")
    assert decode_image(directory / "a.jpg", 64).size == (48, 64)
    write_jpeg_with_iptc(directory / "b.jpg", "utf-8", trailing_bytes=b"junk!")
    assert (len(read_rows(directory)[0]), caplog.text.count("is malformed")) == (2, 2)
    IMAGE.save("c.png", exif=b"not EXIF")
    assert decode_image("c.png", 64).size == IMAGE.size


def test_decode_rejects_truncated_jpeg(image_directory):
    with pytest.raises(ImageError, match="truncated"):
        decode_image((image_directory / "000.jpg").read_bytes()[:3000], 64)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_length", [11_500, 30_000])
def test_decode_rejects_excessive_pixel_count_from_header(side_length):
    IMAGE.save("a.bmp")
    data = Path("a.bmp").read_bytes()
    with pytest.raises(ImageError, match="too many pixels"):
        decode_image(data[:18] + struct.pack("<ii", side_length, side_length) + data[26:], 64)
