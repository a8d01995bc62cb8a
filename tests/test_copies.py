"""`copies` as a block list."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from milvus_phh import ImageIndex


def create_screenshot(image, colour):
    screen = Image.new("RGB", (image.width + 40, 3 * image.height), colour)
    screen.paste(image, (20, 150))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, screen.width, 50), fill=(40, 90, 200))
    draw.text((20, 170 + image.height), "12 likes, and a comment", fill=(128, 128, 128), font_size=16)
    return screen


@pytest.mark.parametrize("is_edit_stored", [False, True])
def test_turned_and_padded_copies_are_found(index_options, image_directory, is_edit_stored):
    originals = [Image.open(image_directory / f"{number:03}.jpg") for number in range(5)]
    edits = [
        originals[0].rotate(90, expand=True),
        originals[1].rotate(270, expand=True),
        ImageOps.expand(originals[2], (0, 90), "black"),
        create_screenshot(originals[3], "white"),
        ImageOps.expand(originals[4], (60, 0), (200, 0, 200)).rotate(90, expand=True),
    ]
    stored, queries = (edits, originals) if is_edit_stored else (originals, edits)
    others = [{"id": path.name, "file": str(path)} for path in sorted(image_directory.glob("*.jpg"))[5:13]]
    with ImageIndex(**index_options) as index:
        index.ingest([*others, *({"id": n, "image": image} for n, image in enumerate(stored))], visual="sift")
        assert [[hit.id for hit in index.copies(image=image)] for image in queries] == [[str(n)] for n in range(5)]
        unstored = [Image.open(image_directory / f"{number:03}.jpg") for number in range(30, 32)]
        assert not np.any([bool(index.copies(image=create_screenshot(image, "white"))) for image in unstored])
