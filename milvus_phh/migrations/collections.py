"""Collections of format 1, in which a record was a row of codes and a row of features, each with all its fields.

The old tables are only read until a state names the new ones. So a migration that is killed simply starts again.
"""

import base64
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from milvus_phh import progress
from milvus_phh.errors import StoreError
from milvus_phh.files import PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE
from milvus_phh.matrices import Array, get_nonzero_mask
from milvus_phh.migrations.states import UNRECORDED_SOURCE
from milvus_phh.records import Batch
from milvus_phh.records.batch import to_binary_array, to_list_array
from milvus_phh.records.locations import is_remote
from milvus_phh.store import row_codec, tables
from milvus_phh.store.backend import Columns, TableSchema
from milvus_phh.store.generation import Generation
from milvus_phh.store.hamming_index import HammingIndex
from milvus_phh.store.keys import KEY, KeyRange, split_key_space
from milvus_phh.store.models import FORMAT_VERSION, State, Storage
from milvus_phh.store.store import UPLOADS_DIRECTORY, Store

logger = logging.getLogger(__name__)

RECORD_FIELDS = {KEY: "VarChar", **row_codec.PUBLIC_FIELDS, "stamp": "Int64"}
CODES_SCHEMA = TableSchema(RECORD_FIELDS | {"known": "Int64", "payload": "VarChar"})
FEATURES_SCHEMA = TableSchema(RECORD_FIELDS | {"vector": "VarChar"})
KEY_ALPHABET = "0123456789abcdef"
SKETCH_BYTES = 80
VECTOR_DTYPES = [np.dtype(name) for name in ("u1", "<f2", "<f4")]
ROWS_PER_PAGE = 2048


def migrate_collection(store: Store) -> None:
    """Copy a collection of format 1 to the current format, or finish doing so. Any other is left unchanged."""
    snapshot = store.catalog.get_leased_snapshot()
    if snapshot.raw_state and snapshot.raw_state["version"] == 1:
        with store.acquire_lock() as lock:
            if (old_state := lock.snapshot.raw_state) and old_state["version"] == 1:
                logger.warning("Upgrading the %s to format %d. This happens once.", store, FORMAT_VERSION)
                _copy_generations(store, old_state)
    elif not snapshot.state.has_obsolete_tables:
        return
    with store.acquire_lock() as lock:
        if (state := lock.state).has_obsolete_tables:
            store.backend.set_alias(store.name, state.live.codes)
            tables.drop_unused_tables(store.catalog, state.table_names)
            store.catalog.table.delete([*lock.snapshot.list_keys("claim/"), *lock.snapshot.list_keys("freeze/")])
            for name in state.table_names - state.live.table_names:
                store.backend.release_table(name)
            with suppress(StoreError):  # the disk may be too full; every swap compacts too
                store.backend.compact()
            store.change_state(lock, has_obsolete_tables=False)


def _copy_generations(store: Store, old_state: dict[str, Any]) -> None:
    specs = [spec for spec in (old_state["live"], old_state["previous"]) if spec]
    tables.drop_unused_tables(store.catalog, {spec[kind] for spec in specs for kind in ("codes", "features")})
    live = _GenerationCopier(store, old_state["live"], None)
    previous = _GenerationCopier(store, old_state["previous"], live) if old_state["previous"] else None
    row_count, copied_count = live.codes_table.count(consistency="strong"), 0
    key_count = max(row_count, live.features_table.count() if live.features_table else 0)
    with progress.track_progress("Upgrading", row_count) as set_progress:
        for key_range in split_key_space(key_count, ROWS_PER_PAGE, KEY_ALPHABET):
            stamp_by_id = dict[str, int]()
            for batch in live.read_batches(key_range):
                live.target.copy_rows(batch)
                stamp_by_id |= dict(zip(batch["id"].to_pylist(), batch["stamp"].to_pylist(), strict=True))
                for upload in store.uploads.select_uploads(batch["id"].to_pylist(), batch["file"].to_pylist()):
                    _make_private(Path(upload.path))
            if previous:
                previous.copy_as_previous(stamp_by_id, key_range)
            set_progress(copied_count := copied_count + len(stamp_by_id))
    live.target.table.wait_until_visible(copied_count)
    previous_spec = previous.target.spec if previous else None
    store.catalog.write_state(
        State(number=old_state["number"] + 1, live=live.target.spec, previous=previous_spec, has_obsolete_tables=True)
    )


class _GenerationCopier:
    """It reads a generation of format 1, for the new generation `target`."""

    def __init__(self, store: Store, spec: dict[str, Any], successor: _GenerationCopier | None) -> None:
        self._store, self._spec, open_table = store, spec, store.backend.open_record_table
        self.codes_table = open_table(spec["codes"], CODES_SCHEMA)
        self.features_table = open_table(spec["features"], FEATURES_SCHEMA) if spec["features"] else None
        for table in filter(None, [self.codes_table, self.features_table]):
            table.load()
        encoder = store.catalog.load_encoder(spec["codes"], f"The encoder of {store}")
        shared_vectors = (
            successor.target.spec.vectors if successor and spec["features"] == successor._spec["features"] else {}
        )
        hamming_index = HammingIndex(0 if spec["index"] == "BIN_FLAT" else 1024)
        storage = Storage(
            index=spec["index"] if hamming_index.list_count else None, store_features=spec["store_features"]
        )
        target_spec = tables.create_generation_tables(
            store.catalog, 0, encoder, storage, hamming_index, shared_vectors, spec["codes"]
        )
        self.target: Generation = store.open_generation(target_spec, encoder)
        self._visual = encoder.featurizer.visual
        self._has_only_copy_of_vectors = bool(
            self.features_table and not shared_vectors and "own" in target_spec.vectors
        )

    def copy_as_previous(self, live_stamp_by_id: dict[str, int], key_range: KeyRange) -> None:
        """Copy the rows that equal the live ones. A rollback encodes the others, unless only they have a vector."""
        for batch in self.read_batches(key_range):
            live_stamps = [live_stamp_by_id.get(record_id) for record_id in batch["id"].to_pylist()]
            pairs = zip(batch["stamp"].to_pylist(), live_stamps, strict=True)
            current_mask = np.array([0 != stamp == live_stamp for stamp, live_stamp in pairs])
            required_mask = np.array([stamp is not None for stamp in live_stamps]) & self._has_only_copy_of_vectors
            batch = batch.with_columns(version=pa.array(np.where(current_mask, 1, -1)))
            self.target.write_rows(batch.filter_rows(current_mask | required_mask))

    def read_batches(self, key_range: KeyRange) -> Iterator[Batch]:
        """Yield the records that searches found, and then those that a crash left only in the table of features."""
        codes = self.codes_table.query(key_range.condition, list(CODES_SCHEMA.scalars))
        features = (
            self.features_table.query(key_range.condition, list(FEATURES_SCHEMA.scalars))
            if self.features_table
            else None
        )
        feature_indices = {key: index for index, key in enumerate(features[KEY])} if features else {}
        if code_indices := {key: index for index, key in enumerate(codes[KEY])}:
            codes = _take_rows(codes, list(code_indices.values()))
            payloads = _decode_base64_rows(codes["payload"], SKETCH_BYTES + self.target.spec.code_bytes)
            sketches = payloads[:, : self.target.spec.payload_bytes]  # without the part for tags, which is unused
            yield self._build_batch(
                codes, features, [feature_indices.get(key) for key in code_indices], sketches
            ).with_columns(
                payload=to_binary_array(sketches),
                code=to_binary_array(payloads[:, SKETCH_BYTES:]),
                known=pa.array(codes["known"], pa.int64()),
            )
        if features and (orphans := [index for key, index in feature_indices.items() if key not in code_indices]):
            yield self.target.encoder.encode_batch(
                self._build_batch(_take_rows(features, orphans), features, list(orphans), None)
            )

    def _build_batch(
        self, fields: Columns, features: Columns | None, feature_indices: list[int | None], sketches: Array | None
    ) -> Batch:
        row_count, visual = len(feature_indices), self._visual
        rows = row_codec.build_stored_batch(row_codec.decode_public_fields(fields), row_count, str(self._store))
        stamps = np.array(fields["stamp"], np.int64)
        digests = {"own": np.zeros(row_count, np.int64), "photo": self._compute_image_digests(rows, stamps)}
        if visual:
            texts = [features["vector"][index] if features and index is not None else "" for index in feature_indices]
            vectors = _decode_vectors(texts, visual.width)
            rows = rows.with_columns(**{visual.view: vectors, f"{visual.kind}_vector": vectors})
            if visual.kind == "own":
                digests["own"] = rows.hash_vectors(visual.view)
            input_mask = (
                get_nonzero_mask(sketches)
                if visual.kind == "own" and sketches is not None
                else rows.get_valid_mask("file")
            )
            if features or visual.kind == "own":
                digests[visual.kind][input_mask & ~rows.get_valid_mask(visual.view)] = row_codec.UNKNOWN_DIGEST
        if features:  # where the two tables disagree, the next ingest must not skip the record as unchanged
            feature_stamps = [index is not None and features["stamp"][index] for index in feature_indices]
            stamps[stamps != np.array(feature_stamps, np.int64)] = 0
        return rows.with_columns(
            version=pa.array(np.ones(row_count, np.int64)),
            stamp=pa.array(stamps),
            folder_stamp=pa.array(stamps),
            own_digest=pa.array(digests["own"]),
            photo_digest=pa.array(digests["photo"]),
            outline=pa.repeat(0, row_count),
            listed=pa.repeat(True, row_count),
            sources=pa.repeat(UNRECORDED_SOURCE, row_count),
        )

    def _compute_image_digests(self, rows: Batch, stamps: Array) -> Array:
        """A stamp covered the image's size and time. If it can be reproduced, the image is the one that was read."""
        ids, files = rows["id"].to_pylist(), rows["file"].to_pylist()
        current = rows.set_null("file", np.array([*map(is_remote, files)], bool)).with_content_hashes()
        digests = np.where(
            np.asarray(current["stamp"]) == stamps, current["photo_digest"], stamps | 2
        ) * rows.get_valid_mask("file")
        upload_paths = dict(self._store.uploads.select_uploads(ids, files))
        for index, record_id in enumerate(ids):
            if record_id in upload_paths:  # its name starts with the SHA-256 of its bytes
                digests[index] = int.from_bytes(bytes.fromhex(Path(upload_paths[record_id]).name[:16]), signed=True)
        return np.asarray(digests)


def _take_rows(columns: Columns, indices: list[int]) -> Columns:
    return {name: [values[index] for index in indices] for name, values in columns.items()}


def _decode_vectors(texts: list[str], dimension: int) -> pa.Array:
    """Each vector was stored in the narrowest lossless type, which its length shows."""
    lengths, vectors = np.array([len(text) for text in texts]), np.zeros((len(texts), dimension), np.float32)
    for dtype in VECTOR_DTYPES if dimension > 3 else VECTOR_DTYPES[-1:]:
        byte_count = dimension * dtype.itemsize
        indices = np.flatnonzero(lengths == -(-byte_count // 3) * 4)
        vectors[indices] = _decode_base64_rows([texts[index] for index in indices], byte_count).copy().view(dtype)
    return to_list_array(vectors[lengths > 0].ravel(), (lengths > 0) * dimension, empty_is_null=True)


def _decode_base64_rows(texts: list[str], byte_count: int) -> Array:
    """Each row was padded to a multiple of three bytes."""
    padded = np.frombuffer(base64.b64decode("".join(texts)), np.uint8).reshape(len(texts), -(-byte_count // 3) * 3)
    return padded[:, :byte_count]


def _make_private(upload_path: Path) -> None:
    with suppress(OSError):
        upload_path.chmod(PRIVATE_FILE_MODE)
        upload_path.parent.chmod(PRIVATE_DIRECTORY_MODE)
        if upload_path.parents[1].name == UPLOADS_DIRECTORY:  # any other directory may be the user's own
            upload_path.parents[1].chmod(PRIVATE_DIRECTORY_MODE)
