"""Correctness on this device. The exit status is not 0 if a check fails."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from manipt.data import DATASETS
from manipt.data.decoding import PillowDecoder, Request
from manipt.data.image_set import ImageSet
from manipt.data.transforms import EvalTransform
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.inference.scoring import predict
from manipt.method import METHODS, Method
from manipt.models import Clip, Images
from manipt.training.gradient import accumulate_gradient
from manipt.training.learner import INITIAL_LOSS_SCALE
from manipt.utils.seeds import use_deterministic_algorithms

from .bench import DEVICE, Bench, print_row

CLASSES = 10


def compute_gradient(method: Method, pixels: Tensor, labels: Tensor, size: int = 2) -> Tensor:
    """Return the flattened gradient for `pixels` and `labels`, as in a batch of `size` images."""
    with use_deterministic_algorithms():
        batch = [(Images(method.clip.vision, pixels), labels)]
        accumulate_gradient(method, batch, size, lambda loss: INITIAL_LOSS_SCALE * loss)
    parameters: Any = [parameter for parameter in method.parameters() if parameter.requires_grad]
    return torch.cat([parameter.grad.flatten() for parameter in parameters]) / INITIAL_LOSS_SCALE


def measure_errors(bench: Bench) -> Iterator[tuple[str, float, float]]:
    """Yield each check's name, its error and its tolerance."""
    torch.backends.cudnn.allow_tf32 = False  # for the reference's convolution
    fp32_clip = bench.load_clip("fp32")
    half_clip = Clip(
        fp32_clip.backbone, DEVICE, torch.float16 if bench.dtype == torch.float32 else bench.dtype
    )
    root = bench.write_data_root(CLASSES, 1, max(1, bench.args.images // CLASSES))
    splits = DATASETS["DescribableTextures"].read(root)
    size = fp32_clip.backbone.image_size
    images = ImageSet(splits.images, splits.test, "test")
    decoder = PillowDecoder(images, EvalTransform(size, "bicubic"))
    pixels = fp32_clip.normalize(decoder.decode(Request([0, 1]))[0])
    labels = images.labels[:2].to(DEVICE)

    for trainer in (
        name
        for name, method_class in METHODS.get_entries().items()
        if method_class.learns and method_class.takes_steps and not method_class.data_sized
    ):
        method = bench.create_method(fp32_clip, trainer, CLASSES).eval()
        actual = compute_gradient(method, pixels, labels)
        reference = bench.create_reference(method, torch.float32)
        reference.loss(pixels, labels).backward()
        names = [name for name, p in method.named_parameters() if p.requires_grad]
        expected = torch.cat([reference.p[name].grad.flatten() for name in names])
        yield (
            f"{trainer}: fp32 gradient against the reference",
            _compute_relative_error(actual, expected),
            1e-3,
        )

    methods = [bench.create_method(clip, "ManiPT", CLASSES) for clip in (fp32_clip, half_clip)]
    first, second = (compute_gradient(methods[1], pixels, labels) for _ in range(2))
    yield "ManiPT: half-precision gradient, twice", _compute_relative_error(first, second), 0
    large_methods = (bench.create_method(clip, "ManiPT", 500) for clip in (half_clip, fp32_clip))
    error = _compute_relative_error(
        *(compute_gradient(method, pixels, labels, 128) for method in large_methods)
    )
    yield "ManiPT: half against fp32 gradient, as in a batch of 128 with 500 classes", error, 0.25
    fp32_labels, half_labels = (
        predict(
            m, BatchLoader(m.clip, decoder, True), get_default_micro_batch_size(fp32_clip)
        ).labels
        for m in methods
    )
    yield (
        "ManiPT: top-1 labels that half precision changes",
        (fp32_labels != half_labels).float().mean().item(),
        0.005,
    )


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def run(bench: Bench) -> None:
    """Print the table of checks, and exit with an error if any fails."""
    print_row("Check", "Error", "Limit", "", header=True)
    failure_count = 0
    for name, error, limit in measure_errors(bench):
        failure_count += not error <= limit
        print_row(name, error, limit, "ok" if error <= limit else "FAILED")
    if failure_count:
        sys.exit(f"error: {failure_count} checks failed")
