"""Each route rejects what it doesn't read. An ignored `id` or `scope` could make a request affect other records."""

from collections.abc import Iterator
from typing import get_origin

from fastapi import Request
from fastapi.dependencies.models import Dependant

from milvus_phh.errors import InputError


async def reject_unread_input(request: Request) -> None:
    """Raise InputError for an unknown or repeated query parameter, or for a body that the route doesn't take.

    A name that starts with an underscore is allowed, since clients add those to bypass caches.
    """
    route, parameters = request.scope["route"], request.query_params
    is_list_by_name = dict(_iter_query_parameters(route.dependant))
    route_name = f"{request.method} {route.path}"
    for name in (name for name in parameters if not name.startswith("_")):
        if name not in is_list_by_name:
            accepted = ", ".join(sorted(is_list_by_name)) or "none"
            raise InputError(f"{route_name} has no query parameter {name[:40]!r}. It takes: {accepted}.")
        if len(parameters.getlist(name)) > 1 and not is_list_by_name[name]:
            raise InputError(f"The query parameter `{name}` must appear at most once.")
    if not route.body_field and (await request.body()).strip() not in (b"", b"{}"):
        raise InputError(f"{route_name} takes no request body.")


def _iter_query_parameters(dependant: Dependant) -> Iterator[tuple[str, bool]]:
    """Yield the name of each query parameter that a route or its dependencies read, and whether it is a list."""
    for parameter in dependant.query_params:
        yield parameter.alias, get_origin(parameter.field_info.annotation) is list
    for dependency in dependant.dependencies:
        yield from _iter_query_parameters(dependency)
