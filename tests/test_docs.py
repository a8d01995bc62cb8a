"""Tests that the examples in the documentation run, and that its links resolve."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shards
from commands import run_command
from support import make_records

from milvus_phh.config import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def write_example_datasets(image_directory):
    image_paths, rows = sorted(image_directory.glob("*.jpg"))[:12], make_records(30)
    shards.write_hugging_face_parquet("flickr30k/data/train-0.parquet", image_paths, caption=["a boat"] * 12)
    shards.write_img2dataset("cc3m", image_paths)
    shards.write_img2dataset("cc3m", image_paths, 1)
    shards.write_coco("coco", image_paths)
    np.save("vectors.npy", [row["embedding"] for row in rows])
    shards.create_float_collection(
        "app.db", "products", [{"pk": row["id"], "vector": row["embedding"]} for row in rows]
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, image_directory, request):
    if page.name in ("records.md", "vectors.md"):
        write_example_datasets(image_directory)
    if page.name == "records.md":
        request.getfixturevalue("upload")("cc3m", "my-bucket")
    if page.name == "library.md":  # it reads ~/Pictures; SIFT avoids loading a vision model
        shutil.copytree(image_directory, "Pictures")
        Path("milvus-phh.toml").write_text('[features]\nvisual = "sift"')
    rows = [json.loads(line) for line in (image_directory / "metadata.jsonl").read_text().splitlines()]
    for index, row in enumerate(rows):
        file_name = row.pop("file_name")
        row |= {
            "id": file_name,
            "file": str(image_directory / file_name),
            "labels": [str(index % 6)],
            "bow": [index % 6, index, 1],
        }
    pq.write_table(pa.Table.from_pylist(rows), "photos.parquet")
    shutil.copytree(image_directory, "milvus-phh-demo/pictures")
    shutil.copy(image_directory / "001.jpg", "query.jpg")

    for config_text in extract_code_blocks(page, "toml"):
        Path("example.toml").write_text(config_text)
        Config.load("example.toml").get_training_config().create_hasher()
    for line in "".join(extract_code_blocks(page, "sh")).splitlines():
        run_command(*shlex.split(line, comments=True)[1:])
    if python_blocks := extract_code_blocks(page, "python"):
        subprocess.run([sys.executable, "-c", "\n".join(python_blocks)], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (link_path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
