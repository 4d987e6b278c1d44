"""Writes trees of class directories, and reads them as a custom data set."""

import zlib

from manipt.data import DATASETS

from .support import write_image


def read_custom_dataset(source):
    """Return the splits of a directory or a label table."""
    return DATASETS["Own"].read(source)


def write_tree(root, counts):
    """Write `counts[path]` distinct images into each subdirectory of `root`, and return `root`."""
    for label, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        first_seed = 1000 * zlib.crc32(f"{root.name}/{name}".encode())
        for index in range(count):
            write_image(root / name / f"{index}.png", label, first_seed + index)
    return root


def count_per_class(splits, split):
    """Return the number of images of each class in one split."""
    labels = [label for _, label in getattr(splits, split)]
    return {name: labels.count(label) for label, name in enumerate(splits.classnames)}
