"""Rows' primary keys, and conditions that pick rows by them in bounded pieces."""

import base64
import string
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from milvus_phh.records.batch import hash_ids
from milvus_phh.slicing import split_into_chunks

KEY = "key"
KEY_BYTES, KEY_CHARACTERS = 12, 16
DIGITS = "".join(sorted(string.ascii_letters + string.digits + "+/"))
_BOUND_CHARACTERS = 4


def record_keys(ids: Sequence[str]) -> list[str]:
    return _as_keys(_hashes(ids))


def vector_keys(ids: Sequence[str], digests: NDArray[np.int64]) -> list[str]:
    """Each begins as its record's key does, so that one range of keys holds both."""
    hashes = _hashes(ids)
    hashes[:, -8:] ^= digests.astype("<i8").view(np.uint8).reshape(-1, 8)
    return _as_keys(hashes)


def among(keys: Sequence[str], operator: str = "in") -> str:
    """Keys are made by this package, and so need no escaping."""
    return f'{KEY} {operator} ["' + '","'.join(keys) + '"]'


def key_ranges(rows: int, each: int, digits: str = DIGITS, after: str = "") -> Iterator[str]:
    """Conditions that cut a table into pieces of about `each` rows. Keys are hashes, so they spread evenly.

    Milvus's own iterators are not used: they need a limit, and some releases then drop rows.
    """
    pieces, shape = max(-(-rows // each), 1), [len(digits)] * _BOUND_CHARACTERS
    starts = np.unravel_index(np.arange(pieces) * np.prod(shape) // pieces, shape)
    bounds = ["".join(digits[digit] for digit in start) for start in zip(*starts, strict=True)]
    for low, high in zip(bounds, [*bounds[1:], "~"], strict=True):
        if after < high:
            yield f'"{max(low, after and after + "~")}" <= {KEY} < "{high}"'


def _hashes(ids: Sequence[str]) -> NDArray[np.uint8]:
    return hash_ids(ids).view(np.uint8).reshape(-1, 16)[:, :KEY_BYTES].copy()


def _as_keys(hashes: NDArray[np.uint8]) -> list[str]:
    text = base64.b64encode(hashes.tobytes()).decode()
    return list(split_into_chunks(text, KEY_CHARACTERS))
