"""A generation: every record with the code that one encoder gave it, and the vectors that the records refer to."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.features import VisualInput
from milvus_phh.records import Batch
from milvus_phh.records.batch import COVERAGE_FULL, COVERAGE_NONE, to_list_array
from milvus_phh.records.conditions import TEXT_FIELDS, Condition, ScopeValue
from milvus_phh.store import base85, row_codec
from milvus_phh.store.backend import Columns, Consistency, IndexDescription, VectorTable
from milvus_phh.store.catalog import Catalog
from milvus_phh.store.filter_compiler import FilterCompiler, mask_unmatched_keys
from milvus_phh.store.filter_evaluation import (
    ConditionEvaluator,
)
from milvus_phh.store.filters import ALWAYS, NO_FILTER, RecordFilter
from milvus_phh.store.keys import (
    KEY,
    KeyRange,
    compute_record_keys,
    compute_vector_keys,
    find_key_indices,
    split_key_space,
)
from milvus_phh.store.models import GenerationSpec, VectorKind, VectorSpec
from milvus_phh.store.row_reader import RowReader
from milvus_phh.store.uploads import Uploads
from milvus_phh.store.user_expressions import translate_filter_errors

ROWS_PER_PAGE = 7168
"""It is well within what a server sends in one reply."""
SIZE_CACHE_SECONDS = 5
PASS_RATE_SAMPLE_ROWS = 128


@dataclass
class _TableCache:
    """What a generation shares with its scoped copies."""

    row_count: int = 0
    row_count_expires_at: float = 0
    index_description: IndexDescription | None = None
    sample: ConditionEvaluator | None = None
    sample_expires_at: float = 0


class Generation:
    scope: Sequence[ScopeValue] = ()
    """Every read skips the records that fail it."""

    def __init__(
        self,
        spec: GenerationSpec,
        label: str,
        catalog: Catalog,
        uploads: Uploads,
        encoder: Encoder | None,
        probe_count: int | None,
    ) -> None:
        self.spec, self.label, self.uploads, self.probe_count = spec, label, uploads, probe_count
        self._catalog, self._cache = catalog, _TableCache()
        self.cached_encoder = encoder and encoder.with_embedder(catalog.embedder)
        self.table = catalog.backend.open_record_table(spec.codes, row_codec.build_table_schema(spec))

    def __str__(self) -> str:
        return self.label

    @property
    def encoder(self) -> Encoder:
        if self.cached_encoder is None:
            encoder = self._catalog.load_encoder(self.spec.codes, f"The encoder of {self}")
            self.cached_encoder = encoder.with_embedder(self._catalog.embedder)
        return self.cached_encoder

    @property
    def filter_compiler(self) -> FilterCompiler:
        return FilterCompiler(self._catalog.backend, self.table, self.spec, self.scope)

    @property
    def row_reader(self) -> RowReader:
        return RowReader(self.table, self.filter_compiler)

    @property
    def index_description(self) -> IndexDescription:
        if self._cache.index_description is None:
            self._cache.index_description = self.table.describe_index()
        return self._cache.index_description

    @property
    def vector_tables(self) -> dict[VectorKind, VectorTable]:
        open_table, specs = self._catalog.backend.open_vector_table, self.spec.vectors.items()
        return {kind: open_table(spec.table, spec.width) for kind, spec in specs if spec.table}

    @property
    def stored_code_bytes(self) -> int:
        """The size of a row's code and rerank data, as Milvus holds them."""
        return self.spec.code_bytes + base85.count_digits(self.spec.base85_bytes) + self.spec.ascii_bytes

    def with_scope(self, scope: Sequence[ScopeValue]) -> Generation:
        if not scope:
            return self
        scoped = copy.copy(self)
        scoped.scope, scoped.cached_encoder = scope, self.encoder
        return scoped

    def get_user_vector_input(self) -> VisualInput | None:
        """Return the kind of vector that records supply themselves, whether or not the encoder reads it."""
        spec = self.spec.vectors.get("own")
        return VisualInput(spec.view, spec.width) if spec else None

    def reject_wrong_dimensions(self, batch: Batch) -> Batch:
        """Return `batch` without the rows whose user vector has another dimension than the collection's."""
        visual = self.get_user_vector_input()
        return visual.prepare(batch) if visual and not batch.extractor else batch

    def has_stored_vectors(self, visual: VisualInput) -> bool:
        spec = self.spec.vectors.get(visual.kind)
        return spec is not None and spec.table is not None and spec.with_table(None) == VectorSpec.from_visual(visual)

    def has_same_vector_table(self, other: Generation, kind: VectorKind) -> bool:
        return self.spec.vectors.get(kind) == other.spec.vectors.get(kind)

    def count_rows(self) -> int:
        """Count by a strong read. An eventual one might count a record twice while it is being replaced."""
        return self.table.count(self.filter_compiler.restrict_to_scope(), "strong")

    def estimate_row_count(self, record_filter: RecordFilter = NO_FILTER) -> int:
        """The count includes the rows that only the test in Python would reject."""
        with translate_filter_errors(record_filter):
            return self.table.count(self.filter_compiler.compile(record_filter))

    def estimate_size(self) -> int:
        """Return the row count of the whole table, whatever the scope, from at most SIZE_CACHE_SECONDS ago."""
        if time.monotonic() > self._cache.row_count_expires_at:
            self._cache.row_count = self.table.count()
            self._cache.row_count_expires_at = time.monotonic() + SIZE_CACHE_SECONDS
        return self._cache.row_count

    def estimate_pass_rate(self, condition: Condition) -> float:
        """Return the fraction of the whole table that passes, in a sample from at most SIZE_CACHE_SECONDS ago."""
        cache = self._cache
        if not cache.sample or time.monotonic() > cache.sample_expires_at:
            fields = self.table.query(ALWAYS, [KEY, *TEXT_FIELDS, "tags", "metadata"], limit=PASS_RATE_SAMPLE_ROWS)
            cache.sample, cache.sample_expires_at = ConditionEvaluator(fields), time.monotonic() + SIZE_CACHE_SECONDS
        return int(cache.sample.evaluate(condition).sum()) / PASS_RATE_SAMPLE_ROWS

    def count_blank_rows(self) -> int:
        return self.table.count(self.filter_compiler.restrict_to_scope(f"known == {COVERAGE_NONE}"))

    def count_unfamiliar_rows(self) -> int:
        """Count the rows that are blank, or whose tags are mostly outside the encoder's vocabulary."""
        return self.table.count(self.filter_compiler.restrict_to_scope(f"known < {COVERAGE_FULL}"))

    def fetch_rows(
        self,
        ids: Sequence[str | None],
        columns: Sequence[str] = row_codec.ALL_COLUMNS,
        consistency: Consistency = "eventual",
    ) -> Batch:
        """Return `columns` with a row for each of `ids`. One that isn't stored has nulls, and zero system columns."""
        id_indices = [index for index, record_id in enumerate(ids) if record_id is not None]
        keys = compute_record_keys([record_id for record_id in ids if record_id is not None])
        field_names = row_codec.get_query_fields([*columns, "metadata"] if self.scope else columns, self.spec)
        fields = self.table.get(keys, field_names, consistency)
        row_indices = np.full(len(ids), -1)
        row_indices[id_indices] = find_key_indices(
            keys, mask_unmatched_keys(fields, self.scope) if self.scope else fields[KEY]
        )
        nullable_indices = pa.array(row_indices, mask=row_indices < 0)
        arrays = {name: array.take(nullable_indices) for name, array in self._decode_fields(fields).items()}
        for name in arrays.keys() & {*row_codec.SYSTEM_COLUMNS}:
            arrays[name] = arrays[name].fill_null({"sources": "", "listed": False}.get(name, 0))
        return row_codec.build_stored_batch(arrays, len(ids), self.label)

    def find_out_of_scope_rows(self, ids: Sequence[str]) -> list[int]:
        """Return the indices of those `ids` that are stored, but not within the scope."""
        if not self.scope:
            return []
        fields = self.table.get(keys := compute_record_keys(ids), [KEY, "metadata"])
        other_keys = set(fields[KEY]) - set(mask_unmatched_keys(fields, self.scope))
        return [index for index, key in enumerate(keys) if key in other_keys]

    def iter_page_tasks(
        self,
        columns: Sequence[str] = row_codec.RECORD_COLUMNS,
        page_size: int = ROWS_PER_PAGE,
        consistency: Consistency = "strong",
        record_filter: RecordFilter = NO_FILTER,
    ) -> Iterator[Callable[[], Batch]]:
        """Yield functions that together read every record once. They may run on a cluster's workers."""
        with translate_filter_errors(record_filter):
            row_count = self.table.count(self.filter_compiler.compile(record_filter), consistency)
        key_ranges = split_key_space(row_count, page_size)
        return (partial(self.fetch_page, key_range, columns, record_filter) for key_range in key_ranges)

    def scan(self, columns: Sequence[str], record_filter: RecordFilter = NO_FILTER) -> Iterator[Batch]:
        return (fetch_page() for fetch_page in self.iter_page_tasks(columns, record_filter=record_filter))

    def fetch_page(
        self,
        key_range: KeyRange,
        columns: Sequence[str],
        record_filter: RecordFilter = NO_FILTER,
        consistency: Consistency = "eventual",
    ) -> Batch:
        fields = self.row_reader.query_fields(
            record_filter, row_codec.get_query_fields(columns, self.spec), key_range, consistency
        )
        return row_codec.build_stored_batch(self._decode_fields(fields), len(fields[KEY]), self.label)

    def sample_rows(self, record_filter: RecordFilter, columns: Sequence[str], limit: int) -> Batch:
        """Return up to `limit` of the records that pass the filter, and at least one if any does."""
        fields = self.row_reader.sample_fields(record_filter, row_codec.get_query_fields(columns, self.spec), limit)
        return row_codec.build_stored_batch(self._decode_fields(fields), len(fields[KEY]), self.label)

    def fetch_vectors(self, kind: VectorKind, rows: Batch, required_mask: NDArray[np.bool_]) -> pa.Array:
        """Return a float32 list for each of `rows`; null where `required_mask` is False or no vector is stored."""
        dimension, table = self.spec.vectors[kind].width, self.vector_tables[kind]
        row_indices, keys = get_vector_keys(kind, rows)
        vectors, fetched_mask = np.zeros((len(rows), dimension), np.float32), np.zeros(len(rows), bool)
        consistencies: list[Consistency] = ["eventual", "strong"]  # a server may show a row before its vector
        for consistency in consistencies:
            if missing_keys := list(compress(keys, (required_mask & ~fetched_mask)[row_indices])):
                stored_keys, stored_vectors = table.get(missing_keys, consistency)
                indices = find_key_indices(keys, stored_keys)
                vectors[row_indices[indices >= 0]] = stored_vectors[indices[indices >= 0]]
                fetched_mask[row_indices[indices >= 0]] = True
        return to_list_array(vectors[fetched_mask].ravel(), fetched_mask * dimension, empty_is_null=True)

    def write_rows(self, rows: Batch, *, is_new: bool = False, fields: Columns | None = None) -> None:
        """Write the new vectors of `rows`, and then the rows. Only a row commits a record.

        Args:
            rows: They have ALL_COLUMNS, and any new vectors as `own_vector` and `photo_vector`.
            is_new: None of the records is stored.
            fields: The result of `encode_fields` for `rows`, if the caller has it.
        """
        for kind, table in self.vector_tables.items():
            if (column := f"{kind}_vector") in rows and len(new_rows := rows.filter_rows(rows.get_valid_mask(column))):
                indices, keys = get_vector_keys(kind, new_rows)
                table.put(keys, new_rows.to_matrix(column, self.spec.vectors[kind].width)[indices], is_new=is_new)
        if len(rows):
            self.table.put(fields or row_codec.encode_fields(rows, self.spec), is_new=is_new)
            self._cache.row_count_expires_at = 0

    def copy_rows(self, rows: Batch) -> None:
        """Write `rows` to a generation that is being built. An upsert strains a server, so only a rerun uses one."""
        stored_keys = self.table.get(compute_record_keys(rows["id"].to_pylist()), [KEY], "strong")[KEY]
        self.write_rows(rows, is_new=not stored_keys)

    def delete_vectors(self, rows: Batch, retained_rows: Batch | None = None) -> None:
        """Delete the vectors that `rows` refer to, except those that `retained_rows` do."""
        for kind, table in self.vector_tables.items() if len(rows) else ():
            retained_keys = set(get_vector_keys(kind, retained_rows)[1] if retained_rows else [])
            table.delete([key for key in get_vector_keys(kind, rows)[1] if key not in retained_keys])

    def find_orphan_and_missing_vectors(self, kind: VectorKind, key_range: KeyRange) -> tuple[set[str], set[str]]:
        """Return the keys of the vectors that no row refers to, and of those that a row refers to but are missing."""
        stored_keys = set(self.vector_tables[kind].list_keys(key_range))
        rows = self.fetch_page(key_range, ["id", *row_codec.SYSTEM_COLUMNS], consistency="strong")
        referenced_keys = set(get_vector_keys(kind, rows)[1])
        return stored_keys - referenced_keys, referenced_keys - stored_keys

    def _decode_fields(self, fields: Columns) -> dict[str, pa.Array]:
        files = {"file": list(map(self.uploads.resolve_path, fields["file"]))} if "file" in fields else {}
        return row_codec.decode_fields(fields | files, self.spec)


def get_vector_keys(kind: VectorKind, rows: Batch) -> tuple[NDArray[np.intp], list[str]]:
    """Return the indices of the rows that refer to a vector of this `kind`, and the key of each one's vector."""
    digests = np.asarray(rows[f"{kind}_digest"])
    indices = np.flatnonzero((digests != row_codec.NO_DIGEST) & (digests != row_codec.UNKNOWN_DIGEST))
    return indices, compute_vector_keys(rows["id"].take(indices).to_pylist(), digests[indices])
