"""Trains a classifier on a user's labelled images: `manipt.fit`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from manipt.config import CfgNode
from manipt.config.load import FlatConfig, as_node, override_config
from manipt.data.custom.listing import relative_to_table
from manipt.data.custom.manifest import Manifest
from manipt.data.custom.signatures import ResizedImageCache
from manipt.data.transforms import create_eval_transform
from manipt.inference.batches import get_default_micro_batch_size
from manipt.inference.classifier import Classifier
from manipt.inference.metrics import compute_metrics
from manipt.inference.scoring import predict
from manipt.inference.tables import read_predictions
from manipt.inference.tag_metrics import compute_average_precisions, encode_tag_sets
from manipt.method import METHODS, Classes, Method
from manipt.method.test_time import require_inductive
from manipt.models.backbone import validate_encoder_list
from manipt.runs.build import PathArgument, create_method
from manipt.runs.data import RunData, load_data
from manipt.runs.directory import RunDirectory
from manipt.runs.overwrite import overwrite_run
from manipt.runs.provenance import get_legacy_release
from manipt.runs.run import (
    Run,
    find_initial_checkpoints,
    prepare_run,
    resolve_run_backbone,
    resolve_seed,
)
from manipt.runs.settings import configure, get_method_and_settings
from manipt.runs.unlabelled import (
    add_unlabelled_images,
    load_unlabelled_data,
    validate_unlabelled_settings,
)
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError

from .backbone_selection import BackboneComparison, find_default_backbone, find_default_precision
from .evaluation import Evaluation, write_figures
from .similarity import extract_similarity_features

logger = get_logger(__name__)


class FittedClassifier(Classifier):
    """The saved classifier, with the scores that it got before its refit.

    Attributes:
        accuracy: On the held-out images in percent, or NaN if there are none. With tags, it
            counts the images that get exactly their tags.
        zero_shot_accuracy: The same for frozen CLIP. It is NaN with tags or one class.
        mean_average_precision: Of the tags on the held-out images in percent, or else NaN.
        zero_shot_mean_average_precision: The same for frozen CLIP.
        held_out: The number of held-out images.
        trained_on: The number of labelled images that the saved model was trained on.
        unlabelled_count: The number of unlabelled images that it learned from.
        anchor: The source of frozen CLIP's class texts: "descriptions", or a template.
        per_class: As in results.json, the weakest class first.
        evaluation: The predictions and files, or None if there are no held-out images.
        manifest: Every image of the source. Its `no_test_reason` says why there is no accuracy.
        tuning_has_effect: False if prompts were tuned, but the head gives their scores no weight.
        backbone_accuracies: The leave-one-out accuracy of each compared backbone, in percent.
    """

    accuracy: float = float("nan")
    zero_shot_accuracy: float = float("nan")
    mean_average_precision: float = float("nan")
    zero_shot_mean_average_precision: float = float("nan")
    held_out: int = 0
    trained_on: int = 0
    unlabelled_count: int = 0
    anchor: str
    per_class: list[dict[str, Any]]
    evaluation: Evaluation | None = None
    manifest: Manifest
    tuning_has_effect: bool = True
    backbone_accuracies: Mapping[str, float] = {}


def fit(
    source: PathArgument,
    output_dir: PathArgument,
    *,
    trainer: str | None = None,
    backbone: PathArgument | Sequence[PathArgument] | None = None,
    encoders: Sequence[PathArgument] = (),
    unlabelled: PathArgument | None = None,
    classnames: Sequence[str] | None = None,
    shots: int | None = None,
    epochs: int | None = None,
    head: bool = False,
    descriptions: PathArgument | None = None,
    template: str = Classes.template,
    seed: int = 1,
    overwrite: bool = False,
    skip_invalid: bool = False,
    find_groups: bool = True,
    precision: str | None = None,
    device: str = "",
    path_column: str = "",
    label_column: str = "",
    split_column: str = "",
    images: PathArgument | None = None,
    class_level: int = 0,
    group_column: str = "",
    class_from_name: bool = False,
    tags: bool = False,
    settings: Mapping[str, object] | None = None,
) -> FittedClassifier:
    """Train a classifier on a user's images, score it on held-out ones, and save the run.

    After scoring, a kernel head is solved again on all images outside the source's own test split.
    A table may have several tags per image. With one class, all other images are "unknown".
    An interrupted call resumes when it is repeated.

    Args:
        source: A directory of class directories, a label table, or a zip or parquet file.
        output_dir: The run's directory.
        trainer: The method. The default is KernelHead, or ManiPT under the head with `epochs`.
        backbone: The name or directory of the frozen model. The default is that of the run in
            `output_dir`, or else SigLIP 2 B/16, or ViT-B/16 if `trainer` needs a class token.
            Of several, the one with the best leave-one-out accuracy is kept.
        encoders: timm models whose features the kernel head also reads.
        unlabelled: A directory, table, zip or parquet file of images that the head learns from
            without labels, as it does from the unlabelled images of `source`; "none" for neither.
        classnames: The classes, if no image has a label. All of `source` is then unlabelled.
        shots: The maximum number of training images per class, or -1 for all. By default a head
            uses all images, and prompt tuning 16. With 0, the labels serve only for scoring.
        epochs: The number of epochs of prompt tuning.
        head: Whether to put the kernel head on `trainer`.
        descriptions: A JSON file with sentences for each class.
        template: The class text, with "{}" for the class name.
        seed: Determines the few-shot sample and the initial prompts, but not the split.
        overwrite: Whether to replace a different run in `output_dir`, once the new one is complete.
        skip_invalid: Whether to continue without missing, undecodable and conflicting files.
        find_groups: Whether file names and similarity relate images, besides `group_column`.
        precision: "fp16", "bf16", "fp32" or "int8". The default is that of the run in `output_dir`,
            or else "int8" for KernelHead on the default backbone, and "fp16" otherwise.
        device: "cpu", "cuda", "cuda:N" or "mps".
        path_column: A table's column of image files, where it is ambiguous.
        label_column: Its column of classes.
        split_column: Its column of splits, or "none".
        images: The directory where its paths start.
        class_level: The depth of the class directories; 1 is directly below `source`.
        group_column: A table's column whose equal values mark related images, or "none".
        class_from_name: Whether the file names start with the class.
        tags: Whether the table has several tags per image, where that is ambiguous.
        settings: Further configuration keys.

    Returns:
        The saved classifier, with its metrics.

    Raises:
        ManiptError: If an argument or the source is invalid.
    """
    directory = RunDirectory(output_dir)
    _validate_output_directory(directory.path, source, unlabelled)
    if classnames is not None:
        _reject_label_options(
            shots=shots,
            tags=tags,
            label_column=label_column,
            split_column=split_column,
            class_level=class_level,
            class_from_name=class_from_name,
        )
        shots = 0
    explicit_settings: FlatConfig = {
        **({} if epochs is None else {"OPTIM.MAX_EPOCH": epochs}),
        **(settings or {}),
    }
    legacy_release = None if overwrite else get_legacy_release(directory)
    if trainer is None:
        trainer, head = _select_default_trainer(explicit_settings, legacy_release, head)
    method_class = METHODS[trainer]
    require_inductive(method_class, "be the trainer of `fit`")
    stored_directory = None if overwrite else directory
    backbone = backbone or find_default_backbone(method_class, explicit_settings, stored_directory)
    comparison = BackboneComparison(backbone, explicit_settings)
    validate_encoder_list(encoders)
    anchor = "descriptions" if descriptions else "template"
    if method_class.__name__ == "KernelHead":
        precision = precision or find_default_precision(comparison.names, stored_directory)
    refit_shots = explicit_settings.get("DATASET.NUM_SHOTS", -1 if shots is None else shots)
    overrides = {
        "TRAINER.NAME": trainer,
        "MODEL.BACKBONE.NAME": comparison.names[0],
        "MODEL.ENCODERS": ",".join(map(str, encoders)),
        "MODEL.KERNEL_HEAD": head,
        "DATASET.NAME": "Own",
        "DATASET.ROOT": str(source),
        "DATASET.PATH_COLUMN": path_column,
        "DATASET.LABEL_COLUMN": label_column,
        "DATASET.SPLIT_COLUMN": split_column,
        "DATASET.IMAGES": relative_to_table(images, source) if images else "",
        "DATASET.CLASS_LEVEL": class_level,
        "DATASET.GROUP_COLUMN": group_column,
        "DATASET.CLASS_FROM_NAME": class_from_name,
        "DATASET.TAGS": tags,
        "DATASET.UNLABELLED": str(unlabelled or ""),
        "DATASET.SKIP_INVALID": skip_invalid,
        "DATASET.FIND_GROUPS": find_groups,
        "DATASET.NUM_SHOTS": (-1 if trainer == "KernelHead" else 16) if shots is None else shots,
        "DATASET.REFIT_SHOTS": 0 if legacy_release else refit_shots,
        "DATASET.DESCRIPTIONS": str(descriptions or ""),
        "DATASET.TEMPLATE": template,
        "SEED": seed,
        "DEVICE": device,
        # Users' classes may differ in a detail or a direction, so crops are mild and none flips.
        "INPUT.TRANSFORMS": ["random_resized_crop"],
        "INPUT.RRCROP_SCALE": [0.5, 1],
        **_create_method_settings(method_class, anchor, precision),
        **explicit_settings,
    }
    if legacy_release:
        overrides = _read_stored_recipe(directory, method_class.__name__) | overrides
    with overwrite_run(directory) if overwrite else nullcontext(directory) as target:
        cfg = configure(overrides | {"OUTPUT_DIR": str(target.path)})
        if not (legacy_release or _needs_crops(cfg, explicit_settings)):
            cfg = override_config(cfg, {"INPUT.TRANSFORMS": ("normalize",)})
        run = _prepare_fit_run(cfg, explicit_settings, comparison, classnames)
        engine = BuiltinEngine(run)
        results = execute(run, engine)

    model = create_fitted_classifier(run, engine, results, directory, anchor)
    model.backbone_accuracies = comparison.accuracies
    if model.evaluation:
        model.evaluation = write_figures(model.evaluation, directory.predictions)
    return model


def create_fitted_classifier(
    run: Run,
    engine: BuiltinEngine,
    results: dict[str, Any] | None,
    directory: RunDirectory,
    anchor: str,
) -> FittedClassifier:
    """Collect the classifier and the metrics of a finished run. This writes no table or figure.

    Args:
        run: A run on a custom source, after `execute`.
        engine: The engine that executed it.
        results: The result of `execute`.
        directory: The directory that now holds the run.
        anchor: The class texts of the zero-shot baseline: "template" or "descriptions".

    Returns:
        The classifier, whose evaluation lists no files yet.
    """
    data, method = run.data, run.method
    assert data.manifest is not None
    model = FittedClassifier(method, run.cfg.INPUT.INTERPOLATION)
    model.anchor = anchor if anchor == "descriptions" else run.cfg.DATASET.TEMPLATE
    model.per_class = []
    model.manifest = data.manifest
    model.trained_on = len(set(data.refit or data.splits.train)) if method.learns else 0
    model.unlabelled_count = len(data.unlabelled)
    if method.head and method.takes_steps:
        model.tuning_has_effect = method.head.uses_scores
    if results:
        model.accuracy = results["accuracy"]
        model.held_out = results["total"]
        if data.splits.tag_sets:
            model.mean_average_precision = results["mean_average_precision"]
            model.zero_shot_mean_average_precision = _compute_zero_shot_map(run, engine)
        elif not data.splits.is_one_class:
            model.zero_shot_accuracy = _compute_zero_shot_accuracy(run, engine, anchor)
        model.evaluation = Evaluation(
            results,
            read_predictions(directory.predictions),
            read_predictions(directory.suspects),
            data.manifest,
            data.splits.images,
            directory,
        )
        model.per_class = model.evaluation.per_class
    return model


def _validate_output_directory(
    output_directory: Path, source: PathArgument, unlabelled: PathArgument | None
) -> None:
    """Raise a ManiptError if a later read of `source` or `unlabelled` would include the run."""
    resolved = output_directory.resolve()
    if resolved.is_relative_to(Path(source).expanduser().resolve()):
        raise ManiptError(
            f"{output_directory} would become a class of {source}; put the run elsewhere"
        )
    if unlabelled and resolved.is_relative_to(Path(unlabelled).expanduser().resolve()):
        raise ManiptError(
            f"the figures in {output_directory} would become images of {unlabelled}; put the run "
            "elsewhere"
        )


def _reject_label_options(**options: object) -> None:
    """Raise a ManiptError for the first of `options` that is set, since each needs labels."""
    for name, value in options.items():
        if value:
            flag = "--" + name.replace("_", "-")
            raise ManiptError(f"with --classes no image has a label; leave out {flag}")


def _select_default_trainer(
    explicit_settings: FlatConfig, legacy_release: str | None, head: bool
) -> tuple[str, bool]:
    """Return the trainer's name, and whether it gets the kernel head."""
    if legacy_release == "0.1.0":
        return "ManiPT", head  # The default of that release.
    is_tuned = any(key.startswith(("OPTIM.", "TRAINER.MANIPT.")) for key in explicit_settings)
    return "ManiPT" if is_tuned else "KernelHead", True


def _create_method_settings(
    method_class: type[Method], anchor: str, precision: str | None
) -> FlatConfig:
    """Return the keys that set the class texts and the precision of `method_class`."""
    values = {
        name: anchor for name, key in method_class.keys.items() if "descriptions" in key.choices
    }
    values |= {"PREC": precision} if precision else {}
    return {f"TRAINER.{method_class.section}.{name}": value for name, value in values.items()}


def _read_stored_recipe(directory: RunDirectory, trainer: str) -> FlatConfig:
    """Return the optimiser and trainer settings of a stored run; the defaults may differ."""
    stored = directory.read_settings()
    if stored["TRAINER.NAME"] != trainer:
        return {}
    return {key: value for key, value in stored.items() if key.startswith(("OPTIM.", "TRAINER."))}


def _needs_crops(cfg: CfgNode, explicit_settings: FlatConfig) -> bool:
    """Return whether the user sets the augmentation, or the method compares several crops."""
    keys = "INPUT.TRANSFORMS", "INPUT.RRCROP_SCALE"
    return cfg.DATALOADER.K_TRANSFORMS > 1 or any(key in explicit_settings for key in keys)


def _prepare_fit_run(
    cfg: CfgNode,
    explicit_settings: FlatConfig,
    comparison: BackboneComparison | None = None,
    classnames: Sequence[str] | None = None,
) -> Run:
    """Read the data first, since the batch size and the epoch count depend on it."""
    method_class, settings = get_method_and_settings(cfg)
    if method_class.needs_descriptions(settings, training=True) != bool(cfg.DATASET.DESCRIPTIONS):
        problem = "needs --descriptions"
        if cfg.DATASET.DESCRIPTIONS:
            problem = "does not use descriptions; leave them out"
        raise ManiptError(f"{method_class.__name__} {problem}")
    if cfg.TEST.NO_TEST:
        raise ManiptError("fit tests whenever it can; leave out TEST.NO_TEST")
    validate_unlabelled_settings(cfg)
    cfg = resolve_seed(cfg)
    if comparison:
        comparison.validate_candidates(cfg)
    starts = find_initial_checkpoints(cfg)
    backbone = resolve_run_backbone(cfg, starts)
    transform = create_eval_transform(backbone, cfg.INPUT.INTERPOLATION)
    resized = ResizedImageCache(transform)
    extract_features = partial(extract_similarity_features, cfg, backbone, resized)
    if classnames is None:
        data = load_data(cfg, True, [start.path for start in starts], resized, extract_features)
    else:
        data = load_unlabelled_data(cfg, classnames, resized)
    data = add_unlabelled_images(cfg, data, extract_features)
    _log_counts(data)
    train_count = len(data.splits.train)
    sizes = {  # These give about 8 steps per epoch, and about 1,000 samples in total.
        "DATALOADER.TRAIN_X.BATCH_SIZE": min(
            cfg.DATALOADER.TRAIN_X.BATCH_SIZE, max(2, train_count // 8)
        ),
        "OPTIM.MAX_EPOCH": min(20, max(5, round(1000 / max(1, train_count)))),
    }
    changes: FlatConfig = {
        key: value for key, value in sizes.items() if key not in explicit_settings
    }
    cfg = override_config(cfg, changes | {"TEST.NO_TEST": not data.splits.test})
    return prepare_run(comparison.select_best(cfg, data) if comparison else cfg, data=data)


def _log_counts(data: RunData) -> None:
    splits = data.splits
    distinct_count = len(set(splits.train))
    logger.info(f"{distinct_count:,} training and {len(splits.test):,} test images")
    if distinct_count < len(splits.train):
        logger.info(
            "The images of rare classes are repeated, so that all classes weigh about the same"
        )


def _compute_zero_shot_map(run: Run, engine: BuiltinEngine) -> float:
    """Return the mean average precision of the scores that the head corrects."""
    method, split = run.method, run.cfg.TEST.SPLIT
    labels, class_features = run.data.get_images(split).labels, method.class_features()
    (scores,) = engine.map(lambda x: [method.scores(x, class_features)], split, range(len(labels)))
    has_tag = encode_tag_sets(run.data.splits.tag_sets, method.classes.names)[labels]
    return fmean(compute_average_precisions(scores, has_tag).values())


def _compute_zero_shot_accuracy(run: Run, engine: BuiltinEngine, anchor: str) -> float:
    clip, classes = run.method.clip, run.method.classes
    split = run.cfg.TEST.SPLIT
    frozen = create_method(METHODS["ZeroshotCLIP"], clip, classes, as_node({"TEXT": anchor}))
    predictions = predict(frozen, engine.create_loader(split), get_default_micro_batch_size(clip))
    return compute_metrics(predictions, run.data.get_images(split).labels, classes.names)[
        "accuracy"
    ]
