"""Custom images. DATASET.ROOT is a tree with one directory per class, or a label table."""

from pathlib import Path

from manipt.data.benchmark import CUSTOM_DATASET, Benchmark, Splits, register
from manipt.data.custom.images import read_images
from manipt.data.custom.sources import read_source
from manipt.data.custom.splitting import group_images, split_images


def read(source: Path) -> Splits:
    """Return the splits of `source`, with the default layout."""
    images = read_images(read_source(source))
    return split_images(images, group_images(images)).to_splits(images.root)


register(Benchmark(CUSTOM_DATASET, "own", read))
