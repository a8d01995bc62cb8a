"""A query as one value. Python, the command line and HTTP all build this."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

from PIL import Image
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from milvus_phh.errors import InputError
from milvus_phh.features.queries import Content
from milvus_phh.matrices import Array
from milvus_phh.records.arrays import is_array, is_vector
from milvus_phh.records.cells import to_record_id, to_vector
from milvus_phh.records.conditions import TEXT_FIELDS, Contains
from milvus_phh.records.tags import normalize_tag
from milvus_phh.records.where import parse_where
from milvus_phh.store import RecordFilter

MAX_K, MAX_CANDIDATES, MAX_TEXT = 10_000, 14_000, 1000
MAX_REQUIRED_TAGS, MAX_REQUIRED_TAG_CHARACTERS = 1000, 20_000
MAX_EXAMPLES, MAX_BOOSTS = 100, 8

type Example = str | Array | Path | bytes | Image.Image
"""An id, a vector or a photo."""


def _collapse_whitespace(text: str | None) -> str | None:
    return text and " ".join(text.split())


def _convert_to_list(tags: Any) -> Any:
    return [tags] if isinstance(tags, str) else () if tags is None else tags


def _parse_example(example: Any) -> Example:
    if isinstance(example, bytes | Image.Image):
        return example
    if isinstance(example, os.PathLike):
        return Path(example)
    return to_vector(example) if is_array(example) or isinstance(example, list | tuple) else to_record_id(example)


def parse_examples(examples: Any) -> list[Example]:
    """Accept several examples, the rows of a matrix, or one example on its own."""
    if is_array(examples) and examples.ndim < 2:  # one vector, or ids
        examples = examples.tolist()
    is_vector_of_floats = not is_array(examples) and is_vector(examples)
    is_single = is_vector_of_floats or isinstance(examples, str | bytes) or not isinstance(examples, Iterable)
    items = [] if examples is None else [examples] if is_single else list(islice(examples, MAX_EXAMPLES + 1))
    if len(items) > MAX_EXAMPLES:
        raise ValueError(f"may have at most {MAX_EXAMPLES} examples")
    return list(map(_parse_example, items))


def _validate_metadata_name(name: str) -> str:
    if name in ("", "tags", *TEXT_FIELDS):
        raise ValueError(f"takes a metadata name, not {name!r}")
    return name


Examples = Annotated[list[Any], BeforeValidator(parse_examples)]
MetadataName = Annotated[str, AfterValidator(_validate_metadata_name)]
Boosts = Annotated[dict[MetadataName, Annotated[float, Field(ge=-1, le=1)]], Field(max_length=MAX_BOOSTS)]


class QueryInput(Content):
    """What a search looks for."""

    id: Annotated[str | None, BeforeValidator(lambda value: None if value is None else to_record_id(value))] = Field(
        None, description="A stored record, in place of a photo or vector."
    )
    text: Annotated[str | None, AfterValidator(_collapse_whitespace)] = Field(
        None, max_length=MAX_TEXT, description="Plain words, in any language that the model reads."
    )

    def is_empty(self) -> bool:
        return all(getattr(self, name) is None for name in QueryInput.model_fields)

    def require_content(self) -> Self:
        if self.is_empty():
            raise InputError("Search by words, tags, a photo or a stored id.")
        if self.id is not None and any(given is not None for given in (self.image, self.embedding, self.bow)):
            raise InputError("Search either by a stored id or by a photo or vector.")
        return self


class Filters(BaseModel):
    """Which records a call applies to."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    where: dict[str, Any] | None = Field(
        None,
        description="Values of metadata, `id`, `title` or `tags` by name, combined with $and, $or and $not.",
        examples=[{"year": {">=": 2019}, "$or": [{"public": True}, {"user": ["u1", "u2"]}]}],
    )
    with_tags: Annotated[list[str], BeforeValidator(_convert_to_list)] = Field(
        [], description="Tags that every record has. On their own in a search, they are also the query."
    )
    filter: str | None = Field(None, description='A Milvus expression, as in metadata["year"] > 2020.')

    def is_unrestricted(self) -> bool:
        return not (self.where or self.with_tags or (self.filter or "").strip())

    def list_reordering_names(self) -> list[str]:
        """Return the metadata names that `group_by` and `boost` read, if this has those."""
        return []

    def get_filter_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Filters.model_fields}

    def get_record_filter(self) -> RecordFilter:
        terms = [normalize_tag(tag) for tag in self.with_tags]
        if not all(terms):
            raise InputError("A tag to filter by is empty.")
        if len(terms) > MAX_REQUIRED_TAGS or sum(map(len, terms)) > MAX_REQUIRED_TAG_CHARACTERS:
            raise InputError(
                f"The tags to filter by exceed the limit of {MAX_REQUIRED_TAGS:,}"
                f" or {MAX_REQUIRED_TAG_CHARACTERS:,} characters."
            )
        tag_conditions = (Contains("terms", (term,)) for term in terms)
        return RecordFilter(parse_where(self.where), self.filter).with_conditions(*tag_conditions)


class SearchOptions(Filters):
    """Which hits a search returns."""

    k: int = Field(10, ge=1, le=MAX_K, description="The number of hits.")
    offset: int = Field(0, ge=0, lt=MAX_K, description="How many hits to pass over. Pages join up.")
    radius: float | None = Field(None, ge=0, description="The greatest Hamming distance.")
    rerank: bool = Field(True, description="False gives plain Hamming order.")
    exact: bool = Field(False, description="Order by the cosine with the stored vectors.")
    min_score: float | None = Field(None, allow_inf_nan=False, description="The least score.")
    candidate_count: int | None = Field(
        None, ge=1, le=MAX_CANDIDATES, description="How many of the nearest codes are rescored for the first hits."
    )
    group_by: MetadataName | None = Field(None, description="A metadata name. It limits the hits with each value.")
    group_size: int = Field(1, ge=1, le=MAX_K, description="That limit, over all pages.")
    collapse_copies: bool = Field(False, description="Leave out each hit that is a copy of an earlier one.")
    boost: Boosts = Field({}, description="Weights from -1 to 1 for metadata that holds numbers or dates.")

    @property
    def reorders_hits(self) -> bool:
        return bool(self.group_by or self.collapse_copies or self.boost)

    def list_reordering_names(self) -> list[str]:
        return [*filter(None, [self.group_by]), *self.boost]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.offset + self.k > MAX_K:
            raise ValueError(f"offset and k together may be at most {MAX_K:,}")
        if self.exact and not self.rerank:
            raise ValueError("an exact search re-ranks, so it can't go with rerank off")
        if self.group_size > 1 and not self.group_by:
            raise ValueError("group_size requires group_by")
        return self


class Query(QueryInput, SearchOptions):
    positive: Examples = Field([], description="Liked examples. The hits resemble them, and don't include them.")
    negative: Examples = Field([], description="Disliked examples.")

    @property
    def has_examples(self) -> bool:
        return bool(self.positive or self.negative)

    def is_empty(self) -> bool:
        return not self.positive and super().is_empty()

    def get_stored_ids(self) -> list[str]:
        """Return `id` and the ids among the examples."""
        return [example for example in (self.id, *self.positive, *self.negative) if isinstance(example, str)]

    def require_content(self) -> Self:
        """A filter of tags on its own is also the query."""
        if self.has_examples and self.exact:
            raise InputError("An exact search compares one vector, so it takes no `positive` or `negative`.")
        if self.negative and self.is_empty() and not self.with_tags:
            raise InputError("`negative` needs something to search by: `positive`, words, tags, a photo or an id.")
        if self.with_tags and self.is_empty():
            return self.model_copy(update={"tags": self.with_tags})
        return super().require_content()
