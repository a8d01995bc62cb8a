"""The default hasher: a probabilistic hypergraph embeds the records, and learned hyperplanes preserve their neighbours.

A record's target coordinates concatenate its coordinates in the hypergraph of all views, which combines tags and
visual features, with its principal coordinates in each view, which preserve the detail that the hypergraph smooths
out. All of them are linear in the record's features, so encoding costs one matrix product per view.

A few dozen of these semantic bits capture nearly all of the semantics. The remaining bits of a longer code are detail
bits, which depend on the embedding.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from milvus_phh.hashers import hypergraph
from milvus_phh.hashers.base import Corpus, Hasher, total
from milvus_phh.hashers.detail import fit_detail_planes, fit_tag_fallback
from milvus_phh.hashers.neighbours import fit_hyperplanes
from milvus_phh.hashers.reliability import estimate_view_weights
from milvus_phh.hashers.tag_relevance import measure_tag_relevance
from milvus_phh.matrices import (
    Array,
    Matrix,
    Views,
    compute_idf,
    compute_norms,
    count_rows,
    estimate_eigenpairs,
    get_nonzero_mask,
    invert_positive,
    l2_normalize,
    normalize_view,
    sample_random_frame,
    scale_rows,
    split_rows,
    take_rows,
    with_values,
)


class _ViewConfig(NamedTuple):
    edge_block: str  # the feature block whose columns are the view's hyperedges
    degree_weight: float  # the view's contribution to a vertex's degree
    pca_norm: float  # the norm of its principal coordinates; that of the hypergraph coordinates is 1
    pca_dimensions: int


VIEW_CONFIGS = {
    "tags": _ViewConfig("tags", 1.0, 0.7, 48),
    "embedding": _ViewConfig("anchors", 0.5, 0.9, 48),
    "bow": _ViewConfig("bow", 0.5, 0.55, 24),
}
BOW_ONLY_PCA_FACTOR = 4
"""Multiplies `pca_norm` if "bow" is the only view. Each word is in so many images that the hypergraph oversmooths."""
GRAPH_DIMENSIONS, EFFECTIVE_DIMENSIONS = 128, 64
SMALL_SAMPLE_THRESHOLD = 512  # in rows
LONG_CODE_BITS = 1024  # the default for an embedding: its neighbours are then among the nearest few dozen codes
MAX_SHORT_CODE_BITS = 128  # a code of up to this length has no detail bits
MIN_SEMANTIC_BITS, MAX_SEMANTIC_BITS = 16, 96  # in a code that has detail bits and depends on tags
DEGREE_SMOOTHING = 0.5
"""Added to each hyperedge's degree, so that a small component of rare tags doesn't appear as a cluster."""


@dataclass(kw_only=True)
class LearnedPHH(Hasher):
    max_tags: ClassVar[int] = 2000

    learn_weights: bool = True
    """Whether to reduce the weight of a view that shows no structure."""

    @classmethod
    def get_default_bits(cls, view: str | None) -> int:
        return LONG_CODE_BITS if view == "embedding" else super().get_default_bits(view)

    def fit(self, corpus: Corpus) -> None:
        rng, sample = np.random.default_rng(self.seed), corpus.sample
        if "tags" in sample:
            self.state["rarity"] = compute_idf(sample["tags"]).astype(np.float32)
        semantic_bits = self.bits
        if (
            "embedding" in sample
            and semantic_bits > MAX_SHORT_CODE_BITS
            and get_nonzero_mask(sample["embedding"]).any()
        ):
            semantic_bits = _choose_semantic_bits(sample, self.bits)
            self._fit_detail_bits(sample, self.bits - semantic_bits, rng)
        if semantic_bits:
            self._fit_semantic_bits(corpus, semantic_bits, rng)

    @property
    def semantic_bits(self) -> int:
        return self.bits - len(self.state.get("detail.offset", ()))

    def project(self, views: Views) -> Array:
        activations = np.zeros((count_rows(views), self.bits), np.float32)
        semantic, detail = activations[:, : self.semantic_bits], activations[:, self.semantic_bits :]
        nonzero_masks = {view: get_nonzero_mask(matrix) for view, matrix in views.items()}
        features = self._compute_features({view: views[view] for view in views if nonzero_masks[view].any()})
        for name, block in features.items() if semantic.size else ():
            semantic += block @ self.state[f"weights.{name}"]
            semantic -= (
                nonzero_masks["embedding" if name == "anchors" else name][:, None] * self.state[f"offset.{name}"]
            )
        if detail.size:
            embedding_mask = nonzero_masks.get("embedding", np.zeros(len(activations), bool))
            if embedding_mask.any():
                detail += features["embedding"] @ self.state["detail.embedding"]
                detail -= embedding_mask[:, None] * self.state["detail.offset"]
            if "tags" in features and not embedding_mask.all():
                tags = features["tags"][~embedding_mask]
                columns = np.unique(tags.indices)
                detail[~embedding_mask] = tags[:, columns] @ self.state["detail.tags"][columns].astype(np.float32)
        return activations

    def compute_feature_importances(self) -> dict[str, Array]:
        weights = {name: block for name, block in super().compute_feature_importances().items() if name in VIEW_CONFIGS}
        if (detail := self.state.get("detail.embedding")) is None:
            return weights
        padded = {name: np.pad(block, ((0, 0), (0, detail.shape[1]))) for name, block in weights.items()}
        return padded | {"embedding": np.hstack([weights.get("embedding", detail[:, :0]), detail])}

    def _fit_detail_bits(self, sample: Views, bits: int, rng: np.random.Generator) -> None:
        features = self._compute_features(take_rows(sample, get_nonzero_mask(sample["embedding"])))
        planes, center = fit_detail_planes(features["embedding"], bits, rng)
        offset = (center @ planes).astype(np.float32)
        self.state |= {"detail.embedding": planes, "detail.offset": offset}
        if "tags" in features:
            tag_weights = fit_tag_fallback(features["tags"], features["embedding"] @ planes - offset)
            self.state["detail.tags"] = tag_weights.astype(np.float16)  # the largest array of an encoder file

    def _fit_semantic_bits(self, corpus: Corpus, bits: int, rng: np.random.Generator) -> None:
        sample = corpus.sample
        if "embedding" in sample:
            self.state["anchors"] = hypergraph.fit_anchors(sample["embedding"], rng)
        features = self._compute_sparse_features(sample)
        views_without_idf = {view: sample[view] if view == "tags" else features[view] for view in sample}
        view_weights = estimate_view_weights(views_without_idf) if self.learn_weights else dict.fromkeys(sample, 1.0)

        graph_bases, graph_coordinates = self._fit_graph_bases(corpus, features, view_weights, rng)
        pca_norms = {
            view: VIEW_CONFIGS[view].pca_norm
            * view_weights[view]
            * (BOW_ONLY_PCA_FACTOR if [*sample] == ["bow"] else 1)
            for view in sample
        }
        pca_bases = {
            view: _fit_pca_basis(features[view], VIEW_CONFIGS[view].pca_dimensions, pca_norms[view], rng)
            for view in sample
        }
        target_coordinates, variants = _build_training_inputs(
            sample, features, graph_bases, graph_coordinates, pca_bases, pca_norms
        )
        planes = fit_hyperplanes(variants, target_coordinates, bits, rng)

        plane_blocks = split_rows(planes, {"graph": graph_coordinates, **pca_bases})
        weights = {view: pca_bases[view] @ plane_blocks[view] for view in sample}
        for view in sample:
            edge_block = VIEW_CONFIGS[view].edge_block
            weights[edge_block] = weights.get(edge_block, 0) + graph_bases[view] @ plane_blocks["graph"]
        if "embedding" in sample and get_nonzero_mask(features["embedding"]).sum() < min(
            sample["embedding"].shape[1], SMALL_SAMPLE_THRESHOLD
        ):
            activation_scale = _compute_positive_mean(compute_norms(l2_normalize(variants[0]) @ planes)) / bits**0.5
            weights["embedding"] += activation_scale * _sample_null_space_planes(features["embedding"], bits, rng)
        for name, block in weights.items():
            self.state |= {f"weights.{name}": block, f"offset.{name}": _compute_mean_row(features[name]) @ block}

    def _compute_features(self, views: Views) -> Views:
        """Return each view as unit rows, with tags weighted by idf, and the embeddings' affinities as "anchors".

        For "bow", square roots make counts and frequencies equivalent, and damp bursts of one word.
        """
        features = {}
        for view, matrix in views.items():
            if view == "tags":
                matrix = with_values(matrix, matrix.data * self.state["rarity"][matrix.indices])
            features[view] = normalize_view(view, matrix)
        if "embedding" in views and "anchors" in self.state:
            features["anchors"] = hypergraph.compute_anchor_affinities(features["embedding"], self.state["anchors"])
        return features

    def _compute_sparse_features(self, views: Views) -> Views:
        """Return the result of `_compute_features` with sparse "anchors", for the matrix products of training."""
        features = self._compute_features(views)
        return features | {name: sparse.csr_array(features[name]) for name in features.keys() & {"anchors"}}

    def _fit_graph_bases(
        self, corpus: Corpus, features: Views, view_weights: dict[str, float], rng: np.random.Generator
    ) -> tuple[dict[str, Array], Array]:
        """Return each view's linear map from features to diffusion coordinates, and the sample's exact coordinates."""
        degree_weights = {view: VIEW_CONFIGS[view].degree_weight * weight for view, weight in view_weights.items()}

        def compute_incidences(features: Views) -> Views:
            """Scale each row to sum to its view's degree weight, however many hyperedges the record is in."""
            edges = {view: features[VIEW_CONFIGS[view].edge_block] for view in degree_weights}
            return {
                view: scale_rows(block, degree_weights[view] * invert_positive(block.sum(axis=1)))
                for view, block in edges.items()
            }

        def compute_statistics(views: Views) -> dict[Any, Any]:
            degrees = np.sum(
                [degree_weights[view] * get_nonzero_mask(matrix) for view, matrix in views.items()], axis=0
            )
            return hypergraph.compute_statistics(compute_incidences(self._compute_sparse_features(views)), degrees)

        matrix, scale = hypergraph.build_reduced_matrix(
            total(corpus, compute_statistics), dict.fromkeys(degree_weights, 1.0), DEGREE_SMOOTHING
        )
        eigenvalues, eigenvectors = estimate_eigenpairs(
            matrix.astype(np.float32).__matmul__, len(matrix), GRAPH_DIMENSIONS, rng
        )
        incidences = compute_incidences(features)
        bases = split_rows(
            (scale[:, None] * eigenvectors / np.sqrt(eigenvalues) * _compute_diffusion_weights(eigenvalues)).astype(
                np.float32
            ),
            incidences,
        )
        coordinates = np.asarray(sum(block @ bases[view] for view, block in incidences.items()))
        # Incidences divide each row by its own sum. Dividing by the mean sum keeps the code linear in the features.
        for view, basis in bases.items():
            mean_row_sum = _compute_positive_mean(features[VIEW_CONFIGS[view].edge_block].sum(axis=1))
            basis *= degree_weights[view] / mean_row_sum / _compute_positive_mean(compute_norms(coordinates))
        return bases, coordinates


def _choose_semantic_bits(sample: Views, bits: int) -> int:
    """Return how many of the `bits` are semantic bits.

    Tags that are unrelated to the embeddings only add noise to a long code's distances, so they get few bits.
    """
    if "tags" not in sample:
        return 0
    if (
        bits < LONG_CODE_BITS
        or (get_nonzero_mask(sample["tags"]) & get_nonzero_mask(sample["embedding"])).sum() < SMALL_SAMPLE_THRESHOLD
    ):
        return MAX_SEMANTIC_BITS
    return max(8 * round(measure_tag_relevance(sample) * MAX_SEMANTIC_BITS / 8), MIN_SEMANTIC_BITS)


def _build_training_inputs(
    sample: Views,
    features: Views,
    graph_bases: Views,
    graph_coordinates: Array,
    pca_bases: Views,
    pca_norms: dict[str, float],
) -> tuple[Array, list[Array]]:
    """Return the `target_coordinates` and the `inputs` of the sample for `fit_hyperplanes`."""
    graph_projections = {
        view: _project_centered(features[VIEW_CONFIGS[view].edge_block], graph_bases[view]) for view in sample
    }
    pca_projections = {view: _project_centered(features[view], pca_bases[view]) for view in sample}
    target_coordinates = l2_normalize(
        np.hstack(
            [
                l2_normalize(graph_coordinates),
                *(l2_normalize(pca_projections[view]) * pca_norms[view] for view in sample),
            ]
        )
    )

    def build_variant(*included_views: str) -> Array:
        return np.hstack(
            [
                sum(graph_projections[view] for view in included_views),
                *(pca_projections[view] * (view in included_views) for view in sample),
            ]
        )

    # Queries often lack a view, so some training inputs contain only one view of a record.
    full_variant = build_variant(*sample)
    single_view_variants = [
        np.where(get_nonzero_mask(sample[view])[:, None], build_variant(view), full_variant) for view in sample
    ]
    return target_coordinates, [full_variant] * 3 + single_view_variants


def _sample_null_space_planes(points: Array, bits: int, rng: np.random.Generator) -> Array:
    """Return (dimension, bits) random hyperplane normals that are orthogonal to every row of `points`.

    Without them, an encoder trained on a few rows would give new images nearly identical codes.
    """
    dimension, nonzero_mask = points.shape[1], get_nonzero_mask(points)
    row_space, directions = (
        np.linalg.qr(points[nonzero_mask].T)[0],
        sample_random_frame(dimension, bits, rng) * dimension**0.5,
    )
    return np.asarray(directions - row_space @ (row_space.T @ directions))


def _compute_diffusion_weights(eigenvalues: Array) -> Array:
    """Return (σ / σ₁)^t, with t such that about EFFECTIVE_DIMENSIONS coordinates matter at any rate of decay."""
    powers = (eigenvalues / eigenvalues[:1]) ** np.linspace(0, 32, 513)[:, None]
    effective_dimensions = (powers**2).sum(axis=1) ** 2 * invert_positive((powers**4).sum(axis=1))
    return np.asarray(powers[np.abs(effective_dimensions - min(EFFECTIVE_DIMENSIONS, len(eigenvalues) / 2)).argmin()])


def _fit_pca_basis(block: Matrix, dimensions: int, mean_norm: float, rng: np.random.Generator) -> Array:
    """Return the principal axes of `block`, scaled so that the rows' coordinates have the mean norm `mean_norm`."""
    row_count = np.float32(max(int(get_nonzero_mask(block).sum()), 1))
    _, axes = estimate_eigenpairs(
        lambda basis: block.T @ _project_centered(block, basis) / row_count, block.shape[1], dimensions, rng
    )
    return axes * (mean_norm / _compute_positive_mean(compute_norms(_project_centered(block, axes))))


def _project_centered(block: Matrix, basis: Array) -> Array:
    """Return `block @ basis`, centered on the mean of the nonzero rows. A zero row stays zero."""
    coordinates, nonzero_mask = block @ basis, get_nonzero_mask(block)[:, None]
    return np.asarray(coordinates - nonzero_mask * (coordinates.sum(axis=0) / max(int(nonzero_mask.sum()), 1)))


def _compute_mean_row(block: Matrix) -> Array:
    """Return the mean of the nonzero rows."""
    return np.asarray(block.sum(axis=0) / max(get_nonzero_mask(block).sum(), 1), np.float32)


def _compute_positive_mean(values: Array) -> float:
    """Return the mean of the positive `values`, or 1 if all are zero."""
    return float(values[values > 0].mean()) if values.any() else 1.0
