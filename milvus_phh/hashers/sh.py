"""Spectral hashing (Weiss, Torralba and Fergus 2008): the lowest-frequency sinusoids along the principal axes."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from milvus_phh.hashers.base import Corpus
from milvus_phh.hashers.linear import LinearHasher
from milvus_phh.matrices import Array, Views, compute_eigenpairs

Trim = Annotated[float, Field(ge=0, le=0.25)]


@dataclass(kw_only=True)
class SpectralHashing(LinearHasher):
    trim: Trim = 0.0
    """The fraction of records at each end of an axis that is excluded from its range."""

    def compute_principal_axes(self, covariance: Array) -> Array:
        return compute_eigenpairs(covariance, self.bits)[1]

    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        axes = self.compute_principal_axes(covariance)
        self.set_axes(axes, corpus)
        low, high = self._compute_ranges(corpus)
        # An axis of range R has the frequencies kπ/R, k = 1, 2, …
        frequencies = np.arange(1, self.bits + 1) * np.pi / np.maximum(high - low, 1e-30)[:, None]
        lowest_indices = np.argsort(frequencies, axis=None, kind="stable")[: self.bits]
        axis_indices = lowest_indices // self.bits
        self.state |= {
            "low": low[axis_indices],
            "high": high[axis_indices],
            "frequencies": frequencies.ravel()[lowest_indices],
        }
        return np.asarray(axes[:, axis_indices])

    def project(self, views: Views) -> Array:
        low, high = self.state["low"], self.state["high"]
        coordinates = self.compute_coordinates(views).clip(low, high) if self.trim else self.compute_coordinates(views)
        return np.asarray(np.sin(np.pi / 2 + self.state["frequencies"] * (coordinates - low)))

    def _compute_ranges(self, corpus: Corpus) -> Array:
        """Return the lower and upper bound of the coordinates on each axis, as a (2, axes) array."""
        if self.trim:
            return np.quantile(self.compute_coordinates(corpus.sample), [self.trim, 1 - self.trim], axis=0)
        minima, maxima = zip(*corpus.map(self._compute_min_max), strict=True)
        return np.array([np.min(minima, axis=0), np.max(maxima, axis=0)], np.float64)

    def _compute_min_max(self, views: Views) -> tuple[Array, Array]:
        coordinates = self.compute_coordinates(views)
        return coordinates.min(axis=0, initial=np.inf), coordinates.max(axis=0, initial=-np.inf)
