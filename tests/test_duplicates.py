import json
import shutil
from pathlib import Path

import pytest
from commands import run_command
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps
from support import save_edited_copy

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError
from milvus_phh.library.template_matching import ImageSignature, is_same_image


def test_duplicates_groups_only_copies_regardless_of_tags(image_directory):
    directory = Path(shutil.copytree(image_directory, "photos"))
    shutil.copy(directory / "001.jpg", directory / "a.jpg")
    shutil.copy(directory / "001.jpg", directory / "b.jpg")
    save_edited_copy(directory / "002.jpg", directory / "c.jpg")
    (directory / "c.json").write_text('{"tags": ["boat", "sea"]}')
    run_command("ingest", directory, "--visual", "sift")
    result = run_command("duplicates", "--json", "--sheet", "sheet.png")
    assert [json.loads(line)["ids"] for line in result.stdout.splitlines()] == [
        ["001.jpg", "a.jpg", "b.jpg"],
        ["002.jpg", "c.jpg"],
    ]
    assert Image.open("sheet.png").height > 300
    assert json.loads(run_command("info", "--json").stdout)["rows"] == 63


@pytest.mark.parametrize(
    "edit", [ImageOps.mirror, ImageOps.grayscale, lambda image: ImageEnhance.Brightness(image).enhance(0.7)]
)
def test_is_same_image_matches_edited_copy(image_directory, edit):
    edit(Image.open(image_directory / "003.jpg")).save("copy.jpg")
    assert is_same_image(
        ImageSignature.from_image(str(image_directory / "003.jpg")), ImageSignature.from_image("copy.jpg")
    )
    assert not is_same_image(
        ImageSignature.from_image(str(image_directory / "009.jpg")), ImageSignature.from_image("copy.jpg")
    )


def test_duplicates_without_images_compares_vectors_not_tags(records):
    with ImageIndex("a.db") as index, ImageIndex("a.db", "tags") as tags_only_index:
        index.ingest(
            [
                *records,
                records[5] | {"id": "copy", "tags": []},
                {"id": "x", "tags": "any1"},
                {"id": "y", "tags": "any1"},
            ]
        )
        assert index.duplicates() == [["copy", "r5"]]
        tags_only_index.ingest(records, visual="none")
        with pytest.raises(InputError, match="tags alone"):
            tags_only_index.duplicates()


def test_duplicates_groups_many_copies_across_resolutions(image_directory):
    directory, image = Path(shutil.copytree(image_directory, "photos")), Image.open(image_directory / "004.jpg")
    for number in range(120):
        ImageOps.scale(image, (1, 0.8, 0.6)[number % 3]).save(directory / f"copy{number}.jpg")
    with ImageIndex("a.db") as index:
        index.ingest(directory, visual="sift")
        assert index.duplicates() == [sorted(["004.jpg", *(f"copy{number}.jpg" for number in range(120))])]


def draw_screenshot(text, background="white", text_colour="black"):
    image = Image.new("RGB", (540, 1100), background)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 540, 130), "teal"), draw.ellipse((200, 200, 340, 340), "orange")
    for line_index, line in enumerate(["Your order", "has been sent", text]):
        draw.text((40, 500 + 90 * line_index), line, text_colour, ImageFont.load_default(20))
    return image


@pytest.mark.parametrize("colours", [("white", "black"), ("#111", "#ccc")])
def test_duplicates_distinguishes_screenshots_differing_by_one_digit(colours):
    Path("screenshots").mkdir()
    for total in ("13.50", "18.50", "13.60"):
        draw_screenshot(f"Total {total}", *colours).save(f"screenshots/{total}.png")
    ImageOps.scale(draw_screenshot("Total 13.50", *colours), 0.8).save("screenshots/sent.jpg", quality=60)
    with ImageIndex("a.db") as index:
        index.ingest("screenshots", visual="sift")
        assert index.duplicates() == [["13.50.png", "sent.jpg"]]
        assert [hit.id for hit in index.copies(image="screenshots/18.50.png")] == ["18.50.png"]
