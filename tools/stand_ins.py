"""Compares ways to score classes that have no training images, without using any new class.

The base classes of a benchmark are repeatedly split in half at random, and one half is a proxy for
the new classes. docs/results.md explains the table.
"""

import argparse
import random
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))

import manipt
from manipt.data import Splits
from manipt.data.benchmark import Benchmark, find_benchmark
from manipt.data.descriptions import find_descriptions, get_tree_name, read_descriptions
from manipt.data.sampling import sample_few_shot, subsample_classes
from manipt.method import Classes, Clip, anchors, unit
from manipt.utils.console import command_context
from tools.benchmarks.bench import print_row
from tools.few_shot import Features, compute_percentage, read_splits

SOURCES = ("template", "ensemble", "descriptions", "joined")
MEAN_WEIGHTS = (
    0,
    0.25,
    0.5,
    1,
)  # of the mean training feature, which is subtracted from each image's
SPLIT_COUNT = 100


def compute_proxy_accuracy(
    images: Tensor, labels: Tensor, texts: Tensor, mean_weight: float
) -> float:
    """Return the accuracy on held-out classes in percent, over random class splits.

    Args:
        images: Unit image features.
        labels: Each image's class index.
        texts: Unit class features.
        mean_weight: The multiple of the other classes' mean image feature to subtract.
    """
    generator = random.Random(0)
    is_correct = []
    for _ in range(SPLIT_COUNT):
        new = torch.tensor(generator.sample(range(len(texts)), (len(texts) + 1) // 2))
        is_held_out = torch.isin(labels, new)
        scores = (images[is_held_out] - mean_weight * images[~is_held_out].mean(0)) @ texts[new].T
        is_correct.append(new[scores.argmax(1)] == labels[is_held_out])
    return compute_percentage(torch.cat(is_correct))


def read_base_images(name: str, directory: str, root: Path, seeds: list[int]) -> Splits:
    """Return the 16-shot training images of the base classes, for all `seeds`.

    A non-empty `directory` replaces the benchmark `name` under `root`, and holds base classes only.
    """
    splits = read_splits(directory or name, root)
    samples = [sample_few_shot(splits, 16, seed) for seed in seeds]
    if not directory:
        samples = [subsample_classes(sample, "base") for sample in samples]
    items = list(dict.fromkeys(item for sample in samples for item in sample.train))
    return Splits(splits.images, samples[0].classnames, items, [], [], is_custom=splits.is_custom)


def compute_candidate_anchors(
    clip: Clip, benchmark: Benchmark, names: list[str], root: Path
) -> dict[str, Tensor]:
    """Return unit class features for each of `SOURCES`, and two that use TAP's attribute trees."""

    def read_classes(file: str) -> Classes:
        descriptions = read_descriptions(find_descriptions(root, file), names)
        return Classes(names, benchmark.template, descriptions, benchmark.name)

    classes, trees = map(
        read_classes, (benchmark.descriptions, get_tree_name(benchmark.descriptions))
    )
    features = {source: unit(anchors(clip, classes, source)).cpu() for source in SOURCES}
    features["trees"] = unit(anchors(clip, trees, "descriptions")).cpu()
    features["all three"] = unit(
        features["ensemble"] + features["descriptions"] + features["trees"]
    )
    return features


def main() -> None:
    """Print one row for each data set and anchor."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="NAME[=DIRECTORY]")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--backbone", default="ViT-B/16")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    args = parser.parse_args()
    print_row(
        "Data set", "Anchor", *(f"Share {mean_weight}" for mean_weight in MEAN_WEIGHTS), header=True
    )
    for name, _, directory in (argument.partition("=") for argument in args.datasets):
        benchmark, splits = (
            find_benchmark(name),
            read_base_images(name, directory, args.root, args.seeds),
        )
        names = splits.classnames
        clip = manipt.zero_shot(names, args.backbone).method.clip
        features, _, labels = Features(args.backbone, splits, [splits]).select(splits.train)
        images = features[:, : clip.dim]
        for source, texts in compute_candidate_anchors(clip, benchmark, names, args.root).items():
            cells = (
                f"{compute_proxy_accuracy(images, labels, texts, s):.1f}" for s in MEAN_WEIGHTS
            )
            print_row(benchmark.name, source, *cells)


if __name__ == "__main__":
    with command_context():
        main()
