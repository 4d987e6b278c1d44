"""Training step and inference (Table 16's columns), as manipt / plain."""

import gc
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch

from manipt.models.precision import get_precision_name

from .bench import DEVICE, Bench, get_peak_memory_gb, measure_seconds, print_row
from .runners import ManiptRunner, ReferenceRunner

ROWS = [
    *("ManiPT:32:24", "ManiPT:128:500", "SparseKgCoOp:32:100", "CoOp:32:500", "KgCoOp:128:100"),
    *("MaPLe:4:100", "CoCoOp:1:100", "IVLP:4:100", "PromptSRC:4:100", "CoPrompt:4:100"),
]
GPU_STEPS = 5  # timed together, since GPU work is asynchronous


class Timing(NamedTuple):
    """The measurements of one implementation."""

    step: float  # seconds
    peak: float  # gigabytes
    latency: float  # milliseconds for one image
    throughput: float  # images per second
    operations: int  # FLOPs per step; 0 for the reference


def _measure_row(
    runner_class: type[ManiptRunner | ReferenceRunner], bench: Bench, row: str, precision: str
) -> Timing:
    runner = runner_class(bench, row, precision)
    is_cuda = DEVICE.type == "cuda"
    repeats = bench.args.repeats

    def measure_median(function: Callable[[], object], count: int) -> float:
        return median(measure_seconds(function) for _ in range(count))

    if isinstance(runner, ManiptRunner):  # The reference warms up in its constructor.
        runner.step(1)
    if is_cuda:
        gc.collect()
        torch.cuda.empty_cache()
    if is_cuda or bench.args.compile:  # These need a warm-up for each input shape.
        measure_median(lambda: runner.step(runner.batch), 2)
    count = GPU_STEPS if is_cuda else 1
    step = (
        measure_median(lambda: [runner.step(runner.batch) for _ in range(count)], repeats) / count
    )
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = torch.cuda.memory_reserved() / 1e9 if is_cuda else get_peak_memory_gb(usage)
    operations = runner.count_flops() if isinstance(runner, ManiptRunner) else 0
    # The reference CoCoOp runs the text encoder per image, so batching does not help it.
    batch = 1 if row.startswith("CoCoOp:") else runner.micro_batch
    with torch.no_grad():
        runner.cache_class_features()
        runner.infer(1)
        latency = 1000 * measure_median(lambda: runner.infer(1), 90 if is_cuda else 3)
        throughput = batch / measure_median(lambda: runner.infer(batch), 3)
    return Timing(step, peak, latency, throughput, operations)


def _measure_isolated(
    runner_class: type[ManiptRunner | ReferenceRunner], bench: Bench, row: str, precision: str
) -> Timing:
    """Measure in a new process on a CPU, so that each runner has a separate memory peak."""
    if DEVICE.type == "cuda":
        return _measure_row(runner_class, bench, row, precision)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_row, runner_class, bench, row, precision).result()


def _format_pair(*values: float) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)


@patch.dict(os.environ, MANIPT_CACHE_GB="0")
def run(bench: Bench) -> None:
    """Print a row for each of --rows. The baseline is fp32 on a CPU and half precision on a GPU."""
    selected_precision = get_precision_name(bench.dtype)
    baseline_precision = selected_precision if DEVICE.type == "cuda" else "fp32"
    columns = "Step (s)", "Speed-up", "At equal precision", "GFLOP/s"
    inference = "Peak (GB)", "One image (ms)", "Images/s"
    print_row("Trainer", "Batch", "Classes", "Precision", *columns, *inference, header=True)
    for row in bench.args.rows:
        reference_timings: dict[str, Timing] = {}
        for precision in dict.fromkeys([baseline_precision, selected_precision]):
            timing = _measure_isolated(ManiptRunner, bench, row, precision)
            timings = [timing]
            ratios = ["", ""]
            if not bench.args.no_plain:
                timings.append(
                    reference_timings.setdefault(
                        precision, _measure_isolated(ReferenceRunner, bench, row, precision)
                    )
                )
                ratios = [
                    f"{reference_timings[p].step / timing.step:.1f}x"
                    for p in (baseline_precision, precision)
                ]
            step, peak, latency, throughput, _ = map(_format_pair, *timings, strict=True)
            rate = f"{timing.operations / timing.step / 1e9:,.0f}"
            print_row(*row.split(":"), precision, step, *ratios, rate, peak, latency, throughput)
