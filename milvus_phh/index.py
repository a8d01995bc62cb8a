"""ImageIndex: an encoder joined to a Milvus collection."""

import copy
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PositiveInt

from milvus_phh.config import Config
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import (
    InputError,
    NotFoundError,
    StoreError,
    convert_os_errors,
    raise_phh_errors,
    validate_values,
)
from milvus_phh.features.embedder import Embedder, create_client
from milvus_phh.features.queries import QueryReader
from milvus_phh.files import expand_user_path
from milvus_phh.migrations.collections import migrate_collection
from milvus_phh.migrations.tokens import upgrade_tokens
from milvus_phh.operations import bulk_edits, edits
from milvus_phh.operations.comparison import compare_searches
from milvus_phh.operations.embedding_model import resolve_embedding_model
from milvus_phh.operations.export import export_collection
from milvus_phh.operations.info import Info, describe_collection
from milvus_phh.operations.ingest import Ingest, Summary, require_encoder
from milvus_phh.operations.retraining import RetrainScheduler, save_retrain_setting
from milvus_phh.operations.swap import SwapResult, rollback_swap, swap_encoder
from milvus_phh.pipeline import RowErrorLog, create_runner
from milvus_phh.records import Records, Source, read_records
from milvus_phh.records.arrays import is_array, is_vector
from milvus_phh.records.cells import to_record_id
from milvus_phh.records.checks import validate_part
from milvus_phh.records.formats.matrix import convert_matrix_to_table
from milvus_phh.records.image_io import ImageSource
from milvus_phh.records.where import parse_scope
from milvus_phh.search import browse, explain, filter_hints, hints, suggestions
from milvus_phh.search.browse import Facets, Page
from milvus_phh.search.explain import Bit, Explanation
from milvus_phh.search.hits import PUBLIC_COLUMNS, Hit, Hits, convert_to_hits, fetch_visible_row
from milvus_phh.search.query import Filters, Query, QueryInput, SearchOptions
from milvus_phh.search.query_encoding import encode_query
from milvus_phh.search.recall import Comparison, measure_recall
from milvus_phh.search.request import SearchRequest
from milvus_phh.search.service import SearchService, search_records
from milvus_phh.search.stored_vectors import fetch_vectors_by_id, sample_records_with_vectors
from milvus_phh.store import NO_FILTER, Address, Generation, RecordFilter, Store, Tls, delete_records, drop_collection
from milvus_phh.threads import limit_blas_threads

type PathLike = str | os.PathLike[str]
type ImageInput = ImageSource | os.PathLike[str]
type Tags = str | Sequence[str]
type Examples = Iterable[str | ImageInput | ArrayLike] | ArrayLike
type Where = Mapping[str, Any]

INFO_QUERY_COUNT = 50
ROWS_PER_SCAN, HITS_PER_BATCH = 4096, 2**15


class _Omitted(Enum):
    """The default of a parameter for which None has a meaning."""

    OMITTED = "omitted"


class ImageIndex:
    """Photos in Milvus. It is thread-safe, and follows a swap that any process makes.

    Any method may raise StoreError. Those that take `where`, `with_tags` and `filter` apply to the records that pass
    those conditions, have all those tags, and pass that Milvus expression. An invalid argument raises InputError.
    """

    retrain_wait_timeout = 3.0
    """The seconds that a small write waits for a retraining that it makes due. That continues in the background."""

    @raise_phh_errors
    def __init__(
        self,
        uri: PathLike | None = None,
        collection: str | None = None,
        *,
        encoder: Encoder | None = None,
        embedder: Embedder | None = None,
        config: PathLike | Config | None = None,
        token: str | None = None,
        timeout: float | None = None,
        tls: Mapping[str, Any] | None = None,
        index: str | None = None,
        probes: int | None = None,
        store_features: bool | None = None,
        retrain: bool | None = None,
        owner_field: str | None = None,
        scope: Mapping[str, Any] | None = None,
        uploads: PathLike | None = None,
    ) -> None:
        """Open a collection. Until its first record, it reads as empty.

        The arguments from `token` on are the config's [milvus] settings, and override them.

        Args:
            uri: A file that ends in .db, or a server's URI.
            collection: The collection's name.
            encoder: A new collection takes it, and is pinned. Otherwise one is trained at the first ingest.
            embedder: Your own model for photos and words, in place of the default. It overrides the config's.
            config: A config file.
            token: An API key, or "user:password".
            timeout: The seconds allowed for each request.
            tls: `ca_file`, `cert_file`, `key_file` and `server_name`.
            index: The index type of new codes: "BIN_FLAT", "BIN_IVF_FLAT" or "HNSW".
            probes: How many of BIN_IVF_FLAT's lists a search reads.
            store_features: Whether a new collection stores the float vectors.
            retrain: Whether the collection retrains automatically. It is saved, and applies to every process.
            owner_field: The metadata name that a new collection indexes.
            scope: The metadata of one owner, to whose records this index is restricted.
            uploads: The directory for images that are given as bytes.

        Raises:
            InputError: If a setting is invalid, or the collection has another encoder than `encoder`.
        """
        settings = {
            "uri": uri and os.fspath(uri),
            "collection": collection,
            "token": token,
            "timeout": timeout,
            "tls": tls,
            "index": index,
            "probes": probes,
            "store_features": store_features,
            "retrain": False if encoder else retrain,
            "owner_field": owner_field,
            "scope": scope,
            "uploads": uploads,
        }
        if config and not isinstance(config, Config):
            config = expand_user_path(config).absolute()  # it is read again, and the working directory may change
        self._load_config = partial(Config.load, config, milvus=settings)
        self.config = self._load_config()
        milvus = self.config.milvus
        address = Address(
            milvus.uri, milvus.token.get_secret_value() if milvus.token else "", milvus.timeout, Tls(**dict(milvus.tls))
        )
        embedder_client = create_client(embedder) or self.config.create_embedder_client()
        store = Store(
            address,
            milvus.collection,
            milvus.uploads,
            milvus.probes,
            embedder=embedder_client or (encoder.embedder if encoder else None),
            migrate=migrate_collection,
            on_open=upgrade_tokens,
        )
        self._store = store if milvus.scope is None else store.with_scope(parse_scope(milvus.scope))
        self._scheduler, self._search_service = RetrainScheduler(store), SearchService()
        self._name_checker = filter_hints.NameChecker()
        self._given_encoder, self._owns_connection = encoder, True
        try:
            if encoder:
                require_encoder(store, encoder, self.config)
            with suppress(StoreError):  # the token may only read
                save_retrain_setting(store, self.config)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._read(Generation.count_rows, 0)

    def close(self) -> None:
        """Close the connection, after any short retraining. It does nothing on the result of `scoped`."""
        if self._owns_connection:
            self._scheduler.close()
            self._store.close()

    def scoped(self, /, **owner: str | float | bool) -> Self:
        """Return the same interface for only the records with this metadata, as in `scoped(user="u1")`."""
        scoped = copy.copy(self)
        scoped._store, scoped._owns_connection = self._store.with_scope(parse_scope(owner)), False
        return scoped

    @raise_phh_errors
    def require_collection(self) -> None:
        """Raise NotFoundError if the collection doesn't exist, as when its name is mistyped."""
        self._store.get_state()

    def require_uploads(self) -> None:
        """Raise InputError if the directory for uploads can't be written to."""
        self._store.uploads.require_writable()

    @property
    @raise_phh_errors
    def encoder(self) -> Encoder:
        """The live encoder."""
        return self._require_unscoped("The encoder").run_on_live_generation(lambda live: live.encoder)

    @property
    @raise_phh_errors
    def milvus_uri(self) -> str:
        """The URI at which a plain MilvusClient finds the same Milvus while this index is open."""
        return self._require_unscoped("Milvus").backend.get_client_uri()

    @raise_phh_errors
    def info(self, *, recall: bool = False) -> Info:
        """Describe the collection. With `recall`, also measure that if possible, which reads every stored vector."""
        measured_recall = None
        if recall:
            with suppress(InputError):
                measured_recall = self._store.run_on_live_generation(
                    partial(measure_recall, query_count=INFO_QUERY_COUNT)
                )
        return self._read(partial(describe_collection, self._store, measured_recall), Info(self._store.name))

    @raise_phh_errors
    def evaluate(self, queries: int | Source | ArrayLike = 300, *, source: Records | None = None) -> Comparison:
        """Measure recall@10, latency and bytes at several values of `candidate_count`. It reads every vector.

        Args:
            queries: A matrix or records, of which the first 1,000 are used; or how many stored vectors to use.
            source: The `read_collection` that this one was copied from. Its index is then measured too, and its
                metric decides the true neighbours.

        Raises:
            InputError: If a query is invalid, or there is no `source` and the collection stores no vectors.
        """
        if isinstance(queries, int | np.integer):
            selection: int | Records = validate_values(PositiveInt, int(queries), "`queries`")
        else:
            selection = self._read_queries(queries)
        with limit_blas_threads():
            return self._store.run_on_live_generation(
                lambda live: compare_searches(live, self._create_reader(live), selection, source)
            )

    @raise_phh_errors
    def sample(self, limit: int) -> list[dict[str, Any]]:
        """Return up to `limit` random records with their stored vectors, in the form that `ingest` takes."""
        return self._store.run_on_live_generation(partial(sample_records_with_vectors, limit=limit))

    @raise_phh_errors
    def ingest(
        self,
        records: Source,
        *,
        strict: bool | None = None,
        prune: bool = False,
        hasher: str | None = None,
        bits: int | None = None,
        visual: str | None = None,
        seed: int | None = None,
        max_tags: int | None = None,
        image_size: int | None = None,
        **hasher_options: Any,
    ) -> Summary:
        """Store records, and update those whose ids are stored. An invalid row is logged and listed in the summary.

        For rows that are given in Python, the latest value wins, what is omitted stays, and None removes. The
        arguments from `hasher` on are those of `train`, for a new collection.

        Args:
            records: A path or URL; dicts; a table; a matrix; or the result of `read_records` or `read_collection`.
            strict: Raise InputError at the first invalid row, before any is stored.
            prune: Delete the records that have left a folder or a source collection.

        Raises:
            InputError: If the source can't be read, or an existing collection has other training settings.
        """
        self.config, started_at, store = self._load_config(), time.monotonic(), self._store
        error_log = RowErrorLog(self.config.run.strict if strict is None else strict)
        training_config = TrainingConfig.from_settings(
            hasher=hasher,
            bits=bits,
            visual=visual,
            seed=seed,
            max_tags=max_tags,
            image_size=image_size,
            **hasher_options,
        ).merge_with(self.config.get_training_config())
        source = self.config.read(records)
        if self._given_encoder and not store.exists():  # after a drop
            require_encoder(store, self._given_encoder, self.config)
        with create_runner(self.config.run.scheduler) as runner:
            summary = Ingest(store, self._scheduler, source, training_config, self.config, runner, error_log).run(prune)
        with suppress(StoreError):  # the records are stored, and the next ingest checks again
            self._scheduler.check_vector_drift(summary.stored)
        timeout = self.retrain_wait_timeout
        self._scheduler.retrain_if_due(timeout and max(timeout, 3 * (time.monotonic() - started_at)))
        return summary

    def describe_expected_input(self, *, file: bool, embedding: bool, bow: bool) -> str | None:
        """Return what the encoder reads, if it would ignore the visual inputs that are True; and otherwise None."""
        if not self._store.exists() or self._store.get_state().accepts_visual_input:
            return None
        featurizer = self._store.run_on_live_generation(lambda live: live.encoder.featurizer)
        is_ignored = featurizer.get_ignored_mask({"file": file, "embedding": embedding, "bow": bow})
        return featurizer.input_description if is_ignored else None

    def supports_images(self) -> bool:
        """Whether a query may be an image."""
        return self._read(lambda live: self._create_reader(live).supports_images(), False)

    @raise_phh_errors
    def update(
        self,
        id: str,
        *,
        tags: Tags | _Omitted | None = _Omitted.OMITTED,
        title: str | _Omitted | None = _Omitted.OMITTED,
        metadata: Mapping[str, Any] | _Omitted = _Omitted.OMITTED,
    ) -> Hit:
        """Change a record's tags, its title or some of its metadata, and return it. None removes a value.

        Raises:
            NotFoundError: If `id` isn't stored.
            InputError: If a value exceeds a limit.
        """
        values = {"tags": tags, "title": title, "metadata": metadata}
        changes = {name: value for name, value in values.items() if value is not _Omitted.OMITTED}
        record = edits.update_record(self._store, self._validate_id(id), changes)
        self._retrain_after_edit(1)
        return record

    @raise_phh_errors
    def update_many(
        self,
        *,
        add_tags: Tags | None = None,
        remove_tags: Tags | None = None,
        metadata: Mapping[str, Any] | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> int:
        """Change the records that pass the filters, and return how many changed. After a crash, call it again.

        Args:
            add_tags: Tags to add, where a record lacks them.
            remove_tags: Tags to remove.
            metadata: Values to set. None removes one.

        Raises:
            InputError: If there is no filter or scope, `where` negates a name that no record has, or some records
                would exceed a limit. In the last case the others are changed.
        """
        if (record_filter := self._parse_filters(where, with_tags, filter)) == NO_FILTER and not self._store.scope:
            raise InputError('Select the records by `where`, `with_tags` or `filter`; all of them by id != "".')
        changed_count = bulk_edits.update_matching_records(self._store, record_filter, add_tags, remove_tags, metadata)
        self._retrain_after_edit(changed_count)
        return changed_count

    @raise_phh_errors
    def rename_tag(
        self,
        old: str,
        new: str,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> int:
        """Replace the tag `old` with `new`, as `update_many` would, and return how many records changed."""
        changed_count = bulk_edits.rename_tag(self._store, self._parse_filters(where, with_tags, filter), old, new)
        self._retrain_after_edit(changed_count)
        return changed_count

    @raise_phh_errors
    def delete(
        self,
        ids: str | Iterable[str] | None = None,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> int:
        """Delete the records with these `ids`, or else all that pass the filters. Return how many there were.

        Raises:
            InputError: If both or neither are given, or `where` negates a name that no record has.
        """
        filters = _validate(Filters, "The delete", where=where, with_tags=with_tags, filter=filter)
        if (ids is None) == filters.is_unrestricted():
            raise InputError("Delete either by ids, or by `where`, `with_tags` or `filter`. `drop` deletes everything.")
        if ids is None:
            return (
                edits.delete_matching_records(self._store, filters.get_record_filter()) if self._store.exists() else 0
            )
        record_ids = _parse_ids(ids)
        return delete_records(self._store, record_ids) if self._store.exists() else 0

    @raise_phh_errors
    def export(self, path: PathLike, *, error_log: RowErrorLog | None = None) -> int:
        """Write every record to a Parquet file, from which `ingest` restores them, and return their count.

        `error_log` gets the records whose upload or vector can't be found.
        """
        return export_collection(self._store, path, error_log or RowErrorLog(self.config.run.strict))

    @raise_phh_errors
    def drop(self) -> None:
        """Remove the collection, with its uploads. No other image is touched."""
        store = self._require_unscoped("A drop")
        self._scheduler.close()
        drop_collection(store)

    @raise_phh_errors
    def swap(
        self,
        records: Source | None = None,
        *,
        rollback: bool = False,
        confirm: Callable[[], bool] = lambda: True,
        hasher: str | None = None,
        bits: int | None = None,
        visual: str | None = None,
        seed: int | None = None,
        max_tags: int | None = None,
        image_size: int | None = None,
        **hasher_options: Any,
    ) -> SwapResult:
        """Train another encoder on the stored records, and switch to its codes.

        The arguments from `hasher` on are those of `train`. What neither they nor the config name stays as it is.

        Args:
            records: They supply the vectors, if the collection doesn't store its own.
            rollback: Switch back to the previous encoder instead.
            confirm: It is asked whether to go on if a kind of query would get much worse.

        Raises:
            InputError: If images are missing, or `confirm` returns False. Nothing is switched.
            StoreError: If there is no previous encoder to roll back to.
        """
        store = self._require_unscoped("A swap")
        overrides = TrainingConfig.from_settings(
            hasher=hasher,
            bits=bits,
            visual=visual,
            seed=seed,
            max_tags=max_tags,
            image_size=image_size,
            **hasher_options,
        )
        if rollback:
            if records is not None or overrides.to_dict():
                raise InputError("A rollback takes no records and no settings.")
            result = rollback_swap(store)
            upgrade_tokens(store)
            return result
        self.config = config = self._load_config()
        source, overrides = (
            None if records is None else config.read(records),
            overrides.merge_with(config.get_training_config()),
        )
        with create_runner(config.run.scheduler) as runner:
            return swap_encoder(store, source, overrides, config, runner, RowErrorLog(config.run.strict), confirm)

    @raise_phh_errors
    def get(self, id: str, *, where: Where | None = None) -> Hit:
        """Return a stored record, as a hit at distance 0, or raise NotFoundError; also if it fails `where`."""
        record_id, record_filter = self._validate_id(id), self._parse_filters(where)
        row = self._store.run_on_live_generation(
            lambda live: fetch_visible_row(live, record_id, record_filter, *PUBLIC_COLUMNS)
        )
        return convert_to_hits(row)[0]

    @raise_phh_errors
    def get_vectors(self, ids: str | Iterable[str], *, where: Where | None = None) -> NDArray[np.float32]:
        """Return the stored vectors of these records, as a (len(ids), dimension) array.

        Raises:
            NotFoundError: If a record isn't stored, or fails `where`.
            InputError: If a record has no vector, or the collection stores none.
        """
        record_ids, record_filter = _parse_ids(ids), self._parse_filters(where)
        return self._store.run_on_live_generation(lambda live: fetch_vectors_by_id(live, record_ids, record_filter))

    @raise_phh_errors
    def scan(
        self,
        *,
        after: str | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> Iterator[Hit]:
        """Iterate over the records that pass the filters, each once. With `after`, continue after that id."""
        record_filter = self._parse_filters(where, with_tags, filter)
        last_id = None if after is None else to_record_id(after)
        pages = (
            self._store.scan(record_filter, PUBLIC_COLUMNS, ROWS_PER_SCAN, after=last_id)
            if self._store.exists()
            else ()
        )
        return (hit for page in pages for hit in convert_to_hits(page))

    @raise_phh_errors
    def newest(
        self,
        limit: int = 100,
        *,
        after: str | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> Page:
        """Return up to `limit` records that pass the filters, by `taken` or another date.

        For the next page, pass this one's `after`.
        """
        record_filter = self._parse_filters(where, with_tags, filter)
        count = validate_values(SearchOptions, {"k": limit}, "The limit").k
        page = (
            browse.list_newest(self._store, record_filter, count, after) if self._store.exists() else Page([], "", None)
        )
        return (
            page
            if page.records or after
            else replace(page, hint=filter_hints.describe_empty_result(self._store, record_filter))
        )

    @raise_phh_errors
    def facets(
        self,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> Facets:
        """Return the metadata values that recur often enough to be offered as filters."""
        record_filter = self._parse_filters(where, with_tags, filter)
        return browse.compute_facets(self._store, record_filter) if self._store.exists() else Facets({}, None)

    @raise_phh_errors
    def search(
        self,
        query: Query | None = None,
        /,
        *,
        text: str | None = None,
        tags: Tags | None = None,
        image: ImageInput | None = None,
        embedding: ArrayLike | None = None,
        bow: ArrayLike | None = None,
        id: str | None = None,
        positive: Examples | None = None,
        negative: Examples | None = None,
        k: int | None = None,
        offset: int | None = None,
        exact: bool | None = None,
        candidate_count: int | None = None,
        min_score: float | None = None,
        radius: float | None = None,
        rerank: bool | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
        collapse_copies: bool | None = None,
        boost: Mapping[str, float] | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> Hits:
        """Return the records that best match any of `text`, `tags`, and one image, vector or stored record.

        Args:
            query: All the other arguments as one value. Those that are given too override it.
            text: Plain words. Places, dates, file names and other values in them filter, and "no" or "-" excludes.
            tags: A list, or one text with commas.
            image: A path, bytes or a PIL image.
            embedding: A vector of shape (dimension,).
            bow: Counts of visual words, of shape (dimension,).
            id: A stored record, which is left out of the hits.
            positive: Liked examples. A str is an id; a Path, bytes or PIL image is a photo; and an array is a vector.
            negative: Disliked examples. No example is among the hits.
            k: The number of hits; 10 by default.
            offset: The number of hits to skip.
            exact: Order by the cosine with the stored float vectors.
            candidate_count: How many of the nearest codes to rescore. More give a higher recall, and take longer.
            min_score: The lowest score to return.
            radius: The greatest Hamming distance to return.
            rerank: False gives plain Hamming order.
            group_by: A metadata name. At most `group_size` hits have the same value.
            group_size: 1 by default.
            collapse_copies: Leave out each hit that is a copy of an earlier one.
            boost: Weights from -1 to 1 by metadata name, for numbers and dates.

        Raises:
            NotFoundError: If `id` or an example's id isn't stored.
            InputError: If the query is empty, its image can't be read, or the collection doesn't take its vector.
        """
        if not isinstance(query, Query | None):
            raise InputError('Name what to search for, as in search(text="a dog").')
        fields = _omit_none(
            text=text, tags=tags, image=image, embedding=embedding, bow=bow, id=id, k=k, offset=offset, exact=exact,
            candidate_count=candidate_count, min_score=min_score, radius=radius, rerank=rerank, where=where,
            with_tags=with_tags, filter=filter, positive=positive, negative=negative, group_by=group_by,
            group_size=group_size, collapse_copies=collapse_copies, boost=boost,
        )  # fmt: skip
        query = query if query and not fields else validate_values(Query, dict(query or {}) | fields, "The query")
        query, record_filter = query.require_content(), self._resolve_filters(query)
        if not self._store.exists():
            for record_id in query.get_stored_ids():
                self._validate_id(record_id)
            return Hits()
        with limit_blas_threads():
            hits = SearchRequest(self._store, self._search_service, self._create_reader, record_filter).search(query)
        if not (hits or query.offset):
            hits.hint = filter_hints.describe_empty_result(self._store, record_filter)
        return hits

    @raise_phh_errors
    def search_many(
        self,
        queries: Source | ArrayLike,
        *,
        k: int | None = None,
        offset: int | None = None,
        exact: bool | None = None,
        candidate_count: int | None = None,
        min_score: float | None = None,
        radius: float | None = None,
        rerank: bool | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
        collapse_copies: bool | None = None,
        boost: Mapping[str, float] | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
        error_log: RowErrorLog | None = None,
    ) -> Iterator[tuple[str, list[Hit]]]:
        """Yield each query's id and hits. The options are those of `search`.

        Args:
            queries: Records; or an (n, dimension) array or tensor, in which each vector's id is its row number.
            error_log: It gets the queries that can't be answered, which are skipped.
        """
        options = _validate(
            SearchOptions, "The query", k=k, offset=offset, exact=exact, candidate_count=candidate_count,
            min_score=min_score, radius=radius, rerank=rerank, where=where, with_tags=with_tags, filter=filter,
            group_by=group_by, group_size=group_size, collapse_copies=collapse_copies, boost=boost,
        )  # fmt: skip
        log, record_filter = error_log or RowErrorLog(self.config.run.strict), self._resolve_filters(options)
        records = self._read_queries(queries)
        with convert_os_errors():
            for part in records.iter_parts():
                for batch in validate_part(part, records.read_options, require_ids=False).split(
                    max(HITS_PER_BATCH // options.k, 1)
                ):
                    search = partial(
                        search_records,
                        create_reader=self._create_reader,
                        batch=batch,
                        options=options,
                        record_filter=record_filter,
                        error_log=log,
                    )
                    yield from self._read(
                        search, [(str(query_id), list[Hit]()) for query_id in batch["id"].to_pylist()]
                    )

    @raise_phh_errors
    def copies(
        self,
        *,
        image: ImageInput | None = None,
        embedding: ArrayLike | None = None,
        bow: ArrayLike | None = None,
        id: str | None = None,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> list[Hit]:
        """Return the records that show the same picture as one image, vector or stored record, even if edited.

        It raises the errors of `search`, and InputError if the collection has only tags to compare.
        """
        from milvus_phh.library.copies import find_copies  # OpenCV is slow to import

        query = _validate(QueryInput, "The query", image=image, embedding=embedding, bow=bow, id=id).require_content()
        record_filter = self._parse_filters(where, with_tags, filter)
        return self._run_query(query, lambda live: find_copies(live, self._create_reader(live), query, record_filter))

    @raise_phh_errors
    def suggest_tags(
        self,
        *,
        image: ImageInput | None = None,
        embedding: ArrayLike | None = None,
        bow: ArrayLike | None = None,
        id: str | None = None,
        tags: Tags | None = None,
        text: str | None = None,
        k: int = 5,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> list[str]:
        """Return up to `k` of the collection's tags that suit a query and that it lacks, best first.

        The query and the errors are those of `search`.
        """
        fields = {"image": image, "embedding": embedding, "bow": bow, "id": id, "tags": tags, "text": text}
        query, count = (
            _validate(QueryInput, "The query", **fields).require_content(),
            _validate(SearchOptions, "The query", k=k).k,
        )
        record_filter = self._parse_filters(where, with_tags, filter)

        def suggest(live: Generation) -> list[str]:
            reader = self._create_reader(live)
            return suggestions.suggest_tags(live, encode_query(live, reader, query), reader, count, record_filter)

        return self._run_query(query, suggest)

    @raise_phh_errors
    def explain(
        self,
        hit: str,
        *,
        text: str | None = None,
        tags: Tags | None = None,
        image: ImageInput | None = None,
        embedding: ArrayLike | None = None,
        bow: ArrayLike | None = None,
        id: str | None = None,
        **search_options: Any,
    ) -> Explanation:
        """Return what the stored record `hit` shares with a query, which is given as to `search`.

        It raises the errors of `search`, and NotFoundError if `hit` isn't stored or fails the filters.
        """
        fields = {"text": text, "tags": tags, "image": image, "embedding": embedding, "bow": bow, "id": id}
        complete_query = _validate(Query, "The query", **fields, **search_options).require_content()
        if complete_query.has_examples:
            raise InputError("`explain` takes no `positive` or `negative`. Give one example as `id` or `image`.")
        record_id, record_filter = self._validate_id(hit), self._resolve_filters(complete_query)
        return self._store.run_on_live_generation(
            lambda live: explain.explain_hit(
                live, encode_query(live, self._create_reader(live), complete_query), record_id, record_filter
            )
        )

    @raise_phh_errors
    def describe_bits(self, top: int = 6) -> list[Bit]:
        """Return, for each bit, the `top` features that affect it most."""
        return self._read(
            lambda live: explain.describe_bits(live.encoder, top, live.row_reader.find_existing_terms), []
        )

    @raise_phh_errors
    def complete_tag(
        self,
        prefix: str,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> list[str]:
        """Return the most frequent tags that start with `prefix`."""
        return self._read(
            partial(hints.complete_tag, prefix=prefix, record_filter=self._parse_filters(where, with_tags, filter)), []
        )

    @raise_phh_errors
    def unknown_tags(
        self,
        tags: Sequence[str],
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> str:
        """Return a message that names those `tags` that no record has, each with a suggestion; or an empty string."""
        return self._read(
            partial(
                hints.describe_unknown_tags, tags=tags, record_filter=self._parse_filters(where, with_tags, filter)
            ),
            "",
        )

    @raise_phh_errors
    def unknown_names(self, names: Iterable[str]) -> str:
        """As `unknown_tags`, for metadata names. It reads all the metadata, unless it finds them."""
        return filter_hints.describe_unknown_names(self._store, names) if self._store.exists() else ""

    @raise_phh_errors
    def get_filter_hint(
        self,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> str | None:
        """For filters that find nothing: return a sentence that names a value no record has, and the nearest one."""
        return filter_hints.describe_empty_result(self._store, self._parse_filters(where, with_tags, filter))

    @raise_phh_errors
    def duplicates(
        self,
        *,
        where: Where | None = None,
        with_tags: Tags | None = None,
        filter: str | None = None,
    ) -> list[list[str]]:
        """Return the ids of near-identical images, in groups. Raise InputError if there are only tags to compare."""
        from milvus_phh.library.duplicates import find_duplicates

        return self._read(partial(find_duplicates, record_filter=self._parse_filters(where, with_tags, filter)), [])

    def _read_queries(self, queries: Source | ArrayLike) -> Records:
        if is_array(queries) or (isinstance(queries, list | tuple) and queries and is_vector(queries[0])):
            view = self._read(lambda live: live.encoder.featurizer.visual_view, None)
            return read_records(convert_matrix_to_table(queries, view))
        return self.config.read(cast(Source, queries))

    def _retrain_after_edit(self, changed_count: int) -> None:
        if changed_count:
            self._scheduler.retrain_if_due(self.retrain_wait_timeout)

    def _parse_filters(
        self, where: Where | None, with_tags: Tags | None = None, filter: str | None = None
    ) -> RecordFilter:
        return self._resolve_filters(_validate(Filters, "The filter", where=where, with_tags=with_tags, filter=filter))

    def _resolve_filters(self, filters: Filters) -> RecordFilter:
        if filters.is_unrestricted() and not filters.list_reordering_names():
            return NO_FILTER
        record_filter = filters.get_record_filter()
        self._name_checker.require_correct_names(self._store, record_filter, filters.list_reordering_names())
        return record_filter

    def _read[T](self, read: Callable[[Generation], T], default: T) -> T:
        """Return the result of `read` on the live generation, or `default` if the collection doesn't exist."""
        with convert_os_errors():
            return self._store.run_on_live_generation(read) if self._store.exists() else default

    def _run_query[T](self, query: QueryInput, run: Callable[[Generation], list[T]]) -> list[T]:
        if query.id is not None:
            self._validate_id(query.id)
        with limit_blas_threads():  # after each small product, more would spin on the cores that Milvus and torch need
            return self._read(run, [])

    def _create_reader(self, live: Generation) -> QueryReader:
        embedding_model = resolve_embedding_model(self._store, self.config)
        return QueryReader(live.encoder.featurizer, embedding_model, self._store.embedder)

    def _validate_id(self, id: str) -> str:
        """Return `id` as it would be stored. Raise NotFoundError if the collection doesn't exist."""
        if not self._store.exists():
            raise NotFoundError(
                f"There is no record with the id {to_record_id(id)[:80]!r}: the {self._store} has none yet."
            )
        return to_record_id(id)

    def _require_unscoped(self, subject: str) -> Store:
        if self._store.scope:
            raise InputError(f"{subject} concerns every owner's records, so it is not available in a scope.")
        return self._store


def _parse_ids(ids: str | Iterable[str]) -> list[str]:
    return [
        to_record_id(record_id)
        for record_id in (ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids])
    ]


def _omit_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _validate[T](model: type[T], context: str, **values: Any) -> T:
    """Return a `model` of those `values` that aren't None."""
    return validate_values(model, _omit_none(**values), context)
