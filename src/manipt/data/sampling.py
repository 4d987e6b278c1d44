"""CoOp's few-shot sampling and base/new class split, and the order of training batches."""

import math
import random
from dataclasses import replace
from itertools import chain, islice

from manipt.utils.errors import ManiptError

from .benchmark import Item, Splits


def sample_few_shot(splits: Splits, shots: int, seed: int) -> Splits:
    """Sample training and validation images as CoOp does.

    Call this before `subsample`, since CoOp consumes random numbers for all classes.

    Args:
        splits: The whole data set.
        shots: The number of training images per class. A value below 1 keeps all images.
        seed: The seed of the sample.

    Returns:
        `splits` with at most `shots` training and `min(shots, 4)` validation images per class.
    """
    if shots < 1:
        return splits
    generator = random.Random(seed)

    def sample_per_class(items: list[Item], count: int) -> list[Item]:
        by_label: dict[int, list[Item]] = {}  # in order of first appearance
        for item in items:
            by_label.setdefault(item.label, []).append(item)
        return [
            item
            for group in by_label.values()
            for item in (generator.sample(group, count) if len(group) >= count else group)
        ]

    train = sample_per_class(splits.train, shots)
    # ImageNet has no validation set but its test set, so further training images serve as one.
    sampled = set(train)
    candidates = splits.val or [item for item in splits.train if item not in sampled]
    return replace(splits, train=train, val=sample_per_class(candidates, min(shots, 4)))


def count_base_classes(class_count: int) -> int:
    """Return the number of base classes, which are the first of `class_count` classes."""
    return math.ceil(class_count / 2)


def subsample_classes(splits: Splits, subset: str) -> Splits:
    """Select the base or the new classes.

    Args:
        splits: The whole data set.
        subset: "all", "base" (the first half of the classes) or "new" (the second half).

    Returns:
        The selected classes and their images, relabelled from 0.

    Raises:
        ManiptError: If `subset` has no classes.
    """
    class_count = len(splits.classnames)
    boundary = count_base_classes(class_count)
    start, stop = {"all": (0, class_count), "base": (0, boundary), "new": (boundary, class_count)}[
        subset
    ]
    if start == stop:
        raise ManiptError(f"a data set of {class_count} class has no {subset} classes")

    def select_items(items: list[Item]) -> list[Item]:
        return [Item(path, label - start) for path, label in items if start <= label < stop]

    return replace(
        splits,
        classnames=splits.classnames[start:stop],
        train=select_items(splits.train),
        val=select_items(splits.val),
        test=select_items(splits.test),
    )


def compute_batch_sizes(count: int, batch_size: int, drop_last: bool) -> list[int]:
    """Compute the batch sizes of one epoch.

    Args:
        count: The number of training images.
        batch_size: The size of a full batch.
        drop_last: Whether to drop a partial batch. As in Dassl, it is kept if it is the only batch.

    Returns:
        The size of each batch.
    """
    full_count, remainder = divmod(count, batch_size)
    sizes = [batch_size] * full_count
    if remainder and not (drop_last and full_count):
        sizes.append(remainder)
    return sizes


def sample_batches(count: int, sizes: list[int], seed: int) -> list[list[int]]:
    """Partition a random permutation of the image indices into batches.

    If the batches have more than `count` images, further permutations follow.

    Args:
        count: The number of training images.
        sizes: The size of each batch.
        seed: The seed of the permutation.

    Returns:
        The image indices of each batch.
    """
    generator = random.Random(seed)
    order = chain.from_iterable(generator.sample(range(count), count) for _ in sizes)
    return [list(islice(order, size)) for size in sizes]
