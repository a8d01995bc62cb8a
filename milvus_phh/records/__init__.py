"""Input adapters that convert user data to a stream of validated Arrow batches."""

from milvus_phh.records.batch import Batch, RowError
from milvus_phh.records.raw import ReadOptions
from milvus_phh.records.sources import Reader, Records, Source, read_records

__all__ = ["Batch", "ReadOptions", "Reader", "Records", "RowError", "Source", "read_records"]
