"""Write data roots in which base classes stand in for new ones, for choosing settings.

Each root holds only the training and validation images of a benchmark's base classes. The
base-to-new protocol then trains on one half of those classes and tests on the other, so that no
choice depends on a test image or on a new class. The second fold reverses the order of the classes.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from manipt.data import Item, Splits
from manipt.data.benchmark import find_benchmark
from manipt.data.sampling import sample_few_shot, subsample_classes
from manipt.utils.console import command_context

SHOT_COUNT = 16
FOLDS = (1, 2)
MAX_TEST_IMAGES_PER_CLASS = 300


def build_split(splits: Splits, fold: int, max_classes: int) -> dict[str, list[list[object]]]:
    """Build the content of a CoOp split file from the base classes.

    Args:
        splits: The whole benchmark.
        fold: The seed of the few-shot sample. An even fold reverses the class order.
        max_classes: The number of leading base classes to keep.

    Returns:
        The few-shot sample as "train", and other training and validation images as "test".
    """
    base = subsample_classes(splits, "base")
    names = base.classnames[:max_classes]
    sample = subsample_classes(sample_few_shot(splits, SHOT_COUNT, fold), "base").train
    sampled, test = set(sample), []
    class_counts: Counter[int] = Counter()
    for item in [*base.val, *base.train]:
        if item not in sampled and class_counts[item.label] < MAX_TEST_IMAGES_PER_CLASS:
            class_counts[item.label] += 1
            test.append(item)

    def build_rows(items: list[Item]) -> list[list[object]]:
        return [
            [path, label if fold % 2 else len(names) - 1 - label, names[label]]
            for path, label in items
            if label < len(names)
        ]

    return {"train": build_rows(sample), "val": [], "test": build_rows(test)}


def main() -> None:
    """Write OUTPUT/fold1 and OUTPUT/fold2, which link to the images and descriptions of ROOT."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help="benchmarks that have a split file")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--output", type=Path, default=Path("data/stand_ins"))
    parser.add_argument("--max-classes", type=int, default=40)
    args = parser.parse_args()
    for name in args.datasets:
        reader = find_benchmark(name).read
        splits = reader(args.root)
        for fold in FOLDS:
            root = args.output / f"fold{fold}"
            split_file = root / reader.file  # type: ignore[attr-defined]
            for directory in (reader.images, "descriptions"):  # type: ignore[attr-defined]
                link_directory(root / directory, args.root / directory, split_file.name)
            split_file.write_text(json.dumps(build_split(splits, fold, args.max_classes)))


def link_directory(directory: Path, source: Path, excluded_name: str) -> None:
    """Link each entry of `source` into `directory`, except the one named `excluded_name`."""
    directory.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        link = directory / entry.name
        if entry.name != excluded_name and not link.is_symlink():
            link.symlink_to(entry.resolve())


if __name__ == "__main__":
    with command_context():
        main()
