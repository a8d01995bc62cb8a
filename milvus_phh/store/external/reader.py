"""What the readers of a server's and of a Lite file's collection have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from milvus_phh.errors import InputError
from milvus_phh.records import Reader, ReadOptions
from milvus_phh.records.raw import Part, RawBatch, load_part
from milvus_phh.store.address import Address
from milvus_phh.store.external.fields import FieldMapping
from milvus_phh.store.external.index import SourceIndex, SourceSearcher
from milvus_phh.store.milvus.table import MilvusTable

MAX_NORM_VARIATION = 0.01
"""The standard deviation of the vectors' norms over their mean, up to which every metric gives the cosine's order."""


@dataclass(frozen=True)
class CollectionReader(Reader):
    address: Address
    name: str
    ignore_metric: bool = False

    def __str__(self) -> str:
        return f"collection {self.name!r} in {self.address}"

    def iter_parts(self, read_options: ReadOptions) -> Iterator[Part]:
        """A part raises InputError if the collection's metric orders its vectors differently than the cosine does."""
        mapping = self.read_mapping(read_options)
        metric = self.describe_index(mapping).metric
        for part in self._iter_pages(mapping):
            is_checked = metric not in (None, "COSINE") and not self.ignore_metric
            yield partial(self._load_with_equal_norms, part, mapping, metric) if is_checked else part

    def read_mapping(self, read_options: ReadOptions) -> FieldMapping:
        return FieldMapping.from_schema(self._read_schema(), str(self), read_options)

    @contextmanager
    def open_searcher(self, read_options: ReadOptions) -> Iterator[SourceSearcher]:
        mapping = self.read_mapping(read_options)
        if not (index := self.describe_index(mapping)).metric:
            raise InputError(f"The {self} has no index on {mapping.vector_field!r}, so it can't be searched.")
        with self._open_table() as table:
            yield SourceSearcher(table, mapping, index)

    @abstractmethod
    def describe_index(self, mapping: FieldMapping) -> SourceIndex: ...

    @abstractmethod
    def _read_schema(self) -> Any:
        """Return the CollectionSchema message, or raise NotFoundError."""

    @abstractmethod
    def _iter_pages(self, mapping: FieldMapping) -> Iterator[Part]: ...

    @abstractmethod
    def _open_table(self) -> AbstractContextManager[MilvusTable]:
        """Yield the collection, ready to be searched."""

    def _load_with_equal_norms(self, part: Part, mapping: FieldMapping, metric: str | None) -> RawBatch:
        raw_batch = load_part(part)
        vectors = raw_batch.columns[mapping.column_by_field[mapping.vector_field]]
        norms = np.linalg.norm(np.asarray(vectors.flatten()).reshape(-1, mapping.dimension), axis=1)
        if len(norms := norms[norms > 0]) and norms.std() > MAX_NORM_VARIATION * norms.mean():
            raise InputError(
                f"The {self} has the metric {metric}, and its vectors have norms from {norms.min():.3g} to"
                f" {norms.max():.3g}. milvus-phh ranks by the cosine, so it would return other neighbours.\n"
                "To go on all the same, pass --ignore-metric, or ignore_metric=True to read_collection."
            )
        return raw_batch
