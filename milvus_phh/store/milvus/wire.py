"""Milvus's protobuf messages. This stands in for pymilvus.grpc_gen, whose parent takes a third of a command's time."""

from importlib.metadata import distribution
from typing import TYPE_CHECKING

__all__ = ["common_pb2", "milvus_pb2", "milvus_pb2_grpc", "schema_pb2"]
__path__ = [str(distribution("pymilvus").locate_file("pymilvus/grpc_gen"))]

if TYPE_CHECKING:
    from pymilvus.grpc_gen import common_pb2, milvus_pb2, milvus_pb2_grpc, schema_pb2
