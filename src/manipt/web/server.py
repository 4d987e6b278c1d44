"""What both servers share: the base application, the socket and uvicorn."""

import mimetypes
import socket
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from manipt.utils.errors import ManiptError, format_one_line

from .security import SecurityMiddleware

STATIC_DIRECTORY = Path(__file__).parent / "static"
SHUTDOWN_TIMEOUT = 5  # seconds

# Browsers refuse a module with the type that some Windows registries give to this suffix.
mimetypes.add_type("text/javascript", ".js")


def create_app(
    title: str, pages: dict[str, str], max_body_bytes: int, allowed_hosts: Collection[str]
) -> FastAPI:
    """Return an application with the static files, the security checks and the error handlers.

    Each error is answered as `{"detail": "its cause"}`.

    Args:
        title: The title of the OpenAPI schema.
        pages: The HTML file in STATIC_DIRECTORY of each URL path.
        max_body_bytes: As for `SecurityMiddleware`.
        allowed_hosts: As for `SecurityMiddleware`.
    """
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title=title, version=version("manipt"), docs_url=None, redoc_url=None)
    app.add_middleware(
        SecurityMiddleware, max_body_bytes=max_body_bytes, allowed_hosts=allowed_hosts
    )
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    async def get_page(request: Request) -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / pages[request.scope["path"]])

    for path in pages:
        app.add_route(path, get_page, include_in_schema=False)

    @app.exception_handler(ManiptError)
    async def handle_invalid_input(_: Request, error: ManiptError) -> JSONResponse:
        return _create_error_response(400, str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_request(_: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        return _create_error_response(
            422, format_one_line(f"{problem['loc'][-1]}: {problem['msg']}")
        )

    @app.exception_handler(OSError)
    async def handle_file_error(_: Request, error: OSError) -> JSONResponse:
        return _create_error_response(500, format_one_line(error))

    return app


def _create_error_response(status_code: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="backslashreplace").decode()}, status_code)


def open_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Port 0 selects a free one.

    Raises:
        ManiptError: If the address is invalid or in use.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ManiptError(
            f"cannot listen on --host {host} --port {port} ({format_one_line(error)}); choose "
            "another, or --port 0 for any free one"
        ) from error
    # Without this, a response's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server for `app` that logs only warnings. Its `run` takes a list of sockets."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
    return uvicorn.Server(config)
