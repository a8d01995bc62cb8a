"""Splitting of sequences into chunks."""

from collections.abc import Iterator, Sequence
from typing import Any, cast


def split_into_chunks[S: Sequence[Any]](values: S, chunk_size: int) -> Iterator[S]:
    return (cast(S, values[start : start + chunk_size]) for start in range(0, len(values), chunk_size))
