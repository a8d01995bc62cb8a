"""A collection as one Parquet file, which `restore` reads back. docs/formats.md has its columns."""

import base64
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from milvus_phh import progress
from milvus_phh.encoding import trainer
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.encoding.training_config import TrainingConfig
from milvus_phh.errors import InputError
from milvus_phh.files import expand_user_path, write_atomically
from milvus_phh.operations.vector_resolution import CODE_COLUMNS, load_stored_records, resolve_vectors
from milvus_phh.pipeline import Dataset, LocalRunner, RowErrorLog
from milvus_phh.records import Batch, RowError, read_records
from milvus_phh.records.batch import SCHEMA
from milvus_phh.store import (
    ALL_COLUMNS,
    NO_DIGEST,
    SYSTEM_COLUMNS,
    UNKNOWN_DIGEST,
    Generation,
    RecordFilter,
    Store,
    VectorKind,
    VectorSpec,
)

METADATA_KEY, FORMAT_VERSION = b"milvus-phh", 1
PUBLIC_COLUMNS = ("id", "file", "title", "tags", "metadata")
BYTES_PER_ROW_GROUP = 2**25


class ExportHeader(BaseModel):
    """The settings and the encoder of the exported collection."""

    version: int = FORMAT_VERSION
    encoder: str
    """The encoder file, in base 64."""
    vectors: dict[VectorKind, VectorSpec]
    store_features: bool
    owner_field: str
    pinned: bool
    awaits_looks: bool
    """The training state's `is_visual_input_pending`."""
    embedding_model: str | None

    @property
    def has_codes(self) -> bool:
        """If vectors aren't stored, the codes are all that remains of them."""
        return bool(self.vectors) and not self.store_features

    @property
    def vector_columns(self) -> dict[VectorKind, str]:
        specs = self.vectors.items() if self.store_features else ()
        return {kind: spec.view if kind == "own" else "photo_vector" for kind, spec in specs}


class _GenerationChangedError(Exception):
    """The remaining records would not fit the encoder in the file's header."""


def export_collection(store: Store, path: str | os.PathLike[str], error_log: RowErrorLog) -> int:
    """Write the records in the store's scope to `path`, and return their count. A swap may make it start again."""
    if Path(path).suffix.lower() != ".parquet":
        raise InputError("An export is Parquet. Give it a name that ends in .parquet.")
    while True:
        with suppress(_GenerationChangedError), write_atomically(expand_user_path(path)) as file:
            if store.exists():
                return _write_records(store, file, error_log)
            pq.write_table(SCHEMA.empty_table().select(PUBLIC_COLUMNS), file)  # there is no encoder for a header yet
            return 0


def _write_records(store: Store, file: BinaryIO, error_log: RowErrorLog) -> int:
    initial, header = store.run_on_live_generation(lambda live: (live, _build_header(store, live)))

    def attach_inputs(rows: Batch) -> Batch:
        return store.run_on_live_generation(partial(_attach_vectors_and_uploads, store, initial, header, rows))

    schema = _to_record_batch(header, attach_inputs(initial.fetch_rows([]))).schema
    row_count = 0
    with (
        pq.ParquetWriter(
            file, schema.with_metadata({METADATA_KEY: header.model_dump_json()}), compression="zstd"
        ) as writer,
        progress.track_progress(
            "Exporting", store.run_on_live_generation(Generation.estimate_row_count)
        ) as set_progress,
    ):
        for page in store.scan(RecordFilter(), ALL_COLUMNS, on_page=partial(_require_compatible, initial)):
            for rows in map(attach_inputs, _split_into_row_groups(store, header, page)):
                writer.write_batch(_to_record_batch(header, rows))
                error_log.add(_describe_incomplete_rows(rows, row_count))
                set_progress(row_count := row_count + len(rows))
    return row_count


def _build_header(store: Store, live: Generation) -> ExportHeader:
    state, spec = store.get_state(), live.spec
    header = ExportHeader(
        encoder="",
        vectors={kind: vectors.with_table(None) for kind, vectors in spec.vectors.items()},
        store_features=spec.store_features,
        owner_field=spec.owner_field,
        pinned=state.training.is_pinned and not store.scope,
        awaits_looks=state.training.is_visual_input_pending,
        embedding_model=state.embedding_model,
    )
    encoder = (
        _train_scope_encoder(store, live) if store.scope and not header.has_codes else _redact_encoder(store, live)
    )
    return header.model_copy(update={"encoder": base64.b64encode(encoder.to_bytes()).decode()})


def _redact_encoder(store: Store, live: Generation) -> Encoder:
    """Return the live encoder without the text of tags that only deleted records or other owners have."""
    if live.encoder.can_redact_terms:
        terms = set(live.encoder.header.vocabulary)
        return live.encoder.redact_terms(terms - live.row_reader.find_existing_terms(terms))
    if store.scope:
        raise InputError(
            "This encoder is of an older kind, which would show others' tags. Run `milvus-phh swap` first."
        )
    return live.encoder


def _train_scope_encoder(store: Store, live: Generation) -> Encoder:
    """Train on the owner's records alone, with the default hasher, which can learn from any number of them."""
    visual = live.encoder.featurizer.visual

    def attach_vectors(rows: Batch) -> Batch:
        return resolve_vectors(rows, visual, [live], store.cache, np.ones(len(rows), bool))[0]

    with LocalRunner() as runner:
        with suppress(InputError):  # the owner has nothing to learn from
            dataset = load_stored_records(live, runner, RowErrorLog())
            return trainer.fit_encoder(
                dataset.map_and_cache("Reading vectors", attach_vectors), TrainingConfig(), visual
            )
        placeholder = Dataset.read(
            read_records([{"id": "a", "tags": "photo"}]), runner, RowErrorLog(), for_storage=False
        )
        return trainer.fit_encoder(trainer.extract_vectors(placeholder, visual, store.cache), TrainingConfig(), visual)


def _require_compatible(initial: Generation, live: Generation) -> None:
    if live.spec != initial.spec and not (live.spec.store_features and live.spec.vectors == initial.spec.vectors):
        raise _GenerationChangedError


def _split_into_row_groups(store: Store, header: ExportHeader, page: Batch) -> Iterator[Batch]:
    byte_counts = np.full(len(page), 4 * sum(spec.width for spec in header.vectors.values()))
    for index, path in _find_uploads(store, page).items():
        with suppress(OSError):
            byte_counts[index] += path.stat().st_size
    groups = np.cumsum(byte_counts) // BYTES_PER_ROW_GROUP
    return (page.filter_rows(groups == group) for group in np.unique(groups))


def _attach_vectors_and_uploads(
    store: Store, initial: Generation, header: ExportHeader, rows: Batch, live: Generation
) -> Batch:
    """If a newer version has replaced either, the rows are read again. `incomplete` marks those that lack one."""
    _require_compatible(initial, live)
    while True:
        images: list[bytes | None] = [None] * len(rows)
        incomplete_mask, columns = np.zeros(len(rows), bool), {}
        for index, path in _find_uploads(store, rows).items():
            with suppress(FileNotFoundError):
                images[index] = path.read_bytes()
            incomplete_mask[index] = images[index] is None
        for kind, name in header.vector_columns.items():
            columns[name] = live.fetch_vectors(kind, rows, np.ones(len(rows), bool))
            incomplete_mask |= np.asarray(columns[name].is_null()) & ~np.isin(
                rows[f"{kind}_digest"], [NO_DIGEST, UNKNOWN_DIGEST]
            )
        if incomplete_mask.any():
            current = live.fetch_rows(rows["id"].to_pylist(), ALL_COLUMNS, "strong")
            if (incomplete_mask & ~current.compare_rows(rows, "version")).any():
                rows = current.filter_rows(current.get_valid_mask("id"))
                continue
        return rows.with_columns(
            image=pa.array(images, SCHEMA.field("image").type), incomplete=pa.array(incomplete_mask), **columns
        )


def _describe_incomplete_rows(rows: Batch, preceding_count: int) -> Iterator[RowError]:
    for index in np.flatnonzero(rows["incomplete"]).tolist():
        reason = "is exported without its upload or vector, which can't be found"
        yield RowError("The export", preceding_count + index + 1, rows["id"][index].as_py(), "", reason)


def _find_uploads(store: Store, rows: Batch) -> dict[int, Path]:
    """Return the path of each row's upload, by the row's index."""
    ids = rows["id"].to_pylist()
    path_by_id = dict(store.uploads.select_uploads(ids, rows["file"].to_pylist()))
    return {index: Path(path_by_id[record_id]) for index, record_id in enumerate(ids) if record_id in path_by_id}


def _to_record_batch(header: ExportHeader, rows: Batch) -> pa.RecordBatch:
    history_names = [*SYSTEM_COLUMNS, *(CODE_COLUMNS if header.has_codes else ())]
    history = pa.StructArray.from_arrays([rows[name] for name in history_names], history_names)
    return pa.record_batch(
        {name: rows[name] for name in (*PUBLIC_COLUMNS, "image", *header.vector_columns.values())}
        | {"history": history}
    )
