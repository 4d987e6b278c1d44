"""Runs a Python command line in a child of `python_server`, and exits with its status.

Usage: python -I -S python_client.py SOCKET ARGUMENT...
"""

import json
import os
import signal
import socket
import sys


def main(socket_path, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(socket_path)
    request = [arguments, os.getcwd(), dict(os.environ)]  # noqa: PTH109
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    connection.sendall(f"{json.dumps(request)}\n".encode())
    connection.recv(1)  # The child has started.
    for number in (signal.SIGINT, signal.SIGTERM):  # After other signals, the server kills it.
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    exit_code = int(connection.makefile().readline())
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    sys.exit(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
