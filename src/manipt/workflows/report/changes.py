"""Lists how a run differs from its published recipe, and a test from its training run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manipt.config.defaults import ENGINE_KEYS, FILE_KEYS
from manipt.config.load import FlatConfig, read_yaml
from manipt.data import DATASETS
from manipt.method import METHODS
from manipt.runs.directory import DESCRIPTIONS_FINGERPRINT, RunDirectory, diff_settings
from manipt.runs.inheritance import CLASS_TEXT_KEYS, has_same_classes
from manipt.runs.settings import get_recorded_plugins
from manipt.utils.errors import ManiptError
from manipt.workflows.reproduce.jobs import Job

# All published results use these. Another value is a change, even if it is in the method's recipe.
PUBLISHED_SETTINGS = {
    "MODEL.BACKBONE.NAME": "ViT-B/16",
    "MODEL.BACKBONE.WEIGHTS": "",
    "TEST.SPLIT": "test",
}
MODEL_FINGERPRINTS = ("weights", "activation_or_pixel_statistics")
TEST_STAGE_KEYS = (
    "DATASET.NAME",
    "DATASET.SUBSAMPLE_CLASSES",
    "MODEL.INIT_WEIGHTS",
    "TEST.GENERALISED",
)


def get_run_directory(job: Job) -> RunDirectory:
    """Return the directory of a job that was parsed from a path.

    Unlike `Job.directory`, this does not look up the method, whose plug-in may not be loaded.
    """
    return RunDirectory(job.output_root / job.stage_spec.directory_template.format_map(vars(job)))


def _lacks_plugin(settings: FlatConfig) -> bool:
    return bool(get_recorded_plugins(settings)) and not (
        settings.get("TRAINER.NAME") in METHODS.get_entries()
        and settings.get("DATASET.NAME") in DATASETS.get_entries()
    )


def read_settings(directory: RunDirectory) -> FlatConfig:
    """Return the settings of the run in `directory`. Keys of an unloaded plug-in are not checked.

    Raises:
        ManiptError: If `config.yaml` is damaged.
    """
    stored = read_yaml(directory.config)
    if not _lacks_plugin(stored):
        settings = directory.read_settings()
        DATASETS.find(settings["DATASET.NAME"])
        return settings
    return stored | {
        name: key.parse(name, stored.get(name, key.default)) for name, key in ENGINE_KEYS.items()
    }


def _list_differing_keys(first: FlatConfig, second: FlatConfig, training: bool) -> list[str]:
    """Return the keys that can change a result and differ. `training` adds training-only keys."""
    if first["TRAINER.NAME"] in METHODS.get_entries():
        return list(diff_settings(first, second, files=True, training=training))
    ignored = {
        name
        for name, key in ENGINE_KEYS.items()
        if (key.result_invariant and name not in FILE_KEYS) or (key.training and not training)
    }
    return [name for name in first if name not in ignored and first[name] != second.get(name)]


def list_changes(job: Job, expected: FlatConfig) -> Iterator[str]:
    """Yield a description of each change. A test also has the changes of its training run.

    Args:
        job: The job that the run's path encodes.
        expected: Settings that do not count as changes.
    """
    directory, training = get_run_directory(job), get_run_directory(job.training)
    if job.stage_spec.trained_by and training.is_run():
        yield from list_changes(job.training, expected)
        yield from _compare_with_training(directory, training)
    elif _lacks_plugin(settings := read_settings(directory)):
        yield from _compare_with_other_seeds(job, settings, expected)
    else:
        default_job = replace(job, recipe="")
        if job.recipe != default_job.config_file.stem:
            yield f"recipe {job.recipe}"
        cfg = default_job.configure(PUBLISHED_SETTINGS | expected)
        changed = directory.find_changed_settings(
            cfg, files=True, training=not job.stage_spec.trained_by
        )
        yield from (f"{key} {value}" for key, (value, _) in changed.items())
    with suppress(ManiptError):  # Damaged results of a training run do not invalidate its test.
        if (directory.read_results() or {}).get("official_split") is False:
            yield "not the official split"
    if job.stage_spec.trained_by and directory.has_tested_other_prompts(training):
        yield "tested other prompts than the training run's"


def _compare_with_other_seeds(
    job: Job, settings: FlatConfig, expected: FlatConfig
) -> Iterator[str]:
    """Without its plug-in a run's recipe is unknown, so list the keys that vary by seed."""
    plugins = ", ".join(Path(plugin).name for plugin in get_recorded_plugins(settings))
    yield f"recipe {job.recipe}, unchecked without --plugin {plugins}"
    keys = [key for key, value in PUBLISHED_SETTINGS.items() if settings[key] != value]
    for path in get_run_directory(job).path.parent.glob("seed*"):
        with suppress(ManiptError):  # `find_runs` reports a damaged run.
            other = read_settings(RunDirectory(path))
            keys += _list_differing_keys(settings, other, training=not job.stage_spec.trained_by)
    yield from (f"{key} {settings[key]}" for key in sorted(set(keys) - {"SEED", *expected}))


def _compare_with_training(test: RunDirectory, training: RunDirectory) -> Iterator[str]:
    """List how a test differs from its training run, apart from `TEST_STAGE_KEYS`."""
    settings, training_settings = read_settings(test), read_settings(training)
    fingerprints, training_fingerprints = test.read_fingerprints(), training.read_fingerprints()
    ignored = set(TEST_STAGE_KEYS)
    keys_by_fingerprint = {
        name: ["MODEL.BACKBONE.NAME", "MODEL.BACKBONE.WEIGHTS"] for name in MODEL_FINGERPRINTS
    }
    dataset, training_dataset = settings["DATASET.NAME"], training_settings["DATASET.NAME"]
    if dataset == training_dataset or (
        dataset in DATASETS.get_entries() and has_same_classes(dataset, training_dataset)
    ):
        keys_by_fingerprint[DESCRIPTIONS_FINGERPRINT] = ["DATASET.DESCRIPTIONS"]
    else:  # Another data set has its own default template and descriptions.
        ignored.update(key for key in CLASS_TEXT_KEYS if not settings[key])
    for name, keys in keys_by_fingerprint.items():
        if name in fingerprints and name in training_fingerprints:
            if fingerprints[name] == training_fingerprints[name]:  # The file may have moved.
                ignored.update(keys)
            else:
                yield f"tested with other {name.replace('_', ' ')}"
    for key in _list_differing_keys(settings, training_settings, training=False):
        if key == "TEST.SPLIT" and training_settings[key] == PUBLISHED_SETTINGS[key]:
            yield f"{key} {settings[key]}"  # The tested split has no effect on the prompts.
        elif key not in ignored:
            yield f"tested with {key} {settings[key]}"
