"""Reading a collection from a server, in ranges of its key that together hold every row."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.records.raw import Part, RawBatch
from milvus_phh.store.errors import NotLoadedError, ReplyTooLargeError
from milvus_phh.store.external.fields import FieldMapping, decode_field_data
from milvus_phh.store.external.index import SourceIndex
from milvus_phh.store.external.reader import CollectionReader
from milvus_phh.store.filters import format_value
from milvus_phh.store.milvus.expressions import escape_supplementary_characters
from milvus_phh.store.milvus.server import ServerClient
from milvus_phh.store.milvus.server_tables import MAX_REPLY_ROWS
from milvus_phh.store.milvus.table import MilvusTable

type _Bounds = tuple[Any, Any]
"""The keys above the first, and up to the second. None is no bound."""


class ServerReader(CollectionReader):
    def describe_index(self, mapping: FieldMapping) -> SourceIndex:
        indexes = self._table.call("DescribeIndex").index_descriptions
        return SourceIndex.from_pairs(
            pair for index in indexes if index.field_name == mapping.vector_field for pair in index.params
        )

    def _read_schema(self) -> Any:
        if not self._table.exists():
            raise NotFoundError(f"There is no {self}. Check --from-collection and --from-uri.")
        try:
            self._table.count(consistency="strong")  # after that, every earlier write is visible
        except NotLoadedError:
            raise InputError(f"The {self} isn't loaded, and Milvus reads only what is. Load it first.") from None
        return self._table.describe().schema

    def _open_table(self) -> AbstractContextManager[MilvusTable]:
        return nullcontext(self._table)

    def _iter_pages(self, mapping: FieldMapping) -> Iterator[Part]:
        row_number = 1
        for bounds, row_count in self._split_bounds(mapping.key_field, (None, None), mapping.page_size):
            yield partial(self._read_raw_batch, mapping, bounds, row_number)
            row_number += row_count

    @cached_property
    def _table(self) -> MilvusTable:
        return MilvusTable(ServerClient(self.address), self.name)

    def _read_raw_batch(self, mapping: FieldMapping, bounds: _Bounds, first_row_number: int) -> RawBatch:
        return mapping.build_raw_batch(self._read_field_data(mapping, bounds, mapping.page_size), first_row_number)

    def _read_field_data(self, mapping: FieldMapping, bounds: _Bounds, page_size: int) -> list[Any]:
        """If the reply is too large, or may be truncated, the range is read in smaller ones."""
        try:
            field_data = self._query(mapping.key_field, bounds, list(mapping.column_by_field), MAX_REPLY_ROWS)
            if len(_decode_keys(field_data, mapping.key_field)) >= MAX_REPLY_ROWS // 2:
                raise ReplyTooLargeError(f"Too many keys of the {self} differ only after a control character.")
        except ReplyTooLargeError:
            if page_size == 1:
                raise
            page_size = max(page_size // 4, 1)
            parts = self._split_bounds(mapping.key_field, bounds, page_size)
            return [data for part, _ in parts for data in self._read_field_data(mapping, part, page_size)]
        return field_data

    def _split_bounds(self, key_field: str, bounds: _Bounds, page_size: int) -> Iterator[tuple[_Bounds, int]]:
        """Yield ranges, each with about its row count. A reply's keys only set a bound, as a server may skip some."""
        low, high = bounds
        while keys := _decode_keys(self._query(key_field, (low, high), [key_field], page_size), key_field):
            bound = max(re.split(r"[\x00-\x1f]", key)[0] if isinstance(key, str) else key for key in keys)
            if low is not None and bound <= low:
                break
            yield (low, bound), len(keys)
            low = bound
        if low != high or low is None:
            yield (low, high), len(keys)

    def _query(self, key_field: str, bounds: _Bounds, fields: Sequence[str], limit: int) -> list[Any]:
        pairs = [(operator, bound) for operator, bound in zip((">", "<="), bounds, strict=True) if bound is not None]
        condition = " and ".join(f"{key_field} {operator} {format_value(bound)}" for operator, bound in pairs)
        return list(self._table.query_field_data(escape_supplementary_characters(condition), fields, "eventual", limit))


def _decode_keys(field_data: list[Any], key_field: str) -> list[Any]:
    return [key for data in field_data if data.field_name == key_field for key in decode_field_data(data)]
