"""The thumbnail endpoints. Images are re-encoded, which removes their EXIF data.

Each route's `name` determines its public OpenAPI operation id.
"""

from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response, UploadFile
from xxhash import xxh3_64_hexdigest

from milvus_phh.errors import InputError, NotFoundError
from milvus_phh.records import image_io
from milvus_phh.web.schemas import Id
from milvus_phh.web.scope import Index, WhereParameter

MAX_CACHED_SIDE, MAX_CACHED_THUMBNAILS, PREVIEW_SIDE = 512, 4096, 768

router = APIRouter(default_response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})


@router.get("/thumbnail", name="thumbnail")
def get_thumbnail(
    index: Index,
    id: Id,
    where: WhereParameter,
    size: Annotated[int, Query(ge=16, le=2048, description="The maximum length of the longer side, in pixels.")] = 320,
    if_none_match: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Return a JPEG thumbnail of a record's photo. A browser may cache it, but must revalidate it on each use."""
    file = index.get(id, where=where).file or ""
    version = image_io.compute_image_version(file)
    headers = {"cache-control": "private, no-cache", "etag": f'"{xxh3_64_hexdigest(file.encode(), version)}"'}
    if version and headers["etag"] in if_none_match:
        return Response(status_code=304, headers=headers)
    try:
        thumbnail = (
            _get_cached_thumbnail(file, version, size)
            if size <= MAX_CACHED_SIDE
            else image_io.create_thumbnail(file, size)
        )
    except image_io.ImageError:
        raise NotFoundError(f"Record {id[:80]!r} has no readable photo.") from None
    return Response(thumbnail, media_type="image/jpeg", headers=headers)


@router.post("/preview", name="preview", include_in_schema=False)
def create_preview(image: UploadFile) -> Response:
    """Convert an upload to a JPEG preview without storing it, since browsers cannot decode every format."""
    try:
        return Response(image_io.create_thumbnail(image.file.read(), PREVIEW_SIDE), media_type="image/jpeg")
    except image_io.ImageError as error:
        raise InputError(f"The photo {error}.") from None


@lru_cache(MAX_CACHED_THUMBNAILS)
def _get_cached_thumbnail(file: str, version: int, size: int) -> bytes:
    """Return a thumbnail, cached in memory only so that no copy of a deleted image remains on disk.

    `version` is used only in the cache key, so that a modified file gets a new thumbnail.
    """
    return image_io.create_thumbnail(file, size)
