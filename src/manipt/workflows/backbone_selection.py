"""Selects the backbone and the precision of a run on a user's images."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch
import torch.nn.functional as F

from manipt.config import CfgNode
from manipt.config.load import FlatConfig, override_config
from manipt.method import Method
from manipt.method.head_fitting import add_head
from manipt.models.backbone import (
    BENCHMARK_BACKBONE,
    find_backbone,
    select_default_backbone,
    select_default_precision,
)
from manipt.runs.build import PathArgument, create_zero_shot_method
from manipt.runs.coop_checkpoints import find_prompts
from manipt.runs.data import RunData
from manipt.runs.directory import RunDirectory
from manipt.runs.prompts import MethodCheckpoint
from manipt.runs.run import prepare_run
from manipt.runs.settings import resolve_backbone
from manipt.training.engine import BuiltinEngine
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError

logger = get_logger(__name__)

BACKBONE_KEY = "MODEL.BACKBONE.NAME"


def find_default_backbone(
    method_class: type[Method], settings: FlatConfig, directory: RunDirectory | None
) -> str:
    """Return the backbone of a run whose user names none.

    A stored run, a resumed run and an initial checkpoint keep their backbones.

    Args:
        method_class: The run's method.
        settings: The settings that the user gives.
        directory: The directory of a run to continue, or None if it is overwritten.
    """
    if settings.get(BACKBONE_KEY):
        return str(settings[BACKBONE_KEY])
    resumed = RunDirectory(settings["RESUME"]) if settings.get("RESUME") else None
    for candidate in (directory, resumed):
        if candidate and candidate.is_run():
            return candidate.read_settings()[BACKBONE_KEY]
    if settings.get("MODEL.INIT_WEIGHTS"):
        checkpoint = find_prompts(Path(settings["MODEL.INIT_WEIGHTS"]).expanduser(), None)
        if isinstance(checkpoint, MethodCheckpoint):
            return checkpoint.metadata["backbone"]
        return BENCHMARK_BACKBONE
    weights = settings.get("MODEL.BACKBONE.WEIGHTS")
    return select_default_backbone(weights, method_class.needs_class_token)


def find_default_precision(backbone_names: Sequence[str], directory: RunDirectory | None) -> str:
    """Return the precision of a KernelHead run whose user names none.

    Args:
        backbone_names: The candidate backbones, which are compared in one precision.
        directory: The directory of a run to continue, or None if it is overwritten.
    """
    if directory and directory.is_run():
        return directory.read_settings().get("TRAINER.KERNEL_HEAD.PREC", "fp16")
    return select_default_precision(backbone_names[0]) if len(backbone_names) == 1 else "fp16"


class BackboneComparison:
    """Selects a backbone by the kernel head's leave-one-out accuracy on the training split.

    All candidates share one split, so no held-out image influences the choice.

    Args:
        backbones: One or more names or directories. A single one is selected without scoring.
        settings: The settings that the user gives.

    Attributes:
        names: The distinct candidates.
        accuracies: The accuracy of each candidate in percent, after `select_best`.
    """

    def __init__(
        self, backbones: PathArgument | Sequence[PathArgument], settings: FlatConfig
    ) -> None:
        candidates = [backbones] if isinstance(backbones, str | PathLike) else backbones
        self.names = list(dict.fromkeys(map(str, candidates)))
        self.accuracies: dict[str, float] = {}
        self._settings = settings

    def validate_candidates(self, cfg: CfgNode) -> None:
        """Verify, before any image is read, that each candidate can run with the settings `cfg`.

        Raises:
            ManiptError: If a candidate is unknown, or the settings prevent a comparison.
        """
        if len(self.names) == 1:
            return
        if not cfg.MODEL.KERNEL_HEAD:
            raise ManiptError("backbones are compared with the kernel head; add --head")
        for key in (BACKBONE_KEY, "MODEL.BACKBONE.WEIGHTS", "MODEL.INIT_WEIGHTS"):
            if self._settings.get(key):
                raise ManiptError(f"{key} applies to one backbone, but got {len(self.names)}")
        for name in self.names:
            resolve_backbone(self._configure_candidate(cfg, name))

    def select_best(self, cfg: CfgNode, data: RunData) -> CfgNode:
        """Score each candidate. The lower cross-entropy decides between equal accuracies.

        Args:
            cfg: The run's settings, with the first candidate.
            data: The run's images.

        Returns:
            The settings with the best candidate, or `cfg` if leave-one-out is impossible.
        """
        if len(self.names) == 1:
            return cfg
        if data.splits.tag_sets or data.splits.is_one_class:
            raise ManiptError(
                "backbones are compared by accuracy among two or more classes; with tags or one "
                f"class give one backbone, not {len(self.names)}"
            )
        if not data.splits.train:
            raise ManiptError(
                f"backbones are compared on labelled images; give one, not {len(self.names)}"
            )
        losses = {}
        for name in self.names:
            scores = _score_leave_one_out(self._configure_candidate(cfg, name), data)
            if scores is None:
                logger.info(f"Using {name}: a comparison needs two training images per class")
                return cfg
            self.accuracies[name], losses[name] = scores
            logger.info(f"Leave-one-out accuracy of {name}: {self.accuracies[name]:.1f}%")
        best = min(self.names, key=lambda name: (-self.accuracies[name], losses[name]))
        logger.info(f"Using {best}")
        return self._configure_candidate(cfg, best)

    def _configure_candidate(self, cfg: CfgNode, name: str) -> CfgNode:
        changes = {BACKBONE_KEY: name}
        if "INPUT.INTERPOLATION" not in self._settings:
            changes["INPUT.INTERPOLATION"] = find_backbone(name).interpolation
        return override_config(cfg, changes)


def _score_leave_one_out(cfg: CfgNode, data: RunData) -> tuple[float, float] | None:
    """Return the accuracy in percent and the cross-entropy of a head on the frozen backbone."""
    run = prepare_run(cfg, data=data)
    engine, images = BuiltinEngine(run), data.get_images("train")
    distinct = {item: index for index, item in enumerate(images.items)}
    indices, groups = list(distinct.values()), data.get_groups(list(distinct))
    labels = images.labels[indices]
    logits = add_head(
        create_zero_shot_method(run.method.clip, run.method.classes),
        lambda function: engine.map(function, "train", indices),
        labels,
        None if groups is None else torch.tensor(groups),
    )
    is_scored = logits.any(1)
    if not is_scored.any():
        return None
    logits, labels = logits[is_scored], labels[is_scored]
    accuracy = 100 * (logits.argmax(1) == labels).double().mean().item()
    return accuracy, F.cross_entropy(logits, labels).item()
