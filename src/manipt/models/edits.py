"""Trainable modules that change a frozen layer's output for one call, leaving its weights as is."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import LayerNorm, Linear

# Maps a layer's name to a module that maps the layer's input and output to a new fp32 output.
Edits = Mapping[str, nn.Module] | nn.ModuleDict


class LoRA(nn.Module):
    """Adds a zero-initialized low-rank update (Hu et al., ICLR 2022).

    Args:
        layer: The frozen layer to edit.
        rank: The rank of the update.
        scale: The factor of the update.
        dropout: The dropout probability in training, applied only to the update's input.
    """

    def __init__(self, layer: Linear, rank: int, scale: float = 1.0, dropout: float = 0.0) -> None:
        super().__init__()
        self.scale = scale
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the frozen layer's `output` plus the low-rank update of its input `x`."""
        return output + self.up(self.scale * self.down(self.dropout(x)))


class Adapter(nn.Module):
    """Adds a zero-initialized bottleneck MLP of the output (Houlsby et al., ICML 2019).

    Args:
        layer: The frozen layer to edit.
        hidden: The width of the bottleneck.
    """

    def __init__(self, layer: Linear, hidden: int) -> None:
        super().__init__()
        self.down = nn.Linear(layer.out_features, hidden)
        self.up = nn.Linear(hidden, layer.out_features)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the frozen layer's `output` plus the bottleneck MLP of that output."""
        return output + self.up(F.gelu(self.down(output)))


class TunedNorm(nn.Module):
    """Replaces a layer norm with a trainable copy.

    Args:
        layer: The frozen layer norm that supplies the initial values.
    """

    def __init__(self, layer: LayerNorm) -> None:
        super().__init__()
        self.eps = layer.eps
        self.weight = nn.Parameter(layer.weight.clone())
        self.bias = nn.Parameter(layer.bias.clone())

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the trainable layer norm of `x`, ignoring the frozen layer's `output`."""
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class ForwardContext(NamedTuple):
    """The options of one forward pass through an encoder.

    Attributes:
        dtype: The dtype of the matrix products.
        edits: The caller's edits, by layer name.
    """

    dtype: torch.dtype
    edits: Edits | None = None

    def has_edit(self, *layers: Linear) -> bool:
        """Return whether an edit applies to any of `layers`."""
        return self.edits is not None and any(layer.name in self.edits for layer in layers)

    def run(self, layer: Linear | LayerNorm, x: Tensor) -> Tensor:
        """Return `layer(x)`, passed through the layer's edit if it has one."""
        output = layer(x)
        if self.edits and layer.name in self.edits:
            return self.edits[layer.name](x.float(), output.float()).to(output.dtype)
        return output
