"""Reads a file of CLIP weights without running any code that it holds."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line

from .layers import LayerNorm, Linear

METADATA_KEYS = ("input_resolution", "context_length", "vocab_size")  # in OpenAI's own files


@dataclass(frozen=True)
class Weights:
    """A state dict from which each tensor is removed once, with a check of its shape."""

    path: Path
    model_name: str
    tensors: dict[str, Tensor]
    device: torch.device
    dtype: torch.dtype  # in which the transformer's matrices are stored
    prefix: str = ""
    eps: float = 1e-5  # of the layer norms

    @classmethod
    def read(cls, path: Path, model_name: str, device: torch.device, dtype: torch.dtype) -> Weights:
        """Read a weights file.

        Args:
            path: The file.
            model_name: The backbone's name, for error messages.
            device: The device to which tensors are moved.
            dtype: The dtype of the matrices. A CPU keeps fp32, which needs no more memory than the
                memory-mapped file.

        Returns:
            All tensors of the file.

        Raises:
            ManiptError: If the file cannot be parsed.
        """
        weights = cls(
            path, model_name, {}, device, torch.float32 if device.type == "cpu" else dtype
        )
        try:
            weights.tensors.update(read_state_dict(path))
        except (SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError,
                EOFError, LookupError, AttributeError, ValueError) as error:  # fmt: skip
            raise weights.create_mismatch_error(format_one_line(error)) from error
        return weights

    def with_prefix(self, prefix: str) -> Weights:
        """Return a view of the same tensors that prepends `prefix` to every key."""
        return replace(self, prefix=self.prefix + prefix)

    def rename_prefixes(self, prefixes: dict[str, str]) -> Weights:
        """Replace each key prefix in `prefixes` with its value, in place, and return `self`."""
        for old, new in prefixes.items():
            for suffix, tensor in self.with_prefix(old).take_all().items():
                self.tensors[self.prefix + new + suffix] = tensor
        return self

    def take(self, key: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Remove one tensor.

        Args:
            key: Its key, relative to `prefix`.
            *shape: Its expected shape.
            dtype: The dtype of the result.

        Returns:
            The tensor, on `device`.

        Raises:
            ManiptError: If the tensor is missing or has another shape.
        """
        tensor = self.tensors.pop(self.prefix + key, None)
        if tensor is None or tensor.shape != shape:
            actual = "absent" if tensor is None else list(tensor.shape)
            raise self.create_mismatch_error(
                f"{self.prefix}{key} is {actual} and should be {list(shape)}"
            )
        return tensor.to(self.device, dtype)

    def take_scalar(self, key: str) -> Tensor:
        """Remove and return the scalar at `key`, on the CPU. Some files store it as a vector."""
        tensor = self.tensors.get(self.prefix + key)
        shape = [] if tensor is None else [1] * tensor.ndim
        return replace(self, device=torch.device("cpu")).take(key, *shape)

    def take_all(self) -> dict[str, Tensor]:
        """Remove and return all tensors under `prefix`, by relative key."""
        keys = [key for key in self.tensors if key.startswith(self.prefix)]
        return {key.removeprefix(self.prefix): self.tensors.pop(key) for key in keys}

    def take_norm(self, name: str, key: str, width: int) -> LayerNorm:
        """Remove the tensors under `key`, and return a layer norm of `width` called `name`."""
        weight, bias = self.take(f"{key}.weight", width), self.take(f"{key}.bias", width)
        return LayerNorm(name, weight, bias, self.eps)

    def take_linear(self, name: str, key: str, in_features: int, out_features: int) -> Linear:
        """Remove the tensors whose keys start with `key`, and return a layer called `name`."""
        weight = self.take(f"{key}weight", out_features, in_features, dtype=self.dtype)
        return Linear(name, weight, self.take(f"{key}bias", out_features, dtype=self.dtype))

    def check_all_taken(self) -> None:
        """Raise ManiptError if the file has tensors that the architecture does not use."""
        if self.tensors:
            raise self.create_mismatch_error(f"it also has {abbreviate_list(self.tensors, 2)}")

    def create_mismatch_error(self, cause: str) -> ManiptError:
        """Return the error for weights that do not match the architecture because of `cause`."""
        return create_mismatch_error(self.path, self.model_name, cause)


def create_mismatch_error(path: Path, model_name: str, cause: str) -> ManiptError:
    """Return the error for weights at `path` that do not match `model_name` because of `cause`."""
    return ManiptError(
        f"{path} does not hold open_clip weights for {model_name}; check "
        f"MODEL.BACKBONE.NAME, or get the file again ({cause})"
    )


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path`: a safetensors, PyTorch or OpenAI TorchScript file."""
    if path.suffix == ".safetensors":
        state = safetensors.torch.load_file(path)
    elif _is_torchscript(path):
        with zipfile.ZipFile(path) as archive:
            state = dict(_iter_named_tensors(_TorchScriptReader(archive).load()))
    else:
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
    return {k.removeprefix("module."): v for k, v in state.items() if k not in METADATA_KEYS}


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


class _ScriptModule:
    """Receives the attributes of a scripted module."""


class _TorchScriptReader(pickle.Unpickler):
    """Reads only an archive's tensors. `torch.jit.load` would compile and run its code."""

    ALLOWED_GLOBALS = {
        "OrderedDict": OrderedDict,
        "HalfStorage": torch.float16,
        "FloatStorage": torch.float32,
        "LongStorage": torch.int64,
        "_rebuild_tensor_v2": lambda flat, offset, size, stride, *_: flat.as_strided(
            size, stride, offset
        ),
        "build_intlist": list,
        "restore_type_tag": lambda value, _: value,
    }

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._root = PurePosixPath(archive.namelist()[0]).parts[0]
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        return _ScriptModule if module.startswith("__torch__") else self.ALLOWED_GLOBALS[name]

    def persistent_load(self, storage: Any) -> Tensor:
        _, dtype, key, *_ = storage
        content = bytearray(self._archive.read(f"{self._root}/data/{key}"))
        return torch.frombuffer(content, dtype=dtype)


def _iter_named_tensors(module: _ScriptModule, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, _ScriptModule):
            yield from _iter_named_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, Tensor) and name != "attn_mask":
            yield prefix + name, value
