"""Dynamic int8 matrix products for the frozen pass of a vision transformer on a CPU.

Each token and each output channel has its own scale, so no calibration data is needed. Both
operands are first multiplied by one block-diagonal orthogonal matrix. That leaves their product
unchanged, and spreads outlier channels over a block (Ashkboos et al., QuaRot, NeurIPS 2024).
"""

import math
from functools import cache

import torch
from torch import Tensor

from .encoders import ImageEncoder
from .layers import Linear

ROTATION_SIZE = 64
MAX_LEVEL = 127


@cache
def _create_rotation(size: int) -> Tensor:
    """Return a Hadamard matrix with pseudo-random signs. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # Without the signs, the positive mean of a GELU's output would collect in one channel.
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * matrix / math.sqrt(size)


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the rows of an fp32 matrix, and round them to int8.

    Args:
        matrix: The values, [rows, columns].

    Returns:
        The int8 levels [rows, columns], and the fp32 scale of each row, [rows, 1].
    """
    size = math.gcd(matrix.shape[1], ROTATION_SIZE)
    rotated = (matrix.reshape(-1, size) @ _create_rotation(size)).view_as(matrix)
    limits = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
    scales = limits.clamp(min=1e-20) / MAX_LEVEL
    return rotated.mul_(1 / scales).round_().to(torch.int8), scales


class Int8Linear(Linear):
    """A frozen layer that multiplies in int8, unless a gradient or an exported graph is needed.

    Args:
        layer: The fp32 layer, whose tensors it shares.
    """

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer.name, layer.weight, layer.bias)
        self._quantized_weight: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's fp32 output for `x` [..., in_features]."""
        if x.requires_grad or torch.compiler.is_exporting():
            return super().forward(x)
        if self._quantized_weight is None:
            self._quantized_weight = quantize_rows(self.weight)
        weight_levels, weight_scales = self._quantized_weight
        levels, scales = quantize_rows(x.flatten(0, -2))
        output = torch._int_mm(levels, weight_levels.T).float().mul_(scales)
        assert self.bias is not None
        torch.addcmul(self.bias, output, weight_scales.T, out=output)
        return output.unflatten(0, x.shape[:-1])


def quantize_encoder(encoder: ImageEncoder) -> None:
    """Convert the blocks of the fp32 `encoder` in place. Other architectures stay in fp32."""
    for block in getattr(encoder, "blocks", ()):
        block.replace_linear_layers(Int8Linear)
        encoder.is_quantized = True
