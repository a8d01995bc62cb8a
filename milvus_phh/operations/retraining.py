"""A collection that trained its own encoder trains it again as it grows or drifts, on a background thread."""

import logging
import threading
import time
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from functools import partial

from milvus_phh.config import Config
from milvus_phh.errors import PHHError
from milvus_phh.features import VisualInput
from milvus_phh.matrices import get_nonzero_mask
from milvus_phh.operations.swap import retrain_encoder
from milvus_phh.pipeline import LocalRunner
from milvus_phh.store import Generation, RebuildConflictError, Store, TrainingState
from milvus_phh.threads import run_periodically

logger = logging.getLogger(__name__)

GROWTH_FACTOR, MIN_NEW_ROWS = 2, 16  # with doubling, all the training costs at most twice the last
TAG_DRIFT_FRACTION, MIN_TAG_DRIFT_ROWS = 0.15, 50
"""By how much the rows with mostly unknown tags may increase: as a fraction of all rows, and as a count."""
DRIFT_SAMPLE_ROWS, MIN_DRIFT_SAMPLE_ROWS = 1024, 200
MIN_UNCHECKED_FRACTION = 0.01
VECTOR_DRIFT = "The stored vectors differ from those that the encoder learned from, which lowers recall."
POLL_SECONDS, FAILURE_BACKOFF_SECONDS = 10, 600
MAX_SHORT_RETRAINING_ROWS = 20_000


def get_retrain_reason(live: Generation) -> str | None:
    """Return why the growth or the tags of the collection call for a retraining, if they do."""
    header, row_count = live.encoder.header, live.estimate_row_count()
    if row_count >= max(GROWTH_FACTOR * header.trained_rows, header.trained_rows + MIN_NEW_ROWS):
        return f"The encoder learned from {header.trained_rows:,} rows, and there are now {row_count:,}."
    unfamiliar_count, training_fraction = live.count_unfamiliar_rows(), header.unfamiliar_rows / header.trained_rows
    if unfamiliar_count - row_count * training_fraction > max(TAG_DRIFT_FRACTION * row_count, MIN_TAG_DRIFT_ROWS):
        fraction = unfamiliar_count / row_count
        return f"{fraction:.0%} of the rows are mostly unknown to the encoder ({training_fraction:.0%} in training)."
    return None


def has_vector_drift(live: Generation) -> bool:
    """Compare a random sample of the stored vectors, as their rerank data has them, with the training vectors."""
    rescorer, distribution = live.encoder.rescorer, live.encoder.distribution
    if not (rescorer and distribution):
        return False
    rows = next(live.iter_page_tasks(["payload"], DRIFT_SAMPLE_ROWS, "eventual"))()
    vectors = rescorer.decode(rows.to_byte_matrix("code"), rows.to_byte_matrix("payload"))
    vectors = vectors[get_nonzero_mask(vectors)]
    return len(vectors) >= MIN_DRIFT_SAMPLE_ROWS and distribution.has_drifted(vectors)


def save_retrain_setting(store: Store, config: Config) -> None:
    """Store the setting `retrain` in the collection, so that it applies to every process."""
    if config.milvus.retrain is not None and store.exists():
        store.update_training_state(lambda training: training.with_pinned(not config.milvus.retrain))


class RetrainScheduler:
    def __init__(self, store: Store) -> None:
        self._store, self._start_lock = store, threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop_event, self._is_short = threading.Event(), True
        self._backoff_until = 0.0
        self._unchecked_row_count: int | None = None
        self._drifted_table: str | None = None

    def retrain_if_due(self, timeout: float) -> None:
        """Start a retraining thread if one is due, and wait for it for at most `timeout` seconds."""
        with self._start_lock:
            if (self._thread and self._thread.is_alive()) or not self._is_due():
                return
            self._thread = thread = threading.Thread(
                target=self._retrain_while_due, name="milvus-phh-retrain", daemon=True
            )
            thread.start()
        thread.join(timeout)

    def check_vector_drift(self, stored_count: int) -> None:
        """After an ingest of `stored_count` rows: make a retraining due if the vectors have drifted, or log a warning.

        The check reads a sample of the rows. So after the first, it waits until enough new rows could change it.
        """
        if not stored_count:
            return
        if self._unchecked_row_count is not None:
            self._unchecked_row_count += stored_count
            row_count = self._store.run_on_live_generation(Generation.estimate_size)
            if self._unchecked_row_count < max(MIN_NEW_ROWS, MIN_UNCHECKED_FRACTION * row_count):
                return
        state = self._store.get_state()
        if state.live.codes != self._drifted_table and self._store.run_on_live_generation(has_vector_drift):
            self._drifted_table = state.live.codes
            if not state.auto_retrains:
                logger.warning("%s The %s doesn't retrain itself, so run `milvus-phh swap`.", VECTOR_DRIFT, self._store)
        self._unchecked_row_count = 0

    def replace_bootstrap_encoder(self) -> None:
        """Retrain on all the records, if the encoder has learned only from the first."""
        if self._thread:
            self._thread.join()
        if self._store.get_state("strong").training.has_bootstrap_encoder and self._try_retrain() is not None:
            self._store.update_training_state(TrainingState.finish_bootstrap)

    def add_visual_input(self, visual: VisualInput) -> None:
        """Make an encoder of tags alone read `visual` too. It learns from those vectors once records have them."""
        if self._thread:
            self._thread.join()
        with LocalRunner() as runner, suppress(RebuildConflictError):
            retrain_encoder(self._store, runner, visual)
            self._store.update_training_state(TrainingState.start_bootstrap)

    def retrain_in_background(self) -> AbstractContextManager[None]:
        """While the block runs, start a retraining whenever one is due."""
        return run_periodically(partial(self.retrain_if_due, 0), POLL_SECONDS)

    def close(self) -> None:
        """Wait for a short retraining, and cancel a long one."""
        if self._thread:
            if not self._is_short:
                self._stop_event.set()
            self._thread.join()
            self._stop_event.clear()

    def _is_due(self) -> bool:
        state = self._store.get_state()
        is_allowed = state.training.has_bootstrap_encoder or state.auto_retrains
        if not is_allowed or state.is_rebuilding or time.monotonic() < self._backoff_until:
            return False
        return (
            state.live.codes == self._drifted_table
            or self._store.run_on_live_generation(get_retrain_reason) is not None
        )

    def _retrain_while_due(self) -> None:
        try:
            has_changed: bool | None = True
            while has_changed and self._is_due():
                has_changed = self._try_retrain()
            if has_changed is False:  # the same records would give the same encoder again
                self._drifted_table = None
        except (PHHError, RuntimeError) as error:  # the second, if the program ends without closing its index
            logger.info("The retraining has stopped: %s", error)

    def _try_retrain(self) -> bool | None:
        """Return whether the encoder changed; or None after a failure, which loses no record and so fails no write."""
        try:
            self._is_short = (
                self._store.run_on_live_generation(Generation.estimate_row_count) <= MAX_SHORT_RETRAINING_ROWS
            )
            with LocalRunner(self._stop_event) as runner:
                return retrain_encoder(self._store, runner).switched
        except RebuildConflictError, CancelledError:
            return None
        except (PHHError, OSError) as error:
            logger.warning("The encoder was not retrained. %s", error)
            self._backoff_until = time.monotonic() + FAILURE_BACKOFF_SECONDS
            return None
