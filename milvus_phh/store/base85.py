"""Rows of bytes as text, five characters to four bytes. The standard library's codec loops in Python."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from milvus_phh.records.batch import to_binary_array

ZERO = "!"
_POWERS = (85 ** np.arange(4, -1, -1)).astype(np.uint32)


def count_digits(byte_count: int) -> int:
    return -(-byte_count // 4) * 5


def encode_digits(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the ASCII digits of each row, which is first padded with zeros to a multiple of four bytes."""
    words = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(">u4").astype(np.uint32)
    digits = np.stack([(words // power % 85).astype(np.uint8) for power in _POWERS], axis=2) + np.uint8(ord(ZERO))
    return digits.reshape(len(rows), count_digits(rows.shape[1]))


def decode_digits(digits: NDArray[np.uint8], byte_count: int) -> NDArray[np.uint8]:
    words = (digits - np.uint8(ord(ZERO))).reshape(-1, 5) @ _POWERS
    return np.asarray(words.astype(">u4").view(np.uint8).reshape(len(digits), -(-byte_count // 4) * 4)[:, :byte_count])


def encode(rows: NDArray[np.uint8]) -> pa.Array:
    return to_binary_array(encode_digits(rows)).cast(pa.binary()).cast(pa.string())


def decode(texts: Sequence[str], byte_count: int) -> NDArray[np.uint8]:
    return decode_digits(
        np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), count_digits(byte_count)), byte_count
    )
