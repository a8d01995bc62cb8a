"""A loopback proxy in front of a real Milvus, which enforces the limits of newer servers and of Zilliz Cloud."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
from pymilvus.grpc_gen import common_pb2, milvus_pb2

GRPC_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]
RECORDED_METHODS = {"LoadCollection", "Search"}
WRITE_QUOTA_BYTES = 2_000_000
"""One write is rejected after so many bytes. A limit per second would never be reached on a busy machine."""


def get_index_type_parameter(request):
    return next(pair for pair in request.extra_params if pair.key == "index_type")


class Proxy(grpc.GenericRpcHandler):
    """Forwards requests to the server at `uri`, and counts forwarded and rejected requests by method name.

    Args:
        collection_prefix: Only collections with this name prefix count towards `max_collections`.
        forced_index_type: Replaces the requested type of the Hamming index.
        credentials: gRPC server credentials. If given, the proxy serves TLS.
    """

    def __init__(self, uri, collection_prefix, *, max_collections=5, forced_index_type=None, credentials=None):
        self.collection_prefix, self.max_collections = collection_prefix, max_collections
        self.forced_index_type = forced_index_type
        self.forwarded_counts, self.rejected_counts = Counter(), Counter()
        self.requests = []
        self._written_bytes, self._lock = 0, threading.Lock()
        self._channel = grpc.insecure_channel(urlsplit(uri).netloc, GRPC_OPTIONS)
        self._server = grpc.server(ThreadPoolExecutor(16), [self], options=GRPC_OPTIONS)
        if credentials:
            self.uri = f"https://127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.uri = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0)

    def service(self, details):
        """Return the handler of a call. gRPC prescribes this method's name."""
        method_name = details.method.rpartition("/")[2]
        return grpc.unary_unary_rpc_method_handler(
            lambda data, _: self._handle_request(method_name, data, details.invocation_metadata)
        )

    def _forward_request(self, method_name, request, headers):
        reply = self._channel.unary_unary(f"/{SERVICE.full_name}/{method_name}")(
            request.SerializeToString(), metadata=headers
        )
        return SERVICE.methods_by_name[method_name].output_type._concrete_class.FromString(reply)

    def _handle_request(self, method_name, data, headers):
        method = SERVICE.methods_by_name[method_name]
        request, error_reply = method.input_type._concrete_class.FromString(data), method.output_type._concrete_class()
        if method_name == "CreateIndex" and self.forced_index_type and request.index_name == "hamming":
            get_index_type_parameter(request).value = self.forced_index_type
        if not (reason := self._check_limits(method_name, request, headers)):
            self.forwarded_counts[method_name] += 1
            if method_name in RECORDED_METHODS:
                self.requests.append(request)
            reply = self._forward_request(method_name, request, headers)
            columns = reply.fields_data if method_name == "Query" else ()
            if not any(len(column.scalars.string_data.data) > 16_384 for column in columns):
                return reply.SerializeToString()
            reason = "query results exceed the limit size"
        self.rejected_counts[method_name] += 1
        status = getattr(error_reply, "status", error_reply)
        status.reason, status.error_code = (
            reason,
            common_pb2.RateLimit if "rate" in reason else common_pb2.UnexpectedError,
        )
        return error_reply.SerializeToString()

    def _check_limits(self, method_name, request, headers):
        """Return the server's error message if `request` exceeds a limit, or None. A write uses up rate quota."""
        if method_name in ("Insert", "Upsert"):
            with self._lock:
                if self._written_bytes > WRITE_QUOTA_BYTES:
                    self._written_bytes = 0
                    return "request is rejected by grpc RateLimiter middleware, please retry later: rate limit exceeded"
                self._written_bytes += request.ByteSize()
        if method_name == "Flush":
            return "rate limit exceeded"
        if method_name == "Search":
            if (top_k := int(next(pair.value for pair in request.search_params if pair.key == "topk"))) > 1024:
                return f"topk [{top_k}] is invalid, it should be in range [1, 1024]"
            if request.nq > 10:
                return f"nq [{request.nq}] is invalid, it should be in range [1, 10]"
        if method_name == "CreateIndex" and get_index_type_parameter(request).value == "HNSW":
            return "data type BinaryVector can't build with this index HNSW"
        if method_name == "CreateCollection":
            reply = self._forward_request("ShowCollections", milvus_pb2.ShowCollectionsRequest(), headers)
            if sum(name.startswith(self.collection_prefix) for name in reply.collection_names) >= self.max_collections:
                return f"exceeded the limit number of collections[limit={self.max_collections}]"
        return None
