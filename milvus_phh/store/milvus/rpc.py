"""gRPC calls to Milvus, each with a timeout, bounded retries and a typed error.

Requests are pymilvus's own protobuf messages, sent without MilvusClient: it builds them row by row, which costs
several times what Milvus does, and it retries a filter that doesn't parse for minutes.
"""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from milvus_phh.errors import StoreError, UnavailableError
from milvus_phh.store.address import Address
from milvus_phh.store.errors import (
    BusyError,
    NotLoadedError,
    RateLimitError,
    ReplyTooLargeError,
    RequestError,
    TableNotFoundError,
    TooManyTablesError,
    TransientError,
)
from milvus_phh.store.milvus.wire import common_pb2, milvus_pb2, milvus_pb2_grpc

RETRY_DELAYS = (0.05, 0.2, 0.5, 1.0)
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel doesn't inherit an old one's back-off
]
THROTTLED_REQUEST_BYTES, THROTTLE_SECONDS = 2**18, 120
"""A quota admits one oversized write, and then rejects all writes for a time that grows with its size."""
RATE_LIMIT_CODE, NOT_FOUND_CODE, NOT_LOADED_CODE, TOO_MANY_TABLES_CODE = 8, 100, 101, 102
BUSY_ERROR_CODES = {common_pb2.NotReadyServe, common_pb2.NotShardLeader, common_pb2.NoReplicaAvailable}
ROW_WRITE_METHODS = {"Insert", "Upsert"}
WRITE_METHODS = {*ROW_WRITE_METHODS, "Delete", "CreateAlias", "AlterAlias", "DropAlias", "DropCollection"}


class _ThreadState(threading.local):
    write_guard: Callable[[], None] | None = None
    is_retrying = False


class RpcClient:
    """It opens a channel on first use and again after a failure. Threads may share it."""

    def __init__(
        self, address: Address, open_channel: Callable[[], grpc.Channel], timeout: float, max_request_bytes: int
    ) -> None:
        self.address, self.timeout = address, timeout
        self._open_channel, self._max_request_bytes = open_channel, max_request_bytes
        self._headers, self._thread_state, self._throttled_until = address.build_headers(), _ThreadState(), 0.0
        self._connection_lock = threading.RLock()
        self._connection: tuple[grpc.Channel, Any] | None = None

    @property
    def max_request_bytes(self) -> int:
        """The size above which a write is split. It is lower for a while after a quota has rejected a write."""
        return THROTTLED_REQUEST_BYTES if time.monotonic() < self._throttled_until else self._max_request_bytes

    @contextmanager
    def guard_writes(self, guard: Callable[[], None] | None) -> Iterator[None]:
        """Call `guard` immediately before this thread sends any write, including each retry and each part of one."""
        previous_guard, self._thread_state.write_guard = self._thread_state.write_guard, guard
        try:
            yield
        finally:
            self._thread_state.write_guard = previous_guard

    def call(self, method: str, **fields: Any) -> Any:
        """Build the request of an idempotent `method` from `fields`, and send it with retries."""
        request = getattr(milvus_pb2, f"{method}Request")(**fields)
        return self.retry(lambda: self.send(method, request))

    def retry[T](self, attempt: Callable[[], T], retried_type: type[Exception] = TransientError) -> T:
        """Retry a lost connection a few times, a busy Milvus for the timeout, and a quota for ten timeouts.

        A retry within `attempt` makes only one attempt, so that all the steps of the outer one are repeated.
        """
        if self._thread_state.is_retrying:
            return attempt()
        started_at, delays = time.monotonic(), list(RETRY_DELAYS)
        while True:
            self._thread_state.is_retrying = True
            try:
                return attempt()
            except retried_type as error:
                timeout_count = 10 if isinstance(error, RateLimitError) else 1 if isinstance(error, BusyError) else 0
                if not delays and time.monotonic() > started_at + timeout_count * self.address.timeout:
                    raise
            finally:
                self._thread_state.is_retrying = False
            time.sleep(delays.pop(0) if delays else random.uniform(0.1, RETRY_DELAYS[-1]))

    def send(self, method: str, request: Any) -> Any:
        """Send `request` once and return the reply, or raise the StoreError for its failure."""
        call = getattr(self.connect(), method)
        if method in WRITE_METHODS and (guard := self._thread_state.write_guard):
            guard()
        try:
            reply = call(request, timeout=self.timeout, metadata=self._headers)
        except grpc.RpcError as error:
            raise self._convert_transport_error(request, error.code(), error.details() or "") from None
        status = getattr(reply, "status", reply)
        if not (status.error_code or status.code):
            return reply
        if status.error_code == common_pb2.RateLimit or status.code == RATE_LIMIT_CODE:
            if method in ROW_WRITE_METHODS:
                self._throttled_until = time.monotonic() + THROTTLE_SECONDS
            raise RateLimitError(f"Milvus at {self.address} enforces a quota: {status.reason}. Try again.")
        if status.error_code in BUSY_ERROR_CODES or status.retriable:
            raise BusyError(f"Milvus at {self.address} is busy: {status.reason}. Try again.")
        raise _convert_request_error(request, status.code, status.reason)

    def connect(self) -> Any:
        """Open a channel unless one is open, and return its stub."""
        with self._connection_lock:
            if self._connection is None:
                channel = self._open_channel()
                self._connection = channel, milvus_pb2_grpc.MilvusServiceStub(channel)
            return self._connection[1]

    def close(self) -> None:
        with self._connection_lock:
            if self._connection:
                self._connection[0].close()
            self._connection = None

    def _convert_transport_error(self, request: Any, code: grpc.StatusCode, details: str) -> StoreError:
        address = self.address
        if code == grpc.StatusCode.PERMISSION_DENIED:
            return StoreError(f"The token's user lacks a privilege in Milvus at {address}: {details[:300]}")
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return StoreError(f"Milvus at {address} refused the token. Set a valid one in MILVUS_PHH_TOKEN.")
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED):
            return _convert_request_error(request, 0, details)
        self._connection = None  # it may be dead. On Lite, the next call starts a server if none is running.
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return UnavailableError(
                f"Milvus at {address} didn't answer in time ({self.timeout:g} s). Try again, or raise `timeout`."
            )
        if re.search(r"(?i)handshake|certificate|peer name|hostname verif", details) and not address.is_lite:
            return StoreError(
                f"Milvus at {address} failed the TLS handshake: {details[-200:]}\n"
                "Check ca_file, cert_file, key_file and server_name under [milvus.tls]."
            )
        return TransientError(f"Can't reach Milvus at {address}. Check the URI, and that it's running.")


def _convert_request_error(request: Any, code: int, reason: str) -> RequestError:
    """Classify by the status code. Only for failures that some releases give no code, the text is read as well."""
    expression, message = getattr(request, "expr", "") or getattr(request, "dsl", ""), " ".join(reason.split())[:300]

    def is_reported(pattern: str) -> bool:
        """Milvus quotes an invalid filter in its reason, so text that the filter contains proves nothing."""
        return bool(re.search(pattern, reason) and not re.search(pattern, expression))

    is_create = isinstance(request, milvus_pb2.CreateCollectionRequest)
    if code == TOO_MANY_TABLES_CODE or (is_create and is_reported(r"(?i)(limit|max).*collections|num.*(limit|max)")):
        return TooManyTablesError(
            f"Milvus allows no more collections: {message}\nA milvus-phh collection takes three, and a swap one or"
            " two more. Drop another, or set store_features = false, which saves one."
        )
    error_type = RequestError
    if code == NOT_FOUND_CODE:
        error_type = TableNotFoundError
    elif code == NOT_LOADED_CODE or is_reported("not loaded"):
        error_type = NotLoadedError
    elif is_reported("results exceed|larger than max"):
        error_type = ReplyTooLargeError
    return error_type(f"Milvus refused: {message}")
