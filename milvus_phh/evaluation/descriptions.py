"""What an evaluation's figures mean, in words, for the terminal and for the report."""

from collections.abc import Iterable

from milvus_phh.evaluation.protocol import TIE_TOLERANCE, Evaluation, Result
from milvus_phh.operations.holdout import BY_BOTH, BY_IMAGE, BY_TAGS
from milvus_phh.search.recall import Comparison

_DESCRIPTIONS_BY_COLUMN = {
    "mean": "The mean of the searches' scores. It decides the winner.",
    BY_TAGS: "The fraction of relevant hits in real searches by tags alone.",
    BY_IMAGE: "The same for searches by a photo or vector alone.",
    BY_BOTH: "The same for searches by a photo and its tags.",
    "P@50": "The fraction of the 50 nearest codes that share a label with the query, without rescoring.",
    "P@100": "The same for the 100 nearest.",
    "P@150": "The same for the 150 nearest.",
    "mAP": "The mean average precision of all the codes in Hamming order.",
    "F1": "How well the best Hamming radius finds the nearest 1.5% of all pairs by Euclidean distance.",
    "AUC": "The probability that such a pair has nearer codes than another pair.",
    "recall@10": "Of the ten nearest float vectors, the fraction that a default search returns.",
    "exact_recall@10": "The same for an exact search.",
    "bytes": "What a search ranks a row by. Lower is better.",
    "float_bytes": "The size of the row's float vector.",
    "train_seconds": "The time to train. Lower is better.",
    "encode_seconds": "The time to encode every record. Lower is better.",
}


def describe_columns(columns: Iterable[str]) -> dict[str, str]:
    return {column: _DESCRIPTIONS_BY_COLUMN[column] for column in ("mean", *columns)}


def describe_outcome(evaluation: Evaluation) -> str:
    best, *others = evaluation.leaders
    if not others:
        return f"Best: {_format_name(best)}."
    names = f"{', '.join(map(_format_name, evaluation.leaders[:-1]))} and {_format_name(others[-1])}"
    return f"A tie: {names} are within {TIE_TOLERANCE:g} of the highest mean, which is too close to call."


def get_result_mark(evaluation: Evaluation, result: Result) -> str:
    leaders = evaluation.leaders
    return "" if all(result is not leader for leader in leaders) else "best" if len(leaders) == 1 else "tie"


def describe_comparison(comparison: Comparison) -> str:
    metric = {"COSINE": "the cosine", "IP": "the source's inner product"}.get(
        comparison.metric, f"the source's {comparison.metric}"
    )
    return f"Measured with {comparison.queries:,} vector-only queries. The true neighbours are the nearest by {metric}."


def _format_name(result: Result) -> str:
    return f"{result.name} with {result.bits} bits"
