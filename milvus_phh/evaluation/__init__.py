"""Comparison of hashers on the user's own records."""

from milvus_phh.evaluation.protocol import Evaluation, Result, evaluate

__all__ = ["Evaluation", "Result", "evaluate"]
