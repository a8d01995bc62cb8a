"""Adding and updating records from a source, and creating the collection if there is none."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from milvus_phh.config import Config, MilvusConfig
from milvus_phh.encoding import trainer
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import InputError
from milvus_phh.features.embedder import require_embedder
from milvus_phh.library.directory_sync import DirectorySync
from milvus_phh.operations.edits import transfer_edits
from milvus_phh.operations.embedding_model import resolve_embedding_model
from milvus_phh.operations.merging import get_source_name
from milvus_phh.operations.ownership import assign_owner
from milvus_phh.operations.provenance import get_contribution_mask
from milvus_phh.operations.restore import Export
from milvus_phh.operations.retraining import RetrainScheduler, save_retrain_setting
from milvus_phh.operations.source_policy import SourcePolicy
from milvus_phh.operations.upsert import upsert_batch
from milvus_phh.pipeline import Dataset, RowErrorLog, Runner
from milvus_phh.records import Batch, Reader, Records, RowError
from milvus_phh.records.batch import hash_ids
from milvus_phh.store import Generation, RecordFilter, Storage, Store, TrainingState, delete_records

logger = logging.getLogger(__name__)

BOOTSTRAP_IMAGE_COUNT = 128
"""A long first ingest starts with an encoder from this many images, so that each is searchable once it is read."""


@dataclass(frozen=True)
class Summary:
    """The result of an ingest.

    Attributes:
        stored: The number of records that were added or changed.
        unchanged: The number that were already as given.
        blank: Of those stored, the number in which the encoder knows nothing. Only their tags and titles find them.
        removed: The number that were pruned.
        rejects: The invalid rows.
        repeats: The rows that a later row with the same id superseded.
        untagged: Of those stored, the number without tags.
        unreachable: The ids that `prune` kept, since their images may only be on a drive that is unplugged.
    """

    stored: int
    unchanged: int
    blank: int
    removed: int
    rejects: list[RowError]
    repeats: list[RowError]
    untagged: int
    unreachable: list[str]


@dataclass(frozen=True)
class Ingest:
    store: Store
    scheduler: RetrainScheduler
    records: Records
    training_config: TrainingConfig
    config: Config
    runner: Runner
    error_log: RowErrorLog

    def run(self, prune: bool) -> Summary:
        store, records = self.store, self.records
        store.backend.require_features(has_remote_writers=self.runner.is_remote)
        if prune and not (records.image_directory or isinstance(records.source, Reader)):
            raise InputError(
                "--prune removes what has gone from its source, so it needs a folder of photos or a collection."
            )
        if export := Export.from_records(records):
            if not store.exists():
                export.create_collection(store, self.config.milvus)
            self._validate_collection(self.training_config, None)
            return self._summarize(self._write_visibly(partial(export.restore_records, store, self.error_log)), 0, [])
        directory_sync = DirectorySync(store, records.image_directory) if records.image_directory else None
        dataset = self._prepare_dataset(directory_sync)
        counts = self._write_visibly(partial(self._write_dataset, dataset))
        if directory_sync:
            return self._summarize(counts, *directory_sync.prune_records(partial(transfer_edits, store), prune=prune))
        return self._summarize(counts, self._prune_records(dataset) if prune else 0, [])

    def _prepare_dataset(self, directory_sync: DirectorySync | None) -> Dataset:
        """Read and validate the records, and create or extend the collection for them."""
        store, training_config = self.store, self.training_config
        if existed := store.exists():
            live = self._validate_collection(
                TrainingConfig() if store.get_state().accepts_visual_input else training_config, directory_sync
            )
            dataset = self._read_dataset(partial(_screen_batch, live))
        else:
            dataset = self._read_dataset_and_create_collection()
        if (
            len(dataset)
            and store.get_state().accepts_visual_input
            and (visual := trainer.choose_visual(dataset, training_config, store.cache, store.embedder))
        ):
            if self.error_log.strict:  # a refused ingest must not decide the collection's visual input
                self._check_dataset(trainer.extract_vectors(dataset, visual, store.cache))
            self.scheduler.add_visual_input(visual)
        # Another process may have created the collection first.
        live = self._validate_collection(training_config, None if existed else directory_sync)
        _warn_of_ignored_input(dataset, live.encoder)
        has_model = self.config.get_embedding_model() or store.embedder
        if dataset.dimension_counts["embedding"] and has_model and live.get_user_vector_input():
            resolve_embedding_model(store, self.config, declare=True)
        return dataset

    def _read_dataset(self, screen: Callable[[Batch], Batch]) -> Dataset:
        return Dataset.read(self.records, self.runner, self.error_log, for_storage=True, screen=screen)

    def _read_dataset_and_create_collection(self) -> Dataset:
        store, training_config = self.store, self.training_config
        training_config.create_hasher()  # invalid settings are rejected before any work
        store.backend.require_features(index_type=self.config.milvus.index)
        dataset = self._read_dataset(partial(assign_owner, store.scope))
        visual = trainer.choose_visual(dataset, training_config, store.cache, store.embedder)
        can_bootstrap = dataset.image_count > 2 * BOOTSTRAP_IMAGE_COUNT and not (
            self.runner.is_remote or self.error_log.strict
        )
        if visual and visual.extractor and can_bootstrap:
            sample = trainer.extract_vectors(dataset.take_first_images(BOOTSTRAP_IMAGE_COUNT), visual, store.cache)
            with suppress(InputError):  # none of those images may be readable
                encoder = trainer.fit_encoder(sample, training_config, visual)
                _create_collection(store, encoder, self.config, 0, TrainingState(has_bootstrap_encoder=True))
                return dataset
        extracted = trainer.extract_vectors(dataset, visual, store.cache)
        encoder = trainer.fit_encoder(extracted, training_config, visual)
        training = TrainingState(is_visual_input_pending=not (visual or training_config.visual))
        _create_collection(store, encoder, self.config, len(dataset), training)
        return extracted if _get_live_fingerprint(store) == encoder.fingerprint else dataset

    def _validate_collection(self, training_config: TrainingConfig, directory_sync: DirectorySync | None) -> Generation:
        """Return the live generation, or raise InputError if it conflicts with this ingest."""

        def validate(live: Generation) -> Generation:
            if not self.config.follows_swaps:
                _require_same_settings(training_config, self.config.milvus, live)
                visual = live.encoder.featurizer.visual
                if self.store.embedder and visual and visual.extractor:
                    require_embedder(self.store.embedder, visual.extractor.name)
            if directory_sync:
                directory_sync.reject_nested_directory(live)
            return live

        resolve_embedding_model(self.store, self.config)
        return self.store.run_on_live_generation(validate)

    def _write_visibly(self, write: Callable[[], Counter[str]]) -> Counter[str]:
        """Call `write`, and wait until searches see what it has written, even if it fails."""
        save_retrain_setting(self.store, self.config)
        counts = Counter[str]()
        try:
            return (counts := write())
        finally:
            self.store.wait_until_visible(counts["stored"])

    def _create_policy(self, was_empty: bool) -> SourcePolicy:
        return SourcePolicy(self.store, get_source_name(self.records), self.records.image_directory, was_empty)

    def _check_dataset(self, dataset: Dataset, was_empty: bool = False) -> None:
        """Report the rows that an upsert would reject, without writing any."""
        list(dataset.map("Checking", partial(upsert_batch, self._create_policy(was_empty), is_dry_run=True)))

    def _write_dataset(self, dataset: Dataset) -> Counter[str]:
        store, is_long = self.store, dataset.image_count > BOOTSTRAP_IMAGE_COUNT
        count_rows = partial(store.run_on_live_generation, Generation.estimate_row_count)
        was_empty = len(dataset) > BOOTSTRAP_IMAGE_COUNT and not count_rows()
        policy = self._create_policy(was_empty)
        if self.error_log.strict and len(dataset) > 1:  # then an invalid row must prevent every write
            self._check_dataset(dataset, was_empty)
        with self.scheduler.retrain_in_background() if is_long else nullcontext():
            counts = sum(dataset.map("Storing", partial(upsert_batch, policy)), Counter[str]())
        if store.get_state().training.has_bootstrap_encoder and (is_long or count_rows() <= 2 * len(dataset)):
            store.wait_until_visible()
            self.scheduler.replace_bootstrap_encoder()
        if dataset.image_count and not store.get_state().training.has_bootstrap_encoder:
            self.runner.run_on_all_workers(store.cache.clear)
        return counts

    def _prune_records(self, dataset: Dataset) -> int:
        """Delete the records that the source once gave and now lacks. One that it gives with an error stays."""
        rejected_ids, deleted_count = [error.id for error in self.error_log.rejects if error.id], 0
        id_hashes = np.sort(
            np.concatenate([hash_ids(rejected_ids), *dataset.map("Looking for deleted rows", Batch.hash_ids)])
        )
        if not len(id_hashes):
            raise InputError(f"The {dataset.name} is empty, so nothing was pruned. `drop` deletes everything.")
        for page in self.store.scan(RecordFilter(), ["version", "sources"]):
            present_mask = (
                id_hashes.take(id_hashes.searchsorted(page_hashes := page.hash_ids()), mode="clip") == page_hashes
            )
            page = page.filter_rows(
                ~present_mask & get_contribution_mask(page["sources"], get_source_name(self.records))
            )
            deleted_count += delete_records(self.store, page["id"].to_pylist(), page["version"].to_pylist())
        return deleted_count

    def _summarize(self, counts: Counter[str], removed_count: int, unreachable_ids: list[str]) -> Summary:
        return Summary(
            **{name: counts[name] for name in ("stored", "unchanged", "blank", "untagged")},
            removed=removed_count,
            rejects=self.error_log.rejects,
            repeats=self.error_log.repeats,
            unreachable=unreachable_ids,
        )


def require_encoder(store: Store, encoder: Encoder, config: Config) -> None:
    """Create the collection with `encoder` if it doesn't exist. Raise InputError if it has another encoder."""
    if not store.exists():
        _create_collection(store, encoder, config, 0, TrainingState())
    if encoder.fingerprint != (live_fingerprint := _get_live_fingerprint(store)):
        raise InputError(
            f"The {store} holds codes of the encoder {live_fingerprint}, not of {encoder.fingerprint}.\n"
            "Leave the encoder out to use the collection's own, or change it with `swap`."
        )


def _get_live_fingerprint(store: Store) -> str:
    return store.run_on_live_generation(lambda live: live.encoder.fingerprint)


def _screen_batch(live: Generation, batch: Batch) -> Batch:
    return live.reject_wrong_dimensions(assign_owner(live.scope, batch))


def _create_collection(store: Store, encoder: Encoder, config: Config, row_count: int, training: TrainingState) -> None:
    visual = encoder.featurizer.visual
    store.create(
        encoder,
        Storage().with_settings(config.milvus),
        row_count=row_count,
        training=training.with_pinned(config.milvus.retrain is False),
        embedding_model=config.get_embedding_model() if visual and visual.field == "embedding" else None,
    )


def _require_same_settings(training_config: TrainingConfig, settings: MilvusConfig, live: Generation) -> None:
    differences = training_config.describe_differences(live.encoder.header)
    for name, stored_value in (dict(live.spec.storage) | {"index": live.spec.hamming_index.index_type}).items():
        if getattr(settings, name) not in (None, stored_value):
            differences.append(f"{name} is {stored_value}, not {getattr(settings, name)}")
    if differences:
        raise InputError(
            f"The {live} differs from your settings: its {', its '.join(differences)}.\n"
            "Drop those settings to add to it as it is, or run `milvus-phh swap` to change the collection."
        )


def _warn_of_ignored_input(dataset: Dataset, encoder: Encoder) -> None:
    has_field = {
        name: bool(count) for name, count in ({"file": dataset.image_count} | dataset.dimension_counts).items()
    }
    if encoder.featurizer.get_ignored_mask(has_field):
        fields, inputs = (
            " and ".join(f"`{name}`" for name in has_field if has_field[name]),
            encoder.featurizer.input_description,
        )
        logger.warning("The collection reads only %s, so %s in %s won't affect search.", inputs, fields, dataset.name)
