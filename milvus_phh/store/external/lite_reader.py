"""Reading a collection from Lite's file, where each row is a serialized insert. Lite itself would load all of it."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from milvus_phh.errors import InputError, NotFoundError, UnavailableError
from milvus_phh.records.raw import Part
from milvus_phh.store.external.fields import FieldMapping
from milvus_phh.store.external.index import SourceIndex
from milvus_phh.store.external.reader import CollectionReader
from milvus_phh.store.lite import sqlite
from milvus_phh.store.milvus.table import MilvusTable
from milvus_phh.store.milvus.wire import milvus_pb2, schema_pb2

SELECT_SCHEMAS = "select collection_name, cast(blob_field as blob) from collection_meta where meta_type = 'schema'"
SELECT_INDEXES = (
    "select cast(blob_field as blob) from collection_meta where meta_type = 'index' and collection_name = ?"
)


class LiteReader(CollectionReader):
    def describe_index(self, mapping: FieldMapping) -> SourceIndex:
        """Each index is a FieldIndexMeta, which pymilvus lacks. Two other messages have its field numbers."""
        field_id = next(field.fieldID for field in self._read_schema().fields if field.name == mapping.vector_field)
        blobs = [blob for (blob,) in self._select_rows(SELECT_INDEXES, self.name)]
        blob = next((blob for blob in blobs if schema_pb2.FieldSchema.FromString(blob).fieldID == field_id), b"")
        pairs = milvus_pb2.CreateIndexRequest.FromString(blob).extra_params
        index = SourceIndex.from_pairs(pairs)
        return (
            index if index.index_type in (None, "IVF_FLAT") else replace(index, index_type="FLAT")
        )  # Lite has no other

    def _read_schema(self) -> Any:
        path = Path(self.address.uri)
        if path.is_dir():
            raise InputError(f"{path} is a database of Milvus Lite 3, which can't be read. Save its rows as Parquet.")
        if not path.exists():
            raise NotFoundError(f"{path} doesn't exist. Check --from-uri.")
        if self.name not in (schemas := dict(self._select_rows(SELECT_SCHEMAS))):
            raise NotFoundError(f"There is no {self}. It has: {', '.join(schemas) or 'none'}.")
        return schema_pb2.CollectionSchema.FromString(schemas[self.name])

    @contextmanager
    def _open_table(self) -> Iterator[MilvusTable]:
        """Lite serves a copy of the file, since it would lock and change the original."""
        from milvus_phh.store.lite.database import LiteDatabase  # it can't be imported on Windows

        with tempfile.TemporaryDirectory(prefix="milvus-phh-") as directory:
            copy_path = Path(directory, "source.db")
            self._read_unlocked(partial(shutil.copyfile, self.address.uri, copy_path))
            with closing(LiteDatabase(replace(self.address, uri=str(copy_path)))) as database:
                (table := MilvusTable(database.client, self.name)).call("LoadCollection")
                yield table

    def _iter_pages(self, mapping: FieldMapping) -> Iterator[Part]:
        select_page = (
            f'select id, cast(data as blob) from "{self.name}" where id > ? order by id limit {mapping.page_size}'
        )
        last_row_id, row_number = 0, 1
        while rows := self._select_rows(select_page, str(last_row_id)):
            messages = schema_pb2.BytesArray.FromString(b"".join(data for _, data in rows)).data
            yield mapping.build_raw_batch(map(schema_pb2.FieldData.FromString, messages), row_number)
            last_row_id, row_number = rows[-1][0], row_number + len(rows)

    def _select_rows(self, statement: str, *parameters: str) -> list[Any]:
        return self._read_unlocked(partial(sqlite.select_rows, Path(self.address.uri), statement, *parameters))

    def _read_unlocked[T](self, read: Callable[[], T]) -> T:
        """It takes no lock, which would make the other program's writes fail."""
        path, deadline = Path(self.address.uri), time.monotonic() + self.address.timeout
        while (result := sqlite.read_optimistically(path, read)) is None:
            if time.monotonic() > deadline:
                raise UnavailableError(f"{self.address} keeps changing, or a write to it was interrupted. Try it idle.")
            time.sleep(0.02)
        return result
