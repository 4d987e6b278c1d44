"""The declaration and registry of data sets."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from manipt.utils.errors import create_unknown_name_error
from manipt.utils.registry import Registry

from .sources import Source

CUSTOM_DATASET = "Own"  # the data set that reads a user's directory or table


class Item(NamedTuple):
    """An image file and its class index."""

    path: str  # relative to `Splits.images`
    label: int


@dataclass(frozen=True)
class Splits:
    """The classes and images of a data set.

    Attributes:
        images: The directory that the items' paths are relative to.
        classnames: The class names, indexed by label.
        train: The training split.
        val: The validation split.
        test: The test split.
        official: Whether the split file equals CoOp's, or None if that is unknown.
        photos: Whether these are custom images, which are decoded as an image viewer shows them.
        digests: The SHA-256 of each file that has already been read and validated, by path.
        tag_sets: If images have tags, the names of the sets that occur. An item's label is then an
            index into these, and `classnames` are the tags.
        is_one_class: Whether all images have the first class, and the second is "unknown".
    """

    images: Path
    classnames: list[str]
    train: list[Item]
    val: list[Item]
    test: list[Item]
    official: bool | None = None
    is_custom: bool = False
    digests: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    tag_sets: Sequence[str] = ()
    is_one_class: bool = False


@dataclass(frozen=True)
class Benchmark:
    """The declaration of a data set.

    Attributes:
        name: The value of DATASET.NAME.
        short_name: The name in scripts and output paths.
        read: A function from the data root to the splits.
        template: A sentence with `{}` at the position of the class name.
        descriptions: A file name under `descriptions/` in the data root.
        counts: The expected numbers of classes, training images and test images (ManiPT's Table 5).
        sources: The downloads, in order of preference.
    """

    name: str
    short_name: str
    read: Callable[[Path], Splits]
    template: str = "a photo of a {}."
    descriptions: str = ""
    counts: tuple[int, int, int] | None = None
    sources: tuple[Source, ...] = ()


DATASETS: Registry[Benchmark] = Registry("data set", "manipt.datasets")


def register(*benchmarks: Benchmark) -> None:
    """Register each of `benchmarks` under its name and its short name."""
    module = sys._getframe(1).f_globals["__name__"]  # A run records the plug-in that declares it.
    for benchmark in benchmarks:
        DATASETS.add(benchmark.name, benchmark, module)


def find_benchmark(name: str, plugins: Sequence[str] = ()) -> Benchmark:
    """Look up a registered data set.

    Args:
        name: Its `name` or `short_name`.
        plugins: The plug-ins that a stored run recorded, for the error message.

    Returns:
        The data set's declaration.

    Raises:
        ManiptError: If no data set has that name.
    """
    by_name = {
        alias: benchmark
        for benchmark in DATASETS.get_entries().values()
        for alias in (benchmark.name, benchmark.short_name)
    }
    if name not in by_name and not plugins:
        raise create_unknown_name_error("data set", name, by_name)
    return by_name.get(name) or DATASETS.find(name, plugins)
