"""The read-only endpoints. Each route's `name` determines its public OpenAPI operation id."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from milvus_phh.errors import InputError
from milvus_phh.operations.info import Info
from milvus_phh.records.tags import normalize_tag
from milvus_phh.search.browse import Facets, Page
from milvus_phh.search.explain import Explanation
from milvus_phh.search.hits import Hit
from milvus_phh.web import schemas
from milvus_phh.web.scope import Index, WhereParameter

BATCH_THREAD_COUNT = 32

router = APIRouter()


@router.post("/search", name="search")
def search_records(index: Index, query: schemas.Search, response: Response) -> schemas.SearchReply:
    """Return the records that best match any combination of words, tags, and a photo, a vector or a stored record."""
    hits = index.search(query)
    hit_tags = {normalize_tag(tag) for hit in hits for tag in hit.tags}
    words = ((hits.parsed and hits.parsed.text) or "").split()
    query_terms = query.parse_tag_list() + ([] if hits or query.offset else words)
    missing_tags = [tag for tag in query_terms if normalize_tag(tag) not in hit_tags]
    if missing_tags and (unknown_tags := index.unknown_tags(missing_tags, **query.get_filter_arguments())):
        response.headers["x-unknown-tags"] = quote(unknown_tags)
    return schemas.SearchReply(hits=hits, parsed=hits.parsed, hint=hits.hint)


@router.post("/search/photo", name="search_by_photo")
def search_by_image(
    index: Index, query: Annotated[schemas.PhotoSearch, Form(media_type="multipart/form-data")], response: Response
) -> schemas.SearchReply:
    """Search like /search, with a photo uploaded as multipart form data."""
    fields: dict[str, Any] = dict(query) | {"image": query.image.file.read()}
    return search_records(index, schemas.Search.model_construct(**fields), response)


@router.post("/search/batch", name="search_batch")
def search_batch(index: Index, request: schemas.SearchBatch) -> schemas.BatchReply:
    """Answer several queries, each as /search takes it. If one is invalid, the request fails and names it."""

    def search(position: int, query: schemas.Search) -> schemas.SearchReply:
        try:
            hits = index.search(query)
        except InputError as error:
            raise type(error)(f"queries.{position}: {error}") from None
        return schemas.SearchReply(hits=hits, parsed=hits.parsed, hint=hits.hint)

    with ThreadPoolExecutor(BATCH_THREAD_COUNT) as pool:  # concurrent searches share their requests to Milvus
        return schemas.BatchReply(results=list(pool.map(search, count(), request.queries)))


@router.post("/vectors", name="vectors")
def get_vectors(index: Index, request: schemas.VectorRequest) -> schemas.Vectors:
    """Return the stored vector of each id."""
    return schemas.Vectors(vectors=index.get_vectors(map(str, request.ids), where=request.where).tolist())


@router.post("/explain", name="explain")
def explain_hit(index: Index, query: schemas.Explain) -> Explanation:
    """Return what a query and one of its hits have in common."""
    return index.explain(**dict(query))


@router.post("/suggest", name="suggest")
def suggest_tags(index: Index, query: schemas.Suggest) -> list[str]:
    """Suggest tags from this collection for a photo, a vector or a stored record, best first."""
    return index.suggest_tags(**dict(query))


@router.post("/copies", name="copies")
def find_copies(index: Index, query: schemas.Photo) -> schemas.Hits:
    """Return the records that are copies of a photo, even if scaled, cropped, turned or padded."""
    return schemas.Hits(hits=index.copies(**{name: value for name, value in query if value is not None}))


@router.post("/encode", name="encode")
def encode_queries(index: Index, request: schemas.Encode) -> schemas.Encoded:
    """Encode queries with the live encoder, for applications that query Milvus directly."""
    encoder = index.encoder
    codes = encoder.encode_queries([record.to_dict() for record in request.records])
    return schemas.Encoded(codes=[code.hex() for code in codes], field=encoder.field)


@router.post("/list")
def list_records(index: Index, request: schemas.Listing) -> schemas.Listed:
    """Return a page of the records that match the filters, including blank records."""
    records = list(islice(index.scan(**request.model_dump(exclude={"limit"})), request.limit + 1))
    return schemas.Listed(
        records=records[: request.limit],
        after=records[-2].id if len(records) > request.limit else None,
        hint=None if records or request.after else index.get_filter_hint(**request.get_filter_arguments()),
    )


@router.post("/newest", name="newest")
def list_newest_records(index: Index, request: schemas.Listing) -> Page:
    """Return a page of records like /list, newest first, followed by those without a date."""
    return index.newest(**dict(request))


@router.get("/records", name="record")
def get_record(index: Index, id: schemas.Id, where: WhereParameter) -> Hit:
    return index.get(id, where=where)


@router.get("/facets", name="facets")
def get_facets(index: Index, where: WhereParameter) -> Facets:
    """Return the metadata values that are useful as filters."""
    return index.facets(where=where)


@router.post("/facets", name="filtered_facets")
def get_filtered_facets(index: Index, request: schemas.Selection) -> Facets:
    """Like GET /facets, for filters that are too long for a URL."""
    return index.facets(**dict(request))


@router.get("/library", name="library", include_in_schema=False)
def get_library_summary(index: Index, request: Request) -> schemas.Library:
    """Return the collection's display name, size and capabilities, for the search page."""
    name, writes = index.config.milvus.collection.replace("_", " "), request.app.state.writes
    return schemas.Library(
        name=name[0].upper() + name[1:], photos=len(index), writes=writes, reads_photos=index.supports_images()
    )


@router.get("/tags", name="tags")
def complete_tag(
    index: Index, where: WhereParameter, prefix: Annotated[str, Query(max_length=schemas.MAX_PREFIX_CHARACTERS)] = ""
) -> list[str]:
    """Return the most frequent tags that start with `prefix`."""
    return index.complete_tag(prefix, where=where)


@router.post("/tags", name="filtered_tags")
def complete_filtered_tag(index: Index, request: schemas.Completion) -> list[str]:
    """Like GET /tags, for filters that are too long for a URL."""
    return index.complete_tag(**dict(request))


@router.get("/info", name="info")
def get_info(index: Index, recall: bool = False) -> Info:
    """Describe the collection. If `recall` is true, also measure recall, which reads every stored vector."""
    return index.info(recall=recall)


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Return the requests' counts and latencies, and the process's memory and processor time, for Prometheus."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/health", name="health")
def check_health(request: Request) -> dict[str, str]:
    """Return status 200 if Milvus responds."""
    len(request.app.state.index)
    return {"status": "ok"}
