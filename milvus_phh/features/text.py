"""Text embeddings from the text tower of a transformers model."""

import importlib.util
import logging
from functools import cache, lru_cache

import numpy as np

from milvus_phh.features import models
from milvus_phh.matrices import Array, l2_normalize
from milvus_phh.records.words import split_words

logger = logging.getLogger(__name__)

MAX_TEMPLATED_WORDS = 2
"""An ASCII text of at most this many words is inserted into a prompt template, as the model was trained on captions."""


@cache
def supports_text(model_name: str) -> bool:
    """Return whether the model has a text tower. Log a warning and return False if transformers isn't installed."""
    if importlib.util.find_spec("transformers"):
        return "text_config" in models.load_config(model_name)
    logger.warning('Words are matched only to tags and titles: %s needs the "vision" extra.', model_name)
    return False


@lru_cache(maxsize=1024)  # each page of a search embeds the same text
def embed_text(model_name: str, text: str) -> Array:
    """Return the unit-length embedding of `text`."""
    torch, use_bfloat16 = models.import_torch(), models.has_fast_bfloat16()
    model = models.load_model(model_name, "text", use_bfloat16=use_bfloat16)
    tokenizer = models.load_tokenizer(model_name)
    prompt = f"this is a photo of {text}." if len(split_words(text)) <= MAX_TEMPLATED_WORDS and text.isascii() else text
    tokens = tokenizer(
        prompt.lower(),
        padding="max_length" if model.config.model_type.startswith("siglip") else False,  # as in the model's training
        truncation=True,
        max_length=min(tokenizer.model_max_length, model.config.text_config.max_position_embeddings),
        split_special_tokens=True,
        return_tensors="pt",
    )
    with torch.inference_mode(), torch.autocast(model.device.type, torch.bfloat16, enabled=use_bfloat16):
        vector = model.get_text_features(**tokens.to(model.device)).pooler_output
    return np.asarray(l2_normalize(np.asarray(vector.float().cpu()))[0])
