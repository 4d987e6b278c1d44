"""ASGI middleware that refuses other sites' requests and oversized bodies."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}
LINKABLE_PATHS = ("/", "/docs")  # Static pages, to which other sites may link.


class SecurityMiddleware:
    """Checks each request's Host, origin and size, and adds SECURITY_HEADERS to each response.

    DNS rebinding needs a name that another site controls. So a Host is accepted if it is an IP
    address, "localhost" or one of `allowed_hosts`.

    Args:
        app: The application.
        max_body_bytes: The limit on a request's body, which is enforced while it is received.
        allowed_hosts: Further host names of this server.
    """

    def __init__(self, app: ASGIApp, max_body_bytes: int, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._max_body_bytes = max_body_bytes
        self._allowed_hosts = {"localhost", *map(str.lower, allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one connection."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            self._validate_size(received_bytes)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._validate_host(headers.get("host", ""))
            _validate_origin(scope, headers)
            self._validate_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code)
            await response(scope, receive, send_with_headers)
            return
        await self._app(scope, receive_with_limit, send_with_headers)

    def _validate_host(self, host: str) -> None:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in self._allowed_hosts:
                ipaddress.ip_address(name)
        except ValueError:
            raise HTTPException(
                403, f"the Host {host[:100]!r} is not allowed; add its name with --allowed-host"
            ) from None

    def _validate_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            raise HTTPException(
                413, f"the body is over the limit of {self._max_body_bytes:,} bytes"
            )


def _validate_origin(scope: Scope, headers: Headers) -> None:
    """Refuse a browser's request from another origin, including another port of this host."""
    is_link = (
        scope["method"] == "GET"
        and scope["path"] in LINKABLE_PATHS
        and headers.get("sec-fetch-dest") == "document"
    )
    is_same_origin = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    allowed_origins = (None, f"http://{headers['host']}", f"https://{headers['host']}")
    if not (is_same_origin or is_link) or headers.get("origin") not in allowed_origins:
        raise HTTPException(403, "requests from other sites are not allowed")
