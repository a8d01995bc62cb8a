"""ASGI middleware for access control, the request size limit and security headers."""

import ipaddress
import re
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 48 * 2**20
BODY_TOO_LARGE_MESSAGE = f"The request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MB."
PUBLIC_PATH_PATTERN = re.compile(r"/(health|docs|openapi\.json|(page|swagger)/[\w.-]+)?")
"""The paths that expose no collection data, and so require no token."""
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
INLINE_CSP_DIRECTIVES = "; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def get_route_path(scope: Scope) -> str:
    """Return the request's path without the application's `root_path`."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


class RootPathMiddleware:
    """Serves the application under `root_path`, whether or not a proxy has removed that from the request."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self.app, self.root_path = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            has_prefix = f"{scope['path']}/".startswith(f"{self.root_path}/")
            scope = {
                **scope,
                "root_path": self.root_path,
                "path": ("" if has_prefix else self.root_path) + scope["path"],
            }
        await self.app(scope, receive, send)


class SecurityMiddleware:
    """Checks the host, origin, token and body size of each request, and adds security headers to each response."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received_byte_count, path = 0, get_route_path(scope)

        async def receive_with_size_limit() -> Message:
            nonlocal received_byte_count
            message = await receive()
            if (received_byte_count := received_byte_count + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, BODY_TOO_LARGE_MESSAGE)
            return message

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({"x-content-type-options": "nosniff", "cross-origin-resource-policy": "same-origin"})
                headers["content-security-policy"] = (
                    CONTENT_SECURITY_POLICY + INLINE_CSP_DIRECTIVES if path == "/docs" else CONTENT_SECURITY_POLICY
                )
                headers.setdefault("cache-control", "no-cache")
            await send(message)

        if rejection := self._check_request(path, Headers(scope=scope)):
            challenge_headers = {"www-authenticate": "Bearer"} if rejection[0] == 401 else None
            return await JSONResponse({"detail": rejection[1]}, rejection[0], challenge_headers)(
                scope, receive, send_with_security_headers
            )
        return await self.app(scope, receive_with_size_limit, send_with_security_headers)

    def _check_request(self, path: str, headers: Headers) -> tuple[int, str] | None:
        """Return the status code and message with which to reject the request, or None if it is allowed."""
        host, is_public = headers.get("host", "").lower(), PUBLIC_PATH_PATTERN.fullmatch(path)
        # Checking Host blocks DNS rebinding: a site whose domain resolves to loopback still sends that domain.
        if not self.token and not is_loopback(_parse_hostname(host)):
            return 403, "The Host header must be a loopback host. To allow other hosts, set MILVUS_PHH_API_TOKEN."
        if not is_public and _is_cross_origin(headers):
            return 403, "Cross-origin requests are not allowed."
        scheme, _, request_token = headers.get("authorization", "").partition(" ")
        if self.token and not is_public:
            if scheme.lower() != "bearer":
                return 401, "The API token is required. Send the header Authorization: Bearer TOKEN."
            if not secrets.compare_digest(request_token.encode("latin-1"), self.token.encode()):
                return 401, "The API token is invalid."
        content_length = headers.get("content-length", "")
        return (
            (413, BODY_TOO_LARGE_MESSAGE)
            if content_length.isdecimal() and int(content_length[:20]) > MAX_BODY_BYTES
            else None
        )


def _is_cross_origin(headers: Headers) -> bool:
    """A proxy may rewrite Host, so Origin is compared with it only if nothing else shows where the request is from.

    Browsers send Sec-Fetch-Site only over HTTPS and to loopback. Elsewhere the page sends X-Requested-With, which
    another site can't add without a CORS preflight, and none is ever granted.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    own_origins = [f"{scheme}://{headers.get('host', '')}".lower() for scheme in ("http", "https")]
    return headers.get("origin", own_origins[0]).lower() not in own_origins and "x-requested-with" not in headers


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
