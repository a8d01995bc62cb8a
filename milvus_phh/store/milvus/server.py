"""The backend for a Milvus server."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from milvus_phh.errors import InputError, StoreError
from milvus_phh.files import expand_user_path
from milvus_phh.records.conditions import Value
from milvus_phh.store.address import Address
from milvus_phh.store.backend import RecordTable, TableSchema, WriteLock
from milvus_phh.store.errors import RequestError
from milvus_phh.store.filters import format_value
from milvus_phh.store.hamming_index import HammingIndex
from milvus_phh.store.milvus import lock
from milvus_phh.store.milvus.rpc import CHANNEL_OPTIONS, RpcClient
from milvus_phh.store.milvus.server_tables import VECTOR_FIELD, SearchLimits, ServerTable, ServerVectorTable
from milvus_phh.store.milvus.table import MilvusTable

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 2**22
MIN_FLOAT_DIMENSION = 2
SERVER_CHANNEL_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.min_reconnect_backoff_ms", 2000),  # gRPC gives each attempt to connect this long; its default is 20 s
    ("grpc.keepalive_time_ms", 30_000),  # routers drop an idle connection without telling either end
    ("grpc.keepalive_permit_without_calls", True),
]


class ServerBackend:
    """It implements Backend."""

    def __init__(self, address: Address) -> None:
        self.address, self.client, self._search_limits = address, ServerClient(address), SearchLimits()

    def open_record_table(self, name: str, schema: TableSchema) -> ServerTable:
        return ServerTable(MilvusTable(self.client, name, schema), self._search_limits)

    def open_vector_table(self, name: str, dimension: int) -> ServerVectorTable:
        padded_dimension = max(dimension, MIN_FLOAT_DIMENSION)
        schema = TableSchema(vector_field=VECTOR_FIELD, vector_type="FloatVector", dimension=padded_dimension)
        return ServerVectorTable(self.open_record_table(name, schema), dimension)

    def list_tables(self) -> list[str]:
        return list(self.client.call("ShowCollections").collection_names)

    def has_table(self, name: str) -> bool:
        return MilvusTable(self.client, name).exists()

    def is_managed_table(self, name: str) -> bool:
        return MilvusTable(self.client, name).is_managed()

    def release_table(self, name: str) -> None:
        MilvusTable(self.client, name).call("ReleaseCollection")

    def drop_table(self, name: str) -> None:
        if (table := MilvusTable(self.client, name)).exists() and table.is_managed():
            for alias in table.describe().aliases:  # Milvus refuses to drop a table that has one
                logger.info("Dropping the alias %r with its table %s.", alias, name)
                self.client.call("DropAlias", alias=alias)
            table.call("DropCollection")

    def set_alias(self, alias: str, table_name: str) -> None:
        current = MilvusTable(self.client, alias)
        try:
            is_managed = current.is_managed()
        except RequestError:
            self.client.call("CreateAlias", collection_name=table_name, alias=alias)
            return
        if not is_managed:
            raise StoreError(f"{alias!r} now names another program's collection, so it is left unchanged.")
        # `alias` moves last, so that a retry after a crash still finds the others.
        for name in [*set(current.describe().aliases) - {alias}, alias]:
            self.client.call("AlterAlias", collection_name=table_name, alias=name)

    def acquire_write_lock(
        self, catalog_table: RecordTable, keys: Sequence[str] | None
    ) -> AbstractContextManager[WriteLock]:
        assert isinstance(catalog_table, ServerTable)
        return lock.acquire_write_lock(catalog_table, keys)

    def choose_index(self, row_count: int, code_bytes: int, index_type: str | None) -> HammingIndex:
        return HammingIndex.choose(row_count, code_bytes, index_type)

    def build_element_filter(self, field: str, values: list[Value]) -> str:
        return f"json_contains_any({field}, {format_value(values)})"

    def build_term_filter(self, list_name: str, terms: Sequence[str]) -> str:
        return self.build_element_filter(f'tags["{list_name}"]', list(terms))

    def require_features(self, *, index_type: str | None = None, has_remote_writers: bool = False) -> None:
        """A server has them all."""

    def validate_new_name(self, name: str) -> None:
        """A server distinguishes all names."""

    def verify_once(self, collection: str, verify: Callable[[], None]) -> None:
        """A server's tables aren't copied as a file."""

    def compact(self) -> None:
        """A server compacts by itself."""

    def get_client_uri(self) -> str:
        return str(self.address)

    def close(self) -> None:
        self.client.close()


class ServerClient(RpcClient):
    """It can be pickled, so a task on a cluster can refer to tables. Each worker process then connects once."""

    def __init__(self, address: Address) -> None:
        super().__init__(address, partial(_open_channel, address), address.timeout, MAX_REQUEST_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_process_client, (self.address,)


@cache
def _get_process_client(address: Address) -> ServerClient:
    return ServerClient(address)


def _open_channel(address: Address) -> grpc.Channel:
    parts, tls = urlsplit(address.uri), address.tls
    is_secure = parts.scheme == "https"
    target = parts.netloc.rpartition("@")[2] + ("" if parts.port else ":443" if is_secure else ":19530")
    if not is_secure:
        return grpc.insecure_channel(target, SERVER_CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(*map(_read_pem, (tls.ca_file, tls.key_file, tls.cert_file)))
    name_override = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.secure_channel(target, credentials, SERVER_CHANNEL_OPTIONS + name_override)


def _read_pem(path: Path | None) -> bytes | None:
    try:
        return expand_user_path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
