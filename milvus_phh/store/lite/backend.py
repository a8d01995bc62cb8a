"""The backend for a Milvus Lite file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from milvus_phh.errors import InputError
from milvus_phh.records.conditions import Value
from milvus_phh.store.address import Address
from milvus_phh.store.backend import CATALOG_CONDITION, RecordTable, TableSchema, WriteLock
from milvus_phh.store.filters import ALWAYS, format_value, join_conditions
from milvus_phh.store.hamming_index import EXACT_INDEX, HammingIndex
from milvus_phh.store.keys import KEY
from milvus_phh.store.lite import sqlite, term_dictionary
from milvus_phh.store.lite.database import LiteDatabase
from milvus_phh.store.lite.record_table import LiteTable
from milvus_phh.store.lite.vector_table import LiteVectorTable
from milvus_phh.store.milvus.table import MilvusTable

MAX_ELEMENT_SCANS = 16


class LiteBackend:
    """It implements Backend."""

    def __init__(self, address: Address) -> None:
        self.address, self._database = address, LiteDatabase(address)
        self.client, self._path = self._database.client, self._database.path

    def open_record_table(self, name: str, schema: TableSchema) -> LiteTable:
        return LiteTable(self._database, MilvusTable(self.client, name, schema))

    def open_vector_table(self, name: str, dimension: int) -> LiteVectorTable:
        return LiteVectorTable(self._database, name, dimension)

    def list_tables(self) -> list[str]:
        with self._database.lock_writes():
            return [*self.client.call("ShowCollections").collection_names, *sqlite.list_side_tables(self._path)]

    def has_table(self, name: str) -> bool:
        return self._path.exists() and MilvusTable(self.client, name).exists()

    def is_managed_table(self, name: str) -> bool:
        return MilvusTable(self.client, name).is_managed()

    def release_table(self, name: str) -> None:
        """Lite would load the table again at the next delete."""

    def drop_table(self, name: str) -> None:
        with self._database.lock_writes():
            if (table := MilvusTable(self.client, name)).exists() and table.is_managed():
                with self._database.change_table(name):
                    sqlite.erase_rows(self._path, name, None)
                    table.call("DropCollection")
                    self._database.marker_file.set_garbage(name, 0, 0)
            with sqlite.open_transaction(self._path) as connection:
                connection.execute(f"drop table if exists {sqlite.quote_side_table(name)}")

    def set_alias(self, alias: str, table_name: str) -> None:
        """Lite has no aliases."""

    @contextmanager
    def acquire_write_lock(self, catalog_table: RecordTable, keys: Sequence[str] | None) -> Iterator[WriteLock]:
        with self._database.lock_writes():
            if not (columns := catalog_table.query(CATALOG_CONDITION, [KEY, "value"]))[KEY]:
                catalog_table.load()  # a writer that wrongly found no state would drop the collection's tables
                columns = catalog_table.query(CATALOG_CONDITION, [KEY, "value"])
            yield WriteLock(dict(zip(columns[KEY], columns["value"], strict=True)))

    def choose_index(self, row_count: int, code_bytes: int, index_type: str | None) -> HammingIndex:
        return EXACT_INDEX

    def build_element_filter(self, field: str, values: list[Value]) -> str:
        return _build_contains_any(field, values) if len(values) <= MAX_ELEMENT_SCANS else ALWAYS

    def build_term_filter(self, list_name: str, terms: Sequence[str]) -> str:
        known_terms = term_dictionary.filter_known_terms(self._path, list_name, terms)
        return _build_contains_any(f'tags["{list_name}"]', known_terms)

    def require_features(self, *, index_type: str | None = None, has_remote_writers: bool = False) -> None:
        if index_type not in (None, "BIN_FLAT"):
            raise InputError(f"Milvus Lite has no {index_type} index. Use BIN_FLAT, or a Milvus server.")
        if has_remote_writers:
            raise InputError("A cluster's workers write to Milvus themselves, so --scheduler needs a server's --uri.")

    def validate_new_name(self, name: str) -> None:
        for existing in self.list_tables():
            if existing.lower() == name.lower() and existing != name:
                raise InputError(
                    f"Milvus Lite can't tell {name!r} from the existing {existing!r}. Choose another name."
                )

    def verify_once(self, collection: str, verify: Callable[[], None]) -> None:
        if collection not in (verification_log := self._database.file.verification_log):
            with self._database.lock_writes():
                verify()
                verification_log.add(collection)

    def compact(self) -> None:
        with self._database.lock_writes():
            if not self.client.call("ShowCollections").collection_names:
                term_dictionary.drop_dictionary(self._path)
            sqlite.compact(self._path)

    def get_client_uri(self) -> str:
        return self._database.file.find_or_start_server(self.client.timeout)

    def close(self) -> None:
        self._database.close()


def _build_contains_any(field: str, values: Sequence[Value]) -> str:
    """Each value costs a scan. Lite's `json_contains_any` overruns a buffer if it is given more than one text."""
    return join_conditions("or", [f"json_contains({field}, {format_value(value)})" for value in values])
