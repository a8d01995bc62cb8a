"""Changing a collection's encoder while it is in use: train one, and build its codes beside the old ones."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from milvus_phh import progress
from milvus_phh.config import Config, MilvusConfig
from milvus_phh.encoding import trainer
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import InputError, StoreError
from milvus_phh.features import VisualInput
from milvus_phh.features.sift import CODEBOOK_IMAGE_COUNT, Sift
from milvus_phh.operations.embedding_model import resolve_embedding_model
from milvus_phh.operations.reencoding import Reencoder, require_image_files_exist
from milvus_phh.operations.regression_check import find_regressions
from milvus_phh.operations.vector_resolution import load_stored_records
from milvus_phh.pipeline import Dataset, RowErrorLog, Runner
from milvus_phh.records import Records, RowError
from milvus_phh.records.batch import VECTOR_FIELDS
from milvus_phh.store import Rebuild, Store, start_rebuild

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SwapResult:
    """The result of a swap or a rollback.

    Attributes:
        before: The fingerprint of the encoder that was live.
        after: That of the one that now is.
        switched: False if the settings gave the collection as it already was.
        rejects: The invalid rows among any records that were given.
    """

    before: str
    after: str
    switched: bool
    rejects: list[RowError]


def swap_encoder(
    store: Store,
    records: Records | None,
    overrides: TrainingConfig,
    config: Config,
    runner: Runner,
    error_log: RowErrorLog,
    confirm: Callable[[], bool],
) -> SwapResult:
    """Train with the live encoder's settings and `overrides`, and switch. `confirm` is asked if searches get worse."""
    store.backend.require_features(index_type=config.milvus.index, has_remote_writers=runner.is_remote)
    header = store.run_on_live_generation(lambda live: live.encoder.header)
    if store.embedder and overrides.visual is None and header.visual and header.visual.extractor:
        overrides = replace(overrides, visual=store.embedder.name)
    overrides.merge_with(
        TrainingConfig.from_explicit_settings(header)
    ).create_hasher()  # rejects invalid settings early
    resolve_embedding_model(store, config)
    with start_rebuild(store) as rebuild:
        header = rebuild.live.encoder.header
        training_config = overrides.merge_with(TrainingConfig.from_explicit_settings(header))
        dataset, reencoder = _load_training_set(store, rebuild, records, training_config, runner, error_log)
        encoder = trainer.fit_encoder(dataset, training_config, reencoder.visual)
        if training_config.describe_differences(header) and (
            regressions := find_regressions(encoder, rebuild.live, dataset)
        ):
            logger.warning("This swap makes searches much worse. Of their hits, %s.", "; ".join(regressions))
            if not confirm():
                raise InputError("Nothing was switched.")
        result = _build_and_switch(rebuild, dataset, reencoder, encoder, config.milvus)
    if config.features.embedding_model == "":
        store.clear_embedding_model()
    runner.run_on_all_workers(store.cache.clear)
    return result


def retrain_encoder(store: Store, runner: Runner, visual: VisualInput | None = None) -> SwapResult:
    """Retrain automatically, with the same settings. An encoder of tags alone also gets the input `visual`."""
    with start_rebuild(store, is_automatic=True) as rebuild:
        live, header = rebuild.live, rebuild.live.encoder.header
        visual, dataset = live.encoder.featurizer.visual or visual, load_stored_records(live, runner, RowErrorLog())
        has_small_codebook_sample = (
            header.trained_rows < CODEBOOK_IMAGE_COUNT and not store.get_state().training.has_bootstrap_encoder
        )
        if (
            has_small_codebook_sample
            and visual
            and isinstance(visual.extractor, Sift)
            and live.has_stored_vectors(visual)
        ):
            with suppress(InputError):  # without the images, the codebook stays
                require_image_files_exist(dataset, live, rebuild.started_at)
                visual = trainer.choose_visual(dataset, TrainingConfig.from_header(header), store.cache, None)
        reencoder = Reencoder(live, visual, store.cache, rebuild.started_at)
        dataset = dataset.map_and_cache("Reading vectors", reencoder.attach_stored_vectors)
        bits = live.encoder.bits if live.encoder.featurizer.visual else None  # only a swap changes the row size
        encoder = trainer.fit_encoder(dataset, TrainingConfig.from_explicit_settings(header), visual, bits)
        return _build_and_switch(rebuild, dataset, reencoder, encoder, MilvusConfig())


def rollback_swap(store: Store) -> SwapResult:
    """Bring the previous generation up to date, and make it live."""
    if store.get_state("strong").previous is None:
        raise StoreError(f"The {store} has never been swapped, so there is nothing to go back to.")
    with start_rebuild(store) as rebuild, progress.track_progress("Catching up"):
        live, target = rebuild.live, rebuild.previous
        assert target
        reencoder = Reencoder(live, target.encoder.featurizer.visual, store.cache, rebuild.started_at)
        result = SwapResult(live.encoder.fingerprint, target.encoder.fingerprint, True, [])
        rebuild.switch_to(target, partial(reencoder.reencode_changed_rows, target))
    store.cache.clear()
    return result


def _build_and_switch(
    rebuild: Rebuild, dataset: Dataset, reencoder: Reencoder, encoder: Encoder, settings: MilvusConfig
) -> SwapResult:
    live, storage = rebuild.live, rebuild.live.spec.storage.with_settings(settings)
    if is_switched := rebuild.needs_new_generation(encoder, storage, len(dataset)):
        target = rebuild.create_generation(encoder, storage, len(dataset))
        row_count = sum(dataset.map("Building codes", partial(reencoder.copy_rows, target)))
        with progress.track_progress("Catching up"):
            rebuild.switch_to(target, partial(reencoder.reencode_changed_rows, target), row_count)
    return SwapResult(live.encoder.fingerprint, encoder.fingerprint, is_switched, dataset.error_log.rejects)


def _load_training_set(
    store: Store,
    rebuild: Rebuild,
    records: Records | None,
    training_config: TrainingConfig,
    runner: Runner,
    error_log: RowErrorLog,
) -> tuple[Dataset, Reencoder]:
    """Return the stored records with the vectors that the new encoder is to read. `records` may supply those."""
    live, requested = rebuild.live, training_config.visual
    visual, user_input = live.encoder.featurizer.visual, live.get_user_vector_input()
    reads_user_vectors = user_input is not None and user_input.view == requested
    if records:
        dataset = Dataset.read(records, runner, error_log, for_storage=True)
    elif requested in VECTOR_FIELDS and not (reads_user_vectors and live.spec.store_features):
        raise InputError(f"The {store} doesn't store those vectors. Give `swap` the records that it was built from.")
    else:
        dataset = load_stored_records(live, runner, error_log)

    current = TrainingConfig.from_header(live.encoder.header)
    has_same_input = (requested, training_config.image_size) == (current.visual, current.image_size)
    if requested not in ("none", *VECTOR_FIELDS) and not (records or (has_same_input and live.spec.store_features)):
        require_image_files_exist(dataset, live, rebuild.started_at)
    if reads_user_vectors:
        visual = user_input
    elif not has_same_input:
        visual = trainer.choose_visual(dataset, training_config, store.cache, store.embedder)
    reencoder = Reencoder(live, visual, store.cache, rebuild.started_at)
    attach_vectors = reencoder.attach_given_vectors if records else reencoder.attach_stored_vectors
    return dataset.map_and_cache("Reading vectors", attach_vectors), reencoder
