"""Shared by all suites: models, synthetic data and timing."""

import argparse
import io
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from resource import struct_rusage
from statistics import median
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from manipt.config import CfgNode
from manipt.config.load import flatten_config, override_config
from manipt.data import DATASETS
from manipt.method import Classes, Method
from manipt.models import Clip, find_backbone
from manipt.models.layers import Linear
from manipt.models.open_clip_files import load_open_clip_module
from manipt.models.precision import find_device, select_product_dtype
from manipt.models.weights import read_state_dict
from manipt.runs.build import create_method, load_clip
from manipt.runs.settings import configure, get_method_and_settings

DEVICE = find_device()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function` in seconds, including its queued GPU work."""

    def read_clock() -> float:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start_time = read_clock()
    function()
    return read_clock() - start_time


def get_peak_memory_gb(usage: struct_rusage) -> float:
    """Return the peak resident memory of `usage` in gigabytes."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def print_row(*cells: object, header: bool = False) -> None:
    """Print `cells` as a Markdown row, with a separator if `header`, and flush the output."""
    print(f"| {' | '.join(f'{c:.3g}' if isinstance(c, float) else str(c) for c in cells)} |")
    print("|---" * len(cells) + "|\n" if header else "", end="", flush=True)


def get_class_names(count: int) -> list[str]:
    """Return `count` ImageNet names of typical length. Those beyond 1,000 get a number."""
    step = max(1, 1000 // count)
    names = load_open_clip_module("zero_shot_metadata").IMAGENET_CLASSNAMES
    return [names[i * step % 1000] + (f" {i // 1000}" if i >= 1000 else "") for i in range(count)]


def create_descriptions(names: Iterable[str]) -> dict[str, list[str]]:
    """Return one synthetic description for each of `names`."""
    return {name: [f"a close view of a {name}."] for name in names}


@dataclass(frozen=True)
class Bench:
    """The options and resources of one benchmark invocation.

    Attributes:
        args: The parsed command line.
        scratch: A temporary directory.
        weights: The path of random CLIP weights, or "" for the pretrained ones.
    """

    args: argparse.Namespace
    scratch: Path
    weights: str

    @classmethod
    def create(cls, args: argparse.Namespace, scratch: Path) -> Bench:
        """Return an instance, after writing random weights to `scratch` if `args` asks for them."""
        weights = ""
        if args.random_weights:
            import open_clip

            weights = str(scratch / "random.safetensors")
            model = open_clip.CLIP(**find_backbone(args.backbone).architecture)
            safetensors.torch.save_file(model.state_dict(), weights)
        return cls(args, scratch, weights)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of matrix products."""
        return select_product_dtype(self.args.precision, DEVICE)

    def describe_environment(self) -> str:
        """Return a line with the hardware, the versions and the measured matrix product rate."""
        size = 8192 if DEVICE.type == "cuda" else 2048
        a = torch.randn(size, size, device=DEVICE, dtype=self.dtype)
        layer = Linear("product", a)
        rate = 2 * size**3 / median(measure_seconds(lambda: layer(a)) for _ in range(9)) / 1e9
        hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
        return (
            f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}, {self.dtype}, "
            f"{self.args.backbone}; matrix products reach {rate:,.0f} GFLOP/s"
        )

    def load_clip(self, precision: str = "") -> Clip:
        """Load the backbone in `precision`, by default that of the command line."""
        backbone = find_backbone(self.args.backbone, self.weights)
        return load_clip(backbone, precision or self.args.precision, compiled=self.args.compile)

    def build_config(self, trainer: str, layers: int) -> CfgNode:
        """Return the published recipe of `trainer`, with prompt depths limited to `layers`."""
        cfg = configure({"TRAINER.NAME": trainer, "DATASET.NAME": "dtd", "SEED": 1})
        depths = {k: min(v, layers) for k, v in flatten_config(cfg).items() if "DEPTH" in k}
        return override_config(cfg, depths)

    def create_method(self, clip: Clip, trainer: str, classes: int) -> Method:
        """Create the method `trainer` on `clip`, with `classes` synthetic classes."""
        names = get_class_names(classes)
        descriptions = [create_descriptions([name])[name] for name in names]
        method_class, settings = get_method_and_settings(
            self.build_config(trainer, clip.text.depth)
        )
        return create_method(
            method_class, clip, Classes(names, descriptions=descriptions), settings, 1
        )

    def create_reference(self, method: Method, dtype: torch.dtype = torch.float32) -> Any:
        """Return the reference implementation of `method`, in `dtype`."""
        import open_clip  # imported lazily, so that manipt's memory is measured without it

        from tests import reference

        backbone = method.clip.backbone
        with torch.device("meta"):
            model = open_clip.CLIP(**backbone.architecture)
        model.load_state_dict(read_state_dict(backbone.fetch()), assign=True)
        model.eval().requires_grad_(False)
        tokens = model.context_length
        model.attn_mask = torch.full((tokens, tokens), -torch.inf).triu(1)
        return reference.reference_for(method, model.to(DEVICE, dtype))

    def write_data_root(self, classes: int, shots: int, test_count: int) -> Path:
        """Write a data set of synthetic 500x375 JPEGs in DTD's layout.

        Args:
            classes: The number of classes.
            shots: The number of training images per class.
            test_count: The number of test images per class.

        Returns:
            The data root.
        """
        root = self.scratch / f"data-{classes}-{shots}-{test_count}"
        dtd = DATASETS["DescribableTextures"]
        directory = root / "dtd"
        names = get_class_names(classes)
        (directory / "images").mkdir(parents=True, exist_ok=True)
        encoded_images = [
            _create_jpeg(seed) for seed in range(min(256, classes * (shots + test_count)))
        ]
        split: dict[str, list[Any]] = {"val": []}
        for split_name, count in (("train", shots), ("test", test_count)):
            split[split_name] = []
            for index in range(classes * count):
                name, label = f"{split_name}{index}.jpg", index % classes
                # Bytes after the end of a JPEG make each file distinct at no cost.
                content = encoded_images[index % len(encoded_images)] + name.encode()
                (directory / "images" / name).write_bytes(content)
                split[split_name].append([name, label, names[label]])
        (directory / f"split_zhou_{dtd.name}.json").write_text(json.dumps(split))
        (root / "descriptions").mkdir(exist_ok=True)
        (root / "descriptions" / dtd.descriptions).write_text(
            json.dumps(create_descriptions(names))
        )
        return root


def _create_jpeg(seed: int) -> bytes:
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(30, 226, (6, 8, 3), dtype="uint8")).resize((500, 375))
    pixels = np.asarray(coarse) + random.integers(-25, 26, (375, 500, 1))
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(file, "JPEG", quality=90)
    return file.getvalue()
