"""Compares the kernel head with zero-shot CLIP and logistic regression, at 1 to 16 shots.

docs/results.md explains the tables.
"""

import argparse
import random
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from manipt.models import find_backbone

sys.path.append(str(Path(__file__).resolve().parent.parent))

import manipt
from manipt.data import Item, Splits
from manipt.data.benchmark import find_benchmark
from manipt.data.custom.sources import list_class_names, read_source
from manipt.data.decoding import PillowDecoder
from manipt.data.image_set import ImageSet
from manipt.data.sampling import sample_few_shot
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.inference.metrics import compute_calibration_error
from manipt.inference.scoring import map_images
from manipt.method.head import Head, extract_head_features, fit_head, get_block_sizes
from manipt.models.precision import CPU
from manipt.utils.console import command_context
from tools.benchmarks.bench import print_row

SEEDS = (1, 2, 3)
C_VALUES = (1e4, 1e3, 100, 10, 1, 0.1)  # for features of unit length


def read_splits(name: str, root: Path) -> Splits:
    """Read the benchmark `name` under `root`, or randomly split the directory `name`.

    A directory is split into a third for training, a sixth for validation and half for testing.
    """
    if not Path(name).is_dir():
        return find_benchmark(name).read(root)
    examples = [example for example in read_source(Path(name)).examples if example.name]
    names = list_class_names(examples)
    items = [Item(example.path, names.index(str(example.name))) for example in examples]
    random.Random(0).shuffle(items)
    third, half = len(items) // 3, len(items) // 2
    return Splits(Path(name), names, items[:third], items[third:half], items[half:], is_custom=True)


class Features:
    """Frozen features and zero-shot logits, computed once for all few-shot samples.

    Args:
        backbone: The backbone's name.
        splits: The data set, whose test images are encoded.
        samples: The few-shot samples, whose training and validation images are encoded.
    """

    def __init__(self, backbone: str, splits: Splits, samples: list[Splits]) -> None:
        model = manipt.zero_shot(splits.classnames, backbone)
        clip = model.method.clip
        sampled = (item for sample in samples for item in [*sample.train, *sample.val])
        items = list(dict.fromkeys([*splits.test, *sampled]))
        # The measurements use the backbone's own preprocessing, as benchmarks do.
        transform = replace(model.transform, resize_mode=find_backbone(backbone).resize_mode)
        decoder = PillowDecoder(ImageSet(splits.images, items, "", splits.is_custom), transform)
        self.features, self.scores = map_images(
            lambda images: (
                extract_head_features(images),
                model.method(images, model.scorer.class_features),
            ),
            BatchLoader(clip, decoder, pixels=False, inner=True),
            range(len(items)),
            get_default_micro_batch_size(clip),
        )
        self.rows = {item: row for row, item in enumerate(items)}
        self.scale, self.sizes = clip.scale, get_block_sizes(clip)

    def select(self, items: list[Item]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, zero-shot logits and labels of `items`."""
        rows = [self.rows[item] for item in items]
        return self.features[rows], self.scores[rows], torch.tensor([item.label for item in items])

    def fit_head(self, sample: Splits) -> tuple[Head, Tensor]:
        """Return the head fitted to `sample`, and its logits for all test images."""
        names, count = sample.classnames, len(sample.classnames)
        features, scores, labels = self.select(sample.train)
        scores = scores[:, :count]
        head = Head(
            fit_head(features, self.sizes, scores, scores / self.scale, labels)[0],
            names,
            names,
            CPU,
        )
        features, scores, _ = self.select(sample.test)
        return head, head(features, scores[:, :count])

    def score_regression(self, sample: Splits) -> float:
        """Return logistic regression's test accuracy in percent for `sample`.

        C is selected on CoOp's validation images, which the head does not use.
        """
        train, val, test = (
            (features[:, : self.sizes["final"]].numpy(), labels.numpy())
            for features, _, labels in map(self.select, (sample.train, sample.val, sample.test))
        )
        models = [LogisticRegression(alpha=1 / c, max_iter=1000).fit(*train) for c in C_VALUES]
        return 100 * max(models, key=lambda model: model.score(*val)).score(*test)


def compute_percentage(mask: Tensor) -> float:
    """Return the percentage of true elements in `mask`."""
    return 100 * mask.float().mean().item()


def measure_sample(extracted: Features, sample: Splits) -> list[float]:
    """Return the table's metrics for one few-shot `sample`, in column order."""
    _, scores, labels = extracted.select(sample.test)
    logits = extracted.fit_head(sample)[1]
    is_correct = logits.argmax(1) == labels
    half = len(sample.classnames) // 2
    train = [item for item in sample.train if item.label < half]
    head, known_logits = extracted.fit_head(
        replace(sample, classnames=sample.classnames[:half], train=train)
    )
    is_accepted = known_logits.amax(1) >= (head.threshold or -torch.inf)
    return [
        compute_percentage(scores.argmax(1) == labels),
        extracted.score_regression(sample),
        compute_percentage(is_correct),
        compute_calibration_error(logits.softmax(1).amax(1), is_correct),
        compute_percentage(is_accepted[labels < half]),
        compute_percentage(~is_accepted[labels >= half]),
    ]


def main() -> None:
    """Print one row for each data set and shot count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "datasets",
        nargs="+",
        help="benchmarks' names, or directories with a subdirectory per class",
    )
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--backbone", default="ViT-B/32")
    parser.add_argument("--shots", nargs="+", type=int, default=[1, 2, 4, 16])
    args = parser.parse_args()
    columns = "Zero-shot", "Logistic regression", "Head", "Calibration error"
    print_row("Data set", "Shots", *columns, "Known kept", "Others rejected", header=True)
    for name in args.datasets:
        splits = read_splits(name, args.root)
        samples = {k: [sample_few_shot(splits, k, seed) for seed in SEEDS] for k in args.shots}
        extracted = Features(
            args.backbone,
            splits,
            [sample for shot_samples in samples.values() for sample in shot_samples],
        )
        for shots, shot_samples in samples.items():
            means = map(
                fmean,
                zip(*(measure_sample(extracted, sample) for sample in shot_samples), strict=True),
            )
            cells = [f"{mean:.{3 if column == 3 else 1}f}" for column, mean in enumerate(means)]
            print_row(name, shots, *(cells if shots > 1 else [*cells[:4], "", ""]))


if __name__ == "__main__":
    # With one or two images a class, scikit-learn suspects that the labels are no classes.
    warnings.filterwarnings("ignore", "The number of unique classes")
    with command_context():
        main()
