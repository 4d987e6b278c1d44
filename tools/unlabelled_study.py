"""Measures what the kernel head gains from unlabelled images, on images that it never sees.

Each directory holds class directories, under a training and a test split or by themselves. The
labels of the unlabelled images only select them. docs/unlabelled-images.md explains the table.
"""

import argparse
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))

import manipt
from manipt.data import Item
from manipt.data.custom.sources import list_class_names, read_source
from manipt.data.decoding import PillowDecoder
from manipt.data.image_set import ImageSet
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.inference.scoring import map_images
from manipt.method import unit
from manipt.method.head import Head, extract_head_features, fit_head, get_block_sizes
from manipt.method.unlabelled_head import create_identity_head, fit_unlabelled_head
from manipt.models.backbone import DEFAULT_BACKBONE
from manipt.models.precision import CPU
from manipt.utils.console import command_context
from tools.benchmarks.bench import print_row

SHOTS = (0, 1, 4)
SCENARIOS = ("balanced", "long-tailed", "absent", "foreign", "codes")
UNLABELLED_PER_CLASS = 50
IMBALANCE_RATIO = 20  # between the largest and the smallest class of "long-tailed"


class EncodedImages(NamedTuple):
    """All images of one data set."""

    features: Tensor
    block_sizes: Mapping[str, int]
    cosines: Tensor  # to the class names
    code_cosines: Tensor  # to meaningless names, such as "A17"
    scale: float
    labels: Tensor
    is_test: Tensor


def encode_directory(directory: Path, backbone: str) -> EncodedImages:
    """Encode `directory` with `backbone`. Without a test split, every fourth image is tested."""
    listing = read_source(directory)
    examples = [example for example in listing.examples if example.name]
    names = list_class_names(examples)
    model = manipt.zero_shot(names, backbone)
    clip = model.method.clip
    items = [Item(example.path, names.index(str(example.name))) for example in examples]
    images = ImageSet(listing.root, items, "", photos=True)
    (features,) = map_images(
        lambda batch: [extract_head_features(batch)],
        BatchLoader(clip, PillowDecoder(images, model.transform), pixels=False, inner=True),
        range(len(items)),
        get_default_micro_batch_size(clip),
    )
    codes = [f"A{17 + index}" for index in range(len(names))]
    cosines, code_cosines = (
        features[:, : clip.dim] @ unit(classifier.scorer.class_features).float().cpu().T
        for classifier in (model, manipt.zero_shot(codes, backbone))
    )
    is_test = torch.tensor([example.split == "test" for example in examples])
    if not is_test.any():
        is_test[::4] = True
    return EncodedImages(
        features, get_block_sizes(clip), cosines, code_cosines, clip.scale, images.labels, is_test
    )


def measure_accuracies(
    data: EncodedImages, scenario: str, shots: int, seed: int
) -> tuple[float, float]:
    """Return the test accuracy in percent without and with unlabelled images.

    Args:
        data: The data set.
        scenario: One of SCENARIOS. "absent" gives a third of the classes no unlabelled image.
            "foreign" removes a fifth of the classes from all but the unlabelled images.
        shots: The number of labelled images per class.
        seed: Determines the samples and the order of the classes.
    """
    generator = random.Random(seed)
    total_count = data.cosines.shape[1]
    classes = generator.sample(range(total_count), total_count)
    class_count = total_count - round(total_count / 5) if scenario == "foreign" else total_count
    labelled_rows, unlabelled_rows = [], []
    for rank, label in enumerate(classes):
        rows = ((data.labels == label) & ~data.is_test).nonzero()[:, 0].tolist()
        generator.shuffle(rows)
        labelled_rows += rows[:shots] if rank < class_count else []
        rows = rows[max(SHOTS) :][:UNLABELLED_PER_CLASS]
        if scenario == "long-tailed":
            rows = rows[: round(len(rows) * IMBALANCE_RATIO ** (-rank / (total_count - 1)))]
        if scenario != "absent" or rank < round(2 * total_count / 3):
            unlabelled_rows += rows
    labels = torch.tensor(classes).argsort()[data.labels]
    cosines = (data.code_cosines if scenario == "codes" else data.cosines)[:, classes[:class_count]]
    features, scores = data.features, data.scale * cosines
    names = list(map(str, range(class_count)))

    def compute_logits(tensors: dict[str, Tensor], rows: Tensor | list[int]) -> Tensor:
        return Head(tensors, names, names, CPU)(features[rows], scores[rows])

    rows = labelled_rows
    tensors = create_identity_head(data.block_sizes, class_count)
    if shots:
        tensors, _ = fit_head(
            features[rows], data.block_sizes, scores[rows], cosines[rows], labels[rows]
        )
    rows = labelled_rows + unlabelled_rows
    extended = tensors | fit_unlabelled_head(
        features[rows], data.block_sizes, compute_logits(tensors, rows), labels[labelled_rows]
    )
    is_scored = data.is_test & (labels < class_count)
    before, after = (
        100 * (compute_logits(head, is_scored).argmax(1) == labels[is_scored]).float().mean().item()
        for head in (tensors, extended)
    )
    return before, after


def print_study(datasets: Mapping[str, EncodedImages], seed_count: int) -> None:
    """Print the gains on each of `datasets`, and their mean, over `seed_count` samples."""
    print_row("Data set", "Without", *SCENARIOS, header=True)
    rows = []
    for name, data in datasets.items():
        cells = []
        for scenario in SCENARIOS:
            # Codes say nothing without labelled images.
            for_shots = SHOTS[1:] if scenario == "codes" else SHOTS
            accuracies = torch.tensor(
                [
                    [measure_accuracies(data, scenario, shots, seed) for seed in range(seed_count)]
                    for shots in for_shots
                ]
            ).mean(1)
            if scenario == "balanced":
                cells.append(accuracies[:, 0].tolist())
            cells.append((accuracies[:, 1] - accuracies[:, 0]).tolist())
        rows.append(cells)
        print_row(name, *map(_format_cell, cells))
    means = [map(fmean, zip(*column, strict=True)) for column in zip(*rows, strict=True)]
    print_row("Mean", *(_format_cell(list(cell)) for cell in means))


def _format_cell(values: list[float]) -> str:
    return " / ".join(f"{value:z.1f}" for value in values)


def main() -> None:
    """Run the study on the directories of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--seeds", type=int, default=5, help="samples per cell (default: 5)")
    args = parser.parse_args()
    with command_context(), torch.no_grad():
        datasets = {path.name: encode_directory(path, args.backbone) for path in args.directories}
        print_study(datasets, args.seeds)


if __name__ == "__main__":
    main()
