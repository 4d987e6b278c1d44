"""The flags and the main loop that `manipt label` and `manipt serve` share."""

import argparse
import ipaddress
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from manipt.utils.errors import require_extra

if TYPE_CHECKING:
    from fastapi import FastAPI


def add_arguments(parser: argparse.ArgumentParser, default_port: int) -> None:
    """Add --host, --port and --allowed-host to `parser`."""
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=int, default=default_port, help="0 for any free one (default: %(default)s)")
    add(
        "--allowed-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name under which clients reach the server, besides localhost and IP addresses",
    )


def open_listener(args: argparse.Namespace) -> socket.socket:
    """Return the socket that `args` specifies, so that a busy port fails before a model loads.

    Raises:
        ManiptError: If the extra `web` is not installed, or the address cannot be used.
    """
    with require_extra("web"):
        import python_multipart  # noqa: F401

        from manipt.web.server import open_socket

    listener = open_socket(args.host, args.port)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        print(f"warning: anyone who can reach {args.host} can use this server", file=sys.stderr)
    return listener


def get_allowed_hosts(args: argparse.Namespace) -> list[str]:
    """Return the host names that `args` gives for the server."""
    return [args.host, *args.allowed_host]


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve `app` on `listener` until SIGINT or SIGTERM."""
    from manipt.web.server import create_server

    with suppress(KeyboardInterrupt):
        create_server(app).run([listener])
