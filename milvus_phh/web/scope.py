"""The dependencies that restrict a request: to one owner's scope, and by a filter in its query string."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request
from pydantic import Json

from milvus_phh.errors import validate_values
from milvus_phh.index import ImageIndex
from milvus_phh.records.conditions import Value


async def _get_scoped_index(
    request: Request,
    scope: Annotated[
        str | None, Query(max_length=4096, description='Restrict the request to one owner\'s records: {"user": "u1"}')
    ] = None,
) -> ImageIndex:
    """Return the server's index, restricted to `scope` if the request has one."""
    index: ImageIndex = request.app.state.index
    if "scope" not in request.query_params:
        return index
    return index.scoped(**validate_values(Json[dict[str, Value]], scope or "", "The scope"))


async def _parse_where(
    where: Annotated[str | None, Query(description='A filter as JSON, as for /search: {"public": true}')] = None,
) -> dict[str, Any] | None:
    return None if where is None else validate_values(Json[dict[str, Any]], where, "`where`")


WhereParameter = Annotated[dict[str, Any] | None, Depends(_parse_where)]
Index = Annotated[ImageIndex, Depends(_get_scoped_index)]
