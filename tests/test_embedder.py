"""The user's own model, and the arrays that such models return."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from support import make_records, read_rows

from milvus_phh import Encoder, ImageIndex, PHHError, train
from milvus_phh.errors import InputError

MODULE = """
import numpy as np

class Pixels:
    name = "pixels"

    def embed_images(self, images):
        return [np.asarray(image.resize((4, 4)), float).ravel() - 128 for image in images]

    def embed_texts(self, texts):
        return [np.full(48, 1 if "bright" in text else -1) for text in texts]
"""
exec(MODULE, namespace := {})
Pixels = namespace["Pixels"]


def test_embedder_answers_photos_and_words_and_is_required_again(index_options, image_directory):
    with ImageIndex(**index_options, embedder=Pixels()) as index:
        index.ingest(image_directory)
        assert index.search(image=image_directory / "007.jpg")[0].id == "007.jpg"
        brightness = [index.get_vectors(hit.id).mean() for hit in index.search(text="bright", k=60)]
        assert np.mean(brightness[:10]) > np.mean(brightness[-10:]) + 30
        vectors = index.get_vectors(["007.jpg"])
        assert index.search(embedding=vectors[0])[0].id == next(index.search_many(vectors))[1][0].id == "007.jpg"
        index.export("export.parquet")
    other = type("Other", (Pixels,), {"name": "other"})()
    for embedder, message in ((None, "'pixels'. Pass it as `embedder=`"), (other, "'pixels', not 'other'")):
        with ImageIndex(**index_options, embedder=embedder) as index:
            assert index.search(id="007.jpg")
            for query in ({"image": image_directory / "007.jpg"}, {"text": "bright"}):
                with pytest.raises(InputError, match=message):
                    index.search(**query)
            with pytest.raises(InputError, match=message):
                index.ingest([{"id": "new", "file": str(image_directory / "001.jpg")}])
    with ImageIndex(**index_options, embedder=other) as index:
        assert index.swap().switched
        assert index.search(image=image_directory / "007.jpg")[0].id == "007.jpg"
    with ImageIndex("restored.db", embedder=Pixels()) as index:
        index.ingest("export.parquet")
        assert index.search(image=image_directory / "007.jpg")[0].id == "007.jpg"


def test_embedder_queries_user_vectors(index_options, image_directory):
    from PIL import Image

    paths = sorted(image_directory.glob("*.jpg"))
    with ImageIndex(**index_options, embedder=Pixels()) as index:
        index.ingest(np.array(Pixels().embed_images([Image.open(path) for path in paths])))
        assert index.search(image=paths[7])[0].id == "7"
        assert index.search(text="bright")


def test_only_config_causes_import(image_directory):
    Path("project").mkdir()
    Path("project/my_model.py").write_text(f"{MODULE}\nopen('imported', 'w').close()")
    Path("project/a.toml").write_text('[features]\nembedder = "my_model:Pixels"')
    run_command("ingest", image_directory, "--config", "project/a.toml")
    run_command("train", image_directory, "--config", "project/a.toml", "--out", "a.encoder")
    query = "search", "--image", image_directory / "007.jpg", "--json"
    assert json.loads(run_command(*query, "--config", "project/a.toml").stdout.splitlines()[0])["id"] == "007.jpg"
    Path("imported").unlink()
    run_command("list", "--config", "project/a.toml")
    assert "embedder" in run_command(*query, status=1).stderr
    with pytest.raises(InputError, match="embedder="):
        Encoder.load("a.encoder").encode(image_directory)
    assert not Path("imported").exists()
    assert "my_model" not in sys.modules
    codes = Encoder.load("a.encoder", embedder=Pixels()).encode(image_directory)
    assert np.array_equal(codes, train(image_directory, embedder=Pixels()).encode(image_directory))


@pytest.mark.parametrize(
    ("embed_images", "message"),
    [
        (None, "needs a `name` and `embed_images"),
        (lambda _, images: np.ones(3), r"must return the shape \(1, dimension\)"),
        (lambda _, images: np.full((len(images), 3), np.nan), "not finite"),
        (lambda _, images: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_faulty_embedder_is_named(image_directory, embed_images, message):
    with pytest.raises(PHHError, match=message):
        train(image_directory, embedder=type("Faulty", (), {"name": "faulty", "embed_images": embed_images})())


@pytest.mark.vision
def test_tensors_of_any_float_type_are_accepted(index_options):
    torch = pytest.importorskip("torch")
    matrix = torch.tensor([record["embedding"] for record in make_records(60)], requires_grad=True)
    with ImageIndex(**index_options) as index:
        index.ingest(matrix[:30])
        index.ingest([{"id": row, "embedding": matrix[row].bfloat16()} for row in range(30, 60)], strict=True)
        for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn):
            assert index.search(embedding=matrix[40:41].to(dtype))[0].id == "40"
            assert [hits[0].id for _, hits in index.search_many(matrix[:3].to(dtype))] == ["0", "1", "2"]
            assert index.search(positive=matrix[:2].to(dtype))


def test_unreadable_vector_is_quoted_and_stray_lines_are_rejected():
    lines = [
        "id,year,embedding",
        'a,1,"[0.5, 1]"',
        'b,1,"[np.float32(0.5), np.float32(1.0)]"',
        " 0.3 0.4]",
        "0.1, 0.2]",
        "Total,,",
    ]
    Path("a.csv").write_text("\n".join(lines))
    rows, errors = read_rows("a.csv")
    assert [row["id"] for row in rows] == ["a"]
    reasons = {error.row: error.reason for error in errors}
    assert "'[np.float32(0.5), np.float32(1.0)]'" in reasons.pop(3)
    assert [row for row, reason in reasons.items() if "stray line" in reason] == [4, 5, 6]
    lines = [
        "id,tags,title",
        "a,x",
        "my photo.jpg,,",
        "#1,x,",
        "Total 2 rows,,",
        "Made by tool, v2",
        "# a, b,",
        "---,---,---",
    ]
    Path("b.csv").write_text("\n".join(lines))
    rows, errors = read_rows("b.csv")
    assert ([row["id"] for row in rows], len(errors)) == (["a", "my photo.jpg", "#1"], 4)
