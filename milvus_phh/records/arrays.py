"""Conversion of the arrays and tensors of any library to NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_float_array(values: Any) -> NDArray[np.floating]:
    """Return `values` as float32 if they are floats of up to 32 bits, and otherwise as float64.

    Raises:
        ValueError: If they aren't real numbers in a rectangular shape.
    """
    if hasattr(values, "detach"):  # NumPy can't read a torch tensor that has gradients, is on a GPU or is bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [to_float_array(item) for item in values]
    try:
        if (array := np.asarray(values)).dtype.kind == "c":
            raise TypeError
        return array.astype(np.float32 if array.dtype.itemsize <= 4 and array.dtype.kind in "fV" else float, copy=False)
    except TypeError, ValueError, OverflowError, RuntimeError:
        raise ValueError("must be a list of numbers") from None


def is_array(value: object) -> bool:
    """Return whether `value` is a numeric array or tensor, as opposed to a table or a sequence of records."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return hasattr(value, "__dlpack__") and not isinstance(value, np.generic)


def is_vector(value: object) -> bool:
    """Return whether `value` is an array, or a list that starts with a float."""
    return is_array(value) or (
        isinstance(value, list | tuple) and bool(value) and isinstance(value[0], float | np.floating)
    )
