"""Detection of query types that a swap would make worse, by evaluating both encoders on a sample of the records."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from milvus_phh import progress
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import StoreError
from milvus_phh.operations.holdout import HoldoutEvaluation, remove_visual_vectors
from milvus_phh.pipeline import Dataset
from milvus_phh.records import Batch
from milvus_phh.store import Generation

MIN_SAMPLE_ROWS, TARGET_SAMPLE_ROWS = 500, 8000
MAX_RELATIVE_DROP = 0.15
"""The fraction of its score that a query type may lose, in addition to an absolute margin of 0.02."""


def find_regressions(new_encoder: Encoder, old: Generation, dataset: Dataset) -> list[str]:
    """Return a description of each query type that scores much worse with `new_encoder` than with `old`'s encoder.

    `dataset` must contain the vectors that `new_encoder` reads. The result is empty if no comparison is possible:
    there are too few rows, the old encoder's vectors aren't stored, or Milvus Lite is unavailable.
    """
    if len(dataset) < MIN_SAMPLE_ROWS:
        return []
    sample_fraction = TARGET_SAMPLE_ROWS / len(dataset)
    # The training sample is selected by the first half of each id hash. The second half is independent of it.
    batches = list(
        dataset.map(
            "Sampling", lambda rows: rows.filter_rows(rows.hash_ids().view(">u8")[1::2] < sample_fraction * 2.0**64)
        )
    )
    table = pa.concat_batches([batch.table for batch in batches])
    rows = replace(batches[0], table=table.take(np.argsort(Batch(table, "").hash_ids())))
    with suppress(StoreError), progress.track_progress("Comparing searches"):  # the evaluation needs Milvus Lite
        if len(rows) >= MIN_SAMPLE_ROWS and (old_rows := _prepare_rows_for_old_encoder(old, new_encoder, rows)):
            old_scores, new_scores = _score_query_types(old.encoder, old_rows), _score_query_types(new_encoder, rows)
            return [
                f"{new_scores.get(query_type, 0):.0%} would be relevant {query_type}, down from {old_score:.0%}"
                for query_type, old_score in old_scores.items()
                if new_scores.get(query_type, 0) < (1 - MAX_RELATIVE_DROP) * old_score - 0.02
            ]
    return []


def _prepare_rows_for_old_encoder(old: Generation, new_encoder: Encoder, rows: Batch) -> Batch | None:
    """Return `rows` with the visual vectors that `old`'s encoder reads, or None if those aren't available."""
    visual = old.encoder.featurizer.visual
    if visual is None:
        return remove_visual_vectors(rows)
    if visual.is_equivalent(new_encoder.featurizer.visual):
        return rows
    if not old.spec.store_features:
        return None
    stored = old.fetch_rows(rows["id"].to_pylist(), ["id", "version"])
    return visual.with_vectors(rows, old.fetch_vectors(visual.kind, stored, stored.get_valid_mask("id")))


def _score_query_types(encoder: Encoder, rows: Batch) -> dict[str, float]:
    """Return the score of each query type, with the first tenth of `rows` held out as queries."""
    holdout = HoldoutEvaluation.from_tags(rows.slice(0, len(rows) // 10), rows.slice(len(rows) // 10, len(rows)))
    with holdout.open_collection(encoder) as live:
        return {query_type: results.score for query_type, results in holdout.run_queries(live).items()}
