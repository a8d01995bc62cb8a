"""Conversion of a batch of records to views, the feature matrices that a hasher reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from milvus_phh.errors import InputError
from milvus_phh.features.extractor import Extractor, VectorCache
from milvus_phh.features.vocabulary import Vocabulary, get_empty_matrix
from milvus_phh.matrices import Array, Views, get_nonblank_mask
from milvus_phh.records import packed
from milvus_phh.records.batch import (
    COVERAGE_FULL,
    COVERAGE_NONE,
    COVERAGE_PARTIAL,
    VECTOR_FIELDS,
    Batch,
    RowErrors,
    get_list_lengths,
    to_list_array,
)
from milvus_phh.records.image_io import ImageError, ImageSource


@dataclass(frozen=True)
class VisualInput:
    """An encoder's visual input: user-supplied vectors, or the vectors that `extractor` computes from `file`."""

    view: str
    width: int
    extractor: Extractor | None = None

    @classmethod
    def from_extractor(cls, extractor: Extractor) -> VisualInput:
        return cls(extractor.view, extractor.dimension, extractor)

    @property
    def field(self) -> str:
        """The record field that supplies this input."""
        return "file" if self.extractor else self.view

    @property
    def kind(self) -> Literal["own", "photo"]:
        """The type of stored vector: "photo" if extracted, "own" if user-supplied."""
        return "photo" if self.extractor else "own"

    @property
    def origin(self) -> str:
        """The extractor's fingerprint, or "" for user-supplied vectors."""
        return self.extractor.fingerprint if self.extractor else ""

    def is_equivalent(self, other: VisualInput | None) -> bool:
        return other is not None and (self.view, self.width, self.origin) == (other.view, other.width, other.origin)

    def __str__(self) -> str:
        return self.extractor.name if self.extractor else f"{self.view} column of {self.width} values"

    def prepare(self, batch: Batch, cache: VectorCache | None = None) -> Batch:
        """Return `batch` with a vector of length `width`, or null, in each row, extracting vectors if necessary.

        Rows with a vector of another length or an unreadable image are rejected.

        Raises:
            InputError: If user-supplied vectors are required, but those of `batch` came from an extractor.
        """
        if self.extractor is None:
            if batch.extractor:
                raise InputError(
                    f"The encoder needs a user-supplied `{self.view}` column, but these rows have only vectors"
                    " extracted from their images."
                )
            lengths = get_list_lengths(batch[self.view])
            invalid_rows = np.flatnonzero((lengths > 0) & (lengths != self.width)).tolist()
            return batch.reject(
                {row: (self.view, f"has {lengths[row]} values, not {self.width}") for row in invalid_rows}
            )
        if batch.extractor == self.origin:
            return batch
        vectors, perceptual_hashes, errors = self.extract(batch.get_images(), cache)
        return self.with_vectors(batch, vectors).with_columns(outline=pa.array(perceptual_hashes)).reject(errors)

    def extract(
        self, sources: Sequence[ImageSource | None], cache: VectorCache | None = None
    ) -> tuple[pa.Array, Array, RowErrors]:
        """Run the extractor on each image.

        Returns:
            A list array of vectors, an int64 array of perceptual hashes, and the errors by row. Where the source is
            None or unreadable, the vector is null and the hash is 0.
        """
        assert self.extractor
        source_by_row = {row: source for row, source in enumerate(sources) if source is not None}
        # Sorting by name reads packed images in the order of their shard.
        read_order = sorted(
            source_by_row, key=lambda row: str(source_by_row[row]) if packed.parse_digest(source_by_row[row]) else ""
        )
        results = dict(
            zip(read_order, self.extractor.extract([source_by_row[row] for row in read_order], cache), strict=True)
        )
        vectors, lengths, errors = [np.empty(0, np.float32)], np.zeros(len(sources), np.int64), {}
        perceptual_hashes = np.zeros(len(sources), np.int64)
        for row, source in source_by_row.items():
            if isinstance(result := results[row], ImageError):
                errors[row] = "file", f"{source if isinstance(source, str) else 'given'} {result}"
            else:
                vectors.append(result.vector)
                lengths[row], perceptual_hashes[row] = len(result.vector), result.perceptual_hash
        return to_list_array(np.concatenate(vectors), lengths, empty_is_null=True), perceptual_hashes, errors

    def with_vectors(self, batch: Batch, vectors: pa.Array) -> Batch:
        """Return `batch` with `vectors` in this view's column and null in the other vector columns."""
        columns = {view: vectors if view == self.view else pa.nulls(len(batch), vectors.type) for view in VECTOR_FIELDS}
        return replace(batch.with_columns(**columns), extractor=self.origin)


@dataclass(frozen=True)
class Featurizer:
    """Builds an encoder's views from the tags and the visual input of records."""

    vocabulary: Vocabulary
    visual: VisualInput | None

    @property
    def visual_view(self) -> str | None:
        return self.visual.view if self.visual else None

    @property
    def input_description(self) -> str:
        if self.visual is None:
            return "tags"
        return "photos and tags" if self.visual.extractor else f"`{self.visual.view}` and tags"

    def get_ignored_mask(self, presence_by_field: Mapping[str, Any]) -> Array:
        """Return True where there is visual input, but not in the field that the encoder reads.

        Args:
            presence_by_field: For each visual field, whether it is set: a bool, or a mask with one item per row.
        """
        supported_mask = presence_by_field[self.visual.field] if self.visual else False
        return np.asarray(np.any(list(presence_by_field.values()), axis=0) & np.logical_not(supported_mask))

    def prepare(self, batch: Batch, cache: VectorCache | None = None) -> Batch:
        """Validate or extract the vectors of `batch`; see `Visual.prepare`."""
        return self.visual.prepare(batch, cache) if self.visual else batch

    def build_views(self, prepared_batch: Batch) -> Views:
        views: Views = {}
        if self.visual:
            views[self.visual.view] = prepared_batch.to_matrix(self.visual.view, self.visual.width)
        if self.vocabulary:
            views["tags"] = self.vocabulary.build_matrix(prepared_batch)
        return views

    def build_visual_views(self, view: str, matrix: Array) -> Views:
        """Return the views of untagged records whose vectors are the rows of `matrix`."""
        tag_views = {"tags": get_empty_matrix(len(matrix), len(self.vocabulary))}
        return {view: matrix} | (tag_views if self.vocabulary else {})

    def compute_coverage(self, prepared_batch: Batch, views: Views) -> Array:
        """Classify each row by how much of it the encoder can use.

        Returns:
            Per row, BLANK if it has no usable feature, UNFAMILIAR if most of its tags are out of vocabulary, and
            FAMILIAR otherwise.
        """
        known_tag_counts = np.diff(views["tags"].indptr) if "tags" in views else 0
        return np.where(
            get_nonblank_mask(views),
            np.where(2 * known_tag_counts < get_list_lengths(prepared_batch["terms"]), COVERAGE_PARTIAL, COVERAGE_FULL),
            COVERAGE_NONE,
        )
