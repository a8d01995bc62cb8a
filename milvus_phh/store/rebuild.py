"""Building a generation beside the live one, and switching to it.

Of two concurrent rebuilds, the later continues. But an automatic one, which is a collection's own retraining, yields
to any other, and leaves the generation for a rollback unchanged.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

import numpy as np

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import PHHError, UnavailableError
from milvus_phh.features.vocabulary import redact_term
from milvus_phh.records import Batch
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store import row_codec, tables
from milvus_phh.store.catalog import LEASE_SECONDS
from milvus_phh.store.errors import RebuildConflictError, TooManyTablesError
from milvus_phh.store.generation import Generation
from milvus_phh.store.keys import KeyRange, compute_record_keys
from milvus_phh.store.models import GenerationSpec, State, Storage
from milvus_phh.store.store import HeldLock, Store
from milvus_phh.store.writing import collect_garbage
from milvus_phh.threads import run_periodically

logger = logging.getLogger(__name__)

ROWS_PER_COPY = 1024
REBUILD_LEASE_SECONDS = 120
"""A rebuild that has not renewed its lease for this long is presumed dead."""


@contextmanager
def start_rebuild(store: Store, *, is_automatic: bool = False) -> Iterator[Rebuild]:
    """Yield a rebuild with a new epoch. However the block ends, the tables that no state refers to are dropped.

    Raises:
        RebuildConflictError: If a later rebuild starts; or, for an automatic one, if another is running.
    """
    rebuild = Rebuild(store, is_automatic)
    try:
        with run_periodically(rebuild.renew_lease, REBUILD_LEASE_SECONDS / 4):
            yield rebuild
    except BaseException as error:
        with suppress(PHHError):
            rebuild.finish()
        if isinstance(error, PHHError):
            with suppress(UnavailableError):  # a later rebuild drops this one's tables, which is the likelier cause
                rebuild.require_current_epoch(store.get_state("strong"))
        raise
    rebuild.finish()
    if is_automatic:  # the rest would block writes
        return
    try:
        rebuild.redact_deleted_tags()
        collect_garbage(store, rebuild.epoch)
    except PHHError as error:
        logger.warning("What deleted records left behind is not yet erased. %s The next swap tries again.", error)


class Rebuild:
    def __init__(self, store: Store, is_automatic: bool) -> None:
        self._store, self._is_automatic = store, is_automatic
        self._built_tables, self._existing_terms = set[str](), set[str]()
        store.get_state()
        with store.acquire_lock() as lock:
            if is_automatic and lock.state.is_rebuilding:
                raise RebuildConflictError(f"Another process is rebuilding {store}.")
            self.epoch = lock.state.rebuild_epoch + 1
            state = store.change_state(
                lock,
                rebuild_epoch=self.epoch,
                rebuild_expires_at=time.time() + REBUILD_LEASE_SECONDS,
                live=self._add_temporary_vector_table(lock.state.live),
            )
            self.started_at = time.time_ns()
        tables.drop_unused_tables(store.catalog, state.table_names, self.epoch)
        self.live = store.get_generation(state.live)
        self.live.table.load()
        self.previous = store.open_generation(state.previous) if state.previous else None

    def renew_lease(self) -> None:
        with self._store.acquire_lock() as lock:
            self.require_current_epoch(lock.state)
            self._store.change_state(lock, rebuild_expires_at=time.time() + REBUILD_LEASE_SECONDS)

    def require_current_epoch(self, state: State) -> None:
        if state.rebuild_epoch != self.epoch:
            raise RebuildConflictError(f"Another process began to rebuild {self._store}, so this one gave up.")

    def needs_new_generation(self, encoder: Encoder, storage: Storage, row_count: int) -> bool:
        """Whether a generation with these settings would differ from the live one."""
        spec, hamming_index = self.live.spec, tables.choose_index(self._store.backend, encoder, storage, row_count)
        has_same_layout = (storage, hamming_index) == (spec.storage, spec.hamming_index)
        return not (has_same_layout and encoder.has_same_encoding(self.live.encoder))

    def create_generation(self, encoder: Encoder, storage: Storage, row_count: int) -> Generation:
        """Return an empty generation that is not yet live, with an index for `row_count` rows."""
        store = self._store
        self.require_current_epoch(store.get_state("strong"))
        create_tables = partial(
            tables.create_generation_tables,
            store.catalog,
            self.epoch,
            encoder,
            storage,
            tables.choose_index(store.backend, encoder, storage, row_count),
            _remove_temporary_vector_tables(self.live.spec).vectors,
            template=self.live.spec.codes,
        )
        try:
            spec = create_tables()
        except TooManyTablesError:
            if self._is_automatic or not self.previous:
                raise
            with store.acquire_lock() as lock:  # the switch would drop the previous generation anyway
                self.require_current_epoch(lock.state)
                used_names = store.change_state(lock, previous=None).table_names
            tables.drop_unused_tables(store.catalog, used_names, self.epoch)
            spec = create_tables()
        self._built_tables.add(spec.codes)
        self._existing_terms |= set(encoder.header.vocabulary)
        return store.open_generation(spec, encoder)

    def switch_to(self, target: Generation, reencode: Callable[[Batch], Batch], new_row_count: int = 0) -> None:
        """Bring `target` up to date, calling `reencode` for each batch of records that it lacks, and make it live."""
        store = self._store
        target.table.load(template=self.live.spec.codes)
        target.table.wait_until_visible(new_row_count)
        self._copy_changes(target, reencode, store.acquire_lock)  # writes go on, and are blocked only for the rest
        with store.acquire_lock() as lock:
            self.require_current_epoch(lock.state)
            self._copy_changes(target, reencode, lambda _: nullcontext(lock))
            if target.table.count(consistency="strong") != self.live.table.count(consistency=lock.consistency):
                raise UnavailableError("The new codes don't match the stored rows, so nothing was switched. Try again.")
            if self._is_automatic:
                store.change_state(lock, live=target.spec)
            else:
                previous = _remove_temporary_vector_tables(self.live.spec)
                store.change_state(
                    lock, live=target.spec, previous=previous, training=lock.state.training.finish_swap()
                )
            store.backend.set_alias(store.name, target.spec.codes)
            time.sleep(LEASE_SECONDS)
        store.get_generation(target.spec, target.encoder)

    def finish(self) -> None:
        """End the lease, drop the unused tables of this and earlier epochs, and release those that aren't live."""
        store = self._store
        with store.acquire_lock() as lock:  # after that, a state that was sent has been stored, or never will be
            state = lock.state
            if is_current := state.rebuild_epoch == self.epoch:
                state = store.change_state(lock, live=_remove_temporary_vector_tables(state.live), rebuild_expires_at=0)
                store.backend.set_alias(store.name, state.live.codes)
        for name in state.table_names - state.live.table_names if is_current else ():
            store.backend.release_table(name)
        tables.drop_unused_tables(store.catalog, state.table_names, self.epoch)

    def redact_deleted_tags(self) -> None:
        """Remove from each earlier encoder the text of the tags that no record has any more."""
        store = self._store
        for spec in (spec for spec in store.get_state().generations if spec.codes not in self._built_tables):
            encoder = store.open_generation(spec).encoder
            terms = {term for term in encoder.header.vocabulary if term != redact_term(term)} - self._existing_terms
            self._existing_terms |= _find_existing_terms(store, terms)
            if encoder.can_redact_terms and (deleted_terms := terms - self._existing_terms):
                with store.acquire_lock() as lock:
                    if lock.state.rebuild_epoch == self.epoch:
                        store.catalog.save_encoder(spec.codes, encoder.redact_terms(deleted_terms))

    def _add_temporary_vector_table(self, live: GenerationSpec) -> GenerationSpec:
        """If user vectors aren't stored, store those that are written during the rebuild, which needs them."""
        if (spec := live.vectors.get("own")) and not spec.table:
            temporary_spec = tables.create_vector_table(self._store.catalog, self.epoch, spec)
            return live.model_copy(update={"vectors": live.vectors | {"own": temporary_spec}})
        return live

    def _copy_changes(
        self,
        target: Generation,
        reencode: Callable[[Batch], Batch],
        acquire_lock: Callable[[list[str]], AbstractContextManager[HeldLock]],
    ) -> None:
        """Each write is locked and checks the epoch, since a later rollback may have made `target` live."""
        for key_range in self.live.table.iter_key_ranges("strong"):
            differences = _fetch_versions(self.live, key_range).items() ^ _fetch_versions(target, key_range).items()
            for ids in split_into_chunks(sorted({record_id for record_id, _ in differences}), ROWS_PER_COPY):
                rows = self.live.fetch_rows(ids, row_codec.RECORD_COLUMNS, "strong")
                encoded_rows = reencode(rows.filter_rows(rows.get_valid_mask("id")))
                with acquire_lock(ids) as lock:
                    self.require_current_epoch(lock.state)
                    target.table.delete(
                        compute_record_keys([ids[index] for index in np.flatnonzero(~rows.get_valid_mask("id"))])
                    )
                    target.write_rows(encoded_rows)


def _find_existing_terms(store: Store, terms: set[str]) -> set[str]:
    return store.run_on_live_generation(lambda live: live.row_reader.find_existing_terms(terms))


def _fetch_versions(generation: Generation, key_range: KeyRange) -> dict[str, int]:
    page = generation.fetch_page(key_range, ["id", "version"], consistency="strong")
    return dict(zip(page["id"].to_pylist(), page["version"].to_pylist(), strict=True))


def _remove_temporary_vector_tables(spec: GenerationSpec) -> GenerationSpec:
    if spec.store_features:
        return spec
    return spec.model_copy(
        update={"vectors": {kind: vectors.with_table(None) for kind, vectors in spec.vectors.items()}}
    )
