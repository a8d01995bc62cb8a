"""Probabilistic hypergraph hashing as published (Xie, Yu and Hu 2014), and its binary predecessor."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy import sparse

from milvus_phh.hashers import hypergraph, svm
from milvus_phh.hashers.base import Corpus, Hasher, total
from milvus_phh.matrices import (
    Array,
    Views,
    compute_eigenpairs,
    invert_positive,
    l2_normalize,
    scale_rows,
    split_rows,
    to_dense,
)


@dataclass(kw_only=True)
class PaperPHH(Hasher):
    """Each bit is the sign of one of the hypergraph Laplacian's lowest eigenvectors."""

    out_of_sample: Literal["exact", "svm"] = "exact"

    def get_edge_weight(self, view: str) -> float:
        return 1.0

    def compute_incidences(self, views: Views) -> Views:
        """Return each view's (rows, hyperedges) block of the incidence matrix H."""
        blocks = dict(views)
        if "bow" in views:
            blocks["bow"] = _compute_word_affinities(views["bow"])
        if "embedding" in views:
            affinities = hypergraph.compute_anchor_affinities(l2_normalize(views["embedding"]), self.state["anchors"])
            blocks["embedding"] = sparse.csr_array(affinities)
        return blocks

    def fit(self, corpus: Corpus) -> None:
        if self.out_of_sample == "svm":
            svm.check_row_count(corpus.row_count)
        if "embedding" in corpus.sample:
            rng = np.random.default_rng(self.seed)
            self.state["anchors"] = hypergraph.fit_anchors(corpus.sample["embedding"], rng)
        sums = total(corpus, lambda views: hypergraph.compute_statistics(*self._compute_incidences_and_degrees(views)))
        matrix, scale = hypergraph.build_reduced_matrix(
            sums, {view: self.get_edge_weight(view) for view in corpus.sample}
        )
        eigenvalues, eigenvectors = compute_eigenpairs(matrix, self.bits)
        self.require_rank(int((eigenvalues > 1e-12).sum()))
        incidences = self.compute_incidences(corpus.sample)
        for view, weights in split_rows(scale[:, None] * eigenvectors / np.sqrt(eigenvalues), incidences).items():
            self.state[f"weights.{view}"] = weights
        if self.out_of_sample == "svm":
            self.state["edge_scale"] = scale
            self.state |= svm.fit_classifiers(
                self._compute_svm_inputs(corpus.sample), self.compute_coordinates(corpus.sample) > 0
            )

    def compute_coordinates(self, views: Views) -> Array:
        """Return the eigenvectors' entries for these records, which need not be training records."""
        incidences, degrees = self._compute_incidences_and_degrees(views)
        projections = sum(block @ self.state[f"weights.{view}"] for view, block in incidences.items())
        return np.asarray(scale_rows(projections, np.sqrt(invert_positive(degrees))))

    def project(self, views: Views) -> Array:
        if self.out_of_sample == "svm":
            return svm.compute_decision_values(self._compute_svm_inputs(views), self.state)
        return self.compute_coordinates(views)

    def compute_feature_importances(self) -> dict[str, Array]:
        weights = super().compute_feature_importances()
        if "embedding" in weights:
            weights["embedding"] = self.state["anchors"].T @ weights["embedding"]
        return weights

    def _compute_incidences_and_degrees(self, views: Views) -> tuple[Views, Array]:
        incidences = {view: block.astype(np.float64) for view, block in self.compute_incidences(views).items()}
        return incidences, np.sum(
            [self.get_edge_weight(view) * block.sum(axis=1) for view, block in incidences.items()], axis=0
        )

    def _compute_svm_inputs(self, views: Views) -> Array:
        """Return these records' rows of B = Dv^-½ H (W De^-1)^½, which are the input of the SVMs."""
        incidences, degrees = self._compute_incidences_and_degrees(views)
        weighted_incidences = np.hstack([to_dense(block) for block in incidences.values()]) * self.state["edge_scale"]
        return np.asarray(scale_rows(weighted_incidences, np.sqrt(invert_positive(degrees))), np.float32)


@dataclass(kw_only=True)
class WeightedPHH(PaperPHH):
    """PHH-W: visual hyperedges have the weight λ = `visual_weight`, and tag hyperedges 1 − λ."""

    visual_weight: Annotated[float, Field(gt=0, lt=1)] = 0.1

    def get_edge_weight(self, view: str) -> float:
        return 1 - self.visual_weight if view == "tags" else self.visual_weight


@dataclass(kw_only=True)
class HypergraphSpectral(PaperPHH):
    """HSH (Zhuang et al. 2011): the incidence matrix is binary."""

    def compute_incidences(self, views: Views) -> Views:
        return {view: (block > 0).astype(np.float32) for view, block in super().compute_incidences(views).items()}


def _compute_word_affinities(bow: Array) -> Array:
    """Return exp(−1 / count) for each visual word.

    That would be nearly 0 for frequencies, so a row of frequencies is first scaled to a minimum nonzero value of one.
    """
    bow = bow.astype(np.float64)
    min_counts = bow.min(axis=1, keepdims=True, where=bow > 0, initial=1)
    return np.asarray(np.exp(-min_counts * invert_positive(bow)) * (bow > 0))
