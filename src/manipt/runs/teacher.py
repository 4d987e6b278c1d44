"""Loads the run that MODEL.TEACHER names as a frozen teacher."""

from pathlib import Path

from manipt.config import CfgNode
from manipt.data.benchmark import CUSTOM_DATASET, DATASETS
from manipt.method import Clip, Teacher
from manipt.method.test_time import require_inductive
from manipt.utils.errors import ManiptError

from .build import build_method
from .inheritance import configure_test
from .prompts import MethodCheckpoint
from .settings import get_method_and_settings, resolve_backbone

SHARED_KEYS = ("NAME", "ROOT", "DOWNLOAD")  # of DATASET, which the teacher takes from the student


def find_teacher_checkpoint(cfg: CfgNode) -> MethodCheckpoint | None:
    """Return the checkpoint of the training run's teacher, or None if its method has none.

    In MODEL.TEACHER, `{dataset}` and `{seed}` stand for the run's, so one value serves a grid.

    Raises:
        ManiptError: If MODEL.TEACHER does not suit the method, or holds no finished run.
    """
    method_class, _ = get_method_and_settings(cfg)
    name, location = method_class.__name__, cfg.MODEL.TEACHER
    if not method_class.needs_teacher:
        if location:
            raise ManiptError(f"MODEL.TEACHER is {location!r}, but {name} has no teacher; omit it")
        return None
    if cfg.DATASET.NAME == CUSTOM_DATASET:  # The teacher may have seen the held-out images.
        raise ManiptError(f"{name} needs a benchmark; register your images as a `Benchmark`")
    if not location:
        raise ManiptError(f"{name} needs MODEL.TEACHER, the directory of a finished run")
    benchmark = DATASETS.get_entries().get(cfg.DATASET.NAME)  # Dassl may register other data sets.
    location = location.replace("{dataset}", benchmark.short_name if benchmark else "{dataset}")
    try:
        return MethodCheckpoint.find(Path(location.replace("{seed}", str(cfg.SEED))).expanduser())
    except ManiptError as error:
        raise ManiptError(f"MODEL.TEACHER: {error}") from error


def load_teacher(
    cfg: CfgNode, checkpoint: MethodCheckpoint, student_clip: Clip, classnames: list[str]
) -> Teacher:
    """Build a teacher as a test of its run would, on the student's data set and device.

    Args:
        cfg: The student's settings.
        checkpoint: The result of `find_teacher_checkpoint`.
        student_clip: The student's backbone.
        classnames: The classes that the teacher scores.

    Raises:
        ManiptError: If the teacher learns at test time, or cannot score `classnames`.
    """
    require_inductive(checkpoint.method_class, "be MODEL.TEACHER")
    overrides = {f"DATASET.{key}": cfg.DATASET[key] for key in SHARED_KEYS}
    overrides |= {"DEVICE": cfg.DEVICE, "USE_CUDA": cfg.USE_CUDA, "SEED": cfg.SEED}
    teacher_cfg = configure_test(overrides, checkpoint.path)
    backbone = resolve_backbone(teacher_cfg).with_options(**checkpoint.get_field("traits"))
    backbone = backbone.with_revision(checkpoint.metadata.get("revision"))
    method = build_method(teacher_cfg, backbone, classnames, training=False)
    checkpoint.load_into(method)
    return Teacher(student_clip, method)
