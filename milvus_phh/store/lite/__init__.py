"""The backend for Milvus Lite."""
