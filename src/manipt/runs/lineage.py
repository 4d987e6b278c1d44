"""Tracks the benchmark classes that a run has trained on through `MODEL.INIT_WEIGHTS`."""

from contextlib import suppress
from pathlib import Path

from manipt.config.load import read_yaml
from manipt.utils.errors import ManiptError

from .coop_checkpoints import CoOpCheckpoint, find_prompts
from .detection import CONFIG_FILE
from .prompts import MethodCheckpoint

TrainingStage = tuple[str, str]  # DATASET.NAME and DATASET.SUBSAMPLE_CLASSES


def get_lineage(
    checkpoint: MethodCheckpoint | CoOpCheckpoint, visited: tuple[Path, ...] = ()
) -> list[TrainingStage]:
    """Return every training stage behind `checkpoint`, with its own stage last.

    Prompts of release 0.2.0 and earlier record no ancestors. For those, the `config.yaml` beside
    them is followed, as far as the runs that it names still exist.
    """
    ancestors: list[TrainingStage] = []
    path = checkpoint.path.resolve()
    if isinstance(checkpoint, MethodCheckpoint) and "ancestors" in checkpoint.metadata:
        ancestors = [(dataset, classes) for dataset, classes in checkpoint.get_field("ancestors")]
    elif path not in visited and path.with_name(CONFIG_FILE).is_file():
        with suppress(ManiptError):
            init_weights = read_yaml(path.with_name(CONFIG_FILE)).get("MODEL.INIT_WEIGHTS")
            # A relative path starts at the run's working directory, which is likely above it.
            base_directories = [Path(), *path.parents] if init_weights else []
            candidates = (base / Path(str(init_weights)).expanduser() for base in base_directories)
            location = next(filter(Path.exists, candidates), None)
            if location:
                ancestors = get_lineage(find_prompts(location, None), (*visited, path))
    return [*ancestors, checkpoint.get_training_stage()]


def has_seen_new_classes(lineage: list[TrainingStage], dataset: str) -> bool:
    """Return whether a score on the new classes of `dataset` would wrongly appear held out.

    A run whose last stage trains on the new classes themselves makes no such claim.
    """
    if (dataset, "all") in lineage:
        return True
    return (dataset, "new") in lineage and lineage[-1] != (dataset, "new")
