"""Loads one tower of a transformers model, once per process, leaving the host application's settings unchanged."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from safetensors import SafetensorError

from milvus_phh.errors import InputError, require_extra

logger = logging.getLogger(__name__)

NO_MODEL_ALTERNATIVE = "train with --visual sift, which needs no model"

# Held while loading a model or temporarily changing a process-wide setting of torch or transformers.
_global_state_lock = threading.RLock()


class Preprocessing(NamedTuple):
    """A model's input size in pixels, and its per-channel normalization of values in [0, 1]."""

    image_size: int
    mean: list[float]
    std: list[float]


def import_torch() -> Any:
    require_extra("vision", "torch", "transformers", otherwise=NO_MODEL_ALTERNATIVE)
    import torch

    return torch


def disable_intra_op_parallelism() -> None:
    """Make torch single-threaded in the calling thread only.

    `torch.set_num_threads` also sets the default for threads that start later, so a temporary thread restores that.
    """
    torch = import_torch()
    with _global_state_lock:
        if (default_thread_count := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
            restore_thread = threading.Thread(target=torch.set_num_threads, args=[default_thread_count])
            restore_thread.start()
            restore_thread.join()


def load_model(
    model_name: str,
    tower: Literal["vision", "text"],
    *,
    use_token_merging: bool = False,
    has_projection: bool = False,
    use_bfloat16: bool = False,
) -> Any:
    """Return the cached model, in evaluation mode on the device that `get_device` returns.

    Args:
        model_name: A Hugging Face Hub name or a directory.
        tower: The tower to keep. Weights are memory-mapped, so those of the other tower are never read.
        use_token_merging: Whether to merge similar patches, for speed.
        has_projection: Whether the checkpoint is a CLIP vision tower alone, with its projection head.
        use_bfloat16: Whether to convert the vision tower, or the text tower's linear layers, to bfloat16.

    Raises:
        InputError: If the model can't be loaded, or its checkpoint lacks weights.
    """
    with _global_state_lock:
        return _load_cached_model(model_name, tower, use_token_merging, has_projection, use_bfloat16)


@cache
def load_config(model_name: str) -> dict[str, Any]:
    """Read the model's config.json without importing torch, which is slow."""
    require_extra("vision", "torch", "transformers", otherwise=NO_MODEL_ALTERNATIVE)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _translate_load_errors(model_name):
        local_path = (
            Path(model_name, "config.json")
            if Path(model_name).is_dir()
            else try_to_load_from_cache(model_name, "config.json")
        )
        path = local_path if isinstance(local_path, str | Path) else hf_hub_download(model_name, "config.json")
        return dict(json.loads(Path(path).read_bytes()))


@cache
def load_processor(model_name: str) -> Any:
    import_torch()
    with _enter_load_context(model_name):
        return _load_pretrained("AutoImageProcessor", model_name)


@cache
def load_tokenizer(model_name: str) -> Any:
    """Load the tokenizer, rejecting the empty one that transformers creates if its files are missing."""
    with _enter_load_context(model_name):
        return _load_pretrained(
            "AutoTokenizer",
            model_name,
            is_valid=lambda tokenizer: len(tokenizer) > 2 * len(tokenizer.all_special_tokens),
        )


def has_fast_bfloat16() -> bool:
    """Return whether the device supports bfloat16 in hardware."""
    torch = import_torch()
    if torch.accelerator.is_available():
        return bool(torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def get_device() -> Any:
    torch = import_torch()
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


@cache
def get_resampling_filter(model_name: str) -> Image.Resampling | None:
    """Return the PIL filter that reproduces the model's processor, which is slow to call.

    Return None if the processor changes an image's geometry by more than a bilinear or bicubic resize.
    """
    image_size, mean, std = measure_preprocessing_parameters(model_name)
    test_image = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 450, 3), dtype=np.uint8))
    pixels = np.asarray(load_processor(model_name)(test_image, return_tensors="pt")["pixel_values"][0])
    expected = 255 * (pixels.transpose(1, 2, 0) * std + mean)
    for resampling in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        if np.allclose(np.asarray(test_image.resize((image_size, image_size), resampling)), expected, atol=2.5):
            return resampling
    return None


def measure_preprocessing_parameters(model_name: str) -> Preprocessing:
    """Measure the model's processor on solid-colour images, because its config file may omit its class's defaults.

    Raises:
        InputError: If the processor doesn't output three channels in RGB order.
    """
    with _enter_load_context(model_name):
        solid_images = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
        pixels = np.asarray(load_processor(model_name)(solid_images, return_tensors="pt")["pixel_values"], np.float64)
    if pixels.ndim == 4 and pixels.shape[1] == 3:
        black, white, red = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
        if np.allclose(red, [white[0], *black[1:]], atol=1e-3):
            std = 1 / (white - black)
            return Preprocessing(pixels.shape[2], (-black * std + 0.0).round(6).tolist(), std.round(6).tolist())
    raise InputError(
        f"The model {model_name} doesn't take a plain RGB image. Choose another model, or supply your own embeddings."
    )


@cache
def _load_cached_model(
    model_name: str, tower: str, use_token_merging: bool, has_projection: bool, use_bfloat16: bool
) -> Any:
    torch = import_torch()
    class_name = "CLIPVisionModelWithProjection" if has_projection else "AutoModel"
    with _enter_load_context(model_name):
        # An encoder file is untrusted input, so the model that it names must not be loaded from a pickle.
        model, load_info = _load_pretrained(class_name, model_name, use_safetensors=True, output_loading_info=True)
    if hasattr(model, "text_model") and hasattr(model, "vision_model"):
        delattr(model, "text_model" if tower == "vision" else "vision_model")
    # transformers initializes missing weights randomly. A classifier's checkpoint has no pooler.
    if any(key.startswith("pooler.") for key in load_info["missing_keys"]):
        model.pooler = None
    if missing_keys := sorted(key for key in load_info["missing_keys"] if not re.search(r"^pooler\.|mask_token", key)):
        raise InputError(f"The model {model_name} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}.")
    if use_token_merging:
        from milvus_phh.features.token_merging import merge_tokens

        merge_tokens(model)
    model.to(get_device(), torch.bfloat16 if use_bfloat16 and tower == "vision" else torch.float32).eval()
    # A text tower's token embedding table is not converted, so that it stays memory-mapped.
    for module in model.modules() if use_bfloat16 else ():
        if isinstance(module, torch.nn.Linear):
            module.to(torch.bfloat16)
    return model


def _load_pretrained(class_name: str, model_name: str, is_valid: Callable[[Any], bool] = bool, **options: Any) -> Any:
    """Call `from_pretrained` of a transformers class, trying the local cache first so that later runs work offline."""
    import transformers

    load = partial(getattr(transformers, class_name).from_pretrained, model_name, trust_remote_code=False, **options)
    with suppress(OSError, ValueError):
        if is_valid(result := load(local_files_only=True)):
            return result
    if "use_safetensors" in options and not Path(model_name).is_dir():
        _prepare_download(model_name)
        transformers.logging.enable_progress_bar()
    if not is_valid(result := load()):
        raise OSError(f"it has no files for {class_name}.")
    return result


def _prepare_download(model_name: str) -> None:
    """Log the upcoming download, and fetch any tokenizer files now, because the first search may be offline."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, snapshot_download

    size_text = ""
    with suppress(OSError):  # a sharded checkpoint has no model.safetensors
        size_text = f" ({(get_hf_file_metadata(hf_hub_url(model_name, 'model.safetensors')).size or 0) / 1e6:,.0f} MB)"
    logger.warning(
        "Downloading the model %s%s into %s. Later runs need no network.", model_name, size_text, constants.HF_HUB_CACHE
    )
    with suppress(OSError):  # config.json is included because huggingface_hub warns if no file matches
        snapshot_download(
            model_name, allow_patterns=["config.json", "*token*", "vocab.*", "merges.txt", "*piece*.model"]
        )


@contextmanager
def _translate_load_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model {model_name} can't be loaded: {reason}\nSpecify a Hugging Face Hub name, a directory or sift."
        ) from None


@contextmanager
def _enter_load_context(model_name: str) -> Iterator[None]:
    """Hold the global lock, silence transformers, and convert load errors to InputError."""
    from transformers import logging as transformers_logging

    # Otherwise transformers submits a model without safetensors weights to a public conversion service.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _global_state_lock, _translate_load_errors(model_name):
        verbosity = transformers_logging.get_verbosity()
        had_progress_bar = transformers_logging.is_progress_bar_enabled()
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            transformers_logging.set_verbosity(verbosity)
            if had_progress_bar:
                transformers_logging.enable_progress_bar()
            else:
                transformers_logging.disable_progress_bar()
