"""Tables on a Milvus server, which limits the size of its replies and loads tables only on request."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milvus_phh.errors import StoreError, UnavailableError
from milvus_phh.slicing import split_into_chunks
from milvus_phh.store.backend import Columns, Consistency, IndexDescription, SearchReply
from milvus_phh.store.errors import (
    NotLoadedError,
    RateLimitError,
    ReplyTooLargeError,
    RequestError,
    TransientError,
)
from milvus_phh.store.hamming_index import EXACT_INDEX, HammingIndex, SearchParameters
from milvus_phh.store.keys import KEY, KeyRange, build_key_filter, split_key_space
from milvus_phh.store.milvus.expressions import escape_supplementary_characters
from milvus_phh.store.milvus.table import HAMMING_INDEX_NAME, MilvusTable
from milvus_phh.store.milvus.wire import common_pb2, milvus_pb2

MAX_REPLY_ROWS = 16_384
"""It is always requested as the limit. Without one, Milvus 2.3 stops at as many rows as a segment has distinct keys."""
KEYS_PER_REQUEST = 7168
LARGE_ROWS_PER_REPLY = 200
"""So many rows fit into a reply, however large each is."""
LIMITED_HIT_COUNT, LIMITED_QUERY_COUNT = 1024, 10
"""What the smaller plans of Zilliz Cloud allow in one search."""
MIN_FLUSH_ROWS = 10_000
LOAD_TIMEOUT_SECONDS = 3600
VECTOR_FIELD = "vector"


@dataclass
class SearchLimits:
    """What a server has been found to allow. All its tables share one."""

    are_enforced: bool = False


@dataclass(frozen=True)
class ServerTable:
    """It implements RecordTable."""

    table: MilvusTable
    search_limits: SearchLimits

    @property
    def name(self) -> str:
        return self.table.name

    def create(self, hamming_index: HammingIndex = EXACT_INDEX) -> None:
        self.table.create(hamming_index)
        for field in self.table.schema.indexed_fields:
            self.table.create_index(field, field, index_type="STL_SORT")

    def load(self, template: str | None = None) -> None:
        # A request to load a loaded table would reset its replicas and resource groups to the defaults.
        if self.table.call("GetLoadState").state == common_pb2.LoadStateNotLoad:
            self.table.call("LoadCollection", **self._get_replica_settings(template) if template else {})
        self._wait_until_loaded()
        try:
            self.wait_until_visible()
        except UnavailableError:  # if a process died while releasing the table, it answers only after another release
            settings = self._get_replica_settings(self.name)
            self.table.call("ReleaseCollection")
            self.table.call("LoadCollection", **settings)
            self._wait_until_loaded()

    def wait_until_visible(self, new_row_count: int = 0) -> None:
        self.table.count(f'{KEY} == ""', "strong")
        if new_row_count >= MIN_FLUSH_ROWS:
            with suppress(StoreError):  # servers limit the rate of flushes, and eventually flush by themselves
                self.table.client.send("Flush", milvus_pb2.FlushRequest(collection_names=[self.name]))

    def describe_index(self) -> IndexDescription:
        descriptions = self.table.call("DescribeIndex", index_name=HAMMING_INDEX_NAME).index_descriptions
        pairs = (pair for index in descriptions if index.index_name == HAMMING_INDEX_NAME for pair in index.params)
        parameters = {pair.key: pair.value for pair in pairs}
        list_count = parameters.get("nlist") or json.loads(parameters.get("params", "{}")).get("nlist")
        return IndexDescription(parameters.get("index_type", ""), int(list_count) if list_count else None)

    def put(self, columns: Columns, *, is_new: bool = False) -> None:
        client = self.table.client
        for request in self.table.build_insert_requests(columns):
            if is_new:
                with suppress(TransientError):  # the insert may have been executed, so only an upsert can repeat it
                    client.retry(partial(client.send, "Insert", request), RateLimitError)
                    continue
            self.table.call("Upsert", num_rows=request.num_rows, fields_data=request.fields_data)

    def insert_empty_row(self, key: str) -> int:
        """Insert a catalog row with an empty value, and return the server's timestamp for it."""
        (request,) = self.table.build_insert_requests({KEY: [key], "value": [""]})
        return int(self.table.client.retry(partial(self.table.client.send, "Insert", request)).timestamp)

    def delete(self, keys: Sequence[str]) -> None:
        for chunk in split_into_chunks(keys, KEYS_PER_REQUEST):
            self.table.call("Delete", expr=build_key_filter(chunk))

    def get(self, keys: Sequence[str], fields: Sequence[str], consistency: Consistency = "eventual") -> Columns:
        return self._get_in_chunks(keys, fields, consistency, KEYS_PER_REQUEST)

    def query(
        self, condition: str, fields: Sequence[str], consistency: Consistency = "eventual", limit: int = 0
    ) -> Columns:
        # Each request has the consistency, since consecutive requests may reach different replicas.
        fields, condition = list(dict.fromkeys([KEY, *fields])), escape_supplementary_characters(condition)
        try:
            columns = self.table.query(condition, fields, consistency, limit or MAX_REPLY_ROWS)
        except ReplyTooLargeError:
            keys = self.query(condition, [KEY], consistency, limit)[KEY]
            return self._get_in_chunks(keys, fields, consistency, LARGE_ROWS_PER_REPLY)
        # A row that is being replaced may count twice toward the limit, so a half-full reply may be incomplete.
        if limit or len(columns[KEY]) < MAX_REPLY_ROWS // 2:
            return columns
        median_key = sorted(columns[KEY])[len(columns[KEY]) // 2]
        halves = (f'({condition}) and {KEY} {operator} "{median_key}"' for operator in ("<", ">="))
        return self.table.concatenate([self.query(half, fields, consistency) for half in halves], fields)

    def count(self, condition: str = "", consistency: Consistency = "eventual") -> int:
        count_rows = partial(self.table.count, escape_supplementary_characters(condition))
        row_count = count_rows(consistency)
        # If a later read overtakes this one, Milvus 2.3 also counts the old versions of rows that are being replaced.
        is_suspect = consistency == "strong" and count_rows("eventual") < row_count
        return min(row_count, count_rows(consistency)) if is_suspect else row_count

    def search(
        self, codes: NDArray[np.uint8], limit: int, condition: str, fields: Sequence[str], parameters: SearchParameters
    ) -> SearchReply:
        """A large search that is refused is split into small ones. If those succeed, all later ones are split."""
        condition = escape_supplementary_characters(condition)
        if not self.search_limits.are_enforced:
            try:
                return self.table.search(codes, limit, condition, fields, parameters)
            except RequestError as error:
                is_small = limit <= LIMITED_HIT_COUNT and len(codes) <= LIMITED_QUERY_COUNT
                if is_small or type(error) is not RequestError:
                    raise
        step, search = (
            (LIMITED_QUERY_COUNT, self.table.search) if limit <= LIMITED_HIT_COUNT else (1, self._search_in_pages)
        )
        chunks = (codes[start : start + step] for start in range(0, len(codes), step))
        replies = [search(chunk, limit, condition, fields, parameters) for chunk in chunks]
        self.search_limits.are_enforced = True
        return self._concatenate_replies(replies, fields)

    def iter_key_ranges(self, consistency: Consistency = "eventual") -> Iterator[KeyRange]:
        return split_key_space(self.count("", consistency), KEYS_PER_REQUEST)

    def build_key_filter(self, keys: Sequence[str], operator: str = "in") -> str:
        return build_key_filter(keys, operator)

    def _get_in_chunks(
        self, keys: Sequence[str], fields: Sequence[str], consistency: Consistency, size: int
    ) -> Columns:
        pages = [self.query(build_key_filter(chunk), fields, consistency) for chunk in split_into_chunks(keys, size)]
        return self.table.concatenate(pages, fields)

    def _get_replica_settings(self, table_name: str) -> dict[str, Any]:
        """Return the fields of a load request that give the replicas and resource groups of a loaded table."""
        try:
            replicas = self.table.client.call("GetReplicas", collection_name=table_name).replicas
        except UnavailableError:
            raise
        except StoreError:  # it isn't loaded, or a managed service hides its replicas
            return {}
        groups = sorted(replica.resource_group_name for replica in replicas)
        return {"replica_number": len(replicas), "resource_groups": groups[:1] if len(set(groups)) == 1 else groups}

    def _wait_until_loaded(self) -> None:
        deadline = time.monotonic() + LOAD_TIMEOUT_SECONDS
        while self.table.call("GetLoadingProgress").progress < 100:
            if time.monotonic() > deadline:
                raise UnavailableError(f"Milvus has not loaded {self.name} in an hour. Check its memory.")
            time.sleep(0.05)

    def _search_in_pages(
        self, codes: NDArray[np.uint8], limit: int, condition: str, fields: Sequence[str], parameters: SearchParameters
    ) -> SearchReply:
        """Search for one code with several requests, each of which excludes the hits of the earlier ones."""
        replies, keys = list[SearchReply](), list[str]()
        while len(keys) == LIMITED_HIT_COUNT * len(replies) < limit:
            page_condition = " and ".join(filter(None, [build_key_filter(keys, "not in") if keys else "", condition]))
            page_size = min(limit - len(keys), LIMITED_HIT_COUNT)
            replies.append(self.table.search(codes, page_size, page_condition, fields, parameters))
            keys += replies[-1].columns[KEY]
        return self._concatenate_replies(replies, fields)._replace(sizes=[len(keys)])

    def _concatenate_replies(self, replies: list[SearchReply], fields: Sequence[str]) -> SearchReply:
        return SearchReply(
            [size for reply in replies for size in reply.sizes],
            np.concatenate([reply.distances for reply in replies]),
            self.table.concatenate([reply.columns for reply in replies], [KEY, *fields]),
        )


@dataclass(frozen=True)
class ServerVectorTable:
    """It implements VectorTable. The server loads it only once a vector is read."""

    table: ServerTable
    dimension: int

    def create(self) -> None:
        self.table.create()

    def put(self, keys: Sequence[str], vectors: NDArray[np.float32], *, is_new: bool = False) -> None:
        padding = self.table.table.schema.dimension - self.dimension
        self.table.put(
            {KEY: keys, VECTOR_FIELD: np.pad(vectors, ((0, 0), (0, padding))) if padding else vectors}, is_new=is_new
        )

    def delete(self, keys: Sequence[str]) -> None:
        self.table.delete(keys)

    def get(self, keys: Sequence[str], consistency: Consistency) -> tuple[Sequence[str], NDArray[np.float32]]:
        columns = self._load_and_read(partial(self.table.get, keys, [KEY, VECTOR_FIELD], consistency))
        return columns[KEY], columns[VECTOR_FIELD].view("<f4")[:, : self.dimension]

    def list_keys(self, key_range: KeyRange) -> Sequence[str]:
        return list(self._load_and_read(partial(self.table.query, key_range.condition, [KEY], "strong"))[KEY])

    def _load_and_read(self, read: Callable[[], Columns]) -> Columns:
        try:
            return read()
        except NotLoadedError:
            self.table.load()
            return read()
