"""Data sets: declaration, download, reading, sampling and decoding."""

from .benchmark import DATASETS, Benchmark, Item, Splits, register
from .split_file import SplitFile

__all__ = ["DATASETS", "Benchmark", "Item", "SplitFile", "Splits", "register"]
