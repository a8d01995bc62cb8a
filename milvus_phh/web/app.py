"""Construction and startup of the FastAPI application, and conversion of errors to JSON responses."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from milvus_phh.errors import InputError, NotFoundError, PHHError, UnavailableError
from milvus_phh.index import ImageIndex
from milvus_phh.web import read_routes, thumbnails, write_routes
from milvus_phh.web.middleware import RootPathMiddleware, SecurityMiddleware, is_loopback
from milvus_phh.web.monitoring import Metrics, MonitoringMiddleware
from milvus_phh.web.parameters import reject_unread_input
from milvus_phh.web.schemas import Refusal

PAGE_DIRECTORY = Path(__file__).parent / "page"
ERROR_STATUS_CODES = {NotFoundError: 404, InputError: 422, UnavailableError: 503, PHHError: 502}
MIN_TOKEN_LENGTH = 16


def create_app(index: ImageIndex, *, token: str | None = None, writes: bool = False, root_path: str = "") -> FastAPI:
    """Create the ASGI application that serves `index`.

    Args:
        index: The index to serve. Its `retrain_wait_timeout` is set to 0, so that requests never wait for retraining.
        token: The bearer token that clients must send. If None, the Host header must name a loopback host.
        writes: Whether to enable the endpoints that modify or export the collection.
        root_path: The path under which a proxy serves it, whether or not the proxy removes that from requests.
    """
    error_responses: dict[int | str, dict[str, Any]] = {
        code: {"model": Refusal} for code in (400, 401, 403, 404, 413, 422, 503)
    }
    app = FastAPIOffline(
        title="milvus-phh",
        version=version("milvus-phh"),
        redoc_url=None,
        static_url="/swagger",
        responses=error_responses,
        # This only adds the Authorize button to /docs; SecurityMiddleware verifies the token.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
    )
    index.retrain_wait_timeout = 0
    app.state.index, app.state.writes, app.state.metrics = index, writes, Metrics()
    app.include_router(read_routes.router, dependencies=[Depends(reject_unread_input)])
    app.include_router(thumbnails.router, dependencies=[Depends(reject_unread_input)])
    app.include_router(write_routes.router, dependencies=[Depends(reject_unread_input)], include_in_schema=writes)
    app.get("/", include_in_schema=False)(lambda: FileResponse(PAGE_DIRECTORY / "index.html"))
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.add_exception_handler(PHHError, _build_error_response)
    app.add_exception_handler(RequestValidationError, _build_error_response)
    app.add_middleware(SecurityMiddleware, token=token)
    routers = read_routes.router, thumbnails.router, write_routes.router, app.router
    routes = {getattr(route, "path", "/") for router in routers for route in router.routes}
    app.add_middleware(MonitoringMiddleware, metrics=app.state.metrics, routes=routes)
    if root_name := root_path.strip("/"):
        if f"/{root_name}" in routes:
            raise InputError(f"The root path /{root_name} is also one of the server's routes. Choose another.")
        app.add_middleware(RootPathMiddleware, root_path=f"/{root_name}")
    return app


def serve(
    index: ImageIndex,
    host: str,
    port: int,
    on_ready: Callable[[str], None],
    token: str | None,
    *,
    writes: bool,
    root_path: str = "",
) -> None:
    """Serve `index` until interrupted. Call `on_ready` with the search page's URL once the socket is listening.

    Raises:
        InputError: If `token` is too short, `host` is not loopback and there is no `token`, or binding fails.
    """
    if not (token or is_loopback(host)):
        raise InputError(f"--host {host} is not a loopback address, so it requires a token. Set MILVUS_PHH_API_TOKEN.")
    if token is not None and len(token.strip()) < MIN_TOKEN_LENGTH:
        raise InputError(f"The API token must have at least {MIN_TOKEN_LENGTH} characters.")
    if writes or index.config.milvus.uploads:
        index.require_uploads()
    index.info()  # Fail now if Milvus is unreachable, and make Milvus Lite load its rows before the first request.
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None
    # Nagle's algorithm would delay each small response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
    threading.Thread(target=_preload_model, args=[index], daemon=True).start()
    config = uvicorn.Config(
        create_app(index, token=token and token.strip(), writes=writes, root_path=root_path),
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])


def _preload_model(index: ImageIndex) -> None:
    """Run one search to load the model, so that the first request does not wait several seconds for it."""
    with suppress(PHHError):
        index.search(text="a photo", k=1)


def _build_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # FastAPI's default response echoes the input, which may be an entire image.
        first_error = error.errors()[0]
        status_code, detail = 422, f"{'.'.join(map(str, first_error['loc']))[:200]}: {first_error['msg']}."
        if isinstance(error.body, bytes):
            detail = "The body must be JSON, sent with Content-Type: application/json."
    else:
        status_code = next(code for error_type, code in ERROR_STATUS_CODES.items() if isinstance(error, error_type))
        detail = str(error)
    return Response(json.dumps({"detail": detail}), status_code, media_type="application/json")
