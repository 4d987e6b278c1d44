"""Runs chains of commands as Slurm job arrays, and requeues pre-empted tasks."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Any

from manipt.utils.errors import ManiptError, format_one_line, require_extra

from .launch import Command, Failure, run_chains

MAX_REQUEUES = 20
MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1,001.
# States of an unfinished job that submitit treats as final.
PAUSED_STATES = ("SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING", "REQUEUE_HOLD", "REQUEUE_FED")


def parse_sbatch_options(arguments: Sequence[str]) -> dict[str, str | bool]:
    """Merge the user's sbatch options with the defaults that do not conflict with them.

    Args:
        arguments: Each is `NAME=VALUE`, `NAME` for an option without a value, or `NAME=` to remove
            a default.

    Raises:
        ManiptError: If an option's name is malformed, or `time` has no value.
    """
    overrides: dict[str, str | bool] = {}
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if not re.fullmatch(r"[a-z][a-z_-]+", name):
            raise ManiptError(
                f"--slurm takes sbatch's long options, such as partition=gpu, not {argument!r}"
            )
        overrides[name.replace("_", "-")] = value if separator else True
    options: dict[str, str | bool] = {"time": "720"}
    if "no-requeue" not in overrides:
        options["requeue"] = True
    if "cpus-per-gpu" not in overrides:
        options["cpus-per-task"] = "8"
    requests_gpus = any(name.startswith("gpus") for name in overrides)
    if not requests_gpus and "gpu" not in str(overrides.get("gres")):
        options["gpus-per-node"] = "1"
    options |= overrides
    if options["time"] in ("", True):
        raise ManiptError("time needs a value: without one, submitit would ask for 5 minutes")
    return {name: value for name, value in options.items() if value}


def _needs_requeue(job_id: str) -> bool:
    """Tell pre-emption from the other causes of SIGTERM: `scancel`, and Slurm's own requeue."""
    process = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True)
    fields = dict(re.findall(r"(\w+)=(\S*)", process.stdout))
    state = fields.get("JobState")
    if state == "COMPLETING":  # This state hides the cause, but pre-emption sets PreemptTime.
        return fields.get("PreemptTime", "None") != "None"
    return state not in ("CANCELLED", "PENDING", "REQUEUED")


class _ArrayTask:
    """The callable that submitit runs on a compute node."""

    def __call__(self, chains: list[list[Command]], log_directory: Path) -> list[Failure]:
        from submitit import JobEnvironment

        # submitit ignores SIGTERM, but the worker exits on it, which would count as a failure.
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        # With PreemptMode=REQUEUE, Slurm has requeued the job and rejects `scontrol requeue`.
        with suppress(subprocess.CalledProcessError):
            failures = run_chains(chains, log_directory, lambda: bool(signals))
            if not signals:
                return failures
            environment = JobEnvironment()
            if _needs_requeue(environment.job_id):
                # submitit's handler of this signal calls `checkpoint` and requeues the job.
                signal.raise_signal(signal.Signals[f"SIG{environment.USR_SIG}"])
        sys.exit(128 + signal.SIGTERM)  # A return value or an exception would be the task's result.

    def checkpoint(self, chains: list[list[Command]], log_directory: Path) -> object:
        """Return the call to make after a requeue. It is the same, because each job resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, chains, log_directory)


@contextmanager
def _hide_parent_job() -> Iterator[None]:
    """Inside a Slurm job, unset its variables, which would make the new job's `srun` fail."""
    from submitit.helpers import clean_env

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    location = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
    with clean_env():
        os.environ.update(location)  # sbatch needs these to find the controller.
        yield


def _create_watcher() -> Any:
    """Return a submitit watcher that keeps waiting for a job in one of `PAUSED_STATES`."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    class Watcher(SlurmInfoWatcher):
        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            is_done = super().is_done(job_id, mode)
            return is_done and self.get_state(job_id, "cache") not in PAUSED_STATES

    return Watcher(delay_s=600)


def run_on_slurm(
    chains: list[list[Command]], log_directory: Path, options: dict[str, str | bool]
) -> list[Failure]:
    """Submit an array task for each unfinished chain and one for all finished chains, and wait.

    Args:
        chains: The commands, as `run_chains` takes them.
        log_directory: Receives the jobs' logs, and submitit's files under `slurm/`.
        options: The result of `parse_sbatch_options`.

    Returns:
        The failed commands.

    Raises:
        ManiptError: If submitit is not installed, or Slurm rejects the submission.
    """
    with require_extra("slurm"):
        import submitit

    finished = [chain for chain in chains if all(command.is_finished for command in chain)]
    groups = [[chain] for chain in chains if chain not in finished]
    if finished:
        groups.append(finished)
    tasks: list[Any] = []
    try:
        # submitit counts each pre-emption as a timeout, and by default allows only three.
        executor = submitit.SlurmExecutor(log_directory / "slurm", max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(job_name="manipt", additional_parameters=options)
        for array in batched(groups, MAX_ARRAY_SIZE, strict=False):
            with _hide_parent_job():
                tasks += executor.map_array(_ArrayTask(), array, [log_directory] * len(array))
            print(f"Submitted as {tasks[-len(array)].job_id}", flush=True)
    except RuntimeError as error:
        raise ManiptError(f"Slurm rejected the jobs: {format_one_line(error)}") from error
    print("Waiting for the jobs. Ctrl-C leaves them running.", flush=True)
    failures, watcher = [], _create_watcher()
    for group, task in zip(groups, tasks, strict=True):
        task.watcher = watcher
        try:
            failures += task.result()
        except RuntimeError as error:
            failures.append(Failure(group[0][0].name, format_one_line(error)))
    return failures
