"""A collection's own small table, which says which generation is live and holds each generation's encoder.

Milvus has no transactions, so its rows are only ever added and removed:

    lock/…, released/…   on a server, the write lock
    state/N              the State; the highest N is current
    x/TABLE/CCNNNN       chunk NNNN of copy CC of an encoder file
"""

import base64
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from milvus_phh.encoding.encoder import Encoder
from milvus_phh.errors import InputError, NotFoundError, StoreError
from milvus_phh.features.embedder import EmbedderClient
from milvus_phh.migrations.states import upgrade_state
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.backend import CATALOG_CONDITION, Backend, Consistency, TableSchema
from milvus_phh.store.keys import KEY
from milvus_phh.store.models import FORMAT_VERSION, State

SCHEMA = TableSchema({KEY: "VarChar", "value": "VarChar"})
LEASE_SECONDS = 0.5
"""How long a reader may rely on a state. After a switch, writers are blocked for this long."""
_CHUNK_CHARACTERS = 60_000


@dataclass(frozen=True)
class Snapshot:
    """The catalog's values by key, at one moment."""

    rows: dict[str, str]

    def list_keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self.rows if key.startswith(prefix))

    @cached_property
    def raw_state(self) -> dict[str, Any] | None:
        """The state as it is stored, in any format; None if the collection doesn't exist."""
        return json.loads(self.rows[keys[-1]]) if (keys := self.list_keys("state/")) else None

    @cached_property
    def state(self) -> State:
        """Raises NotFoundError if there is none."""
        if not self.raw_state:
            raise NotFoundError("The collection has been dropped.")
        if (version := self.raw_state["version"]) > FORMAT_VERSION:
            raise StoreError(f"The collection has format {version}, newer than this release reads. Upgrade milvus-phh.")
        return State.model_validate(upgrade_state(self.raw_state))


class Catalog:
    def __init__(self, backend: Backend, collection: str, embedder: EmbedderClient | None = None) -> None:
        self.backend, self.collection, self.embedder = backend, collection, embedder
        self.table = backend.open_record_table(f"{collection}__catalog", SCHEMA)
        self._lease: tuple[float, Snapshot] | None = None
        self._renewal_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the lease, since another machine has another clock."""
        return Catalog, (self.backend, self.collection, self.embedder)

    def get_leased_snapshot(self) -> Snapshot:
        """Return the state as of at most LEASE_SECONDS ago. Threads that find it expired share one renewal."""
        if snapshot := self._get_unexpired_snapshot():
            return snapshot
        is_locked = self._renewal_lock.acquire(timeout=LEASE_SECONDS)  # a stalled renewal must not block the others
        try:
            return self._get_unexpired_snapshot() or self._read_snapshot(f'"state" < {CATALOG_CONDITION}', "eventual")
        finally:
            if is_locked:
                self._renewal_lock.release()

    def read_snapshot(self) -> Snapshot:
        """Return the rows after every earlier write."""
        return self._read_snapshot(CATALOG_CONDITION, "strong")

    def renew_lease(self, snapshot: Snapshot, read_at: float) -> None:
        """Serve reads from `snapshot`, which was current at the monotonic time `read_at`, unless a later one does."""
        if snapshot.raw_state and not (self._lease and self._lease[0] > read_at + LEASE_SECONDS):
            self._lease = read_at + LEASE_SECONDS, snapshot

    def invalidate_lease(self) -> None:
        self._lease = None

    def write_state(self, state: State) -> None:
        """The caller holds the lock on all records."""
        self._insert({f"state/{state.number:010}": state.model_dump_json()})
        self.table.delete(self.read_snapshot().list_keys("state/")[:-1])

    def save_encoder(self, table_name: str, encoder: Encoder) -> None:
        """Store the encoder of a table. An earlier copy is deleted only once this one is complete."""
        old_keys = self._list_encoder_keys(table_name)
        copy_number = min(set(range(100)) - {int(key[-6:-4]) for key in old_keys})
        chunks = split_into_chunks(base64.b64encode(encoder.to_bytes()).decode(), _CHUNK_CHARACTERS)
        self._insert({f"x/{table_name}/{copy_number:02}{number:04}": chunk for number, chunk in enumerate(chunks)})
        self.table.delete(old_keys)

    def load_encoder(self, table_name: str, description: str) -> Encoder:
        """Return the first complete copy of a table's encoder. An error names it by `description`."""
        columns = self.table.query(_build_encoder_filter(table_name), [KEY, "value"])
        rows = sorted(zip(columns[KEY], columns["value"], strict=True))
        copies = ["".join(chunk for _, chunk in chunks) for _, chunks in groupby(rows, lambda row: row[0][:-4])]
        *others, last = copies or [""]
        for text in others:
            with suppress(InputError):
                return Encoder.from_bytes(base64.b64decode(text), description)
        return Encoder.from_bytes(base64.b64decode(last), description)

    def delete_encoder(self, table_name: str) -> None:
        self.table.delete(self._list_encoder_keys(table_name))

    def _list_encoder_keys(self, table_name: str) -> list[str]:
        return list(self.table.query(_build_encoder_filter(table_name), [KEY], "strong")[KEY])

    def _insert(self, rows: dict[str, str]) -> None:
        self.table.put({KEY: list(rows), "value": list(rows.values())}, is_new=True)

    def _get_unexpired_snapshot(self) -> Snapshot | None:
        return lease[1] if (lease := self._lease) and time.monotonic() < lease[0] else None

    def _read_snapshot(self, condition: str, consistency: Consistency) -> Snapshot:
        started_at = time.monotonic()
        columns = self.table.query(condition, [KEY, "value"], consistency)
        snapshot = Snapshot(dict(zip(columns[KEY], columns["value"], strict=True)))
        self.renew_lease(snapshot, started_at)
        return snapshot


def _build_encoder_filter(table_name: str) -> str:
    return f'"x/{table_name}/" < {KEY} < "x/{table_name}/z"'
