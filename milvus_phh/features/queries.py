"""Validation of a query's image, vector, tags and text, and their conversion to an encoder's input."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image
from pydantic import AfterValidator, BaseModel, ConfigDict

from milvus_phh.errors import InputError, validate_values
from milvus_phh.features.embedder import EmbedderClient, EmbedderExtractor, is_embedder_name, require_embedder
from milvus_phh.features.featurizer import Featurizer, VisualInput
from milvus_phh.features.text import embed_text, supports_text
from milvus_phh.features.vision import VisionModel
from milvus_phh.matrices import Array, Views, get_nonblank_mask, take_rows
from milvus_phh.records import Batch, limits, read_records
from milvus_phh.records.batch import VECTOR_FIELDS, get_list_lengths
from milvus_phh.records.cells import to_vector
from milvus_phh.records.checks import MAX_VECTOR_VALUE, validate_part
from milvus_phh.records.image_io import ImageSource
from milvus_phh.records.tags import normalize_tag, parse_tags

MISSING_VECTOR_REASON = "has no photo or vector, which an exact search compares"
EMPTY_QUERY_REASON = "has nothing to go on. Give words, tags, or a photo with some detail"


def _validate_image_source(image: Any) -> ImageSource | None:
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike | bytes | Image.Image | None):
        raise ValueError(f"must be a path, bytes or a PIL image, not {type(image).__name__}")
    return os.fspath(image) if isinstance(image, os.PathLike) else image


class Content(BaseModel):
    """The fields of a query that an encoder reads."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    image: Annotated[Any, AfterValidator(_validate_image_source)] = None
    """A path, bytes or a PIL image."""
    tags: Any = None
    """A list, or a comma-separated string."""
    embedding: Any = None
    bow: Any = None

    def parse_tag_list(self) -> list[str]:
        """Return `tags` as a list, or raise InputError if they are malformed or too many."""
        try:
            tags = [] if self.tags is None else parse_tags(self.tags)
            "".join(tags).encode()  # raises UnicodeError for a lone surrogate
        except ValueError as error:
            reason = "aren't valid Unicode" if isinstance(error, UnicodeError) else error
            raise InputError(f"The query's tags {reason}.") from None
        if len(tags) > limits.MAX_TAGS:
            raise InputError(f"The query has {len(tags):,} tags, which is more than {limits.MAX_TAGS:,}.")
        return tags


@dataclass(frozen=True)
class QueryReader:
    """Converts queries to the views that `featurizer` defines."""

    featurizer: Featurizer
    embedding_model: str | None = None
    """The name of the model that computed the collection's user-supplied embeddings."""
    embedder: EmbedderClient | None = None

    def embed_text(self, text: str) -> Array | None:
        """Return the unit-length embedding of `text`, or None if the collection has no model with a text tower."""
        if not ((visual := self.featurizer.visual) and visual.view == "embedding" and (name := self._get_model_name())):
            return None
        if is_embedder_name(name):
            extractor = visual.extractor
            was_text_supported = isinstance(extractor, EmbedderExtractor) and extractor.has_text
            if not ((self.embedder or was_text_supported) and require_embedder(self.embedder, name).supports_text):
                return None
            vector = require_embedder(self.embedder, name).embed_text(text)
        elif supports_text(name):
            vector = embed_text(name, text)
        else:
            return None
        _require_dimension(name, len(vector), visual)
        return vector

    def supports_images(self) -> bool:
        if not (visual := self.featurizer.visual):
            return False
        name = visual.extractor.name if visual.extractor else self.embedding_model
        has_model = bool(self.embedder or (name and not is_embedder_name(name)))
        return has_model and bool(visual.extractor or visual.view == "embedding")

    def read_images(self, images: Sequence[ImageSource]) -> tuple[Views, list[int]]:
        """Return views with a row for each of `images`, and their perceptual hashes.

        Raises:
            InputError: If an image is unreadable, or the encoder doesn't support images.
        """
        if not (image_input := self._get_image_input()):
            raise InputError(f"The query {self._get_unsupported_reason()}.")
        vectors, perceptual_hashes, errors = image_input.extract(images)
        if errors:
            raise InputError(f"The photo {errors[min(errors)][1]}.")
        matrix = np.asarray(vectors.flatten()).reshape(len(images), -1)
        return self.featurizer.build_visual_views(image_input.view, matrix), perceptual_hashes.tolist()

    def read_query(self, content: Content, tags: Iterable[str]) -> tuple[Views, int]:
        """Convert one query without building an Arrow batch, which for one row costs as much as the search.

        Args:
            content: Supplies the image or vector.
            tags: Used instead of `content.tags`.

        Returns:
            Views with one row, and the image's perceptual hash, or 0 if there is no image.

        Raises:
            InputError: If the image or vector is invalid, or the encoder doesn't support that input.
        """
        visual, views, perceptual_hashes = self.featurizer.visual, self._build_tag_views(tags), [0]
        if visual and _accepts_vectors(visual) and (vector := getattr(content, visual.view)) is not None:
            views[visual.view] = _validate_vector(vector, visual)[None]
        elif visual and content.image is not None:
            image_views, perceptual_hashes = self.read_images([content.image])
            views[visual.view] = image_views[visual.view]
        elif any(getattr(content, field) is not None for field in ("image", *VECTOR_FIELDS)):
            raise InputError(f"The query {self._get_unsupported_reason()}.")
        return views, perceptual_hashes[0]

    def read_batch(self, batch: Batch, *, require_vectors: bool = False) -> tuple[Batch, Views]:
        """Convert a batch of queries, and return the accepted rows and their views.

        A query is rejected if it is empty, if the encoder doesn't support its visual input, or if `require_vectors` is
        set and it has no vector.
        """
        visual = self.featurizer.visual
        if (
            visual
            and isinstance(extractor := visual.extractor, EmbedderExtractor)
            and batch.get_valid_mask(visual.view).any()
        ):
            featurizer = replace(self.featurizer, visual=replace(visual, extractor=None))
            return QueryReader(featurizer, extractor.name, extractor.client).read_batch(
                batch, require_vectors=require_vectors
            )
        if visual and not visual.extractor and (batch.get_image_mask() & ~batch.get_valid_mask(visual.view)).any():
            batch = self._fill_missing_embeddings(batch)
        presence_by_field = {view: batch.get_valid_mask(view) for view in VECTOR_FIELDS} | {
            "file": batch.get_image_mask()
        }
        unsupported_rows = np.flatnonzero(self.featurizer.get_ignored_mask(presence_by_field)).tolist()
        batch = self.featurizer.prepare(
            batch.reject(dict.fromkeys(unsupported_rows, ("", self._get_unsupported_reason())))
        )
        if require_vectors and visual:
            batch = batch.reject(
                dict.fromkeys(np.flatnonzero(~batch.get_valid_mask(visual.view)).tolist(), ("", MISSING_VECTOR_REASON))
            )
        views = self.featurizer.build_views(batch)
        usable_mask = get_nonblank_mask(views) | (get_list_lengths(batch["terms"]) > 0)
        errors = dict.fromkeys(np.flatnonzero(~usable_mask).tolist(), ("", EMPTY_QUERY_REASON))
        return batch.reject(errors), take_rows(views, usable_mask) if errors else views

    def _build_tag_views(self, tags: Iterable[str]) -> Views:
        """Return the views of one record that has only `tags`. Out-of-vocabulary tags are ignored."""
        views: Views = {}
        if visual := self.featurizer.visual:
            views[visual.view] = np.zeros((1, visual.width), np.float32)
        if self.featurizer.vocabulary:
            views["tags"] = self.featurizer.vocabulary.build_row(set(map(normalize_tag, tags)))
        return views

    def _get_model_name(self) -> str | None:
        """Return the name of the model behind the collection's vectors, if that is known."""
        if (visual := self.featurizer.visual) and visual.extractor:
            return visual.extractor.name
        return self.embedding_model or (self.embedder.name if self.embedder else None)

    def _get_image_input(self) -> VisualInput | None:
        """Return an input whose extractor computes the encoder's vectors from images, or None if there is none."""
        if (visual := self.featurizer.visual) is None or visual.extractor:
            return visual
        if not (visual.view == "embedding" and (name := self._get_model_name())):
            return None
        if is_embedder_name(name):
            return VisualInput.from_extractor(EmbedderExtractor(name, visual.width, False, self.embedder))
        extractor = VisionModel.from_name(name, fast=False)
        _require_dimension(name, extractor.dimension, visual)
        return VisualInput.from_extractor(extractor)

    def _fill_missing_embeddings(self, batch: Batch) -> Batch:
        """Embed the image of each row that has no embedding, rejecting rows whose image is unreadable."""
        if not (image_input := self._get_image_input()):
            return batch
        sources = [
            None if has_embedding else source
            for has_embedding, source in zip(batch.get_valid_mask("embedding"), batch.get_images(), strict=True)
        ]
        vectors, _, errors = image_input.extract(sources)
        return batch.with_columns(embedding=pc.coalesce(batch["embedding"], vectors)).reject(errors)

    def _get_unsupported_reason(self) -> str:
        """Return the error text, without its subject, for a query whose visual input the encoder can't read."""
        visual = self.featurizer.visual
        if visual is None:
            return "has a photo or vector, but this encoder was trained on tags alone. Search by tags"
        if visual.extractor:
            return f"has a vector, but this encoder extracts its vectors from photos with {visual}. Search by photo"
        reason = (
            f"needs `{visual.view}`: the collection was built from user-supplied vectors. Search with such a vector"
        )
        if visual.view == "embedding":
            return f"{reason}, or set embedding_model or embedder under [features] to the model that computed them"
        return reason


def build_row_views(featurizer: Featurizer, row: Mapping[str, Any]) -> Views:
    """Return the views of one query or record.

    `row` is read as a record if it has an `id`, `file` or `title` key. Its unrecognized keys are then metadata.

    Raises:
        InputError: If `row` is invalid, or has no feature that the encoder can use.
    """
    reader = QueryReader(featurizer)
    if row.keys().isdisjoint({"id", "file", "title"}):
        content = validate_values(Content, dict(row), "The query")
        views = reader.read_query(content, content.parse_tag_list())[0]
    else:
        records = read_records([row])
        batch, views = reader.read_batch(
            validate_part(next(records.iter_parts()), records.read_options, require_ids=False)
        )
        if batch.errors:
            error = batch.errors[0]
            raise InputError(" ".join(filter(None, ["The query", error.field, f"{error.reason}."])))
    if not get_nonblank_mask(views)[0]:
        raise InputError("The query can't be encoded: it has no photo, and the encoder doesn't know its tags.")
    return views


def _accepts_vectors(visual: VisualInput) -> bool:
    """The user can compute a query's vector only with a model of their own."""
    return visual.extractor is None or isinstance(visual.extractor, EmbedderExtractor)


def _require_dimension(model_name: str, dimension: int, visual: VisualInput) -> None:
    if dimension != visual.width:
        raise InputError(
            f"The model {model_name} outputs {dimension} values, but the collection's embeddings have {visual.width}."
        )


def _validate_vector(values: Any, visual: VisualInput) -> Array:
    """Return `values` as a float32 vector, or raise InputError if they aren't valid input for `visual`."""
    try:
        vector = to_vector(values)
        if len(vector) != visual.width:
            raise ValueError(f"has {len(vector)} values, not {visual.width}")
        if not np.abs(vector).max() < MAX_VECTOR_VALUE:
            raise ValueError(f"has a value that is missing, not finite, or at least {MAX_VECTOR_VALUE:g} in magnitude")
        if visual.view == "bow" and vector.min() < 0:
            raise ValueError("has a negative count")
    except ValueError as error:
        raise InputError(f"The query's {visual.view} {error}.") from None
    return vector.astype(np.float32)
