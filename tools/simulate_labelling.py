"""Compares the photos that `manipt label` selects with random ones, using a data set's true labels.

    python tools/simulate_labelling.py DIRECTORY [DIRECTORY ...]

Each directory has `pool/CLASS/` with the photos to label, and `test/CLASS/` with those to score.
"""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor

from manipt.method import Classes, anchors, unit
from manipt.method.head import UNLABELLED_PREFIX, Head
from manipt.method.unlabelled_head import fit_unlabelled_head
from manipt.models import find_backbone
from manipt.models.backbone import DEFAULT_BACKBONE
from manipt.runs.build import load_clip
from manipt.workflows.label.estimate import review_labels
from manipt.workflows.label.model import FeatureSet, LiveModel
from manipt.workflows.label.photos import PhotoCollection, list_photos
from manipt.workflows.label.selection import compose_page, rank_photos

LABEL_COUNT = 80
BASELINE_LABEL_COUNT = 200


def select_labels(photos: FeatureSet, text: Tensor, truth: list[int]) -> dict[int, int]:
    """Label LABEL_COUNT of the first rows, whose classes are `truth`, page by page."""
    labels: dict[int, int] = {}
    while len(labels) < LABEL_COUNT:
        rows = [row for row in range(len(truth)) if row not in labels]
        page = compose_page(rows, rank_photos(LiveModel(photos, text, labels), rows))
        labels |= {row: truth[row] for row in page[: LABEL_COUNT - len(labels)]}
    return labels


def add_unlabelled_photos(
    photos: FeatureSet, logits: Tensor, labels: dict[int, int], pool_size: int
) -> Tensor:
    """Return `logits` as saving corrects them, with the rest of the first `pool_size` rows."""
    rows = [*labels, *(row for row in range(pool_size) if row not in labels)]
    tensors = fit_unlabelled_head(
        photos.features[rows], photos.block_sizes, logits[rows], torch.tensor(list(labels.values()))
    )
    tensors = {name.removeprefix(UNLABELLED_PREFIX): tensor for name, tensor in tensors.items()}
    names = list(map(str, range(logits.shape[1])))
    return Head(tensors, names, names, logits.device)(photos.features.float(), logits)


def simulate_session(
    photos: FeatureSet, text: Tensor, truth: Tensor, is_test: Tensor, seed: int
) -> dict[str, float]:
    """Return the metrics of one session in percent.

    Args:
        photos: The features of the pool and of the test photos.
        text: The unit text feature of each class.
        truth: The class index of each photo.
        is_test: A Boolean per photo.
        seed: Determines the order of the pool.
    """
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))
    order = order[is_test[order].argsort(stable=True)]
    photos = photos._replace(features=photos.features[order], groups=photos.groups[order])
    pool_truth, test_truth = truth[order].tensor_split([int((~is_test).sum())])

    def compute_accuracy(logits: Tensor) -> float:
        return 100 * (logits[len(pool_truth) :].argmax(1) == test_truth).double().mean().item()

    labels = select_labels(photos, text, pool_truth.tolist())
    samples = {
        f"{count} random": dict(enumerate(pool_truth[:count].tolist()))
        for count in (LABEL_COUNT, BASELINE_LABEL_COUNT)
    } | {f"{LABEL_COUNT} selected": labels}
    metrics = {}
    for name, sample in samples.items():
        model = LiveModel(photos, text, sample)
        logits = model.compute_logits(photos.features.float())
        metrics[name] = accuracy = compute_accuracy(logits)
        logits = add_unlabelled_photos(photos, logits, sample, len(pool_truth))
        metrics[f"{name} + unlabelled"] = compute_accuracy(logits)
    estimate = review_labels(model, labels).estimate
    assert estimate is not None
    predicted = model.predict_proba(list(labels)).argmax(1)
    return metrics | {
        "estimate": estimate.accuracy,
        "interval coverage": 100 * (estimate.lower_bound <= accuracy <= estimate.upper_bound),
        "lower bound holds": 100 * (estimate.lower_bound <= accuracy),
        "all labels": 100 * (predicted == pool_truth[list(labels)]).double().mean().item(),
    }


def average_sessions(
    photos: FeatureSet, text: Tensor, truth: Tensor, is_test: Tensor, seed_count: int
) -> dict[str, float]:
    """Return the mean result of `simulate_session` over `seed_count` seeds."""
    results = [simulate_session(photos, text, truth, is_test, seed) for seed in range(seed_count)]
    return {key: sum(result[key] for result in results) / seed_count for key in results[0]}


def main() -> None:
    """Print a row of metrics for each data set on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    clip = load_clip(find_backbone(args.backbone).without_cropping(), "fp32")
    rows = []
    for directory in args.directories:
        collection = PhotoCollection(directory, list_photos(directory), clip)
        for _ in collection.encode(list(range(len(collection.paths)))):
            if collection.errors:
                parser.error(", ".join(collection.errors.values()))
        splits, labels = zip(*(path.split("/")[:2] for path in collection.paths), strict=True)
        names = sorted(set(labels))
        metrics = average_sessions(
            collection.feature_set,
            unit(anchors(clip, Classes(names), "template")).cpu(),
            torch.tensor([names.index(label) for label in labels]),
            torch.tensor([split == "test" for split in splits]),
            args.seeds,
        )
        rows.append({"data set": directory.name} | metrics)
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
