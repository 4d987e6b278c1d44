"""Selects and implements the kernels of the encoders. No other module chooses between kernels.

Each choice depends only on the device, the dtype and the compiler's state, never on a timing, so
that a run is reproducible bit for bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

if TYPE_CHECKING:
    from .layers import Linear

Activation = Callable[[Tensor], Tensor]

QUICK_GELU_SCALE = 1.702
ONEDNN_ROW_HINT = 800  # oneDNN optimizes a weight's layout for this row count, and accepts any.


@cache
def get_onednn_dtypes() -> frozenset[torch.dtype]:
    """Return the dtypes in which oneDNN is faster than PyTorch's default kernels on this CPU.

    The default library for fp32, MKL, uses AVX-512 only on Intel's processors.
    """
    if not (
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    ):
        return frozenset()
    capabilities = torch.cpu.get_capabilities()
    is_faster = {
        torch.float32: "AMD" in capabilities.get("cpu_name", ""),
        torch.bfloat16: capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"),
    }
    return frozenset(dtype for dtype in is_faster if is_faster[dtype])


def has_int8_kernels() -> bool:
    """Return whether `torch._int_mm` runs on oneDNN on this CPU, and not as a plain loop."""
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni")
    return bool(has_vnni and torch.backends.mkldnn.is_available())


def is_cpu_bf16(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `dtype` is bf16 and `device` is a CPU.

    The rounding error of bf16 is eight times that of fp16, so a CPU also keeps the fp32 weights.
    """
    return dtype == torch.bfloat16 and device.type == "cpu"


def apply_linear(layer: Linear, x: Tensor) -> Tensor:
    """Return the frozen `layer` applied to `x`, computed in the dtype of `x`."""
    if x.is_cpu and not torch.compiler.is_compiling() and x.dtype in get_onednn_dtypes():
        return _OneDnnLinear.apply(x, layer)
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return F.linear(x, layer.weight.to(x.dtype), bias)


class _OneDnnLinear(torch.autograd.Function):
    """A frozen linear layer on oneDNN. Its backward pass is one product, with no saved input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear) -> Tensor:
        ctx.layer = layer
        weight = _get_onednn_weight(layer, x.dtype, transposed=False)
        return torch.ops.mkldnn._linear_pointwise(x, weight, layer.bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = _get_onednn_weight(ctx.layer, gradient.dtype, transposed=True)
        return torch.ops.mkldnn._linear_pointwise(gradient, weight, None, "none", [], ""), None


def _get_onednn_weight(layer: Linear, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Return the weight of `layer` in oneDNN's layout, which is computed at the first call."""
    if dtype == torch.float32 and not transposed:
        return layer.weight  # A second fp32 copy would be only 4% faster.
    if (dtype, transposed) not in layer.weight_cache:
        weight = layer.weight.to(dtype)
        layer.weight_cache[dtype, transposed] = torch.ops.mkldnn._reorder_linear_weight(
            (weight.T if transposed else weight).contiguous(), ONEDNN_ROW_HINT
        )
    return layer.weight_cache[dtype, transposed]


def can_fuse_projections() -> bool:
    """Return whether Q, K and V may be one product. An exported graph needs separate layers."""
    return not torch.compiler.is_exporting()


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, head_count: int, mask: Tensor | None = None
) -> Tensor:
    """Compute multi-head scaled dot-product attention.

    Args:
        q: The queries, [batch, queries, width].
        k: The keys, [batch, keys, width].
        v: The values, [batch, keys, width].
        head_count: The number of attention heads.
        mask: True where a query may attend to a key.

    Returns:
        The concatenated outputs of the heads, in the shape of `q`.
    """
    q, k, v = (x.unflatten(-1, (head_count, -1)).transpose(1, 2) for x in (q, k, v))
    if is_cpu_bf16(q.dtype, q.device):
        # At CLIP's sequence lengths, two plain products are 3 times as fast as the fused kernel.
        scores = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        attended = scores.softmax(-1) @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask)
    return attended.transpose(1, 2).flatten(2)


def quick_gelu(x: Tensor) -> Tensor:
    """Return x * sigmoid(1.702 x), in a form that saves one tensor for backward instead of two."""
    return F.silu(QUICK_GELU_SCALE * x, inplace=not x.requires_grad).mul_(1 / QUICK_GELU_SCALE)


def tanh_gelu(x: Tensor) -> Tensor:
    """Return the tanh approximation of GELU at `x`."""
    return F.gelu(x, approximate="tanh")


def apply_mlp(x: Tensor, up: Linear, activation: Activation, down: Linear) -> Tensor:
    """Return `down(activation(up(x)))` for frozen layers without edits."""
    if activation is quick_gelu and x.is_cuda and not torch.compiler.is_compiling():
        return _FoldedQuickGeluMlp.apply(x, up, down)
    return down(activation(up(x)))


class _FoldedQuickGeluMlp(torch.autograd.Function):
    """An MLP that folds both factors of QuickGELU, silu(k x) / k, into its matrix products.

    The factors cancel in the backward pass. This saves a GPU two passes over the hidden
    activations in each direction.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Linear, down: Linear) -> Tensor:
        assert up.bias is not None and down.bias is not None
        scale = QUICK_GELU_SCALE
        hidden = torch.addmm(scale * up.bias, x.flatten(0, -2), up.weight.T, alpha=scale)
        ctx.save_for_backward(hidden, up.weight, down.weight)
        return torch.addmm(down.bias, F.silu(hidden), down.weight.T, alpha=1 / scale).view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        hidden, up, down = ctx.saved_tensors
        hidden_gradient = torch.ops.aten.silu_backward(gradient.flatten(0, -2) @ down, hidden)
        return (hidden_gradient @ up).view_as(gradient), None, None


def select_patch_dtype(pixels: Tensor, product_dtype: torch.dtype) -> torch.dtype:
    """Return the patch embedding's dtype: the product dtype on CUDA, else that of `pixels`."""
    return product_dtype if pixels.is_cuda else pixels.dtype


def select_autocast_dtype(device: torch.device, product_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of open_clip's own modules: fp32 on a CPU, otherwise `select_product_dtype`.

    PyTorch already runs a CPU's fp32 convolutions on oneDNN.
    """
    return torch.float32 if device.type == "cpu" else product_dtype


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Run open_clip's own modules in `dtype` on `device`, with deterministic cuDNN and no TF32.

    Autocast keeps the statistics of batch norms in fp32.
    """
    enabled = dtype != torch.float32 and torch.amp.is_autocast_available(device.type)
    with (
        torch.autocast(device.type if enabled else "cpu", dtype if enabled else None, enabled),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        yield


def compile_encoders(text: nn.Module, vision: Any) -> None:
    """Fuse the element-wise operations of each block with `torch.compile`, in place.

    Args:
        text: The text encoder.
        vision: The image encoder. All blocks of both encoders share the compiled code.
    """
    # Two encoders, with and without gradients, need more variants than the default limit of 8.
    torch._dynamo.config.recompile_limit = 64
    vision_blocks = list(getattr(vision, "blocks", ()))
    for block in vision_blocks:
        block.forward = compile_function(block.forward)
    # These blocks are run step by step, since they share projections between calls or texts.
    for block in [*getattr(text, "blocks", ()), *vision_blocks[:1]]:
        block.feed_forward = compile_function(block.feed_forward)
    if vision_blocks:
        vision.stem = compile_function(vision.stem)


def compile_function(function: Any) -> Any:
    """Return `function` compiled for dynamic shapes, with deterministic kernel selection."""
    # By default the compiler benchmarks its reductions, and each candidate rounds differently.
    return torch.compile(function, dynamic=True, options={"deterministic": True})
