"""The base class of hashers that project centered features linearly."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from milvus_phh.errors import InputError
from milvus_phh.hashers.base import Corpus, Hasher, total
from milvus_phh.matrices import (
    Array,
    Views,
    compute_block_products,
    get_nonzero_mask,
    invert_positive,
    join_block_products,
    split_rows,
)


@dataclass(kw_only=True)
class LinearHasher(Hasher):
    """Centers each view and scales it to a total variance of one. A missing view is imputed with its mean."""

    @abstractmethod
    def fit_axes(self, covariance: Array, corpus: Corpus, rng: np.random.Generator) -> Array:
        """Return (features, bits) projection axes. The features are those of all views, concatenated."""

    def fit(self, corpus: Corpus) -> None:
        self.set_axes(self.fit_axes(self._fit_covariance(corpus), corpus, np.random.default_rng(self.seed)), corpus)

    def project(self, views: Views) -> Array:
        return self.compute_coordinates(views)

    def set_axes(self, axes: Array, corpus: Corpus) -> None:
        """Store `axes` as the weights of each view, multiplied by that view's scale."""
        for view, block in split_rows(axes, corpus.sample).items():
            self.state[f"weights.{view}"] = (block * self.state[f"scale.{view}"]).astype(np.float32)

    def compute_coordinates(self, views: Views) -> Array:
        """Project the centered rows onto the axes that `set_axes` stored."""
        projections = []
        for view, matrix in views.items():
            weights = self.state[f"weights.{view}"]
            projections.append(
                matrix @ weights - get_nonzero_mask(matrix)[:, None] * (self.state[f"mean.{view}"] @ weights)
            )
        return np.asarray(sum(projections))

    def compute_feature_importances(self) -> dict[str, Array]:
        return {
            view: weights * self.state[f"spread.{view}"][:, None]
            for view, weights in super().compute_feature_importances().items()
        }

    def _fit_covariance(self, corpus: Corpus) -> Array:
        """Store each view's mean, standard deviations and scale, and return the scaled features' covariance."""
        views = list(corpus.sample)
        moments = join_block_products(total(corpus, _compute_moments), [*views, "present"])
        dimension = len(moments) - len(views)
        feature_views = np.repeat(np.arange(len(views)), [corpus.sample[view].shape[1] for view in views])
        # A centered row is x − Mp, where p indicates the row's views, and M has a column for each view's mean.
        present_counts = np.diag(moments)[dimension:]
        means = (
            moments[:dimension, dimension:]
            * (feature_views[:, None] == np.arange(len(views)))
            * invert_positive(present_counts)
        )
        cross_term = moments[:dimension, dimension:] @ means.T
        covariance = (
            moments[:dimension, :dimension]
            - cross_term
            - cross_term.T
            + means @ moments[dimension:, dimension:] @ means.T
        ) / corpus.row_count
        variances = np.maximum(np.diag(covariance), 0)
        if variances.sum() <= 1e-12 * np.trace(moments[:dimension, :dimension]) / corpus.row_count:
            raise InputError(f"No variance in the training data: all {corpus.row_count} records are identical.")
        scales = np.sqrt(invert_positive(np.bincount(feature_views, variances)))
        for view_index, view in enumerate(views):
            self.state[f"mean.{view}"] = means[feature_views == view_index, view_index].astype(np.float32)
            self.state[f"spread.{view}"] = np.sqrt(variances[feature_views == view_index]).astype(np.float32)
            self.state[f"scale.{view}"] = scales[[view_index]]
        return np.asarray(covariance * scales[feature_views] * scales[feature_views, None])


def _compute_moments(views: Views) -> dict[Any, Any]:
    """Return the block products of the views and of "present", which indicates the views that each row has."""
    present_mask = np.stack([get_nonzero_mask(matrix) for matrix in views.values()], axis=1)
    return compute_block_products(
        {name: block.astype(np.float64) for name, block in (views | {"present": present_mask}).items()}
    )
