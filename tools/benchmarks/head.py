"""Fitting the kernel head to precomputed random features of ViT-B's size."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from manipt.method.head import fit_head

from .bench import Bench, get_peak_memory_gb, measure_seconds, print_row

SIZES = {"final": 512, "mean": 2304, "grid": 6912}
HEADS = ["10:16", "1000:16", "1000:32"]


def _measure_fit(classes: int, shots: int) -> tuple[float, float]:
    labels = torch.arange(classes).repeat(shots)
    features = torch.randn(classes, sum(SIZES.values()))[labels]
    for block in features.split(1024):
        block += torch.randn_like(block)
    cosines = 0.02 * torch.randn(len(labels), classes)
    duration = measure_seconds(lambda: fit_head(features, SIZES, 100 * cosines, cosines, labels))
    return duration, get_peak_memory_gb(resource.getrusage(resource.RUSAGE_SELF))


def run(bench: Bench) -> None:
    """Print the time and peak memory for each size in --heads."""
    print_row("Classes", "Images", "Time (s)", "Peak (GB)", header=True)
    for size in bench.args.heads:
        classes, shots = map(int, size.split(":"))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print_row(
                classes, f"{classes * shots:,}", *pool.submit(_measure_fit, classes, shots).result()
            )
