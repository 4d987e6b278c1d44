"""Selects the device and the dtype of the encoders' matrix products."""

import re

import torch

from manipt.utils.errors import ManiptError

from .kernels import get_onednn_dtypes, has_int8_kernels

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}
CPU = torch.device("cpu")


def find_device(name: str = "", use_cuda: bool = True) -> torch.device:
    """Resolve a device name.

    Args:
        name: "cpu", "cuda", "cuda:N" or "mps". By default, the process's current GPU if it has one,
            and otherwise the CPU.
        use_cuda: Whether the default may be a GPU.

    Returns:
        The device, with an explicit index if it is a GPU.

    Raises:
        ManiptError: If `name` is invalid, or the device is absent or unsupported.
    """
    name = name or ("cuda" if use_cuda and torch.cuda.is_available() else "cpu")
    device_type, _, index = name.partition(":")
    if device_type not in ("cpu", "cuda", "mps") or (index and not index.isdecimal()):
        raise ManiptError(f"the device must be cpu, cuda, cuda:N or mps, not {name!r}")
    if device_type == "cpu":
        return CPU
    device_count = getattr(torch, device_type).device_count()
    if int(index or 0) >= device_count:
        raise ManiptError(
            f"there is no device {name}: the {device_type} device count is {device_count}"
        )
    if device_type == "mps":
        return torch.device(device_type, 0)
    # CUBLAS_WORKSPACE_CONFIG stays unset. Determinism does not need it, and PyTorch would parse it
    # at each product, which takes several times as long as launching the product.
    device = torch.device(device_type, int(index) if index else torch.cuda.current_device())
    _check_architecture(device)
    return device


def _check_architecture(device: torch.device) -> None:
    """Raise ManiptError for a GPU that is older than every architecture in this torch build."""
    capabilities = [
        int(n) for n in re.findall(r"(?:sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    if not capabilities or not torch.cuda.is_available():
        return
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(capabilities):
        raise ManiptError(
            f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}, but torch "
            f"{torch.__version__} is built for sm_{min(capabilities)} and newer; install a build "
            "for an older CUDA from pytorch.org, or use --device cpu"
        )


def select_product_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Select the dtype of the matrix products.

    Args:
        precision: "fp32", "fp16", "bf16", "amp" or "int8".
        device: The encoders' device.

    Returns:
        The dtype. On a CPU, any half precision is bf16 if that is native, and otherwise fp32.
        "int8" applies to a CPU that has int8 kernels and no native bf16, and is "fp16" elsewhere.
    """
    if precision == "fp32":
        return torch.float32
    if device.type != "cpu":
        return torch.bfloat16 if precision == "bf16" else torch.float16
    if torch.bfloat16 in get_onednn_dtypes():
        return torch.bfloat16
    return torch.int8 if precision == "int8" and has_int8_kernels() else torch.float32


def get_precision_name(dtype: torch.dtype) -> str:
    """Return the key of `dtype` in `DTYPES`."""
    return next(name for name, candidate in DTYPES.items() if candidate == dtype)


def describe_hardware(device: torch.device) -> list[object]:
    """Return the properties of `device` that determine its rounding, for use in cache keys."""
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device)]
    return [
        device.type,
        torch.backends.cpu.get_cpu_capability(),
        sorted(map(str, get_onednn_dtypes())),
    ]
