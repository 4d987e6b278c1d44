"""SigLIP's bidirectional text transformer, with learned context, prompts and edits.

Each token attends to all others, padding included, and the feature is read at the last position.
Texts therefore share no activations, and each is padded to the full context length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.utils.errors import ManiptError

from .backbone import Backbone
from .block import Block
from .edits import Edits, ForwardContext
from .encoders import Prompts, Texts, create_too_long_error, is_any_option_set
from .kernels import tanh_gelu
from .layers import create_frozen_parameter
from .packing import MAX_PACK_TOKENS
from .siglip_tokenizer import SiglipTokenizer
from .text_tower import TextTower
from .weights import Weights


@dataclass(frozen=True)
class PaddedTexts:
    """The texts of one pass through the encoder."""

    tokens: Tensor  # [texts, length] ids; 0 for slots
    slots: Tensor  # [texts, length] the context's row for each position, or -1
    ranks: Tensor  # [texts, length] a deep prompt's row for each position, or -1
    max_prompt_length: int  # of a deep prompt
    lengths: list[int]  # without the padding


class SiglipText(TextTower):
    """The text encoder of SigLIP and SigLIP 2.

    Args:
        backbone: The architecture and the source of the tokenizer.
        weights: The encoder's tensors.
        dtype: The dtype of the matrix products.
    """

    libraries = ("open_clip_torch", "ftfy", "tokenizers")

    def __init__(self, backbone: Backbone, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        config = backbone.architecture["text_cfg"]
        weights = replace(weights, eps=1e-6)
        self.dtype, self.depth, self.width = dtype, config["layers"], config["width"]
        self.max_tokens = config["context_length"]
        width = self.width
        self.tokenizer = SiglipTokenizer(backbone)
        self.embedding = create_frozen_parameter(
            weights.take("token_embedding.weight", config["vocab_size"], width)
        )
        self.positions = create_frozen_parameter(
            weights.take("positional_embedding", self.max_tokens, width)
        )
        activation = tanh_gelu if config.get("act_kwargs") else F.gelu
        sizes = width, config["heads"], int(width * config.get("mlp_ratio", 4))
        self.blocks: Any = nn.ModuleList(
            Block(
                f"text/{i}", weights.with_prefix(f"transformer.resblocks.{i}."), *sizes, activation
            )
            for i in range(self.depth)
        )
        self.ln_final = weights.take_norm("text/ln_final", "ln_final", width)
        self.projection = None
        if config.get("proj_type") != "none":
            self.projection = replace(weights, dtype=torch.float32).take_linear(
                "text/projection", "text_projection.", width, backbone.architecture["embed_dim"]
            )

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without the start and end tokens."""
        return self.tokenizer.encode(text)

    def tokenize_continuation(self, text: str) -> list[int]:
        """Return the token ids of `text` where it follows other words."""
        return self.tokenize(f"a {text}")[len(self.tokenize("a")) :]

    def get_cache_key(self, sentences: Sequence[str]) -> object:
        """Return what determines the tokens of `sentences`, for the cache key."""
        return [self.tokenizer.fingerprint, list(sentences)]

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Return the word embeddings of `tokens`; see `TextEncoder.embed`."""
        return self.embedding[list(tokens)].cpu()

    def prepare(self, texts: Sequence[Sequence[int]]) -> Texts:
        """Lay out the token sequences `texts`; see `TextEncoder.prepare`."""
        start, end = self.tokenizer.special_tokens
        longest = max(texts, key=len)
        length = len(start) + len(longest) + len(end)
        if length > self.max_tokens:
            words = self.tokenizer.decode([token for token in longest if token >= 0])
            raise create_too_long_error(words, length, self.max_tokens)
        sequences = [[*start, *text, *end] for text in texts]
        tokens = torch.tensor(
            [
                text + [self.tokenizer.pad_token_id] * (self.max_tokens - len(text))
                for text in sequences
            ]
        )
        if tokens.max() >= len(self.embedding):
            raise ManiptError(
                f"token id {int(tokens.max())} exceeds vocab_size {len(self.embedding)}; "
                "use the model's tokenizer"
            )
        replaceable = _find_replaceable_tokens(
            tokens, len(start), len(start) + min(map(len, texts))
        )
        ranks = torch.where(replaceable, replaceable.cumsum(1) - 1, -1)
        max_prompt_length = int(replaceable.sum(1).min())
        chunk_size = max(1, MAX_PACK_TOKENS // self.max_tokens)
        tables = torch.stack([tokens.clamp(min=0), (-1 - tokens).clamp(min=-1), ranks])
        ids, slots, ranks = tables.to(self.positions.device)
        chunks = [slice(offset, offset + chunk_size) for offset in range(0, len(texts), chunk_size)]
        return [
            PaddedTexts(
                ids[chunk],
                slots[chunk],
                ranks[chunk],
                max_prompt_length,
                list(map(len, sequences[chunk])),
            )
            for chunk in chunks
        ]

    def forward(
        self,
        texts: Texts,
        context: Tensor | None = None,
        deep: Prompts = (),
        edits: Edits | None = None,
        **options: Any,
    ) -> Tensor:
        """Encode `texts`; see `TextEncoder.forward`."""
        if is_any_option_set(options):
            raise ManiptError(
                "SigLIP's text tower takes only context, deep prompts and edits; "
                "use a backbone such as ViT-B/16"
            )
        encode = partial(self._encode, self.create_forward_context(edits))
        return self._encode_in_chunks(encode, texts, context, deep, not edits)

    def tokens(
        self,
        texts: Texts,
        layer: int,
        context: Tensor | None = None,
        deep: Prompts = (),
        edits: Edits | None = None,
    ) -> Tensor:
        """Return the tokens after one layer.

        Args:
            texts: The result of `prepare`.
            layer: The layer's zero-based index.
            context: The vectors for the slots, [slots, width].
            deep: Deep prompts, as in `forward`.
            edits: The edits, by layer name.

        Returns:
            The tokens, padded with zeros, [texts, max_length, width].

        Raises:
            ManiptError: If `layer` is out of range.
        """
        self._check_layer(layer)
        contexts = self._stack_contexts(context)
        forward_ctx = self.create_forward_context(edits)
        sequences = []
        for chunk in texts:
            (x,) = self._run_blocks(forward_ctx, chunk, contexts, deep, layer + 1, last_only=False)
            sequences += [text[:length] for text, length in zip(x, chunk.lengths, strict=True)]
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True)

    def _encode(
        self, forward_ctx: ForwardContext, texts: PaddedTexts, contexts: Tensor, *deep: Tensor
    ) -> Tensor:
        last = self._run_blocks(forward_ctx, texts, contexts, deep, self.depth, last_only=True)[
            :, :, 0
        ]
        last = forward_ctx.run(self.ln_final, last)
        return last if self.projection is None else forward_ctx.run(self.projection, last)

    def _run_blocks(
        self,
        forward_ctx: ForwardContext,
        texts: PaddedTexts,
        contexts: Tensor,
        deep: Prompts,
        depth: int,
        last_only: bool,
    ) -> Tensor:
        x = F.embedding(texts.tokens, self.embedding).expand(contexts.shape[0], -1, -1, -1)
        if contexts.shape[1]:
            x = _fill_positions(x, texts.slots, contexts)
        x = x + self.positions  # [contexts, texts, length, width]
        for layer, block in enumerate(self.blocks[:depth]):
            if 0 < layer <= len(deep):
                x = _apply_deep_prompt(x, texts, deep[layer - 1])
            x = x.flatten(0, 1)
            if last_only and layer == depth - 1:  # The other tokens need no query and no MLP.
                k, v = block.project(x, forward_ctx, "kv")
                x = x[:, -1:]
                (q,) = block.project(x, forward_ctx, "q")
            else:
                q, k, v = block.project(x, forward_ctx)
            x = block.feed_forward(x, block.attend(q, k, v), forward_ctx)
            x = x.unflatten(0, (-1, len(texts.tokens)))
        return x


def _find_replaceable_tokens(tokens: Tensor, start: int, stop: int) -> Tensor:
    """Return the mask of the slots and, if those come first, of the shared words after them."""
    slots = tokens < 0
    slot_count = int(slots[0].sum())
    if not (slots[:, start : start + slot_count].all() and (slots.sum(1) == slot_count).all()):
        return slots
    shared = ((tokens == tokens[0]) | slots).all(0)[start:stop]
    leading = torch.zeros_like(slots)
    leading[:, start:stop] = shared.cumprod(0).bool()
    return leading


def _fill_positions(x: Tensor, rows: Tensor, vectors: Tensor) -> Tensor:
    """Replace the tokens of `x` with `vectors[:, rows]` where `rows` is not negative.

    Unlike indexing, an embedding sums the gradients of a repeated row in a fixed order.
    """
    replacements = F.embedding(rows.clamp(min=0), vectors.transpose(0, 1).flatten(1))
    replacements = replacements.unflatten(2, (-1, x.shape[-1])).permute(2, 0, 1, 3)
    return torch.where(rows[..., None] >= 0, replacements, x)


def _apply_deep_prompt(x: Tensor, texts: PaddedTexts, prompt: Tensor) -> Tensor:
    prompt_length = prompt.shape[-2]
    if prompt_length > texts.max_prompt_length:
        raise ManiptError(
            f"a deep prompt of {prompt_length} vectors does not fit texts with "
            f"{texts.max_prompt_length} slots"
        )
    rows = torch.where(texts.ranks < prompt_length, texts.ranks, -1)
    return _fill_positions(x, rows, prompt if prompt.ndim == 3 else prompt[None])
