"""An interpreter for subprocesses that starts in milliseconds, with torch and manipt imported.

Its executable runs `python_client`, which passes its arguments, working directory, environment and
standard streams to a server. The server forks a child to run them. A test of what is imported, or
of a variable that torch reads on import, needs the real interpreter.
"""

import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from .processes import CONTEXT

LAUNCH_SCRIPT = '#!/bin/sh\nexec {} "$@"\n'


@contextmanager
def start_python_server():
    """Yield the executable. It is `bin/python` of a directory that also has `bin/manipt`."""
    # The path of a socket is limited to about 100 bytes, which pytest's directories may exceed.
    with TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        socket_path, executable = f"{directory}/socket", Path(directory, "bin/python")
        client = Path(__file__).with_name("python_client.py")
        commands = {
            executable: [sys.executable, "-I", "-S", client, socket_path],
            executable.with_name("manipt"): [executable, Path(sys.prefix, "bin/manipt")],
        }
        executable.parent.mkdir()
        for path, command in commands.items():
            path.write_text(LAUNCH_SCRIPT.format(shlex.join(map(str, command))))
            path.chmod(0o755)
        listener.bind(socket_path)
        listener.listen()
        server = CONTEXT.Process(target=_serve, args=(listener, str(executable)))
        server.start()
        listener.close()
        try:
            yield executable
        finally:
            server.kill()


def _serve(listener, executable):
    """Fork a supervisor for each client. Only their children return, to `multiprocessing`."""
    assert "huggingface_hub" not in sys.modules  # It reads HF_ENDPOINT on import.
    sys.executable = executable
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            break
        connection.close()
    listener.close()
    _, descriptors, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as stream:
        request = json.loads(stream.readline())
    pid = os.fork()
    for target, descriptor in enumerate(descriptors):
        if not pid:
            os.dup2(descriptor, target)
        os.close(descriptor)
    if pid:
        _supervise(pid, connection)
    connection.close()
    _run_command_line(*request)


def _supervise(pid, connection):
    """Forward the client's signals, kill the child if the client dies, and send the exit code."""

    def forward_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    with suppress(OSError):
        connection.send(b"\0")
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.sendall(b"%d\n" % exit_code)
    os._exit(0)


def _run_command_line(arguments, working_directory, environment):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(descriptor, mode, buffering=1, closefd=False)
        for descriptor, mode in enumerate("rww")
    )
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match arguments[1:] if arguments[0] == "-u" else arguments:
        case ["-c", code, *script_arguments]:
            sys.argv = ["-c", *script_arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *script_arguments]:
            sys.argv = [module, *script_arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *script_arguments]:
            sys.argv = [script, *script_arguments]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
