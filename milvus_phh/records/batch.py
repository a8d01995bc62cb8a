"""Validated records, in the Arrow schema that all downstream code reads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from milvus_phh.records import packed
from milvus_phh.records.image_io import compute_image_version
from milvus_phh.records.locations import is_remote, map_requests

VECTOR_FIELDS = ("embedding", "bow")
"""The vector fields, in order of preference."""

COVERAGE_NONE, COVERAGE_PARTIAL, COVERAGE_FULL = 0, 1, 2
"""An encoder's feature coverage of a record: no usable feature, mostly out-of-vocabulary tags, or full coverage."""

SCHEMA = pa.schema(
    {
        "row": pa.int64(),  # the row number in the source, as the user counts it
        "id": pa.string(),
        "file": pa.string(),  # an absolute path
        "image": pa.large_binary(),  # an image that was supplied inline instead of by path
        "outline": pa.int64(),  # the image's perceptual hash; 0 until the image is decoded
        "title": pa.string(),
        "tags": pa.list_(pa.string()),  # in their original spelling
        "terms": pa.list_(pa.string()),  # the same tags, normalized
        "labels": pa.list_(pa.string()),
        "embedding": pa.list_(pa.float32()),
        "bow": pa.list_(pa.float32()),
        "metadata": pa.string(),  # a JSON object
        "clears_tags": pa.bool_(),  # the caller gave the field as None or empty, instead of omitting it
        "clears_title": pa.bool_(),
        "listed": pa.bool_(),  # in the directory's manifest; null if an invalid manifest row may refer to this image
        "doubted": pa.bool_(),  # a sidecar that may describe this image is unreadable
    }
)


RowErrors = dict[int, tuple[str, str]]
"""A mapping from a row's index in its batch to the name of the invalid field and the reason."""


@dataclass(frozen=True)
class RowError:
    """The reason that a row was rejected."""

    source: str
    row: int
    id: str | None
    field: str
    reason: str
    superseded: bool = False
    """Whether a later row with the same id replaced this one."""

    def __str__(self) -> str:
        id_suffix = f" (id {self.id[:80]!r})" if self.id else ""
        return f"{self.source}, row {self.row}{id_suffix}: {self.field}{self.field and ' '}{self.reason}"


@dataclass(frozen=True)
class Batch:
    """Validated rows from one source. Batches derived from this one share its `errors` list."""

    table: pa.RecordBatch
    source: str
    errors: list[RowError] = field(default_factory=list)
    extractor: str = ""
    """The fingerprint of the extractor that computed the vectors; empty if the user supplied them."""
    ids_are_paths: bool = False
    """Whether ids derive from locations, as the user supplied none. Such rows must not replace different records."""

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, column_name: str) -> pa.Array:
        return self.table.column(column_name)

    def __contains__(self, column_name: str) -> bool:
        return column_name in self.table.schema.names

    def get_valid_mask(self, column_name: str) -> NDArray[np.bool_]:
        """Return a mask of the rows in which the column is not null."""
        return np.asarray(self[column_name].is_valid())

    def get_image_mask(self) -> NDArray[np.bool_]:
        return self.get_valid_mask("file") | self.get_valid_mask("image")

    def get_images(self) -> list[str | bytes | None]:
        """Return each row's inline image bytes, else its file path, else None."""
        pairs = zip(self["image"].to_pylist(), self["file"].to_pylist(), strict=True)
        return [image or file for image, file in pairs]

    def compare_rows(self, other: Batch, *column_names: str) -> NDArray[np.bool_]:
        """Return a mask of the rows that equal the same row of `other` in all `column_names`. Null equals null."""
        equal_mask = np.ones(len(self), bool)
        for name in column_names:
            left, right = (
                pc.binary_join(batch[name], "\x1f") if name == "tags" else batch[name] for batch in (self, other)
            )
            equal_mask &= np.asarray(pc.equal(left, right).fill_null(False)) | ~(
                self.get_valid_mask(name) | other.get_valid_mask(name)
            )
        return equal_mask

    def make_mask(self, row_indices: Iterable[int]) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self)), list(row_indices))

    def get_id_mask(self, ids: list[str]) -> NDArray[np.bool_]:
        return np.asarray(pc.is_in(self["id"], pa.array(ids, pa.string())))

    def filter_rows(self, keep_mask: NDArray[np.bool_]) -> Batch:
        return self if keep_mask.all() else replace(self, table=self.table.filter(keep_mask))

    def slice(self, start: int, end: int) -> Batch:
        return replace(self, table=self.table[start:end])

    def split(self, max_rows: int) -> Iterator[Batch]:
        """Split into batches of at most `max_rows` rows. An empty batch yields one batch, to preserve its `errors`."""
        return (self.slice(start, start + max_rows) for start in range(0, max(len(self), 1), max_rows))

    def with_columns(self, **columns: pa.Array) -> Batch:
        """Return a copy with `columns` added or replaced."""
        existing_columns = dict(zip(self.table.schema.names, self.table.columns, strict=True))
        return replace(self, table=pa.record_batch(existing_columns | columns))

    def replace_values(self, other: Batch, row_mask: NDArray[np.bool_], *column_names: str) -> Batch:
        """Return a batch that takes the values of `column_names` from `other` where `row_mask` is True."""
        if not row_mask.any():
            return self
        indices = np.arange(len(self)) + len(self) * row_mask
        return self.with_columns(
            **{name: pa.concat_arrays([self[name], other[name]]).take(indices) for name in column_names}
        )

    def set_null(self, column_name: str, row_mask: NDArray[np.bool_]) -> Batch:
        """Return a batch in which the column is null where `row_mask` is True."""
        if not row_mask.any():
            return self
        return self.with_columns(**{column_name: self[column_name].take(pa.array(np.arange(len(self)), mask=row_mask))})

    def reject(self, row_errors: RowErrors, *, superseded: bool = False) -> Batch:
        """Return a batch without the rows in `row_errors`, and append a RowError for each to `errors`."""
        keep_mask = np.ones(len(self), bool)
        for row_index in sorted(row_errors):
            keep_mask[row_index] = False
            row_number, record_id = self["row"][row_index].as_py(), self["id"][row_index].as_py()
            self.errors.append(RowError(self.source, row_number, record_id, *row_errors[row_index], superseded))
        return self.filter_rows(keep_mask)

    def to_matrix(self, column_name: str, dimension: int) -> NDArray[np.float32]:
        """Convert a vector column to a matrix of shape (row_count, dimension), with zeros for null rows."""
        values = np.asarray(self[column_name].flatten()).reshape(-1, dimension)
        if len(values) == len(self):
            return values
        matrix = np.zeros((len(self), dimension), np.float32)
        matrix[self.get_valid_mask(column_name)] = values
        return matrix

    def to_byte_matrix(self, column_name: str) -> NDArray[np.uint8]:
        """Convert a column made by `to_binary_array` back to a matrix of shape (row_count, byte_width)."""
        column, byte_width = self[column_name], self[column_name].type.byte_width
        data = np.frombuffer(column.buffers()[1] or b"", np.uint8)
        return data[column.offset * byte_width :][: len(self) * byte_width].reshape(len(self), byte_width)

    def hash_ids(self) -> NDArray[np.bytes_]:
        return hash_ids(self["id"].to_pylist())

    def has_packed_images(self) -> bool:
        return bool(pc.any(pc.match_substring(self["file"], ",sha=")).as_py())

    def hash_distinct_ids(self) -> NDArray[np.bytes_]:
        """Return id hashes that are equal only if one row supersedes the other.

        Different packed images that share an id get different hashes.
        """
        if not self.has_packed_images():
            return self.hash_ids()
        return hash_ids(
            list(map(packed.derive_alternate_id, self["id"].to_pylist(), self["file"].to_pylist(), strict=True))
        )

    def with_content_hashes(self) -> Batch:
        """Return a copy with the columns `stamp`, a hash of the record and its image, and `photo_digest`.

        `photo_digest` depends on the image only.
        """
        text_columns = [self[name].fill_null("") for name in ("id", "file", "title", "metadata")]
        joined_text = pc.binary_join_element_wise(*text_columns, pc.binary_join(self["tags"], "\x1f"), "\x1e")
        images, vector_mask = self.get_images(), np.any([self.get_valid_mask(name) for name in VECTOR_FIELDS], axis=0)
        # If a row has a vector, its image is only displayed, so a remote image does not justify a request.
        versioned_images = [
            None if has_vector and is_remote(image) else image
            for image, has_vector in zip(images, vector_mask, strict=True)
        ]
        hashes = list(
            map_requests(
                lambda image: compute_image_version(image) if image else 0,
                versioned_images,
                remote=any(map(is_remote, versioned_images)),
            )
        )
        image_digests = list(map(_compute_image_digest, images, hashes, strict=True))
        for column in (joined_text, *(self[name] for name in VECTOR_FIELDS if self[name].null_count < len(self))):
            pairs = zip(_get_row_buffers(column), hashes, strict=True)
            hashes = [xxh3_64_intdigest(buffer, seed) if len(buffer) else seed for buffer, seed in pairs]
        return self.with_columns(stamp=pa.array(_to_int64(hashes)), photo_digest=pa.array(_to_int64(image_digests)))

    def hash_vectors(self, column_name: str) -> NDArray[np.int64]:
        """Return a 64-bit hash of each row's vector, or 0 for a row without one."""
        return _to_int64(
            [xxh3_64_intdigest(buffer) if len(buffer) else 0 for buffer in _get_row_buffers(self[column_name])]
        )


def hash_ids(ids: Sequence[str]) -> NDArray[np.bytes_]:
    """Return a 128-bit hash of each id. The hashes determine the sampling order and the primary keys in Milvus."""
    return np.frombuffer(b"".join([xxh3_128_digest(record_id.encode()) for record_id in ids]), "S16")


def to_binary_array(matrix: NDArray[np.uint8]) -> pa.Array:
    """Convert a matrix of shape (row_count, byte_width) to a fixed-size binary array."""
    return pa.Array.from_buffers(pa.binary(matrix.shape[1]), len(matrix), [None, pa.py_buffer(matrix.tobytes())])


def get_list_lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def to_list_array(values: Any, lengths: NDArray[np.integer], *, empty_is_null: bool = False) -> pa.Array:
    """Split the flat `values` into consecutive lists of the specified `lengths`."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(lengths == 0) if empty_is_null else None)


def _get_row_buffers(column: pa.Array) -> list[Any]:
    """Return a bytes-like object for each row of a string or vector column."""
    if pa.types.is_string(column.type):
        return list(column.cast(pa.binary()).to_pylist())
    values, ends = np.asarray(column.flatten()).data, np.cumsum(get_list_lengths(column)).tolist()
    return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def is_moved_file(path: str, previous_path: str, previous_digest: int) -> bool:
    """Return whether `path` has the size and mtime of the image that had `previous_digest` at `previous_path`."""
    return bool(_to_int64([_compute_image_digest(previous_path, compute_image_version(path))])[0] == previous_digest)


def _compute_image_digest(image: str | bytes | None, version: int) -> int:
    """Hash a file's path with its `version`. For an inline or packed image, `version` is already a content hash."""
    return (
        xxh3_64_intdigest(image.encode(), version)
        if isinstance(image, str) and not packed.parse_digest(image)
        else version
    )


def _to_int64(unsigned_hashes: list[int]) -> NDArray[np.int64]:
    return np.array(unsigned_hashes, np.uint64).view(np.int64)
