"""Runs one job of a benchmark protocol: `manipt.train`, and the logic that `manipt run` shares."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from manipt.config import CfgNode
from manipt.config.defaults import ENGINE_KEYS
from manipt.config.load import FlatConfig, flatten_config, override_config
from manipt.method import METHODS, Method, register
from manipt.runs.build import PathArgument
from manipt.runs.directory import OUTPUT_DIR_HINT, OVERWRITE_HINT, RunDirectory
from manipt.runs.overwrite import overwrite_run
from manipt.runs.run import prepare_run
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute
from manipt.utils.code_digest import digest_code
from manipt.utils.distributed import init_process_group
from manipt.utils.errors import ManiptError, RunMismatchError, create_unknown_name_error

from .reproduce.jobs import Job
from .reproduce.stages import STAGES

CLASSES_KEY = "DATASET.SUBSAMPLE_CLASSES"
# The output path encodes these settings, so they cannot be overridden.
JOB_KEYS = ("TRAINER.NAME", "DATASET.NAME", CLASSES_KEY, "TEST.GENERALISED")

_code_digests: dict[type[Method], str] = {}  # of each class at the last call of `train` with it


def train(
    trainer: str | type[Method],
    dataset: str,
    *,
    seed: int = 1,
    shots: int = 16,
    root: PathArgument = "data",
    output_dir: PathArgument | None = None,
    settings: Mapping[str, Any] | None = None,
    stage: str | None = None,
    recipe: PathArgument = "",
    output_root: PathArgument = "output",
    model_dir: PathArgument | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run one benchmark job, as its script does. A finished job returns its stored results.

    Args:
        trainer: A method's name or class. A class need not be registered.
        dataset: Either name of the data set, such as "eurosat".
        seed: The seed of the few-shot sample and of the training.
        shots: The number of training images per class, or -1 for all.
        root: The data directory, in CoOp's layout.
        output_dir: The run's directory. Defaults to the job's directory under `output_root`.
        settings: Configuration keys that override the recipe, such as `{"OPTIM.LR": 0.01}`.
        stage: "few_shot", "base2new_train", "base2new_test", "base2new_all", "xd_train" or
            "xd_test". Defaults to "few_shot", or to "base2new_train" if `settings` selects the
            base classes.
        recipe: A recipe's name or YAML file. Defaults to the method's published recipe.
        output_root: The root of the scripts' output tree, which `read_report` reads.
        model_dir: The training run that a test stage evaluates, if it is not under `output_root`.
        overwrite: Whether to replace an earlier run in the same directory.

    Returns:
        The content of the run's results.json, and its directory under the key "output_dir".

    Raises:
        RunMismatchError: If the directory holds a run of other settings, data or method code.
        ManiptError: If an argument, a setting or the data is invalid.
    """
    arguments = {"SEED": seed, "DATASET.NUM_SHOTS": shots, "DATASET.ROOT": root}
    if output_dir is not None:
        arguments["OUTPUT_DIR"] = output_dir
    overrides = {
        key: _convert_to_builtin(value)
        for key, value in (arguments | flatten_config(settings or {})).items()
    }
    stage = stage or ("base2new_train" if overrides.get(CLASSES_KEY) == "base" else "few_shot")
    if stage not in STAGES:
        raise create_unknown_name_error("stage", stage, STAGES)
    classes = overrides.pop(CLASSES_KEY, STAGES[stage].classes)
    if classes != STAGES[stage].classes:
        raise ManiptError(
            f"{CLASSES_KEY} is {classes!r}, but stage {stage!r} has {STAGES[stage].classes!r}; "
            "select the classes with `stage`"
        )
    is_training = not STAGES[stage].trained_by
    if model_dir and is_training:
        raise ManiptError(
            f"model_dir requires a test stage, not {stage!r}; to continue training from saved "
            "prompts, set MODEL.INIT_WEIGHTS"
        )
    name = _register_trainer(trainer)
    job = create_job(stage, name, dataset, Path(output_root), os.fspath(recipe), overrides)
    cfg, training_directory = resolve_job(job, overrides, Path(model_dir) if model_dir else None)
    try:
        with open_output(cfg, is_training, overwrite) as run_cfg:
            run = prepare_run(run_cfg, is_training, training_directory)
            results = execute(run, BuiltinEngine(run))
    except RunMismatchError as error:
        hint = "pass another output_root or output_dir, or overwrite=True to replace it"
        raise RunMismatchError(error.args[0].replace(OVERWRITE_HINT, hint)) from None
    return (results or {}) | {"output_dir": str(RunDirectory(cfg.OUTPUT_DIR).path)}


def _convert_to_builtin(value: object) -> Any:
    """Convert a path or a NumPy value, which the settings' parser and YAML do not accept."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _register_trainer(trainer: str | type[Method]) -> str:
    """Return the name under which `trainer` is registered, after registering a new class."""
    if isinstance(trainer, str):
        return trainer
    if not (isinstance(trainer, type) and issubclass(trainer, Method)):
        raise ManiptError(f"trainer must be a name or a subclass of Method, not {trainer!r}")
    # IPython's autoreload updates a class in place. Registering it again hashes its edited file.
    digest = digest_code(trainer)
    is_reloaded = _code_digests.get(trainer, digest) != digest
    _code_digests[trainer] = digest
    if is_reloaded or METHODS.get_entries().get(trainer.__name__) is not trainer:
        register(trainer)
    return trainer.__name__


def create_job(
    stage: str, trainer: str, dataset: str, output_root: Path, recipe: str, overrides: FlatConfig
) -> Job:
    """Validate a job's arguments, and return the job.

    Args:
        stage: A key of `STAGES`.
        trainer: The method's name or alias.
        dataset: Either name of the data set.
        output_root: The root of the output tree.
        recipe: A recipe's name or YAML file, or "" for the published one.
        overrides: The explicit settings, which include SEED and DATASET.NUM_SHOTS.

    Raises:
        ManiptError: If the seed is negative, or `overrides` has one of JOB_KEYS.
    """
    for key in JOB_KEYS:
        if key in overrides:
            raise ManiptError(
                f"the script sets {key}; to choose it freely, use the command `manipt train`"
            )
    seed, shots = (
        ENGINE_KEYS[key].parse(key, overrides[key]) for key in ("SEED", "DATASET.NUM_SHOTS")
    )
    if seed < 0:
        raise ManiptError(f"seed must be 0 or more, because it names the directory; got {seed}")
    name = METHODS[trainer].__name__  # An alias shares its method's directories.
    return Job(stage, name, dataset, seed, output_root.expanduser(), shots, recipe)


def resolve_job(
    job: Job, overrides: FlatConfig, model_dir: Path | None
) -> tuple[CfgNode, Path | None]:
    """Return the settings of a job, and the directory of the prompts that it evaluates, if any.

    Args:
        job: The job.
        overrides: Settings that take precedence over all others.
        model_dir: The training run's directory, if it is not the one in the output tree.

    Raises:
        ManiptError: If a setting is invalid, or the training run of a test does not exist.
    """
    if not model_dir:
        job.require_training()
    return job.resolve(overrides, model_dir), model_dir or job.model_dir


@contextmanager
def open_output(cfg: CfgNode, is_training: bool, overwrite: bool) -> Iterator[CfgNode]:
    """Join any process group, and yield the settings to execute in the block.

    Args:
        cfg: The run's settings.
        is_training: Whether the run trains its method.
        overwrite: Whether the run replaces the one in OUTPUT_DIR when the block ends. The yielded
            OUTPUT_DIR is then a staging directory.

    Raises:
        ManiptError: If an evaluation would overwrite trained prompts.
    """
    with init_process_group(cfg.USE_CUDA, cfg.DEVICE):
        if not (overwrite and cfg.OUTPUT_DIR):
            yield cfg
            return
        directory = RunDirectory(cfg.OUTPUT_DIR)
        if not is_training and directory.train_images.exists():
            raise ManiptError(
                f"overwriting with a test would delete the trained prompts in {directory.path}; "
                f"{OUTPUT_DIR_HINT}"
            )
        with overwrite_run(directory) as staged:
            yield override_config(cfg, {"OUTPUT_DIR": str(staged.path)})
