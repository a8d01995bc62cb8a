"""Embeddings from a transformers vision model."""

import json
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from xxhash import xxh3_64_hexdigest

from milvus_phh.errors import InputError
from milvus_phh.features import models
from milvus_phh.features.extractor import Extractor
from milvus_phh.files import expand_user_path
from milvus_phh.matrices import Array, l2_normalize
from milvus_phh.threads import map_parallel

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
FAST_MODEL = "facebook/dinov2-small"
NON_MODEL_VISUALS = ("sift", "none", "embedding", "bow")
"""The values of the `visual` setting that are not model names."""

GPU_BATCH_SIZE = 64

_gpu_lock = threading.Lock()  # running one batch at a time bounds GPU memory
_verified_models: set[tuple[str, bytes]] = set()  # (name, probe)


@dataclass(eq=False)
class VisionModel(Extractor):
    """Embeds images with the vision tower of a model. The field names are keys in an encoder's header.

    Attributes:
        name: A Hugging Face Hub name or an absolute directory path.
        side: The width and height of the model's input, in pixels.
        thinned: Whether token merging is enabled.
        mean: The per-channel mean for normalization.
        std: The per-channel standard deviation for normalization.
        probe: The embedding of a fixed test image, used to detect that `name` now refers to different weights.
        own_processor: Whether images are resized as the model's processor does. If not, they are center-cropped.
        projected: Whether the checkpoint is a CLIP vision tower alone, with its projection head.
    """

    name: str
    side: int
    thinned: bool
    mean: list[float]
    std: list[float]
    probe: Array
    own_processor: bool = False
    projected: bool = False

    view = "embedding"

    def __post_init__(self) -> None:
        self.dimension = len(self.probe)
        self.fingerprint = xxh3_64_hexdigest(json.dumps(self.serialize()[0]).encode() + self.probe.tobytes())

    @classmethod
    @cache
    def from_name(cls, name: str, image_size: int | None = None, *, fast: bool = True) -> VisionModel:
        """Load a model and compute its probe embedding.

        Args:
            name: A Hugging Face Hub name or a directory.
            image_size: The input size in pixels. None selects the model's default.
            fast: Whether to allow token merging. DINOv2 uses it if `image_size` is None or DINOV2_IMAGE_SIZE. SigLIP
                uses it if `image_size` is None and the device is a CPU without fast bfloat16.

        Raises:
            InputError: If the model can't be loaded, or can't embed an image of that size.
        """
        config = models.load_config(name := resolve_model_name(name))
        native_size, mean, std = models.measure_preprocessing_parameters(name)
        from milvus_phh.features.token_merging import DINOV2_IMAGE_SIZE

        if is_fast_dinov2 := fast and config.get("model_type") == "dinov2" and image_size in (None, DINOV2_IMAGE_SIZE):
            image_size = DINOV2_IMAGE_SIZE
        is_slow_device = models.get_device().type == "cpu" and not models.has_fast_bfloat16()
        use_token_merging = is_fast_dinov2 or (
            fast and config.get("model_type") == "siglip" and not image_size and is_slow_device
        )
        has_projection = "CLIPVisionModelWithProjection" in (config.get("architectures") or ())
        image_size = image_size or native_size
        use_processor = image_size == native_size and not is_fast_dinov2
        model = cls(name, image_size, use_token_merging, mean, std, np.empty(0), use_processor, has_projection)
        model._load_model()
        try:
            probe_input = model.preprocess_image(_create_probe_image(image_size))
            return replace(model, probe=next(map_parallel(model._embed_images, [[probe_input]]))[0])
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"The model {name} can't embed an image of {image_size} × {image_size} pixels: {error}"
            ) from None

    def serialize(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {key: getattr(self, key) for key in ("name", "side", "thinned", "mean", "std")}
        flags = {key: True for key in ("own_processor", "projected") if getattr(self, key)}
        return settings | flags, {"probe": self.probe}

    @property
    def batch_size(self) -> int:
        return GPU_BATCH_SIZE if models.get_device().type == "cuda" else super().batch_size

    def preprocess_image(self, image: Image.Image) -> Array:
        """Return uint8 (side, side, 3) pixels, or the processor's float output if a resize can't reproduce that."""
        if not self.own_processor:
            return np.asarray(ImageOps.fit(image, (self.side, self.side), Image.Resampling.BICUBIC))
        if (resampling := models.get_resampling_filter(self.name)) is not None:
            return np.asarray(image.resize((self.side, self.side), resampling))
        return np.asarray(models.load_processor(self.name)(image, return_tensors="pt")["pixel_values"][0])

    def compute_vectors(self, images: list[Array]) -> Sequence[Array]:
        """Return one embedding per image, or raise InputError if the model no longer reproduces `probe`."""
        if (self.name, self.probe.tobytes()) not in _verified_models:
            actual_probe = self._embed_images([self.preprocess_image(_create_probe_image(self.side))])
            if (
                actual_probe.shape[1] != self.dimension
                or l2_normalize(actual_probe)[0] @ l2_normalize(self.probe[None])[0] < 0.99
            ):
                raise InputError(
                    f"{self.name} is no longer the model that this encoder was trained with."
                    " Restore its original weights."
                )
            _verified_models.add((self.name, self.probe.tobytes()))
        return list(self._embed_images(images))

    def _load_model(self) -> Any:
        is_siglip = models.load_config(self.name).get("model_type") == "siglip"
        use_bfloat16 = self.own_processor and is_siglip and not self.thinned and models.has_fast_bfloat16()
        return models.load_model(
            self.name,
            "vision",
            use_token_merging=self.thinned,
            has_projection=self.projected,
            use_bfloat16=use_bfloat16,
        )

    def _embed_images(self, images: list[Array]) -> Array:
        torch, model = models.import_torch(), self._load_model()
        # Parallelism across batches is faster than torch's threads within one batch.
        models.disable_intra_op_parallelism()
        is_gpu, inputs = model.device.type == "cuda", torch.from_numpy(np.stack(images)).to(model.device)
        autocast = torch.autocast("cuda", torch.float16) if is_gpu and model.dtype == torch.float32 else nullcontext()
        with _gpu_lock if is_gpu else nullcontext(), torch.inference_mode(), autocast:
            if inputs.dtype == torch.uint8:
                max_value, mean, std = (
                    torch.tensor(values, device=model.device) for values in ([255.0], self.mean, self.std)
                )
                inputs = ((inputs / max_value - mean) / std).permute(0, 3, 1, 2).contiguous()
            if is_gpu:  # pad the batch, because the choice of kernels, and so their rounding, depends on its size
                inputs = torch.cat([inputs, inputs.new_zeros(GPU_BATCH_SIZE - len(images), *inputs.shape[1:])])
            output = getattr(model, "get_image_features", model)(pixel_values=inputs.to(model.dtype))
        pooled = output.get("image_embeds", output.get("pooler_output"))
        vectors = output.last_hidden_state[:, 0] if pooled is None else pooled
        return np.asarray(vectors[: len(images)].flatten(1).float().cpu())


def resolve_model_name(name: str) -> str:
    """Normalize a value of the `visual` setting.

    A directory becomes an absolute path, so that the encoder works from any working directory. A value in NOT_MODELS
    is lowercased, and a Hub name is returned unchanged.
    """
    directory = expand_user_path(name)
    return (
        name.lower() if name.lower() in NON_MODEL_VISUALS else str(directory.resolve()) if directory.is_dir() else name
    )


def _create_probe_image(size: int) -> Image.Image:
    rows, columns, channels = np.indices((size, size, 3)) / size
    return Image.fromarray((127 + 127 * np.sin(9 * rows * columns + 20 * columns + size * channels)).astype(np.uint8))
