"""Training: a few passes over the records, each of which sums per-batch statistics or draws a bounded sample."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from milvus_phh import progress
from milvus_phh.encoding.distribution import VectorDistribution, pad_training_sample
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.rescorer import Rescorer
from milvus_phh.encoding.residual import ResidualQuantizer, get_byte_budget
from milvus_phh.encoding.scalar import ScalarQuantizer
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import InputError, raise_phh_errors
from milvus_phh.features import Featurizer, VisualInput, Vocabulary, perceptual_hashing, sift
from milvus_phh.features.embedder import (
    MIN_IMAGE_SIZE,
    Embedder,
    EmbedderClient,
    EmbedderExtractor,
    create_client,
    is_embedder_name,
    require_embedder,
)
from milvus_phh.features.extractor import VectorCache
from milvus_phh.features.vision import DEFAULT_MODEL, VisionModel
from milvus_phh.features.vocabulary import count_terms
from milvus_phh.hashers.base import SAMPLE_ROWS, Hasher
from milvus_phh.hashers.tag_relevance import measure_tag_relevance
from milvus_phh.matrices import Array, Views, get_nonblank_mask, get_nonzero_mask, normalize_view, take_rows
from milvus_phh.pipeline import Dataset, RowErrorLog, create_runner
from milvus_phh.records import Batch, Source, read_records
from milvus_phh.records.batch import COVERAGE_FULL, VECTOR_FIELDS, get_list_lengths
from milvus_phh.records.image_io import ImageError, decode_image
from milvus_phh.threads import limit_blas_threads

MAX_COMPACT_BITS = 512
"""Up to this length, a code and its rerank data share a small byte budget. Longer codes get one byte per dimension."""


@raise_phh_errors
def train(
    records: Source,
    hasher: str = "phh",
    bits: int | None = None,
    *,
    visual: str | None = None,
    embedder: Embedder | None = None,
    seed: int = 0,
    strict: bool = False,
    scheduler: str | None = None,
    max_tags: int | None = None,
    image_size: int | None = None,
    **hasher_options: Any,
) -> Encoder:
    """Train an encoder.

    Args:
        records: The training records, as any source that `read_records` accepts.
        hasher: The name of the hashing method.
        bits: The code length. The default is 1,024 for `phh` on embeddings, and otherwise 256.
        visual: "sift", a vision model's hub name or directory, or "none". By default, the records' `embedding` or
            `bow` is used. If they have neither, their images are embedded with SigLIP 2.
        embedder: Your own model, in place of SigLIP 2.
        seed: The seed of all random choices.
        strict: Whether an invalid row raises an error. Otherwise it is logged and skipped.
        scheduler: The address of a Dask scheduler. By default, training runs in this process.
        max_tags: The size of the vocabulary. The default depends on the hasher.
        image_size: The side of the square that a vision model reads, in pixels.
        **hasher_options: The hasher's own settings.

    Raises:
        InputError: A setting is invalid, or no record has a usable feature.
    """
    training_config = TrainingConfig.from_settings(
        hasher=hasher, bits=bits, visual=visual, seed=seed, max_tags=max_tags, image_size=image_size, **hasher_options
    )
    return train_with_log(records, training_config, create_client(embedder), RowErrorLog(strict), scheduler)


def train_with_log(
    records: Source,
    training_config: TrainingConfig,
    embedder: EmbedderClient | None,
    error_log: RowErrorLog,
    scheduler: str | None,
) -> Encoder:
    training_config.create_hasher()  # validates the settings before any record is read
    with create_runner(scheduler) as runner, open_temporary_cache(runner.run_on_all_workers) as cache:
        dataset = Dataset.read(read_records(records), runner, error_log, for_storage=False)
        visual = choose_visual(dataset, training_config, cache, embedder)
        return fit_encoder(extract_vectors(dataset, visual, cache), training_config, visual)


@contextmanager
def open_temporary_cache(run_on_all_workers: Callable[[Callable[[], None]], None]) -> Iterator[VectorCache]:
    """Yield a vector cache in a temporary directory. Unless an error occurs, clear it on all workers afterwards."""
    with tempfile.TemporaryDirectory(prefix="milvus-phh-") as directory:
        cache = VectorCache(Path(directory, "vectors.sqlite"))
        yield cache
        run_on_all_workers(cache.clear)


def choose_visual(
    dataset: Dataset, training_config: TrainingConfig, cache: VectorCache, embedder: EmbedderClient | None
) -> VisualInput | None:
    """Return the visual input to train on, or None for tags only. For SIFT, this fits the codebook.

    Raises:
        InputError: `dataset` is empty, or lacks the input that `training_config.visual` requires.
    """
    if not len(dataset):
        raise InputError(f"There are no usable records in {dataset.name}.")
    for view in VECTOR_FIELDS:
        if training_config.visual in (None, view) and (dimension_counts := dataset.dimension_counts[view]):
            return VisualInput(view, max(dimension_counts, key=dimension_counts.__getitem__))
    if training_config.visual in VECTOR_FIELDS:
        raise InputError(
            f"--visual {training_config.visual} requires that column, but no record in {dataset.name} has it."
        )
    if training_config.visual == "none" or not (training_config.visual or dataset.image_count):
        return None
    if not dataset.image_count:
        raise InputError(
            f"--visual {training_config.visual} requires images, but no record in {dataset.name} has a `file`"
            " or `image`."
        )
    if embedder or is_embedder_name(training_config.visual):
        if not is_embedder_name(name := training_config.visual or (embedder.name if embedder else "")):
            raise InputError(f"There is both an embedder and visual = {name!r}. Remove one of them.")
        client = require_embedder(embedder, name)
        return VisualInput.from_extractor(EmbedderExtractor.from_client(client, _decode_first_image(dataset)))
    if training_config.visual != "sift":
        return VisualInput.from_extractor(
            VisionModel.from_name(training_config.visual or DEFAULT_MODEL, training_config.image_size)
        )
    sampler = _Sampler(sift.CODEBOOK_IMAGE_COUNT, dataset.image_count)
    candidate_batches = list(
        dataset.map("Sampling", lambda batch: sampler.filter_candidates(batch.filter_rows(batch.get_image_mask())))
    )
    images = [image for image in sampler.select_sample(candidate_batches).get_images() if image]
    with progress.track_progress("Learning visual words", len(images)):
        return VisualInput.from_extractor(sift.Sift.fit(images, training_config.create_hasher().seed, cache))


def _decode_first_image(dataset: Dataset) -> Image.Image:
    for images in dataset.map("Sampling", Batch.get_images):
        for image in filter(None, images):
            with suppress(ImageError):
                return decode_image(image, MIN_IMAGE_SIZE)
    raise InputError(f"No image in {dataset.name} can be read.")


def extract_vectors(dataset: Dataset, visual: VisualInput | None, cache: VectorCache) -> Dataset:
    """Return `dataset` with the vectors of its images, so that no later pass has to decode an image."""
    if visual is None or visual.extractor is None:
        return dataset
    return dataset.map_and_cache("Reading photos", partial(visual.prepare, cache=cache))


@limit_blas_threads()  # otherwise the encoder would depend on the number of cores
def fit_encoder(
    dataset: Dataset, training_config: TrainingConfig, visual: VisualInput | None, default_bits: int | None = None
) -> Encoder:
    """Fit the vocabulary, the hasher and the rescorer to `dataset`, and return them as an encoder.

    If `training_config` has no `bits`, the code length is `default_bits`, or else the hasher's default for `visual`.
    """
    hasher, sampler = (
        training_config.create_hasher(visual.view if visual else None, default_bits),
        _Sampler(SAMPLE_ROWS, len(dataset)),
    )
    max_tags = training_config.max_tags or hasher.max_tags
    term_counts, candidate_batches, row_count, usable_count = Counter[str](), [], 0, 0
    for batch_term_counts, candidates, (batch_row_count, batch_usable_count) in dataset.map(
        "Counting tags", partial(_scan_batch, visual, sampler)
    ):
        term_counts.update(batch_term_counts)
        candidate_batches.append(candidates)
        row_count, usable_count = row_count + batch_row_count, usable_count + batch_usable_count
    if not usable_count:
        raise InputError(f"No training data: no record in {dataset.name} has tags, an image or a vector.")
    if sum(map(len, candidate_batches)) < min(usable_count, SAMPLE_ROWS):
        # Too many rows are empty for the sampling rate to fill the sample, so repeat with a higher rate.
        sampler = _Sampler(SAMPLE_ROWS, usable_count)
        candidate_batches = [
            candidates for _, candidates, _ in dataset.map("Sampling", partial(_scan_batch, visual, sampler))
        ]

    featurizer = Featurizer(Vocabulary.from_counts(term_counts, max_tags), visual)
    sample = sampler.select_sample(candidate_batches)
    views = featurizer.build_views(sample)
    corpus = _DatasetCorpus(dataset, featurizer, _shuffle_nonblank_rows(views, hasher.seed), usable_count)
    with progress.track_progress("Training"):
        hasher.fit(corpus)
    covered_count = round(usable_count * float(np.mean(featurizer.compute_coverage(sample, views) == COVERAGE_FULL)))
    header_fields = {
        "hasher": training_config.hasher or "phh",
        "max_tags": max_tags,
        "trained_rows": row_count,
        "unfamiliar_rows": row_count - covered_count,
        "tagged_share": round(float(get_nonzero_mask(views["tags"]).mean()), 4) if "tags" in views else 0,
        "tag_relevance": measure_tag_relevance(corpus.sample),
        "has_default_bits": "bits" not in training_config.settings,
    }
    return Encoder.assemble(hasher, featurizer, _fit_rescorer(hasher, featurizer, corpus.sample), **header_fields)


def _fit_rescorer(hasher: Hasher, featurizer: Featurizer, sample: Views) -> Rescorer | None:
    if not (visual := featurizer.visual):
        return None
    view, rng = visual.view, np.random.default_rng(hasher.seed)

    def compute_codes(views: Views) -> Array:
        return np.packbits(hasher.project(views) > 0, axis=1)

    def encode_without_tags(vectors: Array) -> Array:
        return compute_codes(featurizer.build_visual_views(view, vectors**2 if view == "bow" else vectors))

    visual_sample = take_rows(sample, get_nonzero_mask(sample[view]))
    vectors, codes = pad_training_sample(
        normalize_view(view, visual_sample[view]), compute_codes(visual_sample), encode_without_tags, rng
    )
    distribution = VectorDistribution.fit(vectors, codes, rng)
    if hasher.bits > MAX_COMPACT_BITS:
        return ScalarQuantizer.fit(vectors, distribution)
    used_byte_count = codes.shape[1] + (perceptual_hashing.BITS // 8 if visual.extractor else 0)
    return ResidualQuantizer.fit(vectors, codes, distribution, get_byte_budget(visual.width, used_byte_count))


class _Sampler:
    """Selects the rows with the lowest id hashes, so that the sample is independent of order, batching and host."""

    def __init__(self, sample_size: int, population_size: int) -> None:
        self.sample_size, self.sampling_rate = sample_size, 1.1 * sample_size / max(population_size, 1)

    def filter_candidates(self, batch: Batch) -> Batch:
        """Return the rows whose id hash, scaled to [0, 1), is below `sampling_rate`, with it in the column `hash`."""
        hashes = batch.hash_ids().view(">u8")[::2] / 2.0**64
        return batch.with_columns(hash=pa.array(hashes)).filter_rows(hashes < self.sampling_rate)

    def select_sample(self, candidate_batches: list[Batch]) -> Batch:
        """Return the `sample_size` rows of lowest hash among the results of `filter_candidates`."""
        table = pa.concat_batches([candidates.table for candidates in candidate_batches])
        return Batch(table.take(np.argsort(table["hash"])[: self.sample_size]), "sample")


def _scan_batch(
    visual: VisualInput | None, sampler: _Sampler, batch: Batch
) -> tuple[Counter[str], Batch, tuple[int, int]]:
    """Return the term counts of `batch`, its candidates for the sample, and its total and usable row counts."""
    batch = visual.prepare(batch) if visual else batch
    usable_mask = (get_list_lengths(batch["terms"]) > 0) | (batch.get_valid_mask(visual.view) if visual else False)
    return (
        count_terms(batch),
        sampler.filter_candidates(batch.filter_rows(usable_mask)),
        (len(batch), int(usable_mask.sum())),
    )


def _shuffle_nonblank_rows(views: Views, seed: int) -> Views:
    """Return the nonblank rows in a random order that depends only on their content and on `seed`."""
    rng, nonblank_indices = np.random.default_rng(seed), np.flatnonzero(get_nonblank_mask(views))
    if not len(nonblank_indices):
        raise InputError("No training data: every vector is zero, and no record has tags.")
    sort_keys = sum(matrix @ rng.standard_normal(matrix.shape[1]) for matrix in views.values())
    return take_rows(
        views, rng.permutation(nonblank_indices[np.argsort(np.asarray(sort_keys)[nonblank_indices], kind="stable")])
    )


class _DatasetCorpus:
    """A `Corpus` that streams a dataset, unless the sample already contains every usable row."""

    def __init__(self, dataset: Dataset, featurizer: Featurizer, sample: Views, row_count: int) -> None:
        self._dataset, self._featurizer, self.sample, self.row_count = dataset, featurizer, sample, row_count

    def map[T](self, statistic: Callable[[Views], T]) -> Iterator[T]:
        if self.row_count <= SAMPLE_ROWS:
            return iter([statistic(self.sample)])
        featurizer = self._featurizer
        return self._dataset.map("Training", lambda batch: statistic(featurizer.build_views(featurizer.prepare(batch))))
