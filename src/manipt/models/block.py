"""One frozen transformer block, split into steps that the encoders apply to different tokens."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .edits import ForwardContext
from .kernels import Activation
from .layers import Linear
from .weights import Weights


def append_tokens(tokens: Tensor, shared: Tensor) -> Tensor:
    """Return `tokens` [batch, n, width] with `shared` [m, width] appended to each sequence."""
    return torch.cat([tokens, shared.expand(tokens.shape[0], -1, -1)], 1)


def embed_patches(
    layer: Linear, pixels: Tensor, patch_size: int, forward_ctx: ForwardContext
) -> Tensor:
    """Embed the non-overlapping patches of a batch of images.

    A matrix product replaces the convolution, which a GPU would compute in TF32 under `PREC fp32`.

    Args:
        layer: The flattened convolution kernel.
        pixels: Normalized images, [images, 3, size, size].
        patch_size: The side of a patch in pixels.
        forward_ctx: The precision and the edits.

    Returns:
        The fp32 embeddings, [images, patches, width].
    """
    cropped_size = pixels.shape[-1] // patch_size * patch_size
    pixels = pixels[..., :cropped_size, :cropped_size].to(
        kernels.select_patch_dtype(pixels, forward_ctx.dtype)
    )
    patches = pixels.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    return forward_ctx.run(
        layer, patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
    ).float()


class Block(nn.Module):
    """A pre-norm block with an fp32 residual stream and fp32 layer norms.

    Args:
        name: The prefix of its layers' names, such as "vision/3".
        weights: The block's tensors, under open_clip's names.
        width: The width of the residual stream.
        head_count: The number of attention heads.
        hidden_width: The width of the MLP.
        activation: The MLP's activation function.
    """

    def __init__(
        self,
        name: str,
        weights: Weights,
        width: int,
        head_count: int,
        hidden_width: int,
        activation: Activation,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.activation = activation
        self.ln_1 = weights.take_norm(f"{name}/ln_1", "ln_1", width)
        self.ln_2 = weights.take_norm(f"{name}/ln_2", "ln_2", width)
        qkv = weights.take_linear("qkv", "attn.in_proj_", width, 3 * width)
        assert qkv.bias is not None
        self.q, self.k, self.v = (
            Linear(f"{name}/{projection_name}", weight, bias)
            for projection_name, weight, bias in zip(
                "qkv", qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True
            )
        )
        # These share the memory of q, k and v. They are not submodules, so no edit can name them.
        self._fused_projections = {
            "qkv": qkv,
            "kv": Linear("kv", qkv.weight[width:], qkv.bias[width:]),
        }
        self.out = weights.take_linear(f"{name}/out", "attn.out_proj.", width, width)
        self.up = weights.take_linear(f"{name}/up", "mlp.c_fc.", width, hidden_width)
        self.down = weights.take_linear(f"{name}/down", "mlp.c_proj.", hidden_width, width)

    def replace_linear_layers(self, convert: Callable[[Linear], Linear]) -> None:
        """Replace each linear layer with the result of `convert` for it."""
        for name, layer in list(self.named_children()):
            if isinstance(layer, Linear):
                setattr(self, name, convert(layer))
        self._fused_projections = {k: convert(v) for k, v in self._fused_projections.items()}

    def forward(
        self,
        x: Tensor,
        forward_ctx: ForwardContext,
        prompt: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Apply the whole layer.

        Args:
            x: The residual stream, [batch, tokens, width].
            forward_ctx: The precision and the edits.
            prompt: Further tokens that supply only keys and values, [prompts, width].
            mask: True where a query may attend to a key.

        Returns:
            The next residual stream, in the shape of `x`.
        """
        normalized = forward_ctx.run(self.ln_1, x).to(forward_ctx.dtype)
        if prompt is not None:  # Appending here avoids copying both the keys and the values.
            normalized = append_tokens(
                normalized, forward_ctx.run(self.ln_1, prompt).to(forward_ctx.dtype)
            )
        q, k, v = self._project_normalized(normalized, forward_ctx)
        return self.feed_forward(x, self.attend(q[:, : x.shape[1]], k, v, mask), forward_ctx)

    def forward_projected(
        self,
        x: Tensor,
        qkv: Sequence[Tensor],
        forward_ctx: ForwardContext,
        prompt: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Apply the layer as `forward` does, given the queries, keys and values `qkv`.

        The queries are those of `x`. The keys and values may also be of other tokens.
        """
        q, k, v = qkv
        if prompt is not None:
            k, v = map(append_tokens, (k, v), self.project(prompt, forward_ctx, "kv"), strict=True)
        return self.feed_forward(x, self.attend(q, k, v, mask), forward_ctx)

    def project(
        self, x: Tensor, forward_ctx: ForwardContext, projection_names: str = "qkv"
    ) -> list[Tensor]:
        """Normalize tokens and project them to queries, keys and values.

        Args:
            x: The residual stream, [..., width].
            forward_ctx: The precision and the edits.
            projection_names: The projections to compute, as letters of "qkv".

        Returns:
            One tensor in the shape of `x` for each letter.
        """
        return self._project_normalized(
            forward_ctx.run(self.ln_1, x).to(forward_ctx.dtype), forward_ctx, projection_names
        )

    def _project_normalized(
        self, x: Tensor, forward_ctx: ForwardContext, projection_names: str = "qkv"
    ) -> list[Tensor]:
        """Use one matrix product, unless an edit or an exported graph needs the layers apart."""
        layers = [getattr(self, projection_name) for projection_name in projection_names]
        if (
            projection_names not in self._fused_projections
            or forward_ctx.has_edit(*layers)
            or not kernels.can_fuse_projections()
        ):
            return [forward_ctx.run(layer, x) for layer in layers]
        return list(self._fused_projections[projection_names](x).chunk(len(projection_names), -1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return `kernels.compute_attention` with this block's number of heads."""
        return kernels.compute_attention(q, k, v, self.head_count, mask)

    def feed_forward(self, x: Tensor, attended: Tensor, forward_ctx: ForwardContext) -> Tensor:
        """Apply the output projection and the MLP, which are independent for each token.

        Args:
            x: The residual stream, [..., width].
            attended: The output of `attend` for the same tokens.
            forward_ctx: The precision and the edits.

        Returns:
            The next residual stream.
        """
        x = x + forward_ctx.run(self.out, attended)
        normalized = forward_ctx.run(self.ln_2, x).to(forward_ctx.dtype)
        if not forward_ctx.has_edit(self.up, self.down):
            return x + kernels.apply_mlp(normalized, self.up, self.activation, self.down)
        return x + forward_ctx.run(self.down, self.activation(forward_ctx.run(self.up, normalized)))


def load_blocks(
    tower: str,
    weights: Weights,
    depth: int,
    width: int,
    head_count: int,
    mlp_ratio: float,
    use_quick_gelu: bool,
) -> nn.ModuleList:
    """Load the blocks of a transformer with OpenAI's architecture.

    Args:
        tower: "text" or "vision", the prefix of the layers' names.
        weights: The encoder's tensors.
        depth: The number of blocks.
        width: The width of the residual stream.
        head_count: The number of attention heads.
        mlp_ratio: The MLP's width divided by `width`.
        use_quick_gelu: Whether the activation is QuickGELU instead of GELU.

    Returns:
        The blocks, in order.
    """
    activation = kernels.quick_gelu if use_quick_gelu else F.gelu
    return nn.ModuleList(
        Block(
            f"{tower}/{layer}",
            weights.with_prefix(f"transformer.resblocks.{layer}."),
            width,
            head_count,
            int(width * mlp_ratio),
            activation,
        )
        for layer in range(depth)
    )
