"""Runs `manipt` in child processes, optionally with an injected fault.

The processes are forked from a server that has imported torch, which saves seconds per process.
"""

import itertools
import json
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import manipt
from manipt.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([f"{__package__}.preload"])


class ForkedProcess:
    """Starts `target(*arguments)` in a child process with the current environment.

    Args:
        scratch: The child's cache directory. Its output goes to this path with the suffix `.txt`.
        target: A module-level function.
        cache: A cache directory to use instead of `scratch`.
        environment: Additional environment variables.
    """

    def __init__(self, scratch, target, *arguments, cache=None, environment=None):
        self._output_file = scratch.with_suffix(".txt")
        self._output_file.write_text("")
        environment = os.environ | {"MANIPT_CACHE": str(cache or scratch)} | (environment or {})
        self._process = CONTEXT.Process(
            target=_run_target, args=(self._output_file, environment, target, arguments)
        )
        self._process.start()

    def wait(self):
        """Return the exit code, and the standard output and standard error as one string."""
        self._process.join(120)
        self._process.kill()
        return self._process.exitcode, self._output_file.read_text()


def _run_target(output_file, environment, target, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with output_file.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    target(*arguments)


def _trace_main(arguments, on_line):
    """Run `main`, and call `on_line` with the function name before each line under `execute`."""
    package = str(Path(manipt.__file__).parent)
    has_started = False

    def trace(frame, event, _):
        nonlocal has_started
        code = frame.f_code
        if not code.co_filename.startswith(package) or code.co_filename.endswith("console.py"):
            return None
        is_outermost = code.co_qualname == "execute" and code.co_filename.endswith("execute.py")
        has_started |= is_outermost
        if has_started and event == "line":
            on_line(code.co_qualname)
        if is_outermost and event == "return":
            sys.settrace(None)
        return trace

    sys.settrace(trace)
    main(arguments)


def record_executed_lines(arguments, path):
    """Run `main`, and write the function name of each executed line to `path` as JSON."""
    function_names = []
    _trace_main(arguments, function_names.append)
    path.write_text(json.dumps(function_names))


def send_signal_at_line(arguments, line_index, signal_number):
    """Run `main`, and signal this process before the executed line with index `line_index`."""
    indices = itertools.count()

    def on_line(_):
        if next(indices) == line_index:
            os.kill(os.getpid(), signal_number)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    _trace_main(arguments, on_line)


def run_with_file_size_limit(arguments, max_bytes):
    """Run `main` so that writes beyond `max_bytes` fail partway, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    main(arguments)


def _find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(arguments):
    """Run `manipt` in two processes under torchrun, and return their standard output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", _find_free_port(), "-m", "manipt"]
    return subprocess.check_output([*launcher, *arguments], text=True)


def run_distributed(arguments, directory):
    """Run `manipt` in two forked processes with torchrun's environment variables.

    Args:
        arguments: The command-line arguments.
        directory: Receives the output files and the shared cache.

    Returns:
        The output of both processes.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _find_free_port()}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = [
        ForkedProcess(
            directory / f"rank{rank}",
            main,
            arguments,
            cache=directory / "cache",
            environment=shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in ("0", "1")
    ]
    exit_codes, outputs = zip(*(process.wait() for process in processes), strict=True)
    assert exit_codes == (0, 0), outputs
    return "".join(outputs)
