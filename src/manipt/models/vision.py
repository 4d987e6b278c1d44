"""CLIP's vision transformer, with prompts, extra tokens and edits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .block import append_tokens, embed_patches, load_blocks
from .edits import Edits
from .encoders import (
    GRID_SIZE,
    ImageEncoder,
    ImageEncoderOutput,
    Prompts,
    pool_inner_features,
    select_inner_layers,
)
from .layers import Linear, create_frozen_parameter
from .weights import Weights

# Maps a layer's index and its input's extra tokens to their replacements, or to None.
Rewrite = Callable[[int, Tensor], Tensor | None]


class VisionTransformer(ImageEncoder):
    """The ViT image encoder of OpenAI's architecture.

    Args:
        architecture: open_clip's `model_cfg`.
        weights: The encoder's tensors.
        dtype: The dtype of the matrix products.
    """

    def __init__(self, architecture: dict[str, Any], weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        config = architecture["vision_cfg"]
        self.dtype, self.depth, self.width = dtype, config["layers"], config["width"]
        self.patch_size = size = config["patch_size"]
        self.grid_size = config["image_size"] // size
        width = self.width
        self.inner_sizes = 3 * width, GRID_SIZE**2 * width
        patch_weight = weights.take("conv1.weight", width, 3, size, size)
        self.patches = Linear("vision/patches", patch_weight.flatten(1))
        self.class_token = create_frozen_parameter(weights.take("class_embedding", width))
        self.positions = create_frozen_parameter(
            weights.take("positional_embedding", 1 + self.grid_size**2, width)
        )
        self.ln_pre = weights.take_norm("vision/ln_pre", "ln_pre", width)
        head_count = width // config.get("head_width", 64)
        use_quick_gelu = architecture.get("quick_gelu", False)
        self.blocks: Any = load_blocks(
            "vision",
            weights,
            self.depth,
            width,
            head_count,
            config.get("mlp_ratio", 4),
            use_quick_gelu,
        )
        self.ln_post = weights.take_norm("vision/ln_post", "ln_post", width)
        projection = weights.take("proj", width, architecture["embed_dim"])
        self.projection = Linear("vision/projection", projection.T.contiguous())

    def stem(self, pixels: Tensor, edits: Edits | None = None) -> Sequence[Tensor]:
        """Return the tokens [images, 1 + patches, width], and the first block's q, k and v."""
        forward_ctx = self.create_forward_context(edits)
        patches = embed_patches(self.patches, pixels, self.patch_size, forward_ctx)
        x = torch.cat([self.class_token.expand(patches.shape[0], 1, -1), patches], 1)
        x = forward_ctx.run(self.ln_pre, x + self.positions)
        return x, *self.blocks[0].project(x, forward_ctx)

    def forward(  # type: ignore[override]
        self,
        stem: Sequence[Tensor],
        prompts: Prompts = (),
        *,
        edits: Edits | None = None,
        extra: Tensor | None = None,
        mask: Tensor | None = None,
        layers: Sequence[int] = (),
        rewrite: Rewrite | None = None,
    ) -> ImageEncoderOutput:
        """Encode the result of `stem`; see `Images.encode` for the options."""
        self._check_layers(prompts, layers)
        forward_ctx = self.create_forward_context(edits)
        x, *qkv = stem  # `qkv` is empty whenever the projections of `x` are unknown.
        extra_start = x.shape[1]
        if extra is not None:
            extra = forward_ctx.run(self.ln_pre, extra)
            x, *qkv = map(
                append_tokens,
                stem,
                (extra, *self.blocks[0].project(extra, forward_ctx)),
                strict=True,
            )
            if mask is None:
                mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool)
                mask[:extra_start, extra_start:] = False
        extra_end = x.shape[1]
        tokens = {}

        for layer, block in enumerate(self.blocks):
            is_last = layer == self.depth - 1
            rewritten = rewrite(layer, x[:, extra_start:extra_end]) if rewrite else None
            if rewritten is not None:
                x = torch.cat(
                    [x[:, :extra_start], rewritten.expand(x.shape[0], -1, -1), x[:, extra_end:]], 1
                )
                extra_end, qkv = extra_start + rewritten.shape[-2], []
            prompt = prompts[layer] if layer < len(prompts) else None
            if prompt is not None and not layer:
                prompt = forward_ctx.run(self.ln_pre, prompt)
            # Prompt tokens before the last prompted layer supply only keys and values. Those of
            # that layer join the residual stream.
            if prompt is not None and layer == len(prompts) - 1 and not is_last:
                x, prompt, qkv = append_tokens(x, prompt), None, []
            key_count = x.shape[1] + (0 if prompt is None else prompt.shape[-2])
            if is_last and layer not in layers:  # No patch is read, so none needs a query.
                keys_and_values = block.project(x, forward_ctx, "kv")
                x = torch.cat([x[:, :1], x[:, extra_start:extra_end]], 1)
                qkv = [*block.project(x, forward_ctx, "q"), *keys_and_values]
                if mask is not None and mask.shape[-2] > 1:
                    mask = torch.cat([mask[..., :1, :], mask[..., extra_start:extra_end, :]], -2)
                extra_start, extra_end = 1, x.shape[1]
            layer_mask = _pad_mask(mask, x.shape[1], key_count)
            if qkv:
                x, qkv = block.forward_projected(x, qkv, forward_ctx, prompt, layer_mask), []
            else:
                x = block(x, forward_ctx, prompt, layer_mask)
            if layer in layers:
                tokens[layer] = x

        outputs = torch.cat([x[:, :1], x[:, extra_start:extra_end]], 1)
        outputs = forward_ctx.run(self.projection, forward_ctx.run(self.ln_post, outputs))
        return ImageEncoderOutput(
            outputs[:, 0],
            outputs[:, 1:] if extra_end > extra_start else None,
            [tokens[i] for i in layers],
        )

    def extract_features(self, stem: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Pool the inner features from the patch tokens, without the class token."""
        encoded = self(stem, layers=select_inner_layers(self.depth))
        maps = [x[:, 1:].unflatten(1, (self.grid_size, self.grid_size)) for x in encoded.tokens]
        return encoded.features, pool_inner_features(maps, normalize=True)


def _pad_mask(mask: Tensor | None, query_count: int, key_count: int) -> Tensor | None:
    """Extend `mask` over the prompt tokens, which attend to all tokens and are visible to all."""
    if mask is None:
        return None
    rows = query_count - mask.shape[-2] if mask.shape[-2] > 1 else 0
    columns = max(0, key_count - mask.shape[-1])
    return F.pad(mask[..., :key_count], (0, columns, 0, rows), value=True)
