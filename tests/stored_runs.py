"""The backbone of the runs that earlier releases stored under tests/."""

import numpy as np
import safetensors.torch
import torch

from .support import write_tiny_clip


def write_portable_clip(directory):
    """Write a tiny CLIP whose weights are the same on every platform and library version.

    A stored run records the digest of its weights, so these values must never change.
    """
    write_tiny_clip(directory)
    path = directory / "open_clip_model.safetensors"
    weights, generator = safetensors.torch.load_file(path), np.random.RandomState(0)
    for name in sorted(weights):
        values = generator.randint(-64, 65, tuple(weights[name].shape), dtype="int32") / 512
        offset = 3 if name == "logit_scale" else int("ln_" in name and name.endswith("weight"))
        weights[name] = torch.tensor(values + offset, dtype=torch.float32)
    safetensors.torch.save_file(weights, path)
    return directory
