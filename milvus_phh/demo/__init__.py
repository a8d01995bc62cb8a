"""A demo that runs the full pipeline on synthetic images in a dedicated directory."""

import json
import random
from pathlib import Path

from milvus_phh.contact_sheet import write_sheet
from milvus_phh.demo.drawing import SKY_COLOURS, SUBJECTS, draw_scene
from milvus_phh.errors import InputError
from milvus_phh.index import ImageIndex
from milvus_phh.search.hits import Hits

IMAGE_COUNT = 300
DATABASE_FILENAME, SHEET_FILENAME = "demo.db", "results.png"
_MARKER_FILENAME = ".milvus-phh-demo"


def draw_images(directory: Path, count: int = IMAGE_COUNT, seed: int = 0) -> None:
    """Write `count` synthetic images and a metadata.jsonl to `directory`.

    As in real data, some tags are missing and some are unrelated to the image content.
    """
    rng, metadata_lines = random.Random(seed), []
    directory.mkdir(parents=True, exist_ok=True)
    for image_index in range(count):
        subject, time_of_day = list(SUBJECTS)[image_index % len(SUBJECTS)], rng.choice(list(SKY_COLOURS))
        filename = f"{image_index:03}.jpg"
        draw_scene(subject, time_of_day, rng).save(directory / filename, quality=90)
        tags = [tag for tag in (subject, SUBJECTS[subject][1], time_of_day) if rng.random() < 0.8]
        tags += rng.sample(["holiday", "favourite", "sketch"], rng.random() < 0.3)
        metadata_lines.append(json.dumps({"file_name": filename, "tags": tags, "year": rng.randint(2015, 2025)}))
    (directory / "metadata.jsonl").write_text("\n".join(metadata_lines) + "\n", encoding="utf-8")


def build_demo_index(directory: Path) -> ImageIndex:
    """Generate the demo images in `directory` if they are missing, ingest them, and return the open index.

    Raises:
        InputError: If `directory` is not empty and was not created by the demo.
    """
    if directory.exists() and any(directory.iterdir()) and not (directory / _MARKER_FILENAME).exists():
        raise InputError(f"--folder {directory} already contains other files. Choose an empty or new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MARKER_FILENAME).touch()
    if not (directory / "pictures" / "metadata.jsonl").exists():
        draw_images(directory / "pictures")
    index = ImageIndex(directory / DATABASE_FILENAME)
    index.ingest(directory / "pictures", visual="sift")
    return index


def run_demo_searches(index: ImageIndex, directory: Path) -> list[tuple[str, Hits]]:
    """Run a tag search and an image search, write their contact sheet, and return (title, hits) for each."""
    query_path = directory / "query.jpg"
    draw_scene("flower", "day", random.Random(IMAGE_COUNT)).save(query_path, quality=90)
    results = [
        ("By the tags boat, sunset", index.search(tags=["boat", "sunset"], k=8)),
        ("By a new, untagged image of a flower", index.search(image=query_path, k=7)),
    ]
    sheet_rows = [
        (title, [(hit.file, f"{hit.distance}: {', '.join(hit.tags)}") for hit in hits]) for title, hits in results
    ]
    sheet_rows[1][1].insert(0, (str(query_path), "the query"))
    write_sheet(sheet_rows, directory / SHEET_FILENAME)
    return results
