"""Giving records the vectors that an encoder reads, and then their codes, without repeating work."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from milvus_phh.features import VisualInput
from milvus_phh.features.extractor import VectorCache
from milvus_phh.pipeline import Dataset, RowErrorLog, Runner
from milvus_phh.records import Batch
from milvus_phh.records.batch import RowErrors
from milvus_phh.store import NO_DIGEST, Generation

CODE_COLUMNS = ("code", "payload", "known")
VECTOR_VALUES_PER_PAGE, MIN_PAGE_DIMENSION = 2**22, 512


def load_stored_records(live: Generation, runner: Runner, error_log: RowErrorLog) -> Dataset:
    """Read all records, in batches that stay small once their vectors are added."""
    dimension = max([MIN_PAGE_DIMENSION, *(spec.width for spec in live.spec.vectors.values())])
    return Dataset.load(
        str(live), live.iter_page_tasks(page_size=VECTOR_VALUES_PER_PAGE // dimension), runner, error_log
    )


def encode_records(live: Generation, rows: Batch, stored: Batch, cache: VectorCache) -> tuple[Batch, RowErrors]:
    """Return `rows`, which are new versions of `stored`, ready for `put_records`; and those that lack a vector."""
    visual = live.encoder.featurizer.visual
    reusable_mask = get_reusable_code_mask(rows, stored, visual)
    rows, errors = resolve_vectors(rows, visual, [live], cache, ~reusable_mask)
    rows = assign_codes(live, rows, reusable_mask)
    return rows.with_columns(**{f"{visual.kind}_vector": rows[visual.view]} if visual else {}), errors


def resolve_vectors(
    rows: Batch,
    visual: VisualInput | None,
    source_generations: Sequence[Generation],
    cache: VectorCache,
    required_mask: NDArray[np.bool_],
) -> tuple[Batch, RowErrors]:
    """Give each required row the vector that it has; else a stored one; else one that is computed from its image.

    Returns:
        The rows, whose column `fetched` marks the stored vectors; and the errors of those that get none.
    """
    if visual is None:
        return rows, {}
    vectors = rows[visual.view] if rows.extractor == visual.origin else pa.nulls(len(rows), rows[visual.view].type)
    fetched_mask, errors = np.zeros(len(rows), bool), RowErrors()

    def get_missing_mask() -> NDArray[np.bool_]:
        return np.asarray(
            required_mask & np.asarray(vectors.is_null()) & np.not_equal(rows[f"{visual.kind}_digest"], NO_DIGEST)
        )

    for generation in source_generations:
        if generation.has_stored_vectors(visual) and get_missing_mask().any():
            stored_vectors = generation.fetch_vectors(visual.kind, rows, get_missing_mask())
            vectors, fetched_mask = (
                pc.coalesce(vectors, stored_vectors),
                fetched_mask | np.asarray(stored_vectors.is_valid()),
            )
    missing_mask = get_missing_mask()
    if visual.extractor and missing_mask.any():
        images = [
            image if is_missing else None for image, is_missing in zip(rows.get_images(), missing_mask, strict=True)
        ]
        extracted_vectors, perceptual_hashes, errors = visual.extract(images, cache)
        vectors = pc.coalesce(vectors, extracted_vectors)
        rows = rows.with_columns(outline=pa.array(np.where(missing_mask, perceptual_hashes, rows["outline"])))
    elif not visual.extractor:
        reason = "is needed again, as the collection doesn't store it; ingest the record with it"
        errors = dict.fromkeys(np.flatnonzero(missing_mask).tolist(), (visual.view, reason))
    return visual.with_vectors(rows, vectors).with_columns(fetched=pa.array(fetched_mask)), errors


def get_reusable_code_mask(rows: Batch, previous: Batch, visual: VisualInput | None) -> NDArray[np.bool_]:
    """Mark the rows in which nothing that the encoder reads differs from their `previous` version."""
    input_columns = ["tags", "title", *([f"{visual.kind}_digest"] if visual else [])]
    return previous.get_valid_mask("id") & rows.compare_rows(previous, *input_columns)


def assign_codes(generation: Generation, rows: Batch, reusable_mask: NDArray[np.bool_]) -> Batch:
    """Add CODE_COLUMNS to `rows`. Those in `reusable_mask` get the values that `generation` has stored."""
    rows = generation.encoder.encode_batch(rows)
    if not reusable_mask.any():
        return rows
    previous = generation.fetch_rows(rows.set_null("id", ~reusable_mask)["id"].to_pylist(), CODE_COLUMNS)
    return rows.replace_values(previous, previous.get_valid_mask("code"), *CODE_COLUMNS)
