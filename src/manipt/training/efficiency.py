"""Measurements for ManiPT's Table 16. The time per epoch is in `metrics.csv`."""

import gc
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch

from manipt.inference.scoring import Scorer
from manipt.method import Method
from manipt.models import Images

# The counts of warm-up and timed passes: the paper's on a GPU, and fewer on slower devices.
CUDA_PASS_COUNTS, DEFAULT_PASS_COUNTS = (50, 100), (1, 3)


def describe_device(device: torch.device) -> str:
    """Return the GPU's model, or the CPU's architecture, instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({capability}, threads: {torch.get_num_threads()})"


@contextmanager
def track_peak_memory(device: torch.device, measurements: dict[str, Any]) -> Iterator[None]:
    """Measure the peak tensor memory of the `with` block, including the backbone's weights.

    Args:
        device: Only a CUDA device is measured, because no other has a peak that can be reset.
        measurements: Receives the key `peak_memory_bytes`.
    """
    if device.type != "cuda":
        yield
        return
    gc.collect()  # Frees the tensors of earlier runs in this process.
    torch.cuda.reset_peak_memory_stats(device)
    yield
    measurements["peak_memory_bytes"] = torch.cuda.max_memory_allocated(device)


@torch.no_grad()
def measure_latency(method: Method) -> float:
    """Return the median milliseconds from one random image on the device to its logits.

    The class features are computed beforehand, as in the paper and in `Classifier`.
    """
    clip = method.clip
    scorer = Scorer(method, serves=True)
    shape = 1, 3, clip.backbone.image_size, clip.backbone.image_size
    generator = torch.Generator().manual_seed(0)
    pixels = clip.normalize(torch.randint(256, shape, generator=generator, dtype=torch.uint8))
    warmup_count, timed_count = CUDA_PASS_COUNTS if pixels.is_cuda else DEFAULT_PASS_COUNTS
    durations = []
    for _ in range(warmup_count + timed_count):
        start = time.perf_counter()
        scorer.compute_native_logits(
            Images(clip.vision, pixels)
        ).cpu()  # The copy waits for the device.
        durations.append(time.perf_counter() - start)
    return round(1000 * median(durations[warmup_count:]), 3)


def measure_inference(method: Method) -> dict[str, Any]:
    """Return the `device_name`, `latency_ms` and learned `parameter_count` of `method`."""
    return {
        "device_name": describe_device(method.clip.device),
        "latency_ms": measure_latency(method),
        "parameter_count": sum(parameter.numel() for parameter in method.parameters()),
    }
