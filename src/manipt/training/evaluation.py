"""Scores a run's images, and saves their logits and features on request."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from manipt.data.sampling import count_base_classes
from manipt.inference.metrics import Predictions, compute_generalised_scores, compute_metrics
from manipt.inference.scoring import Scorer
from manipt.inference.tag_metrics import score_tags
from manipt.method import Adaptive, Transductive, unit
from manipt.method.head import extract_head_features, get_block_sizes
from manipt.method.self_training import transduce_logits
from manipt.models import Images
from manipt.runs.directory import RunDirectory
from manipt.runs.run import Run
from manipt.utils.files import write_atomically

from .engine import BuiltinEngine, Engine
from .test_time import (
    compute_adapted_logits,
    compute_transductive_logits,
    validate_batch_independence,
)


def evaluate(
    run: Run, engine: Engine, directory: RunDirectory
) -> tuple[Predictions, dict[str, Any]]:
    """Score the split TEST.SPLIT in one pass over its images, and save any requested features.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        directory: Its output directory.

    Returns:
        The predictions and their metrics.
    """
    split = run.cfg.TEST.SPLIT
    logits = None
    labels = run.data.get_images(split).labels
    # The test suite checks the built-in methods, whose runs are thus spared two passes.
    if not type(run.method).__module__.startswith("manipt."):
        validate_batch_independence(run, engine, split)
    if split in run.cfg.TEST.SAVE_FEATURES:
        logits = save_features(run, engine, directory, split)
    elif run.cfg.TEST.GENERALISED:
        logits = compute_logits(run, engine, split)
    predictions, scores = _score_split(run, engine, split, logits)
    if logits is not None and run.cfg.TEST.GENERALISED:
        scores["generalised"] = compute_generalised_scores(
            logits, labels, count_base_classes(len(run.method.classes))
        )
    return predictions, scores


def evaluate_tags(run: Run, engine: Engine) -> tuple[Predictions, dict[str, Any], list[str]]:
    """Score the split TEST.SPLIT of a `run` with tags, and return the result of `score_tags`."""
    split, method = run.cfg.TEST.SPLIT, run.method
    assert method.head is not None
    return score_tags(
        compute_logits(run, engine, split),
        method.head.tag_thresholds.cpu(),
        method.classes.names,
        run.data.get_images(split).labels,
        run.data.splits.tag_sets,
    )


def compute_logits(run: Run, engine: Engine, split: str, is_collective: bool = True) -> Tensor:
    """Return the final logits of all images of a split, [images, classes], on the CPU.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        split: The name of the split.
        is_collective: Whether all processes make this call.
    """
    if not run.cfg.TEST.TRANSDUCTIVE:
        return _compute_method_logits(run, engine, split, is_collective)
    # This pass comes first, since it caches the frozen features that most methods read.
    indices = range(len(run.data.get_images(split)))
    (features,) = engine.map(lambda images: [extract_head_features(images).half()], split, indices)
    logits = _compute_method_logits(run, engine, split, is_collective)
    return transduce_logits(features, get_block_sizes(run.method.clip), logits)


def _compute_method_logits(run: Run, engine: Engine, split: str, is_collective: bool) -> Tensor:
    method = run.method
    if isinstance(method, Adaptive):
        return compute_adapted_logits(method, run, split, is_collective)
    if isinstance(method, Transductive):
        return compute_transductive_logits(method, run, engine, split)
    scorer, indices = _create_scorer(run), range(len(run.data.get_images(split)))
    return engine.map(lambda images: [scorer(images)], split, indices)[0]


def compute_accuracy(run: Run, engine: Engine, split: str, logits: Tensor | None = None) -> float:
    """Return the accuracy on a split, in percent.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        split: The name of the split.
        logits: The split's logits if they are known, which saves a pass over its images.
    """
    _, scores = _score_split(run, engine, split, logits)
    return scores["accuracy"]


def _score_split(
    run: Run, engine: Engine, split: str, logits: Tensor | None
) -> tuple[Predictions, dict[str, Any]]:
    """Return the predictions and metrics of `split`, from `logits` unless they are None."""
    if logits is None and run.learns_from_test_images:
        logits = compute_logits(run, engine, split)
    predictions = engine.predict(split) if logits is None else Predictions.from_logits(logits)
    return predictions, compute_metrics(
        predictions, run.data.get_images(split).labels, run.method.classes.names
    )


def create_monitor(
    run: Run, fit_head: Callable[[Run, Engine], object]
) -> Callable[[], dict[str, float]]:
    """Return a function that tests the run's current tensors in copies of its method.

    Args:
        run: The run in training, which the tests do not affect.
        fit_head: Adds the kernel head to a copy, if the run ends with one.
    """
    engines = {name: BuiltinEngine(test_run) for name, test_run in run.monitoring_runs.items()}

    def measure_accuracies() -> dict[str, float]:
        accuracies = {}
        for name, test_run in run.monitoring_runs.items():
            test_run.method.resize_data_tensors(run.method.state_dict())
            test_run.method.load_state_dict(run.method.state_dict())
            if run.cfg.MODEL.KERNEL_HEAD and name != "new":  # A head has no new classes.
                fit_head(test_run, engines[name])
            accuracies[f"{name}_accuracy"] = compute_accuracy(
                test_run, engines[name], test_run.cfg.TEST.SPLIT
            )
        return accuracies

    return measure_accuracies


def save_features(run: Run, engine: Engine, directory: RunDirectory, split: str) -> Tensor:
    """Save the features and logits of a split's unaugmented images as an .npz file.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        directory: Its output directory.
        split: The name of the split.

    Returns:
        The logits.
    """
    method = run.method
    scorer = _create_scorer(run)
    images = run.data.get_images(split)

    def compute_outputs(batch: Images) -> list[Tensor]:
        batch.reuse_passes()
        logits = [] if run.learns_from_test_images else [scorer(batch)]
        return [unit(method.image_features(batch)), unit(batch.frozen), *logits]

    tuned, frozen, *scored = engine.map(compute_outputs, split, range(len(images)))
    logits = scored[0] if scored else compute_logits(run, engine, split, is_collective=False)
    tensors = {"logits": logits, "image_features": tuned, "frozen_features": frozen}
    text_features = method.final_class_features(scorer.class_features).detach()
    if text_features.shape == (
        len(method.classes),
        tuned.shape[-1],
    ):  # CoCoOp's depend on the image.
        tensors["text_features"] = unit(text_features).cpu()
    arrays: dict[str, Any] = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    buffer = io.BytesIO()
    np.savez(
        buffer,
        labels=images.labels.numpy(),
        paths=[item.path for item in images.items],
        classnames=method.classes.names,
        **arrays,
    )
    write_atomically(directory.get_features_path(split), buffer.getvalue())
    return logits


def _create_scorer(run: Run) -> Scorer:
    base_class_count = count_base_classes(len(run.method.classes))
    return Scorer(
        run.method,
        [slice(base_class_count), slice(base_class_count, None)]
        if run.cfg.TEST.GENERALISED
        else [],
    )
