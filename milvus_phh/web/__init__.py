"""The HTTP API and the search page, which wrap ImageIndex."""

from milvus_phh.web.app import create_app, serve
from milvus_phh.web.monitoring import enable_access_log

__all__ = ["create_app", "enable_access_log", "serve"]
