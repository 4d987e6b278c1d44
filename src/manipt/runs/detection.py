"""Recognises a run directory by its `config.yaml` and `inputs.json`."""

from contextlib import suppress
from pathlib import Path

from manipt.config.load import read_yaml
from manipt.utils.errors import ManiptError
from manipt.utils.files import read_json

CONFIG_FILE = "config.yaml"
INPUTS_FILE = "inputs.json"


def read_input_fingerprints(directory: Path) -> dict[str, str]:
    """Return the fingerprints in the `inputs.json` of `directory`, or {} if there is no such file.

    Raises:
        ManiptError: If the file is not a JSON object of strings.
    """
    path = directory / INPUTS_FILE
    stored = read_json(path) if path.is_file() else {}
    if not isinstance(stored, dict) or not all(isinstance(v, str) for v in stored.values()):
        raise ManiptError(f"{path} does not hold a run's fingerprints; restore it")
    return stored


def has_run_inputs(directory: Path) -> bool:
    """Return whether `directory` has an `inputs.json` that manipt wrote."""
    with suppress(ManiptError):
        return read_input_fingerprints(directory).keys() >= {"weights", "class_texts"}
    return False


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a `config.yaml` that manipt wrote.

    If that file is truncated, `inputs.json` decides.
    """
    path = directory / CONFIG_FILE
    if not path.is_file():
        return False
    with suppress(ManiptError):
        if read_yaml(path).keys() >= {"TRAINER.NAME", "OUTPUT_DIR", "DATASET.DOWNLOAD"}:
            return True
    return has_run_inputs(directory)
