"""Records in Milvus. Outside this package, only migrations know their fields, their keys or their backend."""

from milvus_phh.store.address import Address, Tls
from milvus_phh.store.errors import RebuildConflictError
from milvus_phh.store.external import read_collection
from milvus_phh.store.external.index import SourceSearcher
from milvus_phh.store.external.reader import CollectionReader
from milvus_phh.store.filters import NO_FILTER, RecordFilter
from milvus_phh.store.generation import Generation
from milvus_phh.store.hamming_index import SearchParameters
from milvus_phh.store.keys import ALL_KEYS
from milvus_phh.store.models import Storage, VectorKind, VectorSpec
from milvus_phh.store.rebuild import Rebuild, start_rebuild
from milvus_phh.store.row_codec import (
    ALL_COLUMNS,
    NO_DIGEST,
    RECORD_COLUMNS,
    SYSTEM_COLUMNS,
    UNKNOWN_DIGEST,
    build_stored_batch,
)
from milvus_phh.store.search_result import SearchResult
from milvus_phh.store.searcher import Searcher
from milvus_phh.store.store import Store
from milvus_phh.store.training_state import TrainingState
from milvus_phh.store.writing import delete_records, drop_collection, put_records

__all__ = [
    "ALL_COLUMNS",
    "ALL_KEYS",
    "NO_DIGEST",
    "NO_FILTER",
    "RECORD_COLUMNS",
    "SYSTEM_COLUMNS",
    "UNKNOWN_DIGEST",
    "Address",
    "CollectionReader",
    "Generation",
    "Rebuild",
    "RebuildConflictError",
    "RecordFilter",
    "SearchParameters",
    "SearchResult",
    "Searcher",
    "SourceSearcher",
    "Storage",
    "Store",
    "Tls",
    "TrainingState",
    "VectorKind",
    "VectorSpec",
    "build_stored_batch",
    "delete_records",
    "drop_collection",
    "put_records",
    "read_collection",
    "start_rebuild",
]
