"""Prepares a run: resolves its seed, loads its data and builds its method."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType

from torch import nn

from manipt.config import CfgNode
from manipt.config.load import override_config
from manipt.data.benchmark import CUSTOM_DATASET
from manipt.data.sampling import count_base_classes
from manipt.method import METHODS, Method, Probe
from manipt.method.head import validate_head_size, validate_one_class_size
from manipt.method.test_time import uses_test_images
from manipt.models import Backbone
from manipt.utils import distributed
from manipt.utils.errors import ManiptError
from manipt.utils.extra_inputs import ExtraInput, ExtraInputs, parse_extra_inputs
from manipt.utils.files import digest_file, digest_json
from manipt.utils.seeds import use_seed

from .build import build_method
from .coop_checkpoints import CoOpCheckpoint, find_prompts
from .data import UNLABELLED_TRAIN, RunData, load_data
from .directory import (
    EXTRA_INPUTS_FINGERPRINT,
    MICRO_BATCH_FINGERPRINT,
    PLUGIN_SOURCE_FINGERPRINT,
    RunDirectory,
)
from .lineage import TrainingStage, get_lineage, has_seen_new_classes
from .prompts import MethodCheckpoint
from .settings import resolve_backbone
from .teacher import find_teacher_checkpoint, load_teacher
from .unlabelled import add_unlabelled_images

InitialCheckpoint = MethodCheckpoint | CoOpCheckpoint
MODEL_OPTIONS_FINGERPRINT = "activation_or_pixel_statistics"


@dataclass(frozen=True)
class Run:
    """A training or test run that is ready to execute.

    Attributes:
        cfg: The run's settings.
        data: Its images.
        method: Its method, with any initial checkpoints loaded.
        training: Whether it trains the method.
        initial_checkpoints: The checkpoints in load order, so the last one takes effect.
        monitoring_runs: The evaluation runs of TRAIN.EVAL_FREQ, by name.
        teacher_checkpoint: The checkpoint of MODEL.TEACHER, in a training run.
    """

    cfg: CfgNode
    data: RunData
    method: Method
    training: bool
    initial_checkpoints: Sequence[InitialCheckpoint] = ()
    monitoring_runs: Mapping[str, Run] = field(default_factory=dict)
    teacher_checkpoint: MethodCheckpoint | None = None

    @property
    def split_names(self) -> list[str]:
        """The names of the splits that the run reads."""
        cfg = self.cfg
        skips_test = cfg.TEST.NO_TEST and self.training and not self.data.splits.test
        test_splits = [] if skips_test else [cfg.TEST.SPLIT]
        if not (self.method.learns and self.training):
            return test_splits
        val_splits = ["val"] if self.selects_on_validation else []
        refit_splits = ["refit"] if self.data.refit else []
        unlabelled_splits = [UNLABELLED_TRAIN] if self.method.uses_unlabelled else []
        if self.data.unlabelled:
            if not self.data.splits.train:  # The head learns from the class names alone.
                return ["unlabelled", *test_splits]
            unlabelled_splits.append("unlabelled")
        return ["train", *unlabelled_splits, *val_splits, *test_splits, *refit_splits]

    @property
    def epoch_split(self) -> str:
        """The name of the split over which an epoch is one pass."""
        return "train" if self.method.uses_labels else UNLABELLED_TRAIN

    @property
    def selects_on_validation(self) -> bool:
        """Whether the validation split selects an epoch or a hyperparameter."""
        selects = self.cfg.TEST.FINAL_MODEL == "best_val" or self.searches_hyperparameters
        return self.training and self.method.learns and selects

    @property
    def searches_hyperparameters(self) -> bool:
        """Whether the method is a probe that selects hyperparameters on the validation split."""
        method = self.method
        return (
            isinstance(method, Probe) and method.uses_validation and self.data.has_validation_split
        )

    @property
    def reports_validation(self) -> bool:
        """Whether the results include the validation accuracy."""
        return self.cfg.TEST.VALIDATE and self.training and bool(self.data.splits.val)

    @property
    def ancestors(self) -> list[TrainingStage]:
        """The training stages of the teacher and of the initial checkpoint."""
        stages = []
        if teacher := self.teacher_checkpoint:
            stages = get_lineage(teacher)
            if not teacher.method_class.learns:
                stages.pop()  # It was only tested on those classes.
        if self.initial_checkpoints:
            stages += get_lineage(self.initial_checkpoints[-1])
        return stages

    @property
    def learns_from_test_images(self) -> bool:
        """Whether the final logits need more than the method's `forward` on each batch."""
        return self.cfg.TEST.TRANSDUCTIVE or uses_test_images(type(self.method))

    @property
    def extra_inputs(self) -> ExtraInputs:
        """What the run's result uses besides labelled training images."""
        test_inputs = {ExtraInput.TEST_IMAGES} if self.learns_from_test_images else set()
        return parse_extra_inputs(self.method.extra_inputs | test_inputs)

    def with_test_split(self, split: str) -> Run:
        """Return a copy of the run with TEST.SPLIT set to `split`."""
        return replace(self, cfg=override_config(self.cfg, {"TEST.SPLIT": split}))

    def compute_fingerprints(self) -> dict[str, str]:
        """Validate the run, and return the digest of each input that can change its result.

        Raises:
            ManiptError: If a required setting, checkpoint or image is missing, or the processes of
                a distributed run have different inputs.
        """
        method = self.method
        classes = method.classes
        splits = self.split_names
        if "train" in splits and not self.cfg.DATASET.NUM_SHOTS:
            raise ManiptError("set DATASET.NUM_SHOTS: 16 as in the papers, or -1 for all images")
        if method.learns and not self.training and not self.initial_checkpoints:
            raise ManiptError("--eval-only needs --model-dir, a training run's directory")
        if "train" in splits and self.cfg.MODEL.KERNEL_HEAD:
            validate_head_size(len(set(self.data.refit or self.data.splits.train)), len(classes))
        if "train" in splits and self.data.splits.is_one_class:
            validate_one_class_size(len(set(self.data.get_groups(self.data.splits.train) or ())))
        # These splits are validated now, but not fingerprinted: they cannot change the result.
        for split in self.cfg.TEST.SAVE_FEATURES:
            self.data.get_images(split)
        if self.reports_validation:
            self.data.get_images("val")
        inputs = {
            "weights": method.clip.fingerprint,
            MODEL_OPTIONS_FINGERPRINT: digest_json(method.clip.backbone.options),
            "prompts": digest_file(self.initial_checkpoints[-1].path)
            if self.initial_checkpoints
            else "",
            "class_texts": digest_json([classes.names, classes.template, classes.descriptions]),
            **{f"{split}_images": self.data.get_images(split).fingerprint for split in splits},
        }
        if self.data.splits.tag_sets:
            inputs["tag_sets"] = digest_json(self.data.splits.tag_sets)
        if teacher := self.teacher_checkpoint:
            sources = _list_source_digests(teacher.method_class)
            inputs["teacher"] = digest_json([digest_file(teacher.path), *sources])
        if self.extra_inputs:
            inputs[EXTRA_INPUTS_FINGERPRINT] = " ".join(self.extra_inputs)
        if sources := _list_source_digests(type(method)):
            inputs[PLUGIN_SOURCE_FINGERPRINT] = digest_json(sources)
        if "train" in splits and depends_on_micro_batch(method):
            inputs[MICRO_BATCH_FINGERPRINT] = str(self.cfg.DATALOADER.MICRO_BATCH)
        trained_labels = {item.label for item in self.data.splits.train}
        needs_all_classes = not (self.data.splits.tag_sets or self.data.splits.is_one_class)
        if "train" in splits and needs_all_classes and len(trained_labels) < max(2, len(classes)):
            raise ManiptError(
                "training needs two or more classes, each with an image, but "
                f"{len(trained_labels)} of {len(classes)} have one; check the data"
            )
        if distributed.broadcast(inputs) != inputs:
            raise ManiptError("the machines of this run have different data or weights; align them")
        return inputs


def _list_source_digests(method_class: type[Method]) -> list[str]:
    """Return the digest of each plug-in class among `method_class` and its base classes."""
    digests = (METHODS.get_source_digest(base.__name__) for base in method_class.__mro__)
    return list(filter(None, digests))


def depends_on_micro_batch(method: Method) -> bool:
    """Return whether the method has dropout or batch statistics, which see each micro-batch."""
    for module in method.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            return True
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0:
            return True
        if isinstance(module, nn.MultiheadAttention) and module.dropout > 0:
            return True
    # A plug-in may call a function such as `F.dropout`, or sample noise, without a module for it.
    plugin_classes = {
        base
        for module in method.modules()
        for base in type(module).__mro__
        if not base.__module__.startswith(("manipt.", "torch."))
    }
    return any(
        re.match(r"\w*dropout|rand|bernoulli|multinomial", name)
        for base in plugin_classes
        for function in vars(base).values()
        if isinstance(function, FunctionType) and function.__name__ != "__init__"
        for name in function.__code__.co_names
    )


def prepare_run(
    cfg: CfgNode,
    training: bool = True,
    model_dir: Path | None = None,
    epoch: int | None = None,
    data: RunData | None = None,
) -> Run:
    """Build a run without writing to its directory.

    Args:
        cfg: The run's settings.
        training: Whether the run trains its method.
        model_dir: The training run or checkpoint to load.
        epoch: The epoch to load from `model_dir`. By default, the final one.
        data: The run's data, if it is already loaded.

    Raises:
        ManiptError: If the settings, the data and the checkpoints are incompatible.
    """
    cfg = resolve_seed(cfg)
    checkpoints = find_initial_checkpoints(cfg, model_dir, epoch)
    teacher_checkpoint = find_teacher_checkpoint(cfg) if training else None
    backbone = resolve_run_backbone(cfg, checkpoints)
    if data is None:
        data = load_data(cfg, training, [checkpoint.path for checkpoint in checkpoints])
        if training and cfg.DATASET.NUM_SHOTS:
            data = add_unlabelled_images(cfg, data)
    method = build_method(cfg, backbone, data.splits.classnames, training)
    for checkpoint in checkpoints:
        checkpoint.load_into(method)
        _check_protocol(cfg, checkpoint)
    if checkpoints and training:  # From here on, the tensors are learned on this run's classes.
        method.set_trained_classes(method.classes)
    elif checkpoints:
        if method.head and method.head.has_tags:
            raise ManiptError(f"{checkpoints[-1].path} has tags; score it with `manipt evaluate`")
        if cfg.MODEL.KERNEL_HEAD and method.head is None:
            raise ManiptError(
                f"MODEL.KERNEL_HEAD is True, but {checkpoints[-1].path} has no kernel head; a head "
                "is fitted only at the end of a training with that key, so test its final prompts"
            )
        cfg = override_config(cfg, {"MODEL.KERNEL_HEAD": method.head is not None})
    if training and method.uses_unlabelled and not data.unlabelled_train:
        raise ManiptError(
            f"{cfg.TRAINER.NAME} learns from a benchmark's whole training split, which only the "
            "built-in engine reads; use that, on a data set with training images"
        )
    if teacher_checkpoint:
        classnames = [*method.classes.names, *data.other_classnames]
        teacher = load_teacher(cfg, teacher_checkpoint, method.clip, classnames)
        method.extra_inputs |= {ExtraInput.TEACHER, *teacher.extra_inputs}
        with use_seed(cfg.SEED):
            method.set_teacher(teacher)
    run = Run(cfg, data, method, training, checkpoints, teacher_checkpoint=teacher_checkpoint)
    if cfg.TEST.GENERALISED:
        _check_generalised(run)
    if cfg.TRAIN.EVAL_FREQ and training and method.learns and method.takes_steps:
        return replace(run, monitoring_runs=_create_monitoring_runs(run, backbone))
    return run


def _create_monitoring_runs(run: Run, backbone: Backbone) -> dict[str, Run]:
    """Return test runs on the trained classes and, for base classes, on the new ones."""
    cfg, method = run.cfg, run.method
    subsample = cfg.DATASET.SUBSAMPLE_CLASSES
    tests = {"test" if subsample == "all" else subsample: (cfg, run.data)}
    is_held_out = not has_seen_new_classes(
        [*run.ancestors, (cfg.DATASET.NAME, subsample)], cfg.DATASET.NAME
    )
    if subsample == "base" and is_held_out and not method.tied_to_classes(method.settings):
        new_cfg = override_config(cfg, {"DATASET.SUBSAMPLE_CLASSES": "new"})
        tests["new"] = (
            new_cfg,
            load_data(new_cfg, True, [checkpoint.path for checkpoint in run.initial_checkpoints]),
        )
    runs = {}
    for name, (settings, data) in tests.items():
        data.get_images(cfg.TEST.SPLIT)  # Missing images are rejected before training starts.
        test_method = build_method(
            settings, backbone, data.splits.classnames, False, method.classes
        )
        runs[name] = Run(settings, data, test_method, training=False)
    return runs


def _check_generalised(run: Run) -> None:
    dataset = run.cfg.DATASET
    trained_on_all = has_seen_new_classes(run.ancestors, dataset.NAME)
    if dataset.SUBSAMPLE_CLASSES != "all" or trained_on_all or (run.training and run.method.learns):
        raise ManiptError(
            "TEST.GENERALISED tests a run of the base classes on all classes; use it with "
            "--eval-only and DATASET.SUBSAMPLE_CLASSES all, or use base2new_all.sh"
        )
    is_base = run.data.get_images(run.cfg.TEST.SPLIT).labels < count_base_classes(
        len(run.method.classes)
    )
    if is_base.all() or not is_base.any():
        raise ManiptError("TEST.GENERALISED needs images of both base and new classes; add some")


def resolve_seed(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with a negative SEED replaced by the stored or a random one, for resuming.

    Raises:
        ManiptError: If OUTPUT_DIR is empty.
    """
    if not cfg.OUTPUT_DIR:
        raise ManiptError("give the run a directory with --output-dir")
    if cfg.SEED >= 0:
        return cfg
    recorded = RunDirectory(cfg.RESUME or cfg.OUTPUT_DIR).read_seed()
    seed = secrets.randbits(31) if recorded is None else recorded
    return override_config(cfg, {"SEED": distributed.broadcast(seed)})


def find_initial_checkpoints(
    cfg: CfgNode, model_dir: Path | None = None, epoch: int | None = None
) -> list[InitialCheckpoint]:
    """Return the initial checkpoints: that of MODEL.INIT_WEIGHTS, then that of `model_dir`.

    Args:
        cfg: The run's settings.
        model_dir: The training run or checkpoint to load.
        epoch: The epoch to load from `model_dir`. By default, the final one.
    """
    locations = (cfg.MODEL.INIT_WEIGHTS, None), (model_dir, epoch)
    return [
        find_prompts(Path(location).expanduser(), load_epoch)
        for location, load_epoch in locations
        if location
    ]


def resolve_run_backbone(cfg: CfgNode, checkpoints: Sequence[InitialCheckpoint]) -> Backbone:
    """Return the backbone with the revision, the resize mode and the encoders of the run.

    A stored run or initial checkpoint keeps its mode. A new run on custom images does not crop.

    Args:
        cfg: The run's settings.
        checkpoints: Its initial checkpoints.
    """
    encoders = [name.strip() for name in cfg.MODEL.ENCODERS.split(",") if name.strip()]
    if encoders and not cfg.MODEL.KERNEL_HEAD:
        raise ManiptError(
            f"MODEL.ENCODERS is {cfg.MODEL.ENCODERS!r}, but only the kernel head reads further "
            "encoders; add --head"
        )
    backbone = resolve_backbone(cfg).with_encoders(encoders)
    for checkpoint in checkpoints:
        if (
            isinstance(checkpoint, MethodCheckpoint)
            and checkpoint.metadata["backbone"] == backbone.name
        ):
            backbone = backbone.with_revision(checkpoint.metadata.get("revision"))
    directories = map(RunDirectory, filter(None, (cfg.OUTPUT_DIR, cfg.RESUME)))
    stored = [
        digest_json(checkpoint.get_field("traits"))
        for checkpoint in checkpoints
        if isinstance(checkpoint, MethodCheckpoint)
    ]
    if not stored:
        stored = [
            directory.read_fingerprints().get(MODEL_OPTIONS_FINGERPRINT, "")
            for directory in directories
            if directory.is_run()
        ]
    for mode in (backbone.resize_mode, "shortest", "squash"):
        candidate = backbone.with_resize_mode(mode)
        if digest_json(candidate.options) in stored:
            return candidate
    return (
        backbone.without_cropping()
        if cfg.DATASET.NAME == CUSTOM_DATASET and not checkpoints
        else backbone
    )


def _check_protocol(cfg: CfgNode, checkpoint: InitialCheckpoint) -> None:
    dataset = cfg.DATASET
    lineage = get_lineage(checkpoint)
    if dataset.SUBSAMPLE_CLASSES == "new" and has_seen_new_classes(lineage, dataset.NAME):
        stages = " and then ".join(classes for name, classes in lineage if name == dataset.NAME)
        raise ManiptError(
            f"{checkpoint.path} was trained on {stages} classes of {dataset.NAME}, so none is new "
            "to it; train with DATASET.SUBSAMPLE_CLASSES base only, also in MODEL.INIT_WEIGHTS "
            "and MODEL.TEACHER"
        )
    for key in (
        checkpoint.get_custom_text_keys()
        if checkpoint.get_training_stage()[0] == dataset.NAME
        else ()
    ):
        if not dataset[key]:
            raise ManiptError(
                f"{checkpoint.path} was trained with DATASET.{key} set; set it here too"
            )
