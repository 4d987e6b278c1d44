"""The settings that a test inherits from the training run whose prompts it evaluates."""

from pathlib import Path

from manipt.config import CfgNode
from manipt.config.load import FlatConfig, read_yaml
from manipt.data.benchmark import DATASETS, find_benchmark
from manipt.data.descriptions import TREES_KEYWORD, read_descriptions
from manipt.method import METHODS
from manipt.utils.errors import ManiptError

from .directory import DESCRIPTIONS_FINGERPRINT, RunDirectory
from .prompts import PROMPTS_FILE, MethodCheckpoint
from .settings import configure, digest_descriptions, find_descriptions_file, get_run_keys

# Most result-invariant keys concern the machine or logging. These describe the run.
INHERITED_INVARIANT_PREFIXES = ("MODEL.BACKBONE.", "INPUT.", "DATASET.", "PLUGINS")
# These select what is tested, so the YAML files of a test may override them.
TEST_SELECTION_PREFIXES = ("DATASET.", "TEST.SPLIT", "SEED")
CLASS_TEXT_KEYS = ("DATASET.DESCRIPTIONS", "DATASET.TEMPLATE")
# Keys that may hold a relative path, and the prompts' field that records the absolute one.
RECORDED_PATH_FIELDS = {
    "MODEL.BACKBONE.NAME": "backbone",
    "MODEL.BACKBONE.WEIGHTS": "weights",
    "DATASET.DESCRIPTIONS": "descriptions_file",
}


def configure_test(
    overrides: FlatConfig,
    training_path: Path,
    config_file: Path | None = None,
    dataset_file: Path | None = None,
) -> CfgNode:
    """Return the settings of a test of a training run.

    The run's settings take precedence over the YAML files, which usually are the recipe that it
    overrode. Nothing is inherited from another code base's checkpoint.

    Args:
        overrides: Settings that take precedence over all others.
        training_path: The run's directory, or its prompts file.
        config_file: The trainer's YAML file.
        dataset_file: The data set's YAML file.

    Raises:
        ManiptError: If the trainer or MODEL.KERNEL_HEAD contradicts the checkpoint, or the
            descriptions have been edited since training.
    """
    training_path = training_path.expanduser()
    is_file = training_path.is_file() and training_path.suffix == ".safetensors"
    directory = RunDirectory(training_path.parent if is_file else training_path)
    path = training_path if is_file else training_path / PROMPTS_FILE
    checkpoint = MethodCheckpoint.read(path) if path.is_file() else None
    has_config = directory.is_run() and (not is_file or directory.prompts.exists())
    if has_config:
        trained = directory.read_settings()
    elif checkpoint:
        trained = checkpoint.get_run_settings()
    else:
        return configure(overrides, config_file, dataset_file)
    if checkpoint:
        trained |= _recover_absolute_paths(trained, checkpoint)

    file_settings: FlatConfig = {}
    for file in filter(None, (dataset_file, config_file)):
        file_settings |= read_yaml(file)
    trainer = METHODS[str((trained | overrides)["TRAINER.NAME"])].__name__
    if trainer != trained["TRAINER.NAME"]:
        raise ManiptError(
            f"{training_path} holds {trained['TRAINER.NAME']} prompts, not {trainer}; "
            f"use --trainer {trained['TRAINER.NAME']}"
        )
    inherited = _select_inherited_settings(trained, file_settings, overrides)
    cfg = configure(inherited | overrides, config_file, dataset_file, use_recipe=not has_config)
    if (
        checkpoint
        and checkpoint.has_head
        and "MODEL.KERNEL_HEAD" in overrides
        and not cfg.MODEL.KERNEL_HEAD
    ):
        raise ManiptError(
            f"MODEL.KERNEL_HEAD is False, but {path} has a kernel head, which a test always uses; "
            "omit that key"
        )
    _reject_edited_descriptions(cfg, trained, directory, checkpoint)
    return cfg


def _recover_absolute_paths(trained: FlatConfig, checkpoint: MethodCheckpoint) -> FlatConfig:
    """Return the recorded absolute path of each key whose relative path does not exist here."""
    return {
        key: recorded
        for key, field in RECORDED_PATH_FIELDS.items()
        if trained.get(key)
        and not Path(trained[key]).expanduser().exists()
        and (recorded := checkpoint.metadata.get(field))
    }


def _select_inherited_settings(
    trained: FlatConfig, file_settings: FlatConfig, overrides: FlatConfig
) -> FlatConfig:
    keys = get_run_keys(METHODS[trained["TRAINER.NAME"]])
    invariant = {name for name, key in keys.items() if key.result_invariant}
    dropped = {name for name in invariant if not name.startswith(INHERITED_INVARIANT_PREFIXES)}
    if not METHODS[trained["TRAINER.NAME"]].learns:  # Its tests load no prompts of its own.
        dropped.discard("MODEL.INIT_WEIGHTS")
    dropped.add("TEST.GENERALISED")  # each test chooses its own protocol
    dropped |= {name for name in file_settings if name.startswith(TEST_SELECTION_PREFIXES)}
    dataset = (file_settings | overrides).get("DATASET.NAME")
    if dataset:
        dropped.add("DATASET.SUBSAMPLE_CLASSES")  # as in CoOp, a data set means all its classes
        if not has_same_classes(str(dataset), trained["DATASET.NAME"]):
            dropped |= {name for name in CLASS_TEXT_KEYS if trained.get(name) != TREES_KEYWORD}
            if "Own" in (find_benchmark(str(dataset)).name, trained["DATASET.NAME"]):
                # The location and layout of custom images do not apply to a benchmark.
                location_keys = {name for name in invariant if name.startswith("DATASET.")}
                dropped |= location_keys - {"DATASET.DOWNLOAD"}
    output_dir = overrides.get("OUTPUT_DIR")
    if output_dir and RunDirectory(output_dir).is_run():
        dropped.add("SEED")  # a repeated test keeps the seed that it recorded
    backbone = trained["MODEL.BACKBONE.NAME"]
    if overrides.get("MODEL.BACKBONE.NAME", backbone) != backbone:
        dropped.add("MODEL.BACKBONE.WEIGHTS")
    return {name: value for name, value in trained.items() if name in keys.keys() - dropped}


def has_same_classes(tested: str, trained: str) -> bool:
    """Return whether two data sets are the same or share class texts, as ImageNet's variants do."""
    first, second = find_benchmark(tested), DATASETS.get_entries().get(trained)
    if second is None:  # Dassl may register other data sets.
        return False
    return first is second or first.descriptions == second.descriptions != ""


def _reject_edited_descriptions(
    cfg: CfgNode, trained: FlatConfig, directory: RunDirectory, checkpoint: MethodCheckpoint | None
) -> None:
    """Raise if the test reads the descriptions file of training, and its content has changed."""
    if not has_same_classes(cfg.DATASET.NAME, trained["DATASET.NAME"]):
        return
    current_path, trained_path = (
        name and Path(name).expanduser().resolve()
        for name in (cfg.DATASET.DESCRIPTIONS, trained.get("DATASET.DESCRIPTIONS", ""))
    )
    path = find_descriptions_file(cfg, training=False) if current_path == trained_path else None
    if path is None:
        return
    is_edited = False
    if trained["DATASET.SUBSAMPLE_CLASSES"] != "all" and directory.is_run():
        # The checkpoint stores the descriptions of the trained classes only.
        recorded = directory.read_fingerprints().get(DESCRIPTIONS_FINGERPRINT)
        is_edited = recorded not in (None, digest_descriptions(path))
    if not is_edited and checkpoint and (stored := checkpoint.get_field("descriptions")):
        is_edited = read_descriptions(path, checkpoint.get_field("classnames")) != stored
    if is_edited:
        raise ManiptError(
            f"the descriptions in {path} have changed since {directory.path} was trained; "
            "restore them, or train again into another directory"
        )
