"""Feature extraction: converts tags, visual words and embeddings to matrices."""

from milvus_phh.features.featurizer import Featurizer, VisualInput
from milvus_phh.features.vocabulary import Vocabulary

__all__ = ["Featurizer", "VisualInput", "Vocabulary"]
