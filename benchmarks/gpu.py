"""Compare GPU embedding with a DataLoader loop: python benchmarks/gpu.py PHOTOS [MODEL]

PHOTOS is a directory of JPEGs, which are tiled into mosaics of three sizes. Without MODEL, it uses the SigLIP 2 and
DINOv2 architectures with random weights, which run at the same speed as trained ones.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from common import print_row
from PIL import Image

from milvus_phh import train
from milvus_phh.features.vision import VisionModel
from milvus_phh.matrices import l2_normalize
from milvus_phh.threads import CORE_COUNT

IMAGE_COUNT_BY_SIZE = {(256, 192): 20_480, (1024, 768): 8192, (4000, 3000): 2048}
BATCH_SIZES = (64, 256)


class ImageDataset(torch.utils.data.Dataset):
    """Images preprocessed for a model. With `use_draft`, JPEGs are decoded at a reduced resolution."""

    def __init__(self, paths: list[str], model_name: str, use_draft: bool) -> None:
        self.paths, self.use_draft = paths, use_draft
        self.processor = transformers.AutoImageProcessor.from_pretrained(model_name)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index])
        if self.use_draft:
            image.draft("RGB", (256, 256))
        return self.processor(image.convert("RGB"), return_tensors="pt")["pixel_values"][0].half()


def measure_data_loader(network: torch.nn.Module, dataset: ImageDataset, batch_size: int) -> tuple[float, np.ndarray]:
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=CORE_COUNT, pin_memory=True, persistent_workers=True
    )

    @torch.inference_mode()
    def embed_images() -> np.ndarray:
        vectors = [network(pixel_values=pixels.cuda(non_blocking=True)).pooler_output for pixels in loader]
        return torch.cat(vectors).float().cpu().numpy()

    return measure_throughput(embed_images)


def measure_extractor(model: VisionModel, paths: list[str]) -> tuple[float, np.ndarray]:
    return measure_throughput(lambda: np.array([extraction.vector for extraction in model.extract(paths)]))


def measure_throughput(embed_images: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the images per second and the vectors of a second pass. The first pass starts the workers."""
    embed_images()
    start_time = time.perf_counter()
    vectors = embed_images()
    return len(vectors) / (time.perf_counter() - start_time), vectors


def save_random_models(directory: Path) -> list[str]:
    """Save a SigLIP and a DINOv2 model with random weights in `directory`, and return their paths."""
    text_config = {"num_hidden_layers": 1, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text_config)).save_pretrained(directory / "siglip")
    transformers.SiglipImageProcessor(resample=2).save_pretrained(directory / "siglip")
    transformers.Dinov2Model(transformers.Dinov2Config(hidden_size=384, num_attention_heads=6)).save_pretrained(
        directory / "dino"
    )
    transformers.BitImageProcessor().save_pretrained(directory / "dino")
    return [str(directory / "siglip"), str(directory / "dino")]


def write_mosaics(tiles: list[Image.Image], size: tuple[int, int], directory: Path) -> list[str]:
    """Write 64 JPEGs of `size` pixels, each filled with random `tiles`, and return their paths."""
    rng, paths = np.random.default_rng(0), [str(directory / f"{size[0]}-{number}.jpg") for number in range(64)]
    for path in paths:
        image = Image.new("RGB", size)
        for column, row in np.ndindex(-(-size[0] // 256), -(-size[1] // 192)):
            image.paste(tiles[rng.integers(len(tiles))], (256 * column, 192 * row))
        image.save(path, quality=90)
    return paths


def compare_throughput(model_name: str, paths_by_size: dict[tuple[int, int], list[str]]) -> None:
    """Print the throughput at each image size, then the fingerprints that show whether training is reproducible."""
    model, full_model = (
        VisionModel.from_name(model_name),
        transformers.AutoModel.from_pretrained(model_name, dtype=torch.float16),
    )
    network = getattr(full_model, "vision_model", full_model).cuda().eval()
    print_row(Path(model_name).name, "milvus-phh", "DataLoader", "with draft", "least cosine")
    for size, distinct_paths in paths_by_size.items():
        paths = distinct_paths * (IMAGE_COUNT_BY_SIZE[size] // len(distinct_paths))
        results = [measure_extractor(model, paths)]
        for use_draft in (False, True):
            trials = [
                measure_data_loader(network, ImageDataset(paths, model_name, use_draft), batch_size)
                for batch_size in BATCH_SIZES
            ]
            results.append(max(trials, key=lambda result: result[0]))
        min_cosine = (l2_normalize(results[0][1]) * l2_normalize(results[1][1])).sum(axis=1).min()
        print_row(size, *(round(throughput) for throughput, _ in results), float(min_cosine))
    records = [{"id": path, "file": path} for paths in paths_by_size.values() for path in paths]
    fingerprints = {
        train(rows, visual=model_name).fingerprint for rows in (records, records, records[::-1][5:] + records[-5:])
    }
    print_row("Fingerprints of three trainings, the last in another order", *fingerprints)


if __name__ == "__main__":
    images = [Image.open(path).convert("RGB").resize((256, 192)) for path in sorted(Path(sys.argv[1]).glob("*.jpg"))]
    with tempfile.TemporaryDirectory() as temporary_directory:
        mosaic_paths = {size: write_mosaics(images, size, Path(temporary_directory)) for size in IMAGE_COUNT_BY_SIZE}
        for selected_model in sys.argv[2:] or save_random_models(Path(temporary_directory)):
            compare_throughput(selected_model, mosaic_paths)
