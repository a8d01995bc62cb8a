"""What the store needs from Milvus. A server and Milvus Lite each implement these protocols.

A *table* is one Milvus collection. A user's collection consists of several.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from milvus_phh.records.conditions import Value
from milvus_phh.store.address import Address
from milvus_phh.store.hamming_index import EXACT_INDEX, HammingIndex, SearchParameters
from milvus_phh.store.keys import KEY, KeyRange

type Columns = dict[str, Any]
"""By field name: a sequence of str for VarChar, of bytes for JSON or of int for Int64; a uint8 matrix for a vector."""

type Consistency = Literal["eventual", "strong"] | int
"""A strong read sees every earlier write, and on a server may wait 400 ms for that. With a server's timestamp, a
read sees every write up to it."""

CATALOG_CONDITION = f'{KEY} < "x"'
"""It selects the rows of a catalog apart from its encoder files."""


@dataclass(frozen=True)
class TableSchema:
    """A text key, scalar fields and one vector field. Milvus requires one, so by default it has eight zero bits.

    Attributes:
        scalars: The Milvus type of each scalar field.
        is_mutable: A row may be replaced. Otherwise a key always has the same row.
        indexed_fields: Integer fields for which a server builds an index.
        mapped_fields: Text fields that a server maps from disk, from Milvus 2.4. An older one ignores the request.
    """

    scalars: Mapping[str, str] = field(default_factory=lambda: {KEY: "VarChar"})
    vector_field: str = "unused"
    vector_type: Literal["BinaryVector", "FloatVector"] = "BinaryVector"
    dimension: int = 8
    is_mutable: bool = False
    indexed_fields: Sequence[str] = ()
    mapped_fields: Sequence[str] = ()

    @property
    def is_binary(self) -> bool:
        return self.vector_type == "BinaryVector"

    @property
    def vector_bytes(self) -> int:
        return self.dimension // 8 if self.is_binary else self.dimension * 4


class SearchReply(NamedTuple):
    """Each query's hit count, and the distances and fields of all hits: query by query, nearest first."""

    sizes: list[int]
    distances: NDArray[np.int64]
    columns: Columns


class IndexDescription(NamedTuple):
    """The index that Milvus built. A server that indexes automatically replaces the type and `nlist` requested."""

    index_type: str
    list_count: int | None = None


class WriteLock(NamedTuple):
    """Proof of holding a write lock.

    Attributes:
        catalog_rows: The catalog's values by key, as the previous holder left them.
        consistency: With it, a read sees the writes of all previous holders.
        follows_crash: The lock was taken from a process that died.
    """

    catalog_rows: dict[str, str]
    consistency: Consistency = "strong"
    follows_crash: bool = False


class RecordTable(Protocol):
    """A table that is filtered and searched by Hamming distance."""

    @property
    def name(self) -> str: ...

    def create(self, hamming_index: HammingIndex = EXACT_INDEX) -> None:
        """Create the table and its indexes, or finish doing so."""

    def load(self, template: str | None = None) -> None:
        """Make the table readable. If it isn't loaded, it gets the replicas of the table named `template`."""

    def wait_until_visible(self, new_row_count: int = 0) -> None:
        """Block until eventual reads see every earlier write. Indexing starts now if `new_row_count` is large."""

    def describe_index(self) -> IndexDescription: ...

    def put(self, columns: Columns, *, is_new: bool = False) -> None:
        """Write rows with distinct keys, each atomically. `is_new` promises that no key is stored, which is cheaper."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def get(self, keys: Sequence[str], fields: Sequence[str], consistency: Consistency = "eventual") -> Columns:
        """Return `fields` of the rows with these `keys`, in any order."""

    def query(
        self, condition: str, fields: Sequence[str], consistency: Consistency = "eventual", limit: int = 0
    ) -> Columns:
        """Return `fields` of the rows that pass `condition`: all of them, unless there is a `limit`."""

    def count(self, condition: str = "", consistency: Consistency = "eventual") -> int: ...

    def search(
        self, codes: NDArray[np.uint8], limit: int, condition: str, fields: Sequence[str], parameters: SearchParameters
    ) -> SearchReply:
        """Return the `limit` nearest rows that pass `condition`, for each row of `codes`."""

    def iter_key_ranges(self, consistency: Consistency = "eventual") -> Iterator[KeyRange]:
        """Yield ranges that cover the table, each small enough to read a few fields in one request."""

    def build_key_filter(self, keys: Sequence[str], operator: str = "in") -> str:
        """Return a condition that selects the rows with these `keys`; or with "not in", the other rows."""


class VectorTable(Protocol):
    """A table of float vectors, which never change and are only read by key."""

    def create(self) -> None: ...

    def put(self, keys: Sequence[str], vectors: NDArray[np.float32], *, is_new: bool = False) -> None: ...

    def delete(self, keys: Sequence[str]) -> None: ...

    def get(self, keys: Sequence[str], consistency: Consistency) -> tuple[Sequence[str], NDArray[np.float32]]:
        """Return those `keys` that are stored, in any order, and their vectors as a matrix."""

    def list_keys(self, key_range: KeyRange) -> Sequence[str]:
        """Return the stored keys in `key_range`, by a strong read."""


class Backend(Protocol):
    """One Milvus. It connects on first use and again after a failure, and is thread-safe."""

    @property
    def address(self) -> Address: ...

    def open_record_table(self, name: str, schema: TableSchema) -> RecordTable:
        """Return a handle, without a request. The table need not exist."""

    def open_vector_table(self, name: str, dimension: int) -> VectorTable:
        """Return a handle, without a request. The table need not exist."""

    def list_tables(self) -> list[str]: ...

    def has_table(self, name: str) -> bool:
        """Whether a table or alias has this name. A Lite file is not created to find out."""

    def is_managed_table(self, name: str) -> bool:
        """Whether milvus-phh created the existing table `name`."""

    def release_table(self, name: str) -> None:
        """Free the memory of a table that is no longer read."""

    def drop_table(self, name: str) -> None:
        """Drop the table if it exists and milvus-phh created it."""

    def set_alias(self, alias: str, table_name: str) -> None:
        """Point `alias`, and any other alias of the table that it names, to `table_name`."""

    def acquire_write_lock(
        self, catalog_table: RecordTable, keys: Sequence[str] | None
    ) -> AbstractContextManager[WriteLock]:
        """Exclude other writers of the records with these `keys`, or of all records if that is None.

        If the lock is lost, this thread's next write, or else the end of the block, raises UnavailableError.
        """

    def choose_index(self, row_count: int, code_bytes: int, index_type: str | None) -> HammingIndex:
        """Return the index for `row_count` codes. `index_type` is the user's setting, if any."""

    def build_element_filter(self, field: str, values: list[Value]) -> str:
        """Return the condition that the JSON list `field` has any of `values`; or ALWAYS, if that would be slow."""

    def build_term_filter(self, list_name: str, terms: Sequence[str]) -> str:
        """Return the condition that a list in the field `tags` contains any of the escaped `terms`."""

    def require_features(self, *, index_type: str | None = None, has_remote_writers: bool = False) -> None:
        """Raise InputError if this Milvus doesn't support the index type, or writers on other machines."""

    def validate_new_name(self, name: str) -> None:
        """Raise InputError if this Milvus couldn't distinguish a table `name` from an existing one."""

    def verify_once(self, collection: str, verify: Callable[[], None]) -> None:
        """Call `verify` if the collection's tables may have been copied at different moments."""

    def compact(self) -> None:
        """Return the space of deleted rows to the file system, unless Milvus does that itself."""

    def get_client_uri(self) -> str:
        """Return a URI to which a plain MilvusClient can connect while this backend is open."""

    def close(self) -> None: ...
