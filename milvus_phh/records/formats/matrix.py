"""Conversion of an in-memory matrix to a table with one vector per row."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from milvus_phh.errors import InputError
from milvus_phh.records.arrays import to_float_array


def convert_matrix_to_table(matrix: Any, field: str | None = None) -> pa.Table:
    """Return a table whose `id` is the row number and whose `field`, by default `embedding`, is the row.

    Raises:
        InputError: If `matrix` isn't two-dimensional and numeric.
    """
    with suppress(ValueError):
        is_text = isinstance(matrix, np.ndarray) and matrix.dtype.kind in "SU"
        if not is_text and (values := to_float_array(matrix)).ndim == 2 and values.shape[1]:
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            return pa.table({"id": pa.array(np.arange(len(values))).cast(pa.string()), field or "embedding": vectors})
    actual = (
        f"{matrix.dtype} in {tuple(matrix.shape)}" if hasattr(matrix, "shape") else "rows of other lengths or types"
    )
    raise InputError(f"A matrix must hold real numbers in the shape (n, d), not {actual}.")
