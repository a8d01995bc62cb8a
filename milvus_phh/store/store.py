"""A collection as users see it: its state, its live generation and its write lock."""

import copy
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import InputError, NotFoundError, StoreError, UnavailableError
from milvus_phh.features.embedder import EmbedderClient
from milvus_phh.features.extractor import VectorCache
from milvus_phh.files import expand_user_path
from milvus_phh.records import Batch
from milvus_phh.records.conditions import ScopeValue
from milvus_phh.store import tables, validation
from milvus_phh.store.address import Address
from milvus_phh.store.backend import Backend, Consistency
from milvus_phh.store.catalog import Catalog, Snapshot
from milvus_phh.store.errors import NotLoadedError, RequestError
from milvus_phh.store.filters import RecordFilter
from milvus_phh.store.generation import ROWS_PER_PAGE, Generation
from milvus_phh.store.keys import KeyRange, compute_record_keys, split_key_space
from milvus_phh.store.milvus.server import ServerBackend
from milvus_phh.store.models import GenerationSpec, State, Storage, VectorKind, VectorSpec
from milvus_phh.store.training_state import TrainingState
from milvus_phh.store.uploads import Uploads

MAX_ATTEMPTS = 8
UPLOADS_DIRECTORY = "milvus-phh-uploads"


class HeldLock(NamedTuple):
    snapshot: Snapshot
    """The catalog as the previous holder left it."""
    consistency: Consistency
    """With it, a read sees the writes of all previous holders."""

    @property
    def state(self) -> State:
        return self.snapshot.state


@dataclass
class _SharedState:
    """What a store shares with its scoped copies."""

    is_open: bool = False
    generation: Generation | None = None


class Store:
    scope: Sequence[ScopeValue] = ()

    def __init__(
        self,
        address: Address,
        name: str,
        uploads_directory: Path | None = None,
        probe_count: int | None = None,
        *,
        embedder: EmbedderClient | None = None,
        migrate: Callable[[Store], None] | None = None,
        on_open: Callable[[Store], None] | None = None,
    ) -> None:
        """It makes no request yet.

        When this process first finds the collection, it calls `migrate` before any read, and then `on_open`.
        """
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
            raise InputError(
                f"{name!r} can't name a collection: use up to 128 letters, digits and _, and no digit first."
            )
        self.name, self.backend = name, _create_backend(address)
        self.catalog = Catalog(self.backend, name, embedder)
        default_directory = (Path(address.uri).parent if address.is_lite else Path()) / UPLOADS_DIRECTORY
        self.uploads = Uploads(expand_user_path(uploads_directory or default_directory).resolve(), name, address)
        self.cache = VectorCache.from_name(xxh3_64_hexdigest(os.fsencode(f"{address} {name}")))
        self._probe_count, self._shared = probe_count, _SharedState()
        self._migrate, self._on_open = migrate, on_open

    def __str__(self) -> str:
        return f"collection {self.name!r} in {self.backend.address}"

    @property
    def embedder(self) -> EmbedderClient | None:
        return self.catalog.embedder

    @property
    def flags(self) -> str:
        """The command-line options that name this collection."""
        return shlex.join(["--uri", str(self.backend.address), "--collection", self.name])

    def with_scope(self, scope: Sequence[ScopeValue]) -> Store:
        """Return the same collection, in which only the records that pass `scope` can be read or changed."""
        for item in scope:
            if not all(outer.matches({item.name: item.value}) for outer in self.scope if outer.name == item.name):
                raise InputError(f"This index is already scoped to another {item.name}.")
        scoped = copy.copy(self)
        scoped.scope = [*self.scope, *scope]
        return scoped

    def without_scope(self) -> Store:
        unscoped = copy.copy(self)
        unscoped.scope = ()
        return unscoped

    def close(self) -> None:
        self.backend.close()

    def exists(self) -> bool:
        """When this process first finds the collection, this also migrates it and verifies a copied file."""
        shared = self._shared
        if shared.is_open:
            with suppress(RequestError):
                if self.catalog.get_leased_snapshot().raw_state:
                    return True
            shared.is_open = False  # it may have been dropped
        if self.backend.has_table(self.catalog.table.name):
            validation.prepare_catalog(self.catalog)
            if self.catalog.get_leased_snapshot().raw_state:
                if self._migrate:
                    self._migrate(self)
                self.backend.verify_once(self.name, self._require_all_vectors)
                shared.is_open = True
                if self._on_open:
                    self._on_open(self)
        return shared.is_open

    def create(
        self,
        encoder: Encoder,
        storage: Storage,
        *,
        row_count: int = 0,
        user_vectors: VectorSpec | None = None,
        training: TrainingState | None = None,
        embedding_model: str | None = None,
    ) -> None:
        """Create the collection with an index for `row_count` rows, unless another process does so first.

        It stores `user_vectors` even if `encoder` doesn't read them.
        """
        self.backend.require_features(index_type=storage.index)
        validation.prepare_catalog(self.catalog)
        with self.acquire_lock() as lock:
            if lock.snapshot.raw_state is None:
                tables.drop_unused_tables(self.catalog, set())
                vectors: dict[VectorKind, VectorSpec] = {}
                if user_vectors and storage.store_features:
                    vectors["own"] = tables.create_vector_table(self.catalog, 0, user_vectors)
                hamming_index = tables.choose_index(self.backend, encoder, storage, row_count)
                spec = tables.create_generation_tables(self.catalog, 0, encoder, storage, hamming_index, vectors)
                self.catalog.write_state(
                    State(live=spec, training=training or TrainingState(), embedding_model=embedding_model)
                )
                self.backend.set_alias(self.name, spec.codes)
                self.get_generation(spec, encoder)
        self.exists()

    def get_state(self, consistency: Consistency = "eventual") -> State:
        """An eventual state may be a lease old. Writers wait that long after a switch, so no reader can tell.

        Raises:
            NotFoundError: If the collection doesn't exist.
        """
        if self.exists():
            snapshot = self.catalog.get_leased_snapshot() if consistency == "eventual" else self.catalog.read_snapshot()
            if snapshot.raw_state:
                return snapshot.state
        if validation.is_external_collection(self.backend, self.name):
            raise NotFoundError(
                f"The {self} was not made by milvus-phh.\n"
                f"To copy its vectors, run `milvus-phh ingest --from-collection {self.name} --collection NEW`."
            )
        raise NotFoundError(f"There is no {self}. Check --uri and --collection, or create it with `milvus-phh ingest`.")

    def get_generation(self, spec: GenerationSpec, encoder: Encoder | None = None) -> Generation:
        """Return the unscoped generation for `spec`. The last one is cached, with its encoder."""
        cached = self._shared.generation
        if cached is None or (cached.spec is not spec and cached.spec != spec):
            if cached and cached.spec.codes == spec.codes:
                encoder = cached.cached_encoder
            self._shared.generation = cached = self.open_generation(spec, encoder)
        return cached

    def open_generation(self, spec: GenerationSpec, encoder: Encoder | None = None) -> Generation:
        """Return an unscoped generation for `spec`, without caching it."""
        return Generation(spec, str(self), self.catalog, self.uploads, encoder, self._probe_count)

    def run_on_live_generation[T](self, function: Callable[[Generation], T]) -> T:
        """Call `function` with the live generation, within the scope; and again if a swap replaces that meanwhile."""
        live = self.get_state().live
        for _ in range(MAX_ATTEMPTS):
            try:
                return function(self.get_generation(live).with_scope(self.scope))
            except NotLoadedError:
                if self.get_state("strong").live == live:
                    self.get_generation(live).table.load()
            except InputError:  # usually the caller's mistake, which shouldn't wait for a strong read
                if self.get_state().live == live:
                    raise
            except RequestError, UnavailableError:
                if self.get_state("strong").live == live:
                    raise
            live = self.get_state().live
        raise UnavailableError(f"The {self} was swapped during each of {MAX_ATTEMPTS} attempts. Try again.")

    def scan(
        self,
        record_filter: RecordFilter,
        columns: Sequence[str],
        page_size: int = ROWS_PER_PAGE,
        *,
        after: str | None = None,
        on_page: Callable[[Generation], None] = lambda _: None,
    ) -> Iterator[Batch]:
        """Yield each record that passes the filter once, in the order of the keys, whatever is written meanwhile.

        Args:
            record_filter: Which records to read.
            columns: What to read of each, beside its id.
            page_size: The expected number of rows in a batch.
            after: An id, after whose key the scan starts.
            on_page: It is called with the generation that each page is about to be read from.
        """

        def fetch_page(key_range: KeyRange, live: Generation) -> Batch:
            on_page(live)
            return live.fetch_page(key_range, ["id", *columns], record_filter)

        row_count = self.run_on_live_generation(lambda live: live.estimate_row_count(record_filter))
        for key_range in split_key_space(
            row_count, page_size, after="" if after is None else compute_record_keys([after])[0]
        ):
            page = self.run_on_live_generation(partial(fetch_page, key_range))
            yield replace(page, table=page.table.take(np.argsort(compute_record_keys(page["id"].to_pylist()))))

    def wait_until_visible(self, new_row_count: int = 0) -> None:
        """Block until every search sees every earlier write."""
        self.run_on_live_generation(lambda live: live.table.wait_until_visible(new_row_count))

    @contextmanager
    def acquire_lock(self, ids: Sequence[str] | None = None) -> Iterator[HeldLock]:
        """Exclude other writers of the records with these `ids`; or with None, of all records and of the state."""
        keys, requested_at = None if ids is None else compute_record_keys(ids), time.monotonic()
        with self.backend.acquire_write_lock(self.catalog.table, keys) as lock:
            snapshot = Snapshot(lock.catalog_rows)
            self.catalog.renew_lease(snapshot, requested_at)
            if lock.follows_crash and snapshot.raw_state:  # the previous holder may have died during a switch
                self.backend.set_alias(self.name, snapshot.raw_state["live"]["codes"])
            yield HeldLock(snapshot, lock.consistency)

    def change_state(self, lock: HeldLock, **changes: Any) -> State:
        """Store the state with these fields changed. It may be called once for each `lock` on all records."""
        state = lock.state.model_copy(update=changes | {"number": lock.state.number + 1})
        self.catalog.write_state(state)
        return state

    def update_training_state(self, transition: Callable[[TrainingState], TrainingState]) -> None:
        """Apply `transition`. If it would change nothing, no lock is taken."""
        if transition(training := self.get_state().training) != training:
            with self.acquire_lock() as lock:
                self.change_state(lock, training=transition(lock.state.training))

    def declare_embedding_model(self, model: str | None) -> str | None:
        """Store the name of the model behind the user's embeddings, unless one is stored. Return the stored name."""
        with self.acquire_lock() as lock:
            return lock.state.embedding_model or self.change_state(lock, embedding_model=model).embedding_model

    def clear_embedding_model(self) -> None:
        with self.acquire_lock() as lock:
            self.change_state(lock, embedding_model=None)

    def _require_all_vectors(self) -> None:
        state = self.catalog.read_snapshot().state
        validation.require_all_vectors(self.backend, state, self.get_generation(state.live))


def _create_backend(address: Address) -> Backend:
    if not address.is_lite:
        return ServerBackend(address)
    try:
        from milvus_phh.store.lite.backend import LiteBackend
    except ModuleNotFoundError:
        raise StoreError("Milvus Lite runs on Linux and macOS only: give a server's URI.") from None
    return LiteBackend(address)
