"""Saves the model of a labelling session with `fit`, in a background thread."""

import threading
from pathlib import Path
from typing import Any, Literal, NamedTuple

from manipt.runs.directory import RunDirectory
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.files import format_csv, write_atomically
from manipt.workflows.fit import fit

from .session import LabelSession
from .store import HEADER

logger = get_logger(__name__)

MAX_UNLABELLED_PHOTOS = 2000  # With SigLIP 2 B/16, each adds 20 kB to the saved model.


class SaveStatus(NamedTuple):
    """The phase of the last save, and a sentence about its result."""

    phase: Literal["idle", "running", "saved", "failed"] = "idle"
    message: str = ""


def validate_output_directory(output_directory: Path, table_path: Path) -> None:
    """Raise a ManiptError if saving would replace anything but a head trained on `table_path`."""
    directory = RunDirectory(output_directory)
    if directory.path.is_file():
        raise ManiptError(f"{directory.path} is a file; choose another --output-dir")
    if directory.is_run():
        settings = directory.read_settings()
        is_same_table = Path(settings["DATASET.ROOT"]).resolve() == table_path
        if not is_same_table or settings["TRAINER.NAME"] != "KernelHead":
            raise ManiptError(
                f"{directory.path} holds a run of another source or method, which saving would "
                "replace; choose another --output-dir"
            )


class ModelSaver:
    """Runs `fit` on a session's table, with its encoded photos as unlabelled images.

    Args:
        session: The labelling session.
        output_directory: The run's directory.
        fit_options: Further keyword arguments of `fit`.
    """

    def __init__(self, session: LabelSession, output_directory: Path, **fit_options: Any) -> None:
        self.status = SaveStatus()
        self._session = session
        self._output_directory = output_directory
        self._fit_options = fit_options
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start a save, unless one is running. An interrupted save leaves the previous run."""
        with self._lock:
            if self.status.phase != "running":
                self.status = SaveStatus("running")
                threading.Thread(target=self._run_save, name="save").start()

    def _run_save(self) -> None:
        try:
            status = SaveStatus("saved", self._save_model())
        except ManiptError as error:
            status = SaveStatus("failed", str(error))
        except Exception as error:
            logger.exception("Saving the model failed")
            status = SaveStatus("failed", format_one_line(error))
        logger.info(status.message)
        self.status = status

    def _save_model(self) -> str:
        table_path, classes = self._session.store.path, self._session.get_status().classes
        empty_classes = [name for name, label_count in classes if not label_count]
        if len(classes) - len(empty_classes) < 2:
            raise ManiptError("a model needs labels of two or more classes")
        validate_output_directory(self._output_directory, table_path)
        model = fit(
            table_path,
            self._output_directory,
            unlabelled=self._write_unlabelled_table(),
            overwrite=True,
            skip_invalid=True,
            # Directories named `test` would otherwise keep labelled photos out of training.
            split_column="none",
            **self._fit_options,
        )
        message = f"Saved in {self._output_directory}, from {model.trained_on:,} labelled"
        if model.unlabelled_count:
            message += f" and {model.unlabelled_count:,} unlabelled"
        message += " photos."
        if empty_classes:
            message += f" Classes without labels are left out: {abbreviate_list(empty_classes)}."
        if model.manifest.invalid:
            message += f" Invalid photos are left out: {abbreviate_list(model.manifest.invalid)}."
        return message

    def _write_unlabelled_table(self) -> Path | None:
        """Return the path of a hidden table of the unlabelled photos, or None if there are none."""
        paths = self._session.list_unlabelled_paths()[:MAX_UNLABELLED_PHOTOS]
        if not paths:
            return None
        table_path = self._session.store.path
        unlabelled_path = table_path.with_name(f".{table_path.name}.unlabelled.csv")
        write_atomically(unlabelled_path, format_csv([HEADER, *([path, ""] for path in paths)]))
        return unlabelled_path
