"""`--overwrite`: builds the new run in a staging directory, and then replaces the old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from manipt.config.load import as_node, to_yaml
from manipt.data.custom.manifest import MANIFEST_FILE
from manipt.utils import distributed
from manipt.utils.console import get_logger
from manipt.utils.files import write_atomically
from manipt.utils.ownership import FILE_LIST, is_owned

from .commit import STAGING_DIRECTORY, commit_staged_run, lock_directory
from .directory import RunDirectory
from .prompts import PROTOTYPES_FILE, MethodCheckpoint
from .provenance import PROVENANCE_FILE

logger = get_logger(__name__)

ARCHIVE_DIRECTORY = "outdated"
EVALUATIONS_DIRECTORY = "evaluations"


@contextmanager
def overwrite_run(directory: RunDirectory) -> Iterator[RunDirectory]:
    """Yield the directory for a new run that replaces the one in `directory`.

    The old run is untouched until the block ends. An interrupted run stays in the staging
    directory, and the next call resumes it if its settings and inputs are the same.

    Raises:
        RunLockedError: If another job is using `directory`.
        ManiptError: If it holds only saved results.
    """
    has_run = distributed.broadcast(directory.is_run())
    if not has_run or distributed.get_rank():  # Only the first process writes.
        yield RunDirectory(directory.path / STAGING_DIRECTORY) if has_run else directory
        return
    directory.reject_archived_run()
    with lock_directory(directory.path):
        staged = RunDirectory(directory.path / STAGING_DIRECTORY)
        if not staged.path.exists():
            _copy_unfinished_run(directory, staged)
        try:
            yield staged
        except Exception:
            if not _has_progress(staged):
                shutil.rmtree(staged.path, ignore_errors=True)
            raise
        settings = staged.read_settings() | {"OUTPUT_DIR": str(directory.path)}
        write_atomically(staged.config, to_yaml(as_node(settings)))
        _commit_replacement(staged, directory)


def _copy_unfinished_run(directory: RunDirectory, staged: RunDirectory) -> None:
    """Let `--overwrite` resume a run that it started in a directory that was empty then."""
    if directory.checkpoint.exists() and (directory.path / FILE_LIST).exists():
        staged.path.mkdir()
        for path in _list_state_files(directory):
            if path.parent == directory.path:
                shutil.copy(path, staged.path)


def _has_progress(staged: RunDirectory) -> bool:
    """Return whether `staged` holds at least one epoch of training."""
    if staged.checkpoint.exists():
        return True
    return staged.prompts.exists() and MethodCheckpoint.read(staged.prompts).get_field("epoch") > 0


def _list_state_files(directory: RunDirectory) -> list[Path]:
    """Return the existing files that make up the run in every release, with its results first."""
    paths = [
        directory.results,
        directory.config,
        directory.inputs,
        directory.log,
        directory.train_images,
    ]
    paths += [directory.checkpoint, directory.prompts, directory.metrics]
    paths += [
        directory.path / name
        for name in (PROTOTYPES_FILE, PROVENANCE_FILE, MANIFEST_FILE, FILE_LIST)
    ]
    paths += [*directory.path.glob("prompts-epoch*.safetensors"), *directory.list_feature_files()]
    return [path for path in [*paths, *directory.list_event_files()] if path.is_file()]


def _commit_replacement(staged: RunDirectory, directory: RunDirectory) -> None:
    """Delete the old run's files, and archive the outputs that the user may have edited."""
    if not directory.can_write_event_files():
        shutil.rmtree(staged.tensorboard, ignore_errors=True)
    owned = filter(is_owned, directory.path.iterdir())
    deleted = list(dict.fromkeys([*_list_state_files(directory), *owned]))
    outputs = [
        directory.path / EVALUATIONS_DIRECTORY,
        directory.predictions,
        directory.suspects,
        directory.drift,
    ]
    outputs += [directory.path / path.name for path in staged.path.glob("[!.]*") if path.is_file()]
    archived = [
        path for path in dict.fromkeys(outputs) if os.path.lexists(path) and path not in deleted
    ]
    names = chain([ARCHIVE_DIRECTORY], (f"{ARCHIVE_DIRECTORY}-{number}" for number in count(2)))
    candidates = (directory.path / name for name in names)
    archive = next(path for path in candidates if not os.path.lexists(path))
    commit_staged_run(directory.path, deleted, archived, archive)
    if archived:
        logger.info(f"Moved evaluations and edited files of the replaced run to {archive}")
