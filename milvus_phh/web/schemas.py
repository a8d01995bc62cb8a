"""Request and response bodies. No request field accepts a file path or a URL."""

from typing import Annotated, Any, Self

from fastapi import Query, UploadFile
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    StrictInt,
    WithJsonSchema,
    model_validator,
)

from milvus_phh.features import queries
from milvus_phh.records import limits
from milvus_phh.search import query
from milvus_phh.search.hits import Hit, ParsedText

MAX_RECORDS, MAX_PREFIX_CHARACTERS = 1000, 200
MAX_BATCH_HITS = 100_000

Vector = Annotated[list[float], Field(max_length=limits.MAX_VECTOR_DIMENSION)]
Tags = Annotated[list[str], Field(max_length=limits.MAX_TAGS)]
Id = Annotated[str, Query(openapi_examples={"demo": {"value": "001.jpg"}})]


def _build_example_config(**body: Any) -> ConfigDict:
    """Return a model config with `body` as the example in /docs. Each example must succeed on the demo collection."""
    return ConfigDict(json_schema_extra={"examples": [body]})


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Content(queries.Content):
    """Query content, restricted to types that JSON can represent."""

    tags: Tags | str | None = None
    image: Base64Bytes | None = Field(None, description="A photo's bytes, in base 64.")
    embedding: Vector | None = None
    bow: Vector | None = None


class Options(query.SearchOptions):
    @model_validator(mode="before")
    @classmethod
    def _resolve_with_tag_alias(cls, body: Any) -> Any:
        """Accept `with_tag`, the name of the command-line flag, as an alias of `with_tags`."""
        if isinstance(body, dict) and "with_tag" in body and not body.get("with_tags"):
            return {name: value for name, value in body.items() if name != "with_tag"} | {"with_tags": body["with_tag"]}
        return body


class ExamplePhoto(_Request):
    image: Base64Bytes


def _unwrap_photos(examples: list[Any]) -> list[query.Example]:
    return query.parse_examples([item.image if isinstance(item, ExamplePhoto) else item for item in examples])


Examples = Annotated[
    list[str | StrictInt | Vector | ExamplePhoto], Field(max_length=query.MAX_EXAMPLES), AfterValidator(_unwrap_photos)
]


class Search(Content, Options, query.Query):
    model_config = _build_example_config(text="a boat at sunset", k=10)

    positive: Examples = Field([], description="Liked examples: ids, vectors or photos. They aren't among the hits.")
    negative: Examples = Field([], description="Disliked examples.")


class SearchBatch(_Request):
    model_config = _build_example_config(queries=[{"text": "a boat"}, {"id": "001.jpg", "k": 3}])

    queries: list[Search] = Field(max_length=MAX_RECORDS)

    @model_validator(mode="after")
    def _limit_hits(self) -> Self:
        if sum(item.offset + item.k for item in self.queries) > MAX_BATCH_HITS:
            raise ValueError(f"the queries' offset and k may add up to at most {MAX_BATCH_HITS:,}")
        return self


def _add_form_examples(schema: dict[str, Any]) -> None:
    """Add examples to the properties of `schema`, because /docs reads form examples per field."""
    examples = {"where": "{}", "filter": 'id != ""', "text": "a flower", "tags": "garden", "radius": 1024}
    for name, value in (
        examples | {"min_score": -1, "candidate_count": 320, "group_by": "user", "boost": "{}"}
    ).items():
        schema["properties"][name]["example"] = value


def _remove_empty_strings(texts: list[str]) -> list[str]:
    """Remove the empty strings that a form submits for unfilled fields."""
    return [text for text in texts if text]


class PhotoSearch(Options):
    model_config = ConfigDict(json_schema_extra=_add_form_examples)

    image: UploadFile
    with_tags: Annotated[list[str], AfterValidator(_remove_empty_strings)] = Field([])
    # Without the explicit string schema, /docs renders this field as a file input.
    where: Annotated[Json[dict[str, Any]] | None, WithJsonSchema({"type": "string"})] = None
    boost: Annotated[Json[query.Boosts], WithJsonSchema({"type": "string"})] = Field("{}", validate_default=True)
    text: str | None = Field(None, max_length=query.MAX_TEXT)
    tags: str | None = None


class Explain(Content, query.QueryInput, query.Filters):
    model_config = _build_example_config(text="a boat", hit="000.jpg")

    hit: str = Field(description="The id of the result to explain.")


class Photo(Content, query.QueryInput, query.Filters):
    model_config = _build_example_config(id="001.jpg")


class Suggest(Photo):
    k: int = Field(5, ge=1, le=query.MAX_K, description="The number of tags.")


class Listing(query.Filters):
    model_config = _build_example_config(where={"year": {">=": 2020}}, limit=10)

    limit: int = Field(100, ge=1, le=MAX_RECORDS)
    after: str | None = Field(None, description="The `after` cursor from the previous page's response.")


class Completion(query.Filters):
    model_config = _build_example_config(prefix="b", where={"year": {">=": 2020}})

    prefix: str = Field("", max_length=MAX_PREFIX_CHARACTERS)


class Selection(query.Filters):
    model_config = _build_example_config(where={"year": {">=": 2020}})


class Deletion(query.Filters):
    model_config = _build_example_config(where={"album": "an example"})


class Update(_Request):
    """Changes to a record. An omitted field is unchanged, and null removes a value."""

    model_config = _build_example_config(metadata={"rating": 5})

    tags: Tags | str | None = None
    title: str | None = None
    metadata: dict[str, Any] = Field({})


class BulkUpdate(query.Filters):
    model_config = _build_example_config(where={"album": "an example"}, add_tags=["sample"])

    add_tags: Tags | str | None = None
    remove_tags: Tags | str | None = None
    metadata: dict[str, Any] = Field({}, description="Values to set. Null removes one.")


class TagRename(query.Filters):
    model_config = _build_example_config(old="sample", new="specimen")

    old: str
    new: str


class VectorRequest(_Request):
    model_config = _build_example_config(ids=["001.jpg"])

    ids: list[str | StrictInt] = Field(max_length=MAX_RECORDS)
    where: dict[str, Any] | None = Field(None, description="A record that fails it is reported as not stored.")


class Titled(Content):
    title: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that have a value, and `tags` and `title` also if they were given as null."""
        cleared_names = self.model_fields_set & {"tags", "title"}
        return {name: value for name, value in self if value is not None or name in cleared_names}


class Encode(_Request):
    model_config = _build_example_config(records=[{"tags": ["boat"]}])

    records: list[Titled] = Field(max_length=MAX_RECORDS)


class Record(Titled):
    id: str | StrictInt
    metadata: dict[str, Any] = Field({})


class Add(_Request):
    model_config = _build_example_config(
        records=[{"id": "example", "tags": ["boat"], "metadata": {"album": "an example"}}]
    )

    records: list[Record] = Field(min_length=1, max_length=MAX_RECORDS)


class Hits(BaseModel):
    hits: list[Hit]


class SearchReply(Hits):
    parsed: ParsedText | None = Field(description="How the query's text was read; null if it had none.")
    hint: str | None = Field(description="Without hits: a value in the filter that no record has, and the nearest one.")


class BatchReply(BaseModel):
    results: list[SearchReply]


class Vectors(BaseModel):
    vectors: list[list[float]]


class Listed(BaseModel):
    records: list[Hit]
    after: str | None = Field(description="The cursor for the next page; null on the last page.")
    hint: str | None = Field(description="As for a search.")


class Encoded(BaseModel):
    codes: list[str] = Field(description="One hexadecimal code per record.")
    field: str = Field(description="The Milvus field that holds this encoder's codes.")


class Added(BaseModel):
    stored: int
    unchanged: int
    blank: int


class Library(BaseModel):
    name: str
    photos: int
    writes: bool
    reads_photos: bool


class Refusal(BaseModel):
    detail: str
