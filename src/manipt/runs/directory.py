"""A run directory: its files, and the checks before a job writes to it."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from manipt.config import CfgNode
from manipt.config.defaults import ENGINE_KEYS, FILE_KEYS
from manipt.config.load import FlatConfig, flatten_config, read_yaml, to_yaml
from manipt.method import METHODS
from manipt.utils import distributed
from manipt.utils.errors import ManiptError, RunMismatchError, abbreviate_list
from manipt.utils.files import digest_file, read_json, write_atomically, write_json
from manipt.utils.ownership import record_file

from .commit import STAGING_DIRECTORY, lock_directory, recover_commit
from .detection import (
    CONFIG_FILE,
    INPUTS_FILE,
    has_run_inputs,
    is_run_directory,
    read_input_fingerprints,
)
from .prompts import PROMPTS_FILE, read_tensors, write_tensors
from .settings import (
    digest_descriptions,
    find_descriptions_file,
    get_recorded_plugins,
    get_run_keys,
)

# The files that a run, or a later command, may write into a run directory. A new run does not
# start in a directory that contains a match, so it never overwrites a user's file.
RESERVED_NAME = re.compile(r".*\.(json|csv|png|npz|safetensors)|config\.yaml|(log|train.*)\.txt")
OUTPUT_DIR_HINT = "choose another --output-dir (OUTPUT in the scripts)"
OVERWRITE_HINT = f"{OUTPUT_DIR_HINT}, or add --overwrite to replace it"
# This entry of inputs.json covers the whole file, also the classes that only a later test reads.
DESCRIPTIONS_FINGERPRINT = "descriptions_file"
PLUGIN_SOURCE_FINGERPRINT = "plugin_source"
# This entry of inputs.json exists if DATALOADER.MICRO_BATCH changes the result of the method.
MICRO_BATCH_FINGERPRINT = "micro_batch"
# This entry of inputs.json exists if the run starts with extra inputs, which it lists.
EXTRA_INPUTS_FINGERPRINT = "extra_inputs"
EVENTS_SUFFIX = ".manipt"  # distinguishes manipt's TensorBoard event files from others
RESULT_FIELDS = ("accuracy", "macro_f1", "correct", "total")


class RunDirectory:
    """The paths and stored state of one run. Opening it completes an interrupted overwrite.

    Args:
        location: The directory, which need not exist.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.path = path = Path(location).expanduser()
        recover_commit(path)
        self.config = path / CONFIG_FILE
        self.inputs = path / INPUTS_FILE
        self.log = path / "log.txt"
        self.train_images = path / "train_images.txt"
        self.checkpoint = path / "resume.safetensors"
        self.prompts = path / PROMPTS_FILE
        self.predictions = path / "predictions.csv"
        self.suspects = path / "suspects.csv"
        self.results = path / "results.json"
        self.metrics = path / "metrics.csv"
        self.drift = path / "drift.json"
        self.record = path / "record.json"  # only in a copy that `report --save` made
        self.tensorboard = path / "tensorboard"

    def get_features_path(self, split: str) -> Path:
        """Return the path of the saved features of `split`."""
        return self.path / f"features_{split}.npz"

    def list_event_files(self) -> list[Path]:
        """Return the TensorBoard event files that manipt wrote."""
        return sorted(self.tensorboard.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"))

    def can_write_event_files(self) -> bool:
        """Return False if a user's file has the name of the TensorBoard directory."""
        return self.tensorboard.is_dir() or not os.path.lexists(self.tensorboard)

    def list_unsaved_splits(self, cfg: CfgNode) -> list[str]:
        """Return the splits in `cfg.TEST.SAVE_FEATURES` that have no feature file yet."""
        return [
            split for split in cfg.TEST.SAVE_FEATURES if not self.get_features_path(split).exists()
        ]

    def list_feature_files(self) -> list[Path]:
        """Return the existing feature files."""
        files = map(self.get_features_path, ENGINE_KEYS["TEST.SAVE_FEATURES"].choices)
        return [path for path in files if path.is_file()]

    def is_run(self) -> bool:
        """Return whether the directory contains a run."""
        return is_run_directory(self.path)

    def read_settings(self) -> FlatConfig:
        """Return all settings of the stored run, with defaults for keys that were added later.

        Raises:
            ManiptError: If `config.yaml` is invalid, or its method is not registered.
        """
        stored = read_yaml(self.config)
        try:
            missing = [k for k in ("TRAINER.NAME", "DATASET.NAME", "SEED") if k not in stored]
            if missing:
                raise ManiptError(f"it has no {abbreviate_list(missing)}")
            keys = get_run_keys(
                METHODS.find(str(stored["TRAINER.NAME"]), get_recorded_plugins(stored))
            )
            return {name: k.parse(name, stored.get(name, k.default)) for name, k in keys.items()}
        except ManiptError as error:
            raise ManiptError(f"cannot use {self.config}: {error}") from error

    def read_seed(self) -> int | None:
        """Return the seed of the stored run, or None if there is no run."""
        return self.read_settings()["SEED"] if self.is_run() else None

    def find_changed_settings(
        self, cfg: CfgNode, files: bool = False, training: bool = True
    ) -> dict[str, tuple[Any, Any]]:
        """Compare the stored settings with `cfg`, on the keys that can change a result.

        Args:
            cfg: The current settings.
            files: Whether to include the keys that name files.
            training: Whether to include the keys that affect only training.

        Returns:
            The stored and the current value of each key that differs.
        """
        stored, current = self.read_settings(), flatten_config(cfg)
        changed = diff_settings(stored, current, files, training)
        if training and MICRO_BATCH_FINGERPRINT in self.read_fingerprints():
            changed |= _compare_micro_batch(stored, current)
        return changed

    def read_fingerprints(self) -> dict[str, str]:
        """Return the stored fingerprints of the run's inputs, or {} if there are none."""
        return read_input_fingerprints(self.path)

    def read_results(self, fields: tuple[str, ...] = ("accuracy",)) -> dict[str, Any] | None:
        """Return the content of `results.json`, or None if it does not exist.

        Args:
            fields: The metrics that it must contain.

        Raises:
            ManiptError: If one of `fields` is missing or out of range.
        """
        if not self.results.exists():
            return None
        results = read_json(self.results)
        for name in fields:
            value = results.get(name) if isinstance(results, dict) else None
            maximum = 100 if name.endswith("accuracy") else sys.maxsize
            if not isinstance(value, int | float) or not 0 <= value <= maximum:
                raise ManiptError(f"{self.results} has no valid {name!r}; restore the file")
        return results

    def list_missing_files(self) -> list[Path]:
        """Return the files that the finished run wrote and that no longer exist."""
        results = self.read_results()
        if results is None:
            return []
        timing = results.get("timing")
        required = [self.config, self.inputs]
        if "train_images" in self.read_fingerprints():
            required += [self.train_images, self.prompts]
        elif isinstance(timing, dict) and "train_seconds" in timing:  # no learnable tensors
            required += [self.prompts]
        return [path for path in required if not path.is_file()]

    def get_prompts_digest(self) -> str | None:
        """Return the SHA-256 of the prompts file, if any. An archived run has it in `record.json`.

        Raises:
            ManiptError: If `record.json` is malformed.
        """
        if not self.record.exists():
            return digest_file(self.prompts) if self.prompts.exists() else None
        match read_json(self.record):
            case {"prompts": str() | None as recorded}:
                return recorded
        raise ManiptError(f"{self.record} does not hold the digest of the prompts; restore it")

    def has_tested_other_prompts(self, training_directory: RunDirectory) -> bool:
        """Return whether this run evaluated other prompts than those in `training_directory`."""
        tested_digest = self.read_fingerprints().get("prompts")
        inputs = training_directory.read_fingerprints()
        if "train_images" not in inputs and tested_digest == inputs.get("prompts"):
            return False  # Neither run trains, and both start from the same MODEL.INIT_WEIGHTS.
        return bool(tested_digest) and training_directory.get_prompts_digest() != tested_digest

    def _list_reserved_files(self) -> list[Path]:
        """Return the files that a new run could overwrite, and any Dassl checkpoints."""
        entries = sorted(self.path.iterdir()) if self.path.is_dir() else []
        reserved = [path for path in entries if RESERVED_NAME.fullmatch(path.name.lower())]
        return [*reserved, *self.path.glob("*/model*.pth.tar*")]

    def _is_log_of_current_process(self) -> bool:
        """Return whether Dassl or a shell redirection created `log.txt` for the starting run."""
        if not self.log.is_file():
            return False
        log = self.log.read_bytes()
        if b"epoch [" in log or b"=> result" in log:
            return False
        with suppress(OSError, ValueError):
            stream = getattr(sys.stdout, "file", None) or sys.stdout  # Dassl's logger has a file
            if os.path.samestat(os.fstat(stream.fileno()), self.log.stat()):
                return True
        return not log or b"** Config **" in log

    def _reject_foreign_files(self, reserved_files: list[Path]) -> None:
        """Check a directory without a run. A job killed at its start leaves only `inputs.json`."""
        has_inputs = has_run_inputs(self.path)
        allowed = {self.inputs} if has_inputs else set()
        if self._is_log_of_current_process():
            allowed.add(self.log)
        foreign_files = [p.relative_to(self.path) for p in reserved_files if p not in allowed]
        if foreign_files:
            if has_inputs:
                raise ManiptError(f"{self.config} is missing; restore it, or {OUTPUT_DIR_HINT}")
            raise ManiptError(
                f"{self.path} holds {abbreviate_list(foreign_files)}, which manipt did not make; "
                f"{OUTPUT_DIR_HINT}"
            )

    def reject_archived_run(self) -> None:
        """Raise a ManiptError if this is a copy by `report --save`, which no job may write to."""
        if self.record.exists():
            raise ManiptError(
                f"{self.path} holds only the saved results of a run; {OUTPUT_DIR_HINT}"
            )

    def validate_same_run(
        self, cfg: CfgNode, inputs: dict[str, str], hint: str = OVERWRITE_HINT
    ) -> None:
        """Check that a run can start or resume in this directory.

        Args:
            cfg: The run's settings.
            inputs: The fingerprints of its inputs.
            hint: The advice at the end of a RunMismatchError.

        Raises:
            RunMismatchError: If the stored run has other settings or inputs.
            ManiptError: If the directory has a user's files, an archived run or an incomplete one.
        """
        # Listed first, because another job may be starting in this directory.
        reserved_files = self._list_reserved_files()
        if not self.is_run():
            self._reject_foreign_files(reserved_files)
            return
        self.reject_archived_run()
        changed = self.find_changed_settings(cfg, training="train_images" in inputs)
        if MICRO_BATCH_FINGERPRINT in inputs:  # Earlier releases do not store that entry.
            changed |= _compare_micro_batch(self.read_settings(), flatten_config(cfg))
        if changed:
            name, (stored, current) = next(iter(changed.items()))
            raise RunMismatchError(
                f"{self.path} was made with {name} {stored!r}, not {current!r}; {hint}"
            )
        for path in [self.inputs, *self.list_missing_files()]:
            if not path.exists() and path != self.prompts:  # Only prompts can be recreated.
                raise ManiptError(f"{path} is missing; restore it, or {OUTPUT_DIR_HINT}")
        fingerprints = self.read_fingerprints()
        # Runs of earlier releases have no fingerprint of their plug-in.
        ignored = {DESCRIPTIONS_FINGERPRINT, MICRO_BATCH_FINGERPRINT} | (
            {PLUGIN_SOURCE_FINGERPRINT} - fingerprints.keys()
        )
        for name in {**inputs, **fingerprints}:
            if name not in ignored and fingerprints.get(name) != inputs.get(name):
                raise RunMismatchError(
                    f"{self.path} was made with other {name.replace('_', ' ')} (fingerprint "
                    f"{name} is {fingerprints.get(name, '')[:12]!r} in {INPUTS_FILE}, and "
                    f"{inputs.get(name, '')[:12]!r} now); {hint}"
                )

    def _discard_mismatched_run(self, cfg: CfgNode, inputs: dict[str, str]) -> None:
        """Delete a staging directory that an overwrite with other settings or inputs left."""
        try:
            self.validate_same_run(cfg, inputs)
        except ManiptError:
            shutil.rmtree(self.path)

    @contextmanager
    def acquire(self, cfg: CfgNode, inputs: dict[str, str]) -> Iterator[None]:
        """Lock the directory for the block, and store the settings and inputs of a new run.

        Args:
            cfg: The run's settings.
            inputs: The fingerprints of its inputs.

        Raises:
            RunLockedError: If another job holds the lock.
            ManiptError: If `validate_same_run` fails.
        """
        if self.path.name == STAGING_DIRECTORY:
            self._discard_mismatched_run(cfg, inputs)
        self.validate_same_run(cfg, inputs)  # before creating a lock file in a user's directory
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path):
            self.validate_same_run(cfg, inputs)
            for partial_path in self.path.glob(".*.partial"):
                if re.fullmatch(r"\..+\.[0-9a-f]{32}\.partial", partial_path.name):
                    partial_path.unlink()
            if not self.config.exists():
                path = find_descriptions_file(cfg, training="train_images" in inputs)
                file_fingerprint = (
                    {DESCRIPTIONS_FINGERPRINT: digest_descriptions(path)} if path else {}
                )
                record_file(self.log)
                write_json(self.inputs, inputs | file_fingerprint)
                write_atomically(self.config, to_yaml(cfg))
            elif self.list_missing_files():
                self.results.unlink()  # The evaluated prompts are missing, so the run restarts.
            yield

    def save_state(self, state: dict[str, Tensor]) -> None:
        """Write the training `state` that a resumed run continues from."""
        write_tensors(self.checkpoint, state, {})

    def read_state(self) -> dict[str, Tensor]:
        """Return the training state that `save_state` wrote."""
        return read_tensors(self.checkpoint)[0]

    def read_final_results(self) -> dict[str, Any] | None:
        """Return the results, with all of `RESULT_FIELDS`, or None if the run is unfinished."""
        return self.read_results(RESULT_FIELDS)


def _compare_micro_batch(stored: FlatConfig, current: FlatConfig) -> dict[str, tuple[Any, Any]]:
    key = "DATALOADER.MICRO_BATCH"
    return {} if stored[key] == current[key] else {key: (stored[key], current[key])}


def diff_settings(
    first: FlatConfig, second: FlatConfig, files: bool = False, training: bool = True
) -> dict[str, tuple[Any, Any]]:
    """Compare the settings of two runs, on the keys that can change a result.

    Args:
        first: The settings of one run.
        second: The settings of the other.
        files: Whether to include the keys that name files.
        training: Whether to include the keys that affect only training.

    Returns:
        Both values of each key that differs.
    """
    if first["TRAINER.NAME"] != second["TRAINER.NAME"]:
        return {"TRAINER.NAME": (first["TRAINER.NAME"], second["TRAINER.NAME"])}
    return {
        name: (first[name], second[name])
        for name, key in get_run_keys(METHODS[first["TRAINER.NAME"]]).items()
        if (not key.result_invariant or (files and name in FILE_KEYS))
        # Prompts load under any precision, but it changes a test's features too.
        and (training or not key.training or name.endswith(".PREC"))
        and first[name] != second[name]
    }


@contextmanager
def open_run_directory(cfg: CfgNode, inputs: dict[str, str]) -> Iterator[RunDirectory]:
    """Acquire and yield the run's directory, with the training state of `cfg.RESUME` if it is set.

    Ranks other than 0 get a temporary copy of the saved state, so that all processes take the same
    steps and only the machine of rank 0 needs the directory.

    Args:
        cfg: The run's settings.
        inputs: The fingerprints of its inputs.

    Raises:
        ManiptError: If the directory cannot be acquired, or `cfg.RESUME` has no unfinished run.
    """
    if distributed.get_rank():
        with TemporaryDirectory() as temporary_path:
            for name, content in distributed.broadcast(dict[str, bytes]()).items():
                Path(temporary_path, name).write_bytes(content)
            yield RunDirectory(temporary_path)
        return
    directory = RunDirectory(cfg.OUTPUT_DIR)
    resumed = RunDirectory(cfg.RESUME)
    state_files = (directory.checkpoint, directory.prompts, directory.results)
    copies_state = cfg.RESUME and not any(map(Path.exists, state_files))
    if copies_state:
        if not resumed.checkpoint.exists():
            raise ManiptError(f"{resumed.path} holds no unfinished run; omit --resume")
        resumed.validate_same_run(cfg, inputs, "restore that run's value, or omit --resume")
    with directory.acquire(cfg, inputs):
        if copies_state:
            write_atomically(directory.checkpoint, resumed.checkpoint.read_bytes())
        distributed.broadcast(
            {path.name: path.read_bytes() for path in state_files if path.exists()}
        )
        yield directory
