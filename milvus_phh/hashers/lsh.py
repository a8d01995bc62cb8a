"""Locality-sensitive hashing: random projections, for which only the mean and the scale are learned."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from milvus_phh.hashers.base import Corpus
from milvus_phh.hashers.linear import LinearHasher
from milvus_phh.matrices import Array, Views


@dataclass(kw_only=True)
class LSH(LinearHasher):
    """Each bit is the side of a random hyperplane through the mean."""

    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        return np.asarray(rng.standard_normal((len(covariance), self.bits)) / np.sqrt(np.trace(covariance)))


@dataclass(kw_only=True)
class E2LSH(LSH):
    """Datar et al. 2004: each bit is the parity of a projection's bucket, with a random offset."""

    bucket_width: Annotated[float, Field(gt=0)] = 4.0
    """The width of a bucket, in standard deviations of a projection."""

    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        self.state["shifts"] = rng.uniform(0, 2, self.bits)
        return super().fit_axes(covariance, corpus, rng)

    def project(self, views: Views) -> Array:
        return np.asarray(
            np.floor(self.compute_coordinates(views) / self.bucket_width + self.state["shifts"]) % 2 - 0.5
        )
