"""Moves a finished run from its staging directory over the old run, as one transaction.

The steps are written to a journal first, and each is idempotent. If the process dies in between,
the next one that opens the run completes them, so no reader sees files of both runs.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from manipt.utils.console import defer_interrupts
from manipt.utils.errors import ManiptError, RunLockedError
from manipt.utils.files import read_json, write_json

STAGING_DIRECTORY = ".manipt-new-run"
JOURNAL_FILE = ".journal"
LOCK_FILE = ".manipt-lock"
RECOVERY_TIMEOUT_SECONDS = 30


def lock_directory(directory: Path, timeout: float = 0) -> AbstractContextManager[object]:
    """Acquire the exclusive lock of a run directory.

    Raises:
        RunLockedError: If another job still holds it after `timeout` seconds.
    """
    try:
        return FileLock(directory / LOCK_FILE, timeout=timeout).acquire()
    except Timeout:
        raise RunLockedError(
            f"another job is running in {directory}; wait for it or choose another --output-dir"
        ) from None


def commit_staged_run(
    directory: Path, deleted: Sequence[Path], archived: Sequence[Path], archive: Path
) -> None:
    """Replace the run in `directory` with the staged one. The caller holds the lock.

    Args:
        directory: The run directory, which contains the staging directory.
        deleted: Files of the old run to delete.
        archived: Entries of `directory` to move into `archive`.
        archive: A subdirectory of `directory` that does not exist yet.
    """
    journal = {
        "deleted": [path.relative_to(directory).as_posix() for path in deleted],
        "archived": [path.name for path in archived],
        "archive": archive.name,
    }
    with defer_interrupts():
        write_json(directory / STAGING_DIRECTORY / JOURNAL_FILE, journal)
        _apply_journal(directory)


def recover_commit(directory: Path) -> None:
    """Complete a commit in `directory` that another process began, if there is one."""
    journal_path = directory / STAGING_DIRECTORY / JOURNAL_FILE
    if os.path.lexists(journal_path):
        with lock_directory(directory, RECOVERY_TIMEOUT_SECONDS), defer_interrupts():
            if journal_path.exists():
                _apply_journal(directory)


def _apply_journal(directory: Path) -> None:
    staging = directory / STAGING_DIRECTORY
    journal_path = staging / JOURNAL_FILE
    journal = read_json(journal_path)
    if journal:
        paths = [directory / name for name in (*journal["deleted"], *journal["archived"])]
        archive = directory / journal["archive"]
        # The journal of a downloaded run directory is untrusted input.
        for path in [*paths, archive / JOURNAL_FILE]:
            if not path.parent.resolve().is_relative_to(directory.resolve()):
                raise ManiptError(f"{journal_path} names {path}, outside the run; delete it")
        for name in journal["deleted"]:
            (directory / name).unlink(missing_ok=True)
        for name in journal["archived"]:
            if os.path.lexists(directory / name):
                archive.mkdir(exist_ok=True)
                (directory / name).replace(archive / name)
        # From here on those names belong to the new run, so the steps above must not be repeated.
        write_json(journal_path, {})
    files = [path for path in staging.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name == "results.json"):
        if path.name not in (JOURNAL_FILE, LOCK_FILE):
            target = directory / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    shutil.rmtree(staging)
