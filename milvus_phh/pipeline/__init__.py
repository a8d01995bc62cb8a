"""Batch processing on local threads or on a Dask cluster."""

from milvus_phh.errors import require_extra
from milvus_phh.pipeline.dataset import Dataset, RowErrorLog
from milvus_phh.pipeline.local import LocalRunner
from milvus_phh.pipeline.runner import Runner

__all__ = ["Dataset", "LocalRunner", "RowErrorLog", "Runner", "create_runner"]


def create_runner(scheduler: str | None) -> Runner:
    """Return a runner for the Dask scheduler at the address `scheduler`, or a local runner if it is None."""
    if scheduler is None:
        return LocalRunner()
    require_extra("cluster", "distributed")
    from milvus_phh.pipeline.cluster import ClusterRunner

    return ClusterRunner(scheduler)
