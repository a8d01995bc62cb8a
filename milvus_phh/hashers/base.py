"""The interfaces of a hasher and of its training corpus."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import ConfigDict, Field

from milvus_phh.errors import InputError
from milvus_phh.matrices import Array, Views, count_rows, get_nonblank_mask, take_rows

Bits = Annotated[int, Field(ge=1, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
DEFAULT_BITS = 256
SAMPLE_ROWS = 8192


class Corpus(Protocol):
    """Training records, which need not fit in memory."""

    row_count: int
    sample: Views
    """Up to SAMPLE_ROWS records that aren't blank, in random order."""

    def map[T](self, statistic: Callable[[Views], T]) -> Iterator[T]:
        """Yield `statistic` of each batch, in one pass over the records. It may run in another process."""


class InMemoryCorpus:
    """A corpus whose matrices are in memory."""

    def __init__(self, views: Views, seed: int = 0) -> None:
        self._views, self.row_count = views, count_rows(views)
        nonblank_indices = np.flatnonzero(get_nonblank_mask(views))
        if not len(nonblank_indices):
            raise InputError(f"No training data: all {self.row_count} rows are zero in every view.")
        self.sample = take_rows(views, np.random.default_rng(seed).permutation(nonblank_indices)[:SAMPLE_ROWS])

    def map[T](self, statistic: Callable[[Views], T]) -> Iterator[T]:
        return (
            statistic(take_rows(self._views, slice(start, start + 4096))) for start in range(0, self.row_count, 4096)
        )


def total(corpus: Corpus, statistic: Callable[[Views], dict[Any, Any]]) -> dict[Any, Any]:
    """Sum the dicts that `statistic` returns for the batches of `corpus`, key by key."""
    sums: dict[Any, Any] = {}
    for batch_sums in corpus.map(statistic):
        sums = {key: sums[key] + value for key, value in batch_sums.items()} if sums else batch_sums
    return sums


@dataclass(kw_only=True)
class Hasher(ABC):
    """The base class of hashers.

    The dataclass fields are the settings. `fit` writes every learned array to `state`, which the encoder file stores.
    """

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
    max_tags: ClassVar[int] = 1000

    bits: Bits = DEFAULT_BITS
    seed: Seed = 0

    def __post_init__(self) -> None:
        self.state: dict[str, Array] = {}

    @classmethod
    def get_default_bits(cls, view: str | None) -> int:
        """Return the code length for an encoder with this visual `view`, if no setting gives one."""
        return cls.bits

    @abstractmethod
    def fit(self, corpus: Corpus) -> None: ...

    @abstractmethod
    def project(self, views: Views) -> Array:
        """Return the (rows, bits) activations. A bit is set where its activation is positive."""

    @property
    def semantic_bits(self) -> int:
        """The number of leading bits that depend on tags as well as the visual view, and count in a hit's score."""
        return self.bits

    def compute_feature_importances(self) -> dict[str, Array]:
        """Return a (features, bits) matrix for each view: the influence of each feature on each bit."""
        return {name.removeprefix("weights."): array for name, array in self.state.items() if "weights." in name}

    def require_rank(self, rank: int) -> None:
        """Raise InputError if `rank`, the number of available eigenvectors, is less than `bits`."""
        if rank < self.bits:
            raise InputError(
                f"This hasher needs one eigenvector per bit, but bits={self.bits} and the records have rank {rank}."
                " Use fewer bits, or the hasher phh."
            )
