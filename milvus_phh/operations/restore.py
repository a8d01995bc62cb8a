"""Restoring the records of an export exactly: with their vectors and their provenance."""

import base64
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import orjson
import pyarrow as pa
from pydantic import ValidationError

from milvus_phh import progress
from milvus_phh.config import MilvusConfig
from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import InputError
from milvus_phh.features import VisualInput
from milvus_phh.operations.export import FORMAT_VERSION, METADATA_KEY, ExportHeader
from milvus_phh.operations.merging import record_owner
from milvus_phh.operations.ownership import reject_other_owners
from milvus_phh.operations.upsert import MergePolicy, upsert_batch
from milvus_phh.pipeline import RowErrorLog
from milvus_phh.records import Batch, Records, tags
from milvus_phh.records.batch import SCHEMA, RowErrors
from milvus_phh.records.formats.arrow import open_parquet
from milvus_phh.records.locations import Location, is_file
from milvus_phh.store import RECORD_COLUMNS, Generation, Storage, Store, TrainingState, build_stored_batch


@dataclass(frozen=True)
class Export:
    path: Location
    row_count: int
    header: ExportHeader

    @classmethod
    def from_records(cls, records: Records) -> Export | None:
        """Return None if `records` are anything but an export."""
        header_json = None
        if isinstance(path := records.source, Location) and is_file(path):
            with suppress(InputError), open_parquet(path) as file:  # the usual reader reports what is wrong
                header_json, row_count = (file.metadata.metadata or {}).get(METADATA_KEY), file.metadata.num_rows
        if not header_json:
            return None
        with _translate_read_errors(path):
            if (version := orjson.loads(header_json)["version"]) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, newer than this release reads. Upgrade milvus-phh.")
            return cls(path, row_count, ExportHeader.model_validate_json(header_json))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.from_bytes(base64.b64decode(self.header.encoder), f"The encoder in {self.path}")

    def create_collection(self, store: Store, settings: MilvusConfig) -> None:
        """Create an empty collection with the exported encoder and settings."""
        header, owner_field = self.header, settings.owner_field or self.header.owner_field
        store.create(
            self.encoder,
            Storage(store_features=header.store_features, index=settings.index, owner_field=owner_field),
            row_count=self.row_count,
            user_vectors=header.vectors.get("own"),
            training=TrainingState(is_pinned=header.pinned, is_visual_input_pending=header.awaits_looks),
            embedding_model=header.embedding_model,
        )

    def restore_records(self, store: Store, error_log: RowErrorLog) -> Counter[str]:
        """Store each record in place of any with its id, and return the counts of `upsert_batch`."""
        if len({store.get_state().embedding_model, self.header.embedding_model} - {None}) > 1:
            raise InputError(f"The vectors in {self.path} come from another model than those of {store}.")
        if error_log.strict:  # then an invalid row must prevent every write
            self._upsert_batches(store, error_log, is_dry_run=True)
        return self._upsert_batches(store, error_log, is_dry_run=False)

    def _upsert_batches(self, store: Store, error_log: RowErrorLog, *, is_dry_run: bool) -> Counter[str]:
        counts, row_count, policy = Counter[str](), 0, _RestorePolicy(store, self)
        with progress.track_progress("Checking" if is_dry_run else "Restoring", self.row_count) as set_progress:
            for batch in self._read_batches():
                counts += upsert_batch(policy, reject_other_owners(store.scope, batch), is_dry_run=is_dry_run)
                error_log.add(batch.errors)
                set_progress(row_count := row_count + len(batch))
        return counts

    def _read_batches(self) -> Iterator[Batch]:
        row_number = 1
        with open_parquet(self.path) as file, _translate_read_errors(self.path):
            for group_index in range(file.num_row_groups):
                for table in file.read_row_group(group_index).combine_chunks().to_batches():
                    columns = dict(zip(table.schema.names, table.columns, strict=True))
                    history = columns.pop("history")
                    columns |= dict(zip(history.type.names, history.flatten(), strict=True))
                    columns["tags"], columns["terms"], _ = tags.normalize_tag_lists(
                        columns["tags"].cast(SCHEMA.field("tags").type)
                    )
                    for kind, name in self.header.vector_columns.items():
                        columns[f"{kind}_vector"] = columns.pop(name).cast(SCHEMA.field("embedding").type)
                    columns["row"], row_number = pa.array(row_number + np.arange(len(table))), row_number + len(table)
                    yield build_stored_batch(columns, len(table), str(self.path))


@dataclass(frozen=True)
class _RestorePolicy(MergePolicy):
    export: Export

    def merge(self, live: Generation, incoming: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        self._require_compatible_vectors(live)
        uploads, files, stored_mask = self.store.uploads, incoming["file"].to_pylist(), np.zeros(len(incoming), bool)
        for index in np.flatnonzero(incoming.get_valid_mask("image")):
            record_id, image, stored_file = (
                column[index].as_py() for column in (incoming["id"], incoming["image"], stored["file"])
            )
            stored_mask[index] = uploads.is_upload_of(record_id, stored_file, image)
            files[index] = stored_file if stored_mask[index] else uploads.generate_path(record_id, image)
        rows = incoming.with_columns(file=pa.array(files, pa.string()), version=stored["version"])
        return record_owner(rows.set_null("image", stored_mask), live.scope)

    def encode(self, live: Generation, incoming: Batch, rows: Batch, stored: Batch) -> tuple[Batch, RowErrors]:
        if self._has_usable_codes(live):
            return rows, {}
        if (visual := live.encoder.featurizer.visual) and self._has_vectors_for(visual):
            rows = visual.with_vectors(rows, rows[f"{visual.kind}_vector"])
        return super().encode(live, incoming, rows, live.fetch_rows([None] * len(rows), RECORD_COLUMNS))

    def _has_usable_codes(self, live: Generation) -> bool:
        return self.export.header.has_codes and live.encoder.has_same_encoding(self.export.encoder)

    def _has_vectors_for(self, visual: VisualInput) -> bool:
        is_equivalent = visual.kind == "own" or visual.is_equivalent(self.export.encoder.featurizer.visual)
        return is_equivalent and visual.kind in self.export.header.vector_columns

    def _require_compatible_vectors(self, live: Generation) -> None:
        """Another model's vectors are computed again from the images. The user's own can't be."""
        header, path = self.export.header, self.export.path
        live_input, exported = live.get_user_vector_input(), header.vectors.get("own")
        if exported and (not live_input or (live_input.view, live_input.width) != (exported.view, exported.width)):
            raise InputError(f"The {live} has other vectors than {path}. Ingest that into a new collection.")
        if exported and header.has_codes and not self._has_usable_codes(live):
            raise InputError(
                f"{path} has codes but no vectors, and the {live} has another encoder. Ingest it into a new one."
            )


@contextmanager
def _translate_read_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValidationError, orjson.JSONDecodeError, KeyError, OSError) as error:
        raise InputError(f"The export {path} is damaged, or lacks a column: {str(error)[:200]}") from None
