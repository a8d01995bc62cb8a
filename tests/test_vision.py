"""Tests with real models. Without the vision extra, they fail in CI and are skipped elsewhere."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from commands import build_command, run_command
from PIL import Image
from support import save_edited_copy

from milvus_phh import Encoder, ImageIndex, train
from milvus_phh.demo.drawing import SUBJECTS
from milvus_phh.errors import InputError
from milvus_phh.features import models
from milvus_phh.features.vision import DEFAULT_MODEL, FAST_MODEL, VisionModel
from milvus_phh.matrices import l2_normalize

SHOULD_RUN = importlib.util.find_spec("transformers") or os.environ.get("CI")
pytestmark = [pytest.mark.vision, pytest.mark.skipif(not SHOULD_RUN, reason="needs the vision extra")]


def compute_reference_embeddings(paths, model_name=FAST_MODEL):
    """Embed the images with the unmodified transformers pipeline."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(model_name)([Image.open(path) for path in paths], return_tensors="pt")
    model = AutoModel.from_pretrained(model_name)
    with torch.inference_mode():
        return getattr(model, "get_image_features", model)(**inputs).pooler_output.numpy()


def get_subject_ids(directory, subject):
    """Return the ids of the images of `subject`. The drawn images cycle through six subjects."""
    return {path.name for path in sorted(directory.glob("*.jpg"))[list(SUBJECTS).index(subject) :: 6]}


def test_search_finds_untagged_images_by_text_and_image(image_directory):
    directory = shutil.copytree(image_directory, "photos", ignore=shutil.ignore_patterns("*.jsonl", "0[3-9]?.jpg"))
    run_command("ingest", directory)
    top_hit = json.loads(run_command("search", "a hot air balloon", "--json", "-k", 1).stdout)
    assert top_hit["id"] in get_subject_ids(image_directory, "balloon")
    with ImageIndex() as index:
        assert index.search(image=save_edited_copy(image_directory / "007.jpg", "copy.jpg"))[0].id == "007.jpg"
        for text, tag in [("Sailing boat", "boat"), ("eine Blume", "flower"), ("热气球", "balloon")]:
            assert {hit.id for hit in index.search(text=text, k=3)} <= get_subject_ids(image_directory, tag)
        exact_score, estimated_score = (
            index.search(text="a flower", k=1, exact=exact)[0].score for exact in (True, False)
        )
        assert estimated_score == pytest.approx(exact_score, abs=0.02)
        assert index.search(id="000.jpg", text="a flower") != index.search(text="a flower")

        same_subject_count = 0
        for subject in SUBJECTS:
            subject_ids = sorted(get_subject_ids(image_directory, subject))[:5]
            index.ingest([{"id": record_id, "tags": "Rex"} for record_id in subject_ids[:3]])
            hit_ids = [hit.id for hit in index.search(text="rex", k=5)]
            assert sorted(hit_ids[:3]) == subject_ids[:3]
            same_subject_count += len({*hit_ids[3:]} & {*subject_ids})
            index.ingest([{"id": record_id, "tags": []} for record_id in subject_ids[:3]])
        assert same_subject_count >= 6  # out of 12; a random ranking gives about 1

        boat_ids = sorted(get_subject_ids(image_directory, "boat"))[:5]
        index.ingest([{"id": record_id, "tags": "Rex, balloon, boat"} for record_id in boat_ids[:3]])
        assert index.suggest_tags(id=boat_ids[4], k=1) == ["boat"]  # the model breaks a tie in votes


@pytest.mark.parametrize(("has_bfloat16", "min_cosine"), [(True, 0.995), (False, 0.9)])
def test_siglip_fast_paths_match_reference_embeddings(image_directory, monkeypatch, has_bfloat16, min_cosine):
    monkeypatch.setattr(models, "has_fast_bfloat16", lambda: has_bfloat16)
    Image.open(image_directory / "002.jpg").resize((900, 240)).save("wide.png")
    paths = [str(image_directory / "001.jpg"), "wide.png"]
    model = VisionModel.from_name.__wrapped__(VisionModel, DEFAULT_MODEL)  # bypass the cache
    actual = np.stack([features.vector for features in model.extract(paths)])
    assert model.thinned != has_bfloat16
    expected = compute_reference_embeddings(paths, DEFAULT_MODEL)
    assert (l2_normalize(actual) * l2_normalize(expected)).sum(axis=1).min() > min_cosine
    assert not hasattr(model._load_model(), "text_model")


def test_clip_embeds_text_and_applies_vision_projection(image_directory):
    import torch
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer, CLIPVisionModelWithProjection

    architecture = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vision_config = architecture | {"image_size": 32, "patch_size": 8, "projection_dim": 12}
    full_model = CLIPModel(
        CLIPConfig(text_config=architecture | {"eos_token_id": 1}, vision_config=vision_config, projection_dim=12)
    )
    vision_tower, processor = (
        CLIPVisionModelWithProjection(full_model.config.vision_config),
        CLIPImageProcessor(size=32, crop_size=32),
    )
    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    tokenizer = CLIPTokenizer(
        {token: token_id for token_id, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}, []
    )
    for directory, components in {
        "full_model": (full_model, processor, tokenizer),
        "vision_tower": (vision_tower, processor),
    }.items():
        for component in components:
            component.save_pretrained(directory)

    with torch.inference_mode():
        image_inputs = processor(Image.open(image_directory / "001.jpg"), return_tensors="pt")
        image_embedding = vision_tower(**image_inputs).image_embeds[0]
        text_inputs = tokenizer("a red kite", return_tensors="pt")
        text_embedding = full_model.get_text_features(**text_inputs).pooler_output[0].numpy()
    actual = next(
        VisionModel.from_name(str(Path("vision_tower").resolve())).extract([image_directory / "001.jpg"])
    ).vector
    np.testing.assert_allclose(actual, image_embedding, atol=0.05)

    vectors = l2_normalize(np.random.default_rng(0).standard_normal((50, 12)))
    Path("c.toml").write_text('[features]\nembedding_model = "full_model"')
    with ImageIndex(config="c.toml") as index:
        index.ingest([{"id": row, "embedding": vector} for row, vector in enumerate(vectors)])
        hits = index.search(text="A red kite", exact=True)
        cosines = vectors @ l2_normalize(text_embedding[None])[0]
        assert int(hits[0].id) in np.argsort(-cosines)[:2]
        # The tolerance allows for bfloat16 rounding.
        np.testing.assert_allclose([hit.score for hit in hits], np.sort(cosines)[:-11:-1], atol=0.02)


def test_dinov2_matches_reference_and_queries_user_embeddings(image_directory):
    paths = sorted(map(str, image_directory.glob("*.jpg")))[:18]
    expected, model = compute_reference_embeddings(paths), VisionModel.from_name(FAST_MODEL)
    actual = np.stack([features.vector for features in model.extract(paths)])
    assert (l2_normalize(actual) * l2_normalize(expected)).sum(axis=1).min() > 0.8
    np.testing.assert_allclose(next(model.extract(paths[3:4])).vector, actual[3], atol=1e-3)

    Path("c.toml").write_text(f'[features]\nembedding_model = "{FAST_MODEL}"')
    with ImageIndex(config="c.toml") as index:
        index.ingest([{"id": row, "embedding": vector} for row, vector in enumerate(expected)])
        assert index.search(image=paths[5])[0].id == "5"
        mixed_queries = [{"file": paths[5]}, {"embedding": expected[2]}, {"file": paths[5], "embedding": expected[3]}]
        assert [hits[0].id for _, hits in index.search_many(mixed_queries)] == ["5", "2", "3"]


def test_swap_and_rollback_decode_each_image_once_per_extractor(image_directory, decoded_images):
    directory = shutil.copytree(image_directory, "photos")
    with ImageIndex() as index:
        index.ingest(directory, visual="sift")
        index.swap(visual=FAST_MODEL)
        save_edited_copy(image_directory / "007.jpg", "photos/later.jpg")
        index.ingest(directory)
        index.swap(rollback=True)
        assert (len(decoded_images), index.info().visual) == (60 + 60 + 1 + 1, "sift")
        assert index.search(image="photos/later.jpg")[0].id == "later.jpg"


def test_encode_rejects_local_model_with_changed_weights(image_directory):
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    def save_random_model(seed):
        torch.manual_seed(seed)
        architecture = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, **architecture)).save_pretrained("model")

    save_random_model(0)
    Path("model/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    train(image_directory, visual="model", bits=32).save("e")
    assert Encoder.load("e").header.visual.width == 32
    run_command("encode", image_directory, "--encoder", "e", "--out", "codes.parquet")
    save_random_model(1)
    assert (
        "no longer the model"
        in run_command("encode", image_directory, "--encoder", "e", "--out", "codes.parquet", status=1).stderr
    )
    with pytest.raises(InputError, match="can't be loaded"):
        train(image_directory, visual=str(image_directory))


@pytest.mark.parametrize(
    ("defect", "message"),
    [("renamed weights", "lacks"), ("truncated weights", "can't be loaded"), ("BGR", "plain RGB")],
)
def test_from_name_rejects_invalid_model(defect, message):
    from transformers import ViTConfig, ViTModel

    architecture = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    ViTModel(ViTConfig(image_size=32, patch_size=8, **architecture)).save_pretrained("model")
    weights_path, processor_prefix = Path("model/model.safetensors"), "MobileViT" if defect == "BGR" else "ViT"
    Path("model/preprocessor_config.json").write_text(
        f'{{"image_processor_type": "{processor_prefix}ImageProcessor", "size": 32}}'
    )
    if defect == "renamed weights":
        arrays = {f"backbone.{key}": array for key, array in safetensors.numpy.load(weights_path.read_bytes()).items()}
        safetensors.numpy.save_file(arrays, weights_path, {"format": "pt"})
    if defect == "truncated weights":
        weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(InputError, match=message):
        VisionModel.from_name(str(Path("model").resolve()))


def test_train_command_exits_without_library_output(image_directory):
    shutil.copytree(image_directory, "photos", ignore=shutil.ignore_patterns("*.jsonl", "0[1-9]?.jpg"))
    arguments = build_command("train", "photos", "--visual", FAST_MODEL, "--out", "last.safetensors")
    stderr = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "last.safetensors" in stderr.splitlines()[-1]


def test_train_preserves_torch_and_transformers_settings(image_directory):
    script = f"""
from concurrent.futures import ThreadPoolExecutor
import torch, transformers, milvus_phh
torch.set_num_threads(3)
milvus_phh.train([{{"file": "{image_directory}/000.jpg"}}, {{"file": "{image_directory}/001.jpg"}}], bits=8)
assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 3
assert transformers.logging.get_verbosity() == transformers.logging.WARNING
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_deterministic_scatter_reduce_matches_torch(reduction):
    import torch

    from milvus_phh.features.token_merging import _scatter_reduce_deterministically

    torch.manual_seed(0)
    tokens, source_tokens, target_indices = torch.rand(3, 7, 4), torch.rand(3, 9, 4), torch.randint(7, (3, 9, 1))
    expected = tokens.scatter_reduce(1, target_indices.expand(-1, -1, 4), source_tokens, reduction)
    assert torch.allclose(_scatter_reduce_deterministically(tokens, target_indices, source_tokens, reduction), expected)
