"""Sparse spectral hashing (Li and Li 2015): spectral hashing on sparse axes, so that each bit uses few features."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from milvus_phh.hashers.sh import SpectralHashing, Trim
from milvus_phh.hashers.sparse_pca import compute_sparse_axes
from milvus_phh.matrices import Array


@dataclass(kw_only=True)
class SparseSpectralHashing(SpectralHashing):
    sparsity: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The fraction of covariances between features treated as noise. A higher value gives fewer features per bit."""

    trim: Trim = 0.03
    """A sparse axis has long tails. If they set its range, its bits would be equal for nearly all records."""

    def compute_principal_axes(self, covariance: Array) -> Array:
        return compute_sparse_axes(covariance, min(self.bits, len(covariance)), self.sparsity)
