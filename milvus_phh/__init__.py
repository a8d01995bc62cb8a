"""Short binary codes learned from photos and their tags, searched by Hamming distance in Milvus."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from milvus_phh.encoding.encoder import Encoder
    from milvus_phh.encoding.trainer import train
    from milvus_phh.errors import PHHError
    from milvus_phh.features.embedder import Embedder
    from milvus_phh.index import ImageIndex
    from milvus_phh.records import read_records
    from milvus_phh.search.hits import Hit, Hits
    from milvus_phh.search.query import Query
    from milvus_phh.store import read_collection

__all__ = [
    "Embedder",
    "Encoder",
    "Hit",
    "Hits",
    "ImageIndex",
    "PHHError",
    "Query",
    "read_collection",
    "read_records",
    "train",
]

_MODULES = {
    "Embedder": "features.embedder",
    "Encoder": "encoding.encoder",
    "Hit": "search.hits",
    "Hits": "search.hits",
    "ImageIndex": "index",
    "PHHError": "errors",
    "Query": "search.query",
    "read_collection": "store",
    "read_records": "records",
    "train": "encoding.trainer",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that importing the package is instant."""
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name == "hashers":
        return import_module(f"{__name__}.hashers")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
