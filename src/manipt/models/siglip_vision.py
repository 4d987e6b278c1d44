"""SigLIP's vision transformer, with prompts and edits.

It has no class token. An attention pool reads the patches, and the prompts act through those.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.utils.errors import ManiptError

from .backbone import Backbone
from .block import Block, append_tokens, embed_patches
from .edits import Edits, ForwardContext
from .encoders import (
    GRID_SIZE,
    ImageEncoder,
    ImageEncoderOutput,
    Prompts,
    is_any_option_set,
    pool_inner_features,
    select_inner_layers,
)
from .families import parse_siglip_vit
from .kernels import Activation, compute_attention, tanh_gelu
from .layers import Linear, create_frozen_parameter
from .weights import Weights

TIMM_NAMES = {  # from timm's name of a block's tensor to open_clip's
    "norm1.": "ln_1.",
    "norm2.": "ln_2.",
    "attn.qkv.": "attn.in_proj_",
    "attn.proj.": "attn.out_proj.",
    "mlp.fc1.": "mlp.c_fc.",
    "mlp.fc2.": "mlp.c_proj.",
}


class AttentionPool(nn.Module):
    """Pools the patches with one learned query and an MLP, in fp32.

    Args:
        weights: The pool's tensors, under timm's names.
        width: The width of the tokens.
        head_count: The number of attention heads.
        hidden_width: The width of the MLP.
        activation: The MLP's activation function.
    """

    def __init__(
        self,
        weights: Weights,
        width: int,
        head_count: int,
        hidden_width: int,
        activation: Activation,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.activation = activation
        self.latent = create_frozen_parameter(weights.take("latent", 1, 1, width))
        self.q = weights.take_linear("vision/pool_q", "q.", width, width)
        self.kv = weights.take_linear("vision/pool_kv", "kv.", width, 2 * width)
        self.out = weights.take_linear("vision/pool_out", "proj.", width, width)
        self.norm = weights.take_norm("vision/pool_ln", "norm", width)
        self.up = weights.take_linear("vision/pool_up", "mlp.fc1.", width, hidden_width)
        self.down = weights.take_linear("vision/pool_down", "mlp.fc2.", hidden_width, width)

    def forward(self, patches: Tensor, forward_ctx: ForwardContext) -> Tensor:
        """Return the features [images, width] of `patches` [images, patches, width]."""
        q = forward_ctx.run(self.q, self.latent).expand(patches.shape[0], -1, -1)
        k, v = forward_ctx.run(self.kv, patches).chunk(2, -1)
        x = forward_ctx.run(self.out, compute_attention(q, k, v, self.head_count)[:, 0])
        hidden = self.activation(forward_ctx.run(self.up, forward_ctx.run(self.norm, x)))
        return x + forward_ctx.run(self.down, hidden)


class SiglipVision(ImageEncoder):
    """The image encoder of SigLIP and SigLIP 2 at a fixed resolution.

    Args:
        backbone: The architecture.
        weights: The encoder's tensors, under timm's names.
        dtype: The dtype of the matrix products.
    """

    def __init__(self, backbone: Backbone, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        vit = parse_siglip_vit(backbone.architecture["vision_cfg"])
        assert vit is not None
        weights = replace(weights, eps=1e-6)
        self.dtype, self.depth, self.width = dtype, vit.depth, vit.embed_dim
        self.patch_size = size = vit.patch_size
        self.grid_size = backbone.image_size // size
        width = self.width
        self.inner_sizes = 3 * width, GRID_SIZE**2 * width
        patch_weight = weights.take("patch_embed.proj.weight", width, 3, size, size)
        bias = weights.take("patch_embed.proj.bias", width)
        self.patches = Linear("vision/patches", patch_weight.flatten(1), bias)
        self.positions = create_frozen_parameter(
            weights.take("pos_embed", 1, self.grid_size**2, width)
        )
        activation = tanh_gelu if vit.act_layer == "gelu_tanh" else F.gelu
        block_arguments = width, vit.num_heads, int(width * vit.mlp_ratio), activation
        self.blocks: Any = nn.ModuleList(
            Block(
                f"vision/{i}",
                weights.with_prefix(f"blocks.{i}.").rename_prefixes(TIMM_NAMES),
                *block_arguments,
            )
            for i in range(self.depth)
        )
        self.ln_post = weights.take_norm("vision/ln_post", "norm", width)
        fp32_weights = replace(weights, dtype=torch.float32)
        self.pool = AttentionPool(fp32_weights.with_prefix("attn_pool."), *block_arguments)

    def stem(self, pixels: Tensor, edits: Edits | None = None) -> Sequence[Tensor]:
        """Return the tokens [images, patches, width], and the first block's q, k and v."""
        forward_ctx = self.create_forward_context(edits)
        x = embed_patches(self.patches, pixels, self.patch_size, forward_ctx) + self.positions
        return x, *self.blocks[0].project(x, forward_ctx)

    def forward(
        self,
        stem: Sequence[Tensor],
        prompts: Prompts = (),
        *,
        edits: Edits | None = None,
        mask: Tensor | None = None,
        layers: Sequence[int] = (),
        **options: Any,
    ) -> ImageEncoderOutput:
        """See `Images.encode`. `mask` has one row for all queries, over patches and prompts."""
        self._check_layers(prompts, layers)
        forward_ctx = self.create_forward_context(edits)
        x, *qkv = stem
        patch_count = x.shape[1]
        tokens = {}
        key_count = patch_count + (prompts[0].shape[-2] if len(prompts) else 0)
        if is_any_option_set(options) or (mask is not None and mask.shape[-2:] != (1, key_count)):
            raise ManiptError(
                "SigLIP has no class token, so it takes no extra tokens or masks; "
                "use a backbone such as ViT-B/16"
            )
        for layer, block in enumerate(self.blocks):
            prompt = prompts[layer] if layer < len(prompts) else None
            # Prompt tokens before the last prompted layer supply only keys and values. Those of
            # that layer join the residual stream.
            if layer == len(prompts) - 1 and layer < self.depth - 1:
                x = block(append_tokens(x, prompts[layer]), forward_ctx, None, mask)
            elif layer:
                x = block(x, forward_ctx, prompt, mask)
            else:  # The stem holds the first layer's projections.
                x = block.forward_projected(x, qkv, forward_ctx, prompt, mask)
            if layer in layers:
                tokens[layer] = x
        features = self.pool(forward_ctx.run(self.ln_post, x[:, :patch_count]), forward_ctx)
        return ImageEncoderOutput(features, tokens=[tokens[layer] for layer in layers])

    def extract_features(self, stem: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the frozen features and the pooled inner activations of `stem`."""
        encoded = self(stem, layers=select_inner_layers(self.depth))
        maps = [x.unflatten(1, (self.grid_size, self.grid_size)) for x in encoded.tokens]
        return encoded.features, pool_inner_features(maps, normalize=True)
