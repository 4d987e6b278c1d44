"""Turns chains of jobs into the commands that run or verify them."""

from pathlib import Path

from manipt.config.load import read_pairs

from .grid import Chain, validate_job_settings
from .launch import Command


def plan_chain(chain: Chain, data_root: Path, output_root: Path, overwrite: bool) -> list[Command]:
    """Return a command for each job of `chain`.

    A finished job gets a command too: it compares the run's images, weights, descriptions and
    plug-ins with the current ones, and fails if they differ.

    Args:
        chain: A training job, then its tests.
        data_root: The directory that holds the data sets.
        output_root: The directory to which the commands' names are relative.
        overwrite: Whether a run of other settings or inputs is replaced instead.

    Raises:
        ManiptError: If the chain's settings are invalid.
    """
    validate_job_settings(chain[0])
    overrides = read_pairs(chain[0].extra_arguments)
    is_trained = chain[0].is_finished(overrides)
    finished = [is_trained, *(is_trained and job.is_finished(overrides) for job in chain[1:])]
    # A mistyped data root must not start a download only to verify finished runs.
    offline = ["DATASET.DOWNLOAD", "False"] if all(finished) and not overwrite else []
    commands = []
    for job, is_finished in zip(chain, finished, strict=True):
        name = str(job.directory.relative_to(output_root))
        commands.append(
            Command(name, job.build_arguments(data_root) + offline, is_finished, overwrite)
        )
    return commands
