"""Measures how far tuning moved the image features: ManiPT's Algorithm 2 and appendix B.4."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manipt.config.load import override_config, read_yaml
from manipt.inference.scoring import Scorer
from manipt.method import unit
from manipt.method.test_time import require_inductive
from manipt.models import Images
from manipt.runs.commit import STAGING_DIRECTORY
from manipt.runs.directory import RunDirectory
from manipt.runs.inheritance import configure_test
from manipt.runs.prompts import PROMPTS_FILE
from manipt.runs.run import Run, prepare_run
from manipt.runs.settings import get_method_and_settings
from manipt.training.engine import BuiltinEngine
from manipt.utils.errors import ManiptError
from manipt.utils.files import read_json
from manipt.utils.ownership import write_owned_file

from . import figures

Summary = dict[str, Any]  # The content of drift.json.


class Features(NamedTuple):
    """Unit vectors of shape [images, dim], and labels of shape [images]."""

    frozen: Tensor
    prompted: Tensor  # The prompted tower's output.
    tuned: Tensor  # The feature that the method classifies. For ManiPT, the fused feature.
    predicted: Tensor
    labels: Tensor


class Measurement(NamedTuple):
    """One run's drift, with the features and paths of the images that it was measured on."""

    summary: Summary
    features: Features
    paths: list[str]
    classnames: list[str]


def validate_rank(rank: int, image_count: int, dim: int) -> None:
    """Check that a PCA subspace of `rank` leaves out a direction of the centred features.

    Raises:
        ManiptError: If `rank` is not positive, or too high for `image_count` and `dim`.
    """
    max_rank = min(image_count - 1, dim) - 1
    if not 0 < rank <= max_rank:
        raise ManiptError(
            f"{image_count} images with {dim} dimensions support ranks up to {max_rank}, not "
            f"{rank}; choose others with --ranks"
        )


def project_onto_principal_axes(frozen: Tensor, tuned: Tensor) -> tuple[Tensor, Tensor]:
    """Return both sets of features, centred on `frozen` and rotated onto its principal axes."""
    centre = frozen.double().mean(0)  # Eq. 15
    z, h = frozen - centre, tuned - centre  # Eq. 16
    directions = torch.linalg.eigh(z.T @ z).eigenvectors.flip(1)  # V of Eq. 17
    return z @ directions, h @ directions


def compute_drift(frozen: Tensor, tuned: Tensor, rank: int) -> float:
    """Return the increase in the fraction of energy outside the top `rank` axes of `frozen`."""
    validate_rank(rank, *frozen.shape)
    before, after = (
        features[:, rank:].square().sum() / (features.square().sum() + 1e-12)  # Eq. 19
        for features in project_onto_principal_axes(frozen, tuned)
    )
    return (after - before).item()  # Eq. 20


def _compute_cosine_statistics(frozen: Tensor, tuned: Tensor) -> dict[str, float]:
    cosines = (frozen * tuned).sum(1)
    return {
        "mean": cosines.mean().item(),
        "5th_percentile": cosines.quantile(0.05).item(),
        "minimum": cosines.min().item(),
    }


def _extract_features(run: Run, indices: list[int]) -> Features:
    method, scorer = run.method, Scorer(run.method)

    def encode_batch(images: Images) -> list[Tensor]:
        images.reuse_passes()
        predicted = scorer(images).argmax(1)  # First, so that a head's frozen pass is reused.
        tuned, prompted = method.image_features(images), method.prompted_features(images)
        vectors = images.frozen, tuned if prompted is None else prompted, tuned
        return [*map(unit, vectors), predicted]

    frozen, prompted, tuned, predicted = BuiltinEngine(run).map(encode_batch, "test", indices)
    return Features(frozen, prompted, tuned, predicted, run.data.get_images("test").labels[indices])


def measure_drift(
    directory: RunDirectory, ranks: Sequence[int], limit: int | None, data_root: str | None
) -> Measurement:
    """Measure a run on its test images. For a run on base classes, those of the new classes.

    Args:
        directory: The training run.
        ranks: The PCA ranks.
        limit: The number of evenly spaced images to use. By default, all.
        data_root: The data root, if it is not the one that the run recorded.

    Raises:
        ManiptError: If the run or its images cannot be loaded, or a rank is too high.
    """
    overrides = {"MODEL.INIT_WEIGHTS": str(directory.path)}
    if data_root:
        overrides["DATASET.ROOT"] = data_root
    cfg = configure_test(overrides, directory.path, directory.config)
    method_class, settings = get_method_and_settings(cfg)
    require_inductive(method_class, "be measured for drift")
    if cfg.DATASET.SUBSAMPLE_CLASSES == "base" and not method_class.tied_to_classes(settings):
        cfg = override_config(cfg, {"DATASET.SUBSAMPLE_CLASSES": "new"})
    run = prepare_run(cfg, training=False)
    items = run.data.get_images("test").items
    count = min(limit or len(items), len(items))
    for rank in ranks:
        validate_rank(rank, count, run.method.clip.dim)
    indices = [index * len(items) // count for index in range(count)]
    features = _extract_features(run, indices)
    summary = {
        "classes": cfg.DATASET.SUBSAMPLE_CLASSES,
        "images": count,
        "of": len(items),
        "drift": {str(r): compute_drift(features.frozen, features.tuned, r) for r in ranks},
        "cosine": {
            "prompted": _compute_cosine_statistics(features.frozen, features.prompted),
            "tuned": _compute_cosine_statistics(features.frozen, features.tuned),
        },
        "prompts": directory.get_prompts_digest(),
        **run.method.statistics(),
    }
    paths = [items[index].path for index in indices]
    return Measurement(summary, features, paths, run.method.classes.names)


def describe_sample(summary: Summary) -> str:
    """Return the phrase that states which images `summary` was measured on."""
    count, total = summary["images"], summary["of"]
    images = f"all {total:,}" if count == total else f"a sample of {count:,} of the {total:,}"
    return f"{images} test images of {summary['classes']} classes"


def read_drift(directory: RunDirectory) -> Summary | None:
    """Return the content of the run's `drift.json`, or None if it has none.

    Raises:
        ManiptError: If the file is damaged, or was measured with other prompts than the run's.
    """
    if not directory.drift.exists():
        return None
    summary = read_json(directory.drift)
    match summary:
        case {
            "classes": str(),
            "images": int(),
            "of": int(),
            "drift": dict(by_rank),
            "cosine": {"tuned": {"mean": float()}},
        } if all(isinstance(value, int | float) for value in by_rank.values()):
            if "prompts" in summary and summary["prompts"] != directory.get_prompts_digest():
                raise ManiptError(f"{directory.drift} is of other prompts; rerun `manipt drift`")
            return summary
    raise ManiptError(f"{directory.drift} does not hold the output of `manipt drift`")


def save_drift(directory: RunDirectory, measurement: Measurement, extension: str) -> Path:
    """Write `drift.json` and a figure with `extension` into the run, and return the figure."""
    write_owned_file(directory.drift, json.dumps(measurement.summary, indent=2) + "\n")
    settings, features = directory.read_settings(), measurement.features
    title = f"{settings['TRAINER.NAME']} on {settings['DATASET.NAME']}"
    path = figures.find_figure_path(directory.path, "drift", extension)
    coordinates = project_onto_principal_axes(features.frozen, features.tuned)
    figures.plot_features(*coordinates, f"{title}: {describe_sample(measurement.summary)}", path)
    return path


def find_base_class_runs(root: Path) -> list[RunDirectory]:
    """Return the finished runs under `root` that trained on base classes and have their prompts."""
    paths = sorted(
        path.parent for path in root.rglob(PROMPTS_FILE) if STAGING_DIRECTORY not in path.parts
    )
    return [
        run
        for run in map(RunDirectory, paths)
        if run.is_run() and run.results.exists() and run.train_images.exists()
        if read_yaml(run.config).get("DATASET.SUBSAMPLE_CLASSES") == "base"
    ]
