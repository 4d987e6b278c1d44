"""Executes a prepared run: its training, its test and the files of its output directory."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from manipt.inference.metrics import format_results, score_groups
from manipt.inference.tables import PREDICTION_HEADER, format_predictions, format_suspects
from manipt.inference.tag_metrics import encode_tag_sets
from manipt.method import LabelledFeatures, Probe
from manipt.method.head_fitting import add_head
from manipt.method.test_time import uses_test_images
from manipt.method.unlabelled_head import add_unlabelled_head
from manipt.models.hub import get_revision
from manipt.models.precision import get_precision_name
from manipt.runs.coop_checkpoints import CoOpCheckpoint
from manipt.runs.directory import RunDirectory, open_run_directory
from manipt.runs.prompts import MethodCheckpoint, save_prompts, save_prototypes
from manipt.runs.run import Run
from manipt.utils import distributed
from manipt.utils.console import get_logger, log_to_file
from manipt.utils.files import digest_json, format_csv, write_atomically, write_json
from manipt.utils.ownership import write_owned_file
from manipt.utils.seeds import use_seed

from .callbacks import Callback, keep_best_epoch, record_test_accuracies, save_snapshot
from .efficiency import measure_inference, track_peak_memory
from .engine import Engine, TrainingSplit
from .evaluation import compute_accuracy, create_monitor, evaluate, evaluate_tags, save_features
from .loop import train_epochs
from .metrics_log import write_metrics
from .tracking import open_tracking

logger = get_logger(__name__)


def execute(
    run: Run, engine: Engine, callbacks: Sequence[Callback] = (), on_step: Callback | None = None
) -> dict[str, Any] | None:
    """Execute the unfinished stages of `run`: training, testing and writing its files.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        callbacks: Called after each epoch of training, after the built-in callbacks.
        on_step: Called after each optimiser step, to report progress or to cancel by raising.

    Returns:
        The content of results.json, or None under TEST.NO_TEST.
    """
    fingerprints = run.compute_fingerprints() | engine.fingerprints
    with (
        open_run_directory(run.cfg, fingerprints) as directory,
        open_tracking(run, directory) as tracking,
    ):
        callbacks = [*callbacks, tracking]
        results = _execute_stages(run, engine, directory, fingerprints, callbacks, on_step)
        tracking.finish(results)
    return results


def _execute_stages(
    run: Run,
    engine: Engine,
    directory: RunDirectory,
    fingerprints: dict[str, str],
    callbacks: Sequence[Callback],
    on_step: Callback | None,
) -> dict[str, Any] | None:
    cfg, method = run.cfg, run.method
    timing: dict[str, float] = {}
    efficiency: dict[str, Any] = {}
    if results := directory.read_final_results():
        logger.info(f"{directory.path} is already finished")
        _log_lines(format_results(results))
        if run.training and directory.prompts.exists():  # Callers go on to use the method.
            MethodCheckpoint.read(directory.prompts).load_into(method)
        is_complete = not directory.list_unsaved_splits(cfg) and (
            "val_accuracy" in results or not run.reports_validation
        )
        with nullcontext() if is_complete else _use_scoring_head(run, engine):
            added_results = _add_optional_outputs(run, engine, directory, results)
        if added_results:
            write_json(directory.results, results | added_results)
        return results | added_results
    with nullcontext() if engine.writes_to(directory.log) else log_to_file(directory.log):
        _log_summary(run)
        if run.training:
            # A run that resumes after its training has no training memory to report.
            memory = {} if directory.prompts.exists() else efficiency
            with (
                _record_duration(timing, "train"),
                track_peak_memory(method.clip.device, memory),
            ):
                _train(run, engine, directory, callbacks, on_step)
            if cfg.TEST.NO_TEST:
                _save_requested_features(run, engine, directory)
                return None
        elif run.initial_checkpoints and isinstance(
            imported := run.initial_checkpoints[-1], CoOpCheckpoint
        ):
            # Prediction then needs only this directory.
            save_prompts(
                directory.prompts, method, cfg, imported.epoch, imported.get_training_stage()
            )
        logger.info(f"Evaluate on the *{cfg.TEST.SPLIT}* set")
        with _use_scoring_head(run, engine):
            with _record_duration(timing, "test"):
                if run.data.splits.tag_sets:
                    predictions, scores, label_names = evaluate_tags(run, engine)
                else:
                    predictions, scores = evaluate(run, engine, directory)
                    label_names = method.classes.names
            scores |= _add_optional_outputs(run, engine, directory, scores)
        images = run.data.get_images(cfg.TEST.SPLIT)
        if groups := run.data.get_groups(images.items):
            scores |= score_groups(scores, groups)
        scores["extra_inputs"] = list(map(str, run.extra_inputs))
        _log_lines(format_results(scores, cfg.TEST.PER_CLASS_RESULT))
    write_owned_file(
        directory.predictions,
        format_predictions(images.items, predictions, label_names),
    )
    # These are for ManiPT's Table 16, whose latency is that of `Method.forward`.
    is_base_run = run.training and cfg.DATASET.SUBSAMPLE_CLASSES == "base"
    if is_base_run and not uses_test_images(type(method)):
        scores["efficiency"] = efficiency | measure_inference(method)
    results = {
        **scores,
        **method.statistics(),
        "engine": engine.name,
        "official_split": run.data.splits.official,
        "trainer": cfg.TRAINER.NAME,
        "dataset": cfg.DATASET.NAME,
        "backbone_revision": get_revision(method.clip.backbone.fetch()),
        "seed": cfg.SEED,
        "processes": distributed.get_world_size(),
        "device": method.clip.device.type,
        "precision": method.clip.image_precision,
        "timing": timing,
        "versions": {name: version(name) for name in ("manipt", "torch", "open_clip_torch")},
        "data_fingerprint": digest_json({k: v for k, v in fingerprints.items() if "images" in k}),
    }
    write_json(directory.results, results)
    return results


def _add_optional_outputs(
    run: Run, engine: Engine, directory: RunDirectory, results: dict[str, Any]
) -> dict[str, float]:
    """Write the optional outputs that are missing, and return those that belong in the results.

    None of them changes a result, so a finished run can be asked for them too.
    """
    logits = _save_requested_features(run, engine, directory)
    if not run.reports_validation or "val_accuracy" in results:
        return {}
    if run.cfg.TEST.SPLIT == "val":
        return {"val_accuracy": results["accuracy"]}
    # Prediction is a collective operation, and only rank 0 has these logits.
    val_logits = logits.get("val") if distributed.get_world_size() == 1 else None
    return {"val_accuracy": compute_accuracy(run, engine, "val", val_logits)}


def _save_requested_features(
    run: Run, engine: Engine, directory: RunDirectory
) -> dict[str, Tensor]:
    """Save the missing features of TEST.SAVE_FEATURES, and return those splits' logits."""
    splits = [] if distributed.get_rank() else directory.list_unsaved_splits(run.cfg)
    return {split: save_features(run, engine, directory, split) for split in splits}


@contextmanager
def _record_duration(timing: dict[str, float], stage: str) -> Iterator[None]:
    start_time = time.monotonic()
    yield
    timing[f"{stage}_seconds"] = round(time.monotonic() - start_time, 2)


def _log_lines(text: str) -> None:
    """Log each line by itself, since a terminal shows a newline in a message as an escape."""
    for line in text.split("\n"):
        logger.info(line)


def _log_summary(run: Run) -> None:
    cfg, method, clip = run.cfg, run.method, run.method.clip
    if cfg.VERBOSE:
        splits = dict.fromkeys(run.split_names)
        counts = ", ".join(
            f"{len(set(run.data.get_images(split).items)):,} {split}" for split in splits
        )
        parameter_count = sum(parameter.numel() for parameter in method.parameters())
        parameter_note = f"{parameter_count:,} learned parameters; " if parameter_count else ""
        logger.info(
            f"{cfg.TRAINER.NAME} on {cfg.DATASET.NAME}: {len(method.classes)} classes; {counts} "
            f"images; {clip.backbone.name} on {clip.device} in {get_precision_name(clip.dtype)}; "
            f"{parameter_note}seed {cfg.SEED}"
        )
    if run.data.splits.official is False:
        logger.info("The split file is not CoOp's: results do not compare with published ones")


def _train(
    run: Run,
    engine: Engine,
    directory: RunDirectory,
    callbacks: Sequence[Callback],
    on_step: Callback | None,
) -> None:
    method = run.method
    if directory.prompts.exists():  # Only the test was interrupted.
        MethodCheckpoint.read(directory.prompts).load_into(method)
    else:
        epoch = 0
        precisions = {get_precision_name(method.clip.dtype)}
        method.head = None
        for stale_file in directory.list_feature_files():  # Computed with deleted prompts.
            stale_file.unlink()
        if method.learns:
            sample = dict.fromkeys(run.data.refit or run.data.splits.train)
            write_atomically(directory.train_images, "".join(f"{item.path}\n" for item in sample))
        run.data.save(directory.path, method.learns, run.selects_on_validation)
        if method.learns and run.data.splits.train:
            with use_seed(run.cfg.SEED):
                method.before_steps(TrainingSplit(run, engine))
        if method.learns and method.takes_steps:
            callbacks = [*_create_callbacks(run, engine), *callbacks]
            learner = train_epochs(run, engine, directory, callbacks, on_step)
            epoch, precisions = learner.finish(), learner.precisions
        else:
            write_metrics(directory.metrics, [])
        if isinstance(method, Probe):
            _fit_probe(method, run, engine)
        if run.cfg.MODEL.KERNEL_HEAD:
            suspects = _fit_head(run, engine, "refit" if run.data.refit else "train")
            write_owned_file(directory.suspects, suspects)
        method.clip.weights_guard.check(values=True)
        save_prototypes(directory.path, method)
        save_prompts(directory.prompts, method, run.cfg, epoch, None, precisions, run.ancestors)
    directory.checkpoint.unlink(missing_ok=True)
    # CoOp's parser looks for the first line, and PromptSRC's for the second.
    _log_lines("Finish training\nFinished training")


def _create_callbacks(run: Run, engine: Engine) -> list[Callback]:
    """Return the callbacks that the run's settings ask for."""
    callbacks: list[Callback] = []
    if run.cfg.TEST.FINAL_MODEL == "best_val":
        callbacks.append(partial(keep_best_epoch, engine))
    if run.cfg.TRAIN.EVAL_FREQ:
        callbacks.append(partial(record_test_accuracies, create_monitor(run, _fit_head)))
    if run.cfg.TRAIN.CHECKPOINT_FREQ:
        callbacks.append(save_snapshot)
    return callbacks


def _fit_probe(probe: Probe, run: Run, engine: Engine) -> None:
    def extract_features(split: str) -> LabelledFeatures:
        labels = run.data.get_images(split).labels
        (features,) = engine.map(lambda x: [probe.fit_features(x)], split, range(len(labels)))
        return LabelledFeatures(features, labels)

    probe.eval()
    train = extract_features("train")
    probe.fit(
        train,
        extract_features("val")
        if run.searches_hyperparameters
        else LabelledFeatures(*(t[:0] for t in train)),
    )


def _fit_head(run: Run, engine: Engine, split: str = "train") -> str:
    """Solve the head on `split` and the unlabelled images. Return the table of suspect labels."""
    run.method.head = None
    suspects, indices = format_csv([PREDICTION_HEADER]), list[int]()
    labels = torch.empty(0, dtype=torch.long)
    if run.data.splits.train:
        images = run.data.get_images(split)
        indices = list({item: index for index, item in enumerate(images.items)}.values())
        suspects, labels = _fit_labelled_head(run, engine, split, indices), images.labels[indices]
    if run.data.unlabelled:
        add_unlabelled_head(
            run.method,
            lambda function: engine.map(function, split, indices),
            labels,
            lambda function: engine.map(function, "unlabelled", range(len(run.data.unlabelled))),
        )
    return suspects


def _fit_labelled_head(run: Run, engine: Engine, split: str, indices: list[int]) -> str:
    images = run.data.get_images(split)
    items = [images.items[index] for index in indices]
    groups = run.data.get_groups(items)
    names, labels = run.method.classes.names, images.labels[indices]
    tag_sets = run.data.splits.tag_sets
    held_out = add_head(
        run.method,
        lambda function: engine.map(function, split, indices),
        encode_tag_sets(tag_sets, names)[labels] if tag_sets else labels,
        None if groups is None else torch.tensor(groups),
    )
    if tag_sets:  # Suspects are defined only for classes.
        return format_csv([PREDICTION_HEADER])
    return format_suspects(items, held_out, names)


@contextmanager
def _use_scoring_head(run: Run, engine: Engine) -> Iterator[None]:
    """Replace a refitted head by one that has seen only the training split.

    Only the refitted head is ever saved, so an interrupted run cannot mistake one for the other.
    """
    saved_head = run.method.head
    if run.data.refit:
        _fit_head(run, engine)
    try:
        yield
    finally:
        run.method.head = saved_head
