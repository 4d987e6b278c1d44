"""The time of manipt's training step, by category of operation."""

import os
from collections import Counter
from unittest.mock import patch

import torch

from .bench import DEVICE, Bench, print_row
from .runners import ManiptRunner

CATEGORIES = {
    "Attention": ("attention", "bmm", "softmax"),
    "Matrix products": ("mm", "linear", "convolution"),
    "Activation": ("silu", "gelu", "mul"),
    "Layer norm": ("layer_norm",),
    "Copies and the rest": ("",),
}


@patch.dict(os.environ, MANIPT_CUDA_GRAPHS="0")  # A replayed graph hides its operations.
def run(bench: Bench) -> None:
    """Print each category's percentage of the step time, for each of --rows."""
    print_row("Step", *CATEGORIES, header=True)
    for row in bench.args.rows:
        runner = ManiptRunner(bench, row)
        times = Counter[str]()
        runner.step(1)
        with torch.profiler.profile() as profile:
            runner.step(runner.batch)
        for event in profile.key_averages():
            if event.key.startswith(("aten::", "mkldnn::")):
                category = next(
                    k
                    for k, substrings in CATEGORIES.items()
                    if any(p in event.key for p in substrings)
                )
                time_attribute = (
                    "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
                )
                times[category] += getattr(event, time_attribute)
        print_row(row, *(f"{times[category] / times.total():.0%}" for category in CATEGORIES))
