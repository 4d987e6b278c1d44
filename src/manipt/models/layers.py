"""Frozen linear layers and layer norms. Each has a name by which a method's edits refer to it."""

import torch
from torch import Tensor, nn

from .kernels import apply_linear


def create_frozen_parameter(tensor: Tensor) -> nn.Parameter:
    """Return `tensor` as a parameter that requires no gradient."""
    return nn.Parameter(tensor, requires_grad=False)


class LayerNorm(nn.LayerNorm):
    """A frozen layer norm.

    Args:
        name: The key under which an edit applies to this layer.
        weight: The scale, [width].
        bias: The shift, [width].
        eps: The constant that is added to the variance.
    """

    def __init__(self, name: str, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> None:
        super().__init__(len(weight), eps, elementwise_affine=False)
        self.name = name
        self.weight = create_frozen_parameter(weight)
        self.bias = create_frozen_parameter(bias)


class Linear(nn.Module):
    """A frozen linear layer that computes in the dtype of its input.

    Args:
        name: The key under which an edit applies to this layer.
        weight: The matrix, [out_features, in_features].
        bias: The bias, [out_features], if there is one.
    """

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.name = name
        self.weight = create_frozen_parameter(weight)
        self.bias = None if bias is None else create_frozen_parameter(bias)
        self.out_features, self.in_features = weight.shape
        # The weight in a kernel's own layout, by dtype and by whether it is transposed.
        self.weight_cache: dict[tuple[torch.dtype, bool], Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output for `x` [..., in_features]."""
        return apply_linear(self, x)
