"""Runs chains of commands in worker processes, and continues after a failure."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from manipt.utils.errors import ManiptError, truncate_message
from manipt.utils.files import digest_json
from manipt.utils.ownership import find_available_path, record_file

MAX_LOG_NAME_LENGTH = 240


class Command(NamedTuple):
    """A job as a worker runs it.

    Attributes:
        name: The run's path, relative to the output root.
        arguments: The arguments of `manipt`.
        is_finished: Whether the job will only compare the run's inputs with the current ones.
        overwrite: Whether to replace a run of other settings or inputs.
    """

    name: str
    arguments: list[str]
    is_finished: bool
    overwrite: bool = False


class Failure(NamedTuple):
    """A command's name, and the last line of its output."""

    name: str
    reason: str


class Worker:
    """A process that runs jobs sequentially, so that it loads the backbone once.

    The process is replaced after a failure, because its state is then unknown.

    Args:
        gpu: The process's `CUDA_VISIBLE_DEVICES`. By default it is inherited.
    """

    def __init__(self, gpu: str | None = None) -> None:
        self._environment = os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        self._process: subprocess.Popen[str] | None = None

    def run(self, command: Command, log_file: Path, is_cancelled: Callable[[], bool]) -> int:
        """Run a job and return its exit status.

        Args:
            command: The job.
            log_file: The file to which its output is appended.
            is_cancelled: Polled during the job. The process is terminated when it returns True.
        """
        program, pipe = [sys.executable, "-m", "manipt.cli.worker"], subprocess.PIPE
        self._process = process = self._process or subprocess.Popen(
            program, stdin=pipe, stdout=pipe, env=self._environment, text=True
        )
        assert process.stdin and process.stdout
        request = json.dumps([command.arguments, command.overwrite, str(log_file)])
        with suppress(BrokenPipeError):
            print(request, file=process.stdin, flush=True)
        with ThreadPoolExecutor(1) as reader:
            reply = reader.submit(process.stdout.readline)
            try:
                while not (wait([reply], 0.1).done or is_cancelled()):
                    pass
            finally:
                if not reply.done():
                    self.close()
        status = int(reply.result()) if reply.result() else process.wait() or 1
        if status:
            self.close()
        return status

    def close(self) -> None:
        """Terminate the process, if there is one."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.terminate()
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()


def _create_log(command: Command, log_directory: Path) -> Path:
    """Return the command's log file. That of a finished job keeps its content."""
    name = command.name.replace(os.sep, ".")
    if len(name.encode()) > MAX_LOG_NAME_LENGTH:
        name = f"{digest_json(name)[:12]}.{name[-100:]}"
    log_file = find_available_path(log_directory / f"{name}.txt")
    record_file(log_file)
    if not (command.is_finished and log_file.exists()):
        log_file.write_bytes(b"")
    return log_file


def run_chains(
    chains: Iterable[Sequence[Command]],
    log_directory: Path,
    is_cancelled: Callable[[], bool],
    gpu: str | None = None,
) -> list[Failure]:
    """Run `chains` in one worker, and return the failures.

    Args:
        chains: Each has a training command, then tests that are skipped if the training fails.
        log_directory: Receives a log file for each command.
        is_cancelled: When it returns True, the current job is terminated and no other starts.
        gpu: The worker's `CUDA_VISIBLE_DEVICES`.
    """
    failures = []
    with closing(Worker(gpu)) as worker:
        for chain in chains:
            for command in chain:
                log_file = _create_log(command, log_directory)
                print(f"{'verify' if command.is_finished else 'start '} {command.name}", flush=True)
                status = worker.run(command, log_file, is_cancelled)
                if is_cancelled():  # The same signal may have ended the job, which is no failure.
                    return []
                print(f"{'FAILED' if status else 'done  '} {command.name}", flush=True)
                if not status:
                    continue
                lines = log_file.read_text(errors="replace").strip().splitlines()
                reason = f"exit status {status}" if status < 0 or not lines else lines[-1]
                failures.append(Failure(command.name, truncate_message(reason)))
                if command is chain[0]:
                    failures += [Failure(test.name, "its training failed") for test in chain[1:]]
                    break
    return failures


def select_gpus(requested: Sequence[str] | None) -> list[str]:
    """Return the `requested` GPU identifiers, or by default those of all usable GPUs.

    Raises:
        ManiptError: If GPUs are requested and CUDA is unavailable.
    """
    import torch  # A Slurm task imports this module, and needs torch only in its worker.

    # With an outdated driver, `device_count` still counts the GPUs that CUDA cannot use.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if requested:
        if any(requested) and not gpu_count:
            raise ManiptError(
                f"--gpus is {' '.join(requested)}, but PyTorch cannot use CUDA here; check the "
                "driver, or omit --gpus to run on the CPU"
            )
        return list(requested)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:gpu_count] if visible else list(map(str, range(gpu_count)))


def run_locally(
    chains: list[list[Command]], log_directory: Path, gpus: Sequence[str]
) -> list[Failure]:
    """Run `chains` on this machine, and return the failures.

    Args:
        chains: The commands, as `run_chains` takes them.
        log_directory: Receives a log file for each command.
        gpus: The GPU of each worker. If empty, there is one worker.
    """
    queue, cancelled = iter(chains), threading.Event()

    def run_worker(gpu: str | None) -> list[Failure]:
        return run_chains(queue, log_directory, cancelled.is_set, gpu)

    with ThreadPoolExecutor(len(gpus) or 1) as pool:
        try:
            by_worker = pool.map(run_worker, gpus or [None])
            return [failure for failures in by_worker for failure in failures]
        finally:
            cancelled.set()  # After Ctrl-C or SIGTERM, this terminates the running jobs.
