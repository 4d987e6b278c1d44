"""Few-shot sampling, the base/new split and batching."""

import random
from pathlib import Path

import pytest

from manipt.data import Item, Splits
from manipt.data.sampling import (
    compute_batch_sizes,
    sample_batches,
    sample_few_shot,
    subsample_classes,
)


def test_few_shot_sampling_matches_coop():
    """One generator samples train, then val, by first appearance. Small classes are kept."""
    sizes = {2: 9, 0: 3, 1: 5}
    groups = {c: [Item(f"{c}-{i}", c) for i in range(size)] for c, size in sizes.items()}
    items = [item for group in groups.values() for item in group]
    sample = sample_few_shot(Splits(Path(), ["a", "b", "c"], items, items, items), 5, seed=7)
    generator = random.Random(7)
    assert sample.train == generator.sample(groups[2], 5) + groups[0] + generator.sample(
        groups[1], 5
    )
    assert sample.val == generator.sample(groups[2], 4) + groups[0] + generator.sample(groups[1], 4)
    assert sample.test == items

    base, new = subsample_classes(sample, "base"), subsample_classes(sample, "new")
    assert (base.classnames, new.classnames) == (["a", "b"], ["c"])
    assert new.train == [Item(path, 0) for path, _ in sample.train[:5]]


@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [(80, True, [32, 32]), (80, False, [32, 32, 16]), (64, False, [32, 32]), (10, True, [10])],
)
def test_drop_last_drops_a_partial_batch_unless_it_is_the_only_one(count, drop_last, sizes):
    batches = sample_batches(count, compute_batch_sizes(count, 32, drop_last), seed=1)
    assert [len(batch) for batch in batches] == sizes
    assert len({index for batch in batches for index in batch}) == sum(sizes)
