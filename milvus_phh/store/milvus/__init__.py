"""The columnar gRPC client, and the backend for a Milvus server."""
