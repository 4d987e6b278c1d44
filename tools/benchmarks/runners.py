"""The two implementations that are timed: manipt's trainer, and the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from manipt.inference.batches import get_default_micro_batch_size
from manipt.inference.scoring import Scorer
from manipt.models import Images
from manipt.models.precision import select_product_dtype
from manipt.runs import build
from manipt.training.learner import Learner
from manipt.training.optim import build_optimizer
from manipt.utils.seeds import use_deterministic_algorithms

from .bench import DEVICE, Bench

REFERENCE_CPU_BATCH = 16  # the reference graph of 128 images and 500 classes takes more than 24 GB
WARM_UP_CLASSES = 100  # with more, the warm-up skips the reference's text encoder, which is slow
ONEDNN: Any = {
    torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x.numel() * weight[0]
}


class ManiptRunner:
    """Runs manipt's implementation on random pixels.

    Args:
        bench: The shared options.
        row: TRAINER:BATCH:CLASSES.
        precision: A value of PREC, by default that of the command line.
    """

    def __init__(self, bench: Bench, row: str, precision: str = "") -> None:
        trainer, batch, classes = row.split(":")
        clip = bench.load_clip(precision)
        self.method, self.batch = bench.create_method(clip, trainer, int(classes)), int(batch)
        self.learner = Learner(self.method, bench.build_config(trainer, clip.text.depth).OPTIM)
        self.micro_batch = get_default_micro_batch_size(clip)
        size = clip.backbone.image_size
        self.pixels = torch.randn(max(self.batch, self.micro_batch), 3, size, size, device=DEVICE)
        self.labels = torch.arange(len(self.pixels), device=DEVICE) % int(classes)

    def step(self, count: int) -> None:
        """Take one optimizer step on `count` images."""
        pixels, labels = (x[:count].split(self.micro_batch) for x in (self.pixels, self.labels))
        images = (Images(self.method.clip.vision, chunk) for chunk in pixels)
        with use_deterministic_algorithms():
            self.learner.step(zip(images, labels, strict=True), count)

    def count_flops(self) -> int:
        """Return the FLOPs of a step's matrix products, extrapolated from one image."""
        method, pixels, labels = self.method, self.pixels[:1], self.labels[:1]
        with (
            torch.compiler.set_stance("force_eager"),
            FlopCounterMode(display=False, custom_mapping=ONEDNN) as counter,
        ):
            encoded = method.class_features()
            classes, class_flops = encoded.detach().requires_grad_(), counter.get_total_flops()
            method.loss(Images(method.clip.vision, pixels), labels, classes).backward()
            flops_per_image = counter.get_total_flops() - class_flops
            encoded.backward(classes.grad)
        return counter.get_total_flops() + flops_per_image * (self.batch - 1)

    def cache_class_features(self) -> None:
        """Compute the class features once, for `infer`."""
        self.scorer = Scorer(self.method, serves=True)

    def infer(self, count: int) -> Tensor:
        """Return logits for `count` images, without the data-dependent rescoring of near ties."""
        return self.scorer.compute_native_logits(
            Images(self.method.clip.vision, self.pixels[:count])
        )


class ReferenceRunner:
    """Runs the reference, with the inputs and initial parameters of a temporary `ManiptRunner`.

    On a GPU, the whole model is cast to `precision`, as in CoOp. A CPU uses autocast.
    """

    def __init__(self, bench: Bench, row: str, precision: str) -> None:
        fast, dtype = ManiptRunner(bench, row, precision), select_product_dtype(precision, DEVICE)
        self.autocast = torch.autocast(
            "cpu", enabled=DEVICE.type == "cpu" and dtype != torch.float32
        )
        dtype = torch.float32 if DEVICE.type == "cpu" else dtype
        self.batch, self.micro_batch = fast.batch, fast.micro_batch
        self.pixels, self.labels = fast.pixels.to(dtype), fast.labels
        self.plain = bench.create_reference(fast.method, dtype)
        self.optimizer = build_optimizer(self.plain.p.values(), fast.learner.optim)
        if dtype == torch.float16:  # Adam's default epsilon would round to 0 and give NaN.
            self.optimizer.param_groups[0]["eps"] = 1e-4
        # Start-up work is not timed, so manipt's encoder may do it.
        self.plain.frozen = lambda texts: fast.method.clip.frozen_text(texts).to(dtype)
        with torch.no_grad():
            self.classes = fast.method.class_features().to(dtype, copy=True)
        self.classes.requires_grad_()
        if len(fast.method.classes) > WARM_UP_CLASSES and DEVICE.type == "cpu":
            self.cache_class_features()
        self.step(1)
        vars(self.plain).pop("text", None)
        del self.plain.frozen
        build._last_model.clear()  # Free manipt's encoders, to exclude them from the peak memory.

    def step(self, count: int) -> None:
        """Take one optimizer step on `count` images."""
        self.optimizer.zero_grad()
        with self.autocast:
            self._backward(count)
        self.optimizer.step()

    def _backward(self, count: int) -> None:
        plain, pixels, labels = self.plain, self.pixels[:count], self.labels[:count]
        if DEVICE.type == "cuda" or count <= 2 * REFERENCE_CPU_BATCH:
            plain.loss(pixels, labels).backward()
        else:  # the same operations, in micro-batches
            text = plain.text()
            plain.text = lambda leaf=text.detach().requires_grad_(): leaf  # noqa: B008
            for x, y in zip(
                pixels.split(REFERENCE_CPU_BATCH), labels.split(REFERENCE_CPU_BATCH), strict=True
            ):
                (plain.loss(x, y) * len(y) / count).backward()
            text.backward(plain.text().grad)
            del plain.text

    def cache_class_features(self) -> None:
        """Use the precomputed class features, for `infer`."""
        self.plain.text = lambda: self.classes  # CoCoOp does not call it

    def infer(self, count: int) -> Tensor:
        """Return logits for `count` images."""
        with self.autocast:
            return self.plain.logits(self.pixels[:count])
