"""Reader for .npy files with one vector per row. An id is the file name and the 0-based row, as in vectors.npy:7."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib import format as npy_format

from milvus_phh.errors import InputError
from milvus_phh.records import limits
from milvus_phh.records.batch import to_list_array
from milvus_phh.records.formats.arrow import VALUES_PER_CHUNK
from milvus_phh.records.locations import Location
from milvus_phh.records.raw import ROWS_PER_BATCH, Part, RawBatch


@dataclass(frozen=True)
class _NpyFile:
    path: Location
    data_offset: int
    """In bytes from the start of the file."""
    row_count: int
    dimension: int
    dtype: np.dtype
    is_fortran_order: bool

    def read_chunk(self, id_prefix: str, rows: range) -> RawBatch:
        # Each span is a contiguous range of the file: (index of the first value, value count).
        if self.is_fortran_order:
            spans = [(column * self.row_count + rows.start, len(rows)) for column in range(self.dimension)]
        else:
            spans = [(rows.start * self.dimension, len(rows) * self.dimension)]
        arrays = []
        with self.path.open("rb") as file:
            for start_index, value_count in spans:
                file.seek(self.data_offset + start_index * self.dtype.itemsize)
                arrays.append(np.frombuffer(file.read(value_count * self.dtype.itemsize), self.dtype))
        values = np.stack(arrays, axis=1).ravel().astype(np.float64 if self.dtype.itemsize > 4 else np.float32)
        vectors = to_list_array(values, np.full(len(rows), self.dimension))
        columns = {"id": [f"{id_prefix}:{row}" for row in rows], "embedding": vectors, "row": list(rows)}
        return RawBatch(str(self.path), self.path.parent, rows, columns, ids_are_paths=True)


def read_npy_parts(path: Location, id_prefix: str) -> Iterator[Part]:
    """Yield tasks that each read one chunk of rows, with ids of the form `id_prefix:row`.

    Raises:
        InputError: If the file is unreadable or truncated, or doesn't contain one numeric vector per row.
    """
    npy_file = _read_header(path)
    chunk_size = min(VALUES_PER_CHUNK // npy_file.dimension, ROWS_PER_BATCH)
    for start_row in range(0, npy_file.row_count, chunk_size):
        yield partial(npy_file.read_chunk, id_prefix, range(start_row, min(start_row + chunk_size, npy_file.row_count)))


def _read_header(path: Location) -> _NpyFile:
    try:
        with path.open("rb") as file:
            is_version_1 = npy_format.read_magic(file) == (1, 0)
            header = (npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0)(file)
            (shape, is_fortran_order, dtype), data_offset, file_size = header, file.tell(), file.seek(0, 2)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as a NumPy file: {error}") from None
    row_count, *row_shape = shape if len(shape) > 1 else (1, *shape)
    # A row may have extra axes of length 1, as in the shape (n, 1, d).
    if (
        dtype.kind not in "fiu"
        or not 1 < math.prod(row_shape) == max(row_shape, default=0) <= limits.MAX_VECTOR_DIMENSION
    ):
        raise InputError(
            f"{path} has dtype {dtype} and shape {shape}. It must be numeric, with one vector per row"
            f" of 2 to {limits.MAX_VECTOR_DIMENSION:,} values."
        )
    if file_size < data_offset + math.prod(shape) * dtype.itemsize:
        raise InputError(f"{path} is truncated: it has fewer than the {row_count:,} rows that its header declares.")
    return _NpyFile(path.resolve(), data_offset, row_count, max(row_shape), dtype, is_fortran_order)
