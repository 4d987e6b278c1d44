"""CLIP's causal text transformer over packed texts, with learned context, prompts and edits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from manipt.utils.errors import ManiptError

from .block import load_blocks
from .edits import Edits, ForwardContext
from .encoders import Prompts, Texts
from .layers import Linear, create_frozen_parameter
from .open_clip_files import get_tokenizer
from .packing import Pack, pack_texts
from .text_tower import TextTower
from .weights import Weights


class TextTransformer(TextTower):
    """The text encoder of OpenAI's architecture.

    Args:
        architecture: open_clip's `model_cfg`.
        weights: The model's tensors.
        dtype: The dtype of the matrix products.
    """

    def __init__(self, architecture: dict[str, Any], weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        config = architecture["text_cfg"]
        self.dtype, self.depth, self.width = dtype, config["layers"], config["width"]
        self.max_tokens = config.get("context_length", 77)
        width = self.width
        vocab_size = config.get("vocab_size", 49408)
        self.embedding = create_frozen_parameter(
            weights.take("token_embedding.weight", vocab_size, width)
        )
        self.positions = create_frozen_parameter(
            weights.take("positional_embedding", self.max_tokens, width)
        )
        head_count = config.get("heads", 8)
        use_quick_gelu = architecture.get("quick_gelu", False)
        self.blocks: Any = load_blocks(
            "text",
            weights,
            self.depth,
            width,
            head_count,
            config.get("mlp_ratio", 4),
            use_quick_gelu,
        )
        self.ln_final = weights.take_norm("text/ln_final", "ln_final", width)
        projection = weights.take("text_projection", width, architecture["embed_dim"])
        self.projection = Linear("text/projection", projection.T.contiguous())

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without the start and end tokens."""
        return get_tokenizer().encode(text)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Return the word embeddings of `tokens`; see `TextEncoder.embed`."""
        return self.embedding[list(tokens)].cpu()

    def prepare(self, texts: Sequence[Sequence[int]]) -> Texts:
        """Lay out the token sequences `texts`; see `TextEncoder.prepare`."""
        longest = max(texts, key=len)
        if len(longest) + 2 > self.max_tokens:
            words = get_tokenizer().decode([token for token in longest if token >= 0]).strip()
            raise ManiptError(
                f"the prompt for {words[:60]!r} has {len(longest) + 2} tokens and CLIP takes "
                f"{self.max_tokens}; shorten that text or use fewer context vectors"
            )
        start, end = get_tokenizer().sot_token_id, get_tokenizer().eot_token_id
        return pack_texts([[start, *text, end] for text in texts], self.positions.device)

    def forward(
        self,
        texts: Texts,
        context: Tensor | None = None,
        deep: Prompts = (),
        edits: Edits | None = None,
        inserted: Prompts = (),
    ) -> Tensor:
        """Encode prepared texts as `TextEncoder.forward` does, with optional inserted tokens.

        `inserted` holds vectors for each of the last layers, in layer order. They follow the start
        token, have no positional embedding, and replace those of the previous layer.
        """
        free_layer_count = self.depth - 1 - len(deep) if len(deep) else self.depth
        if len(inserted) > max(0, free_layer_count):
            raise ManiptError(
                f"`inserted` has {len(inserted)} layers, but only {free_layer_count} layers of the "
                "text encoder have no deep prompt"
            )
        encode = partial(self._encode, self.create_forward_context(edits), inserted)
        return self._encode_in_chunks(encode, texts, context, deep, not (edits or len(inserted)))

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
        for pack in texts:
            (x,) = self._run_blocks(forward_ctx, pack, contexts, deep, layer + 1, ends_only=False)
            prefix, rows = x[: pack.prefix_length], x[pack.prefix_length :]
            sequences += [torch.cat([prefix, rows[start:stop]]) for start, stop in pack.spans]
        return pad_sequence(sequences, batch_first=True)

    def _encode(
        self,
        forward_ctx: ForwardContext,
        inserted: Prompts,
        pack: Pack,
        contexts: Tensor,
        *deep: Tensor,
    ) -> Tensor:
        ends = self._run_blocks(
            forward_ctx, pack, contexts, deep, self.depth, ends_only=True, inserted=inserted
        )
        return forward_ctx.run(self.projection, forward_ctx.run(self.ln_final, ends))

    def _run_blocks(
        self,
        forward_ctx: ForwardContext,
        pack: Pack,
        contexts: Tensor,
        deep: Prompts,
        depth: int,
        ends_only: bool,
        inserted: Prompts = (),
    ) -> Tensor:
        context_count = contexts.shape[0]
        prefix_length = pack.prefix_length
        x = self._embed_pack(pack, contexts)  # [contexts, prefix + rows * length, width]
        row_count, _, row_length, _ = pack.mask.shape
        mask = pack.mask.repeat(context_count, 1, 1, 1)
        prefix_mask = mask.new_ones(prefix_length, prefix_length).tril()

        def split_rows(tensor: Tensor) -> Tensor:
            return tensor.reshape(context_count * row_count, row_length, self.width)

        def prepend_prefix(prefix: Tensor, suffixes: Tensor) -> Tensor:
            return torch.cat(
                [prefix[:, None].expand(-1, row_count, -1, -1).flatten(0, 1), split_rows(suffixes)],
                1,
            )

        for layer, block in enumerate(self.blocks[:depth]):
            if 0 < layer <= len(deep):
                x = _apply_deep_prompt(x, pack, deep[layer - 1])
            if layer >= self.depth - len(inserted):  # All texts share them, so the prefix grows.
                vectors = inserted[layer - self.depth]
                inserted_count = prefix_length - pack.prefix_length
                x = torch.cat(
                    [x[:, :1], vectors.expand(context_count, -1, -1), x[:, 1 + inserted_count :]], 1
                )
                prefix_length = pack.prefix_length + len(vectors)
                mask = F.pad(mask, (len(vectors) - inserted_count, 0), value=True)
                prefix_mask = mask.new_ones(prefix_length, prefix_length).tril()
            (prefix_q, q), (prefix_k, k), (prefix_v, v) = (
                tensor.split([prefix_length, row_count * row_length], 1)
                for tensor in block.project(x, forward_ctx)
            )
            attended = block.attend(
                split_rows(q), prepend_prefix(prefix_k, k), prepend_prefix(prefix_v, v), mask
            )
            attended = attended.reshape(context_count, -1, self.width)
            if ends_only and layer == depth - 1:
                x, attended = x[:, prefix_length + pack.ends], attended[:, pack.ends]
            else:
                attended = torch.cat(
                    [block.attend(prefix_q, prefix_k, prefix_v, prefix_mask), attended], 1
                )
            x = block.feed_forward(x, attended, forward_ctx)
        return x

    def _embed_pack(self, pack: Pack, contexts: Tensor) -> Tensor:
        x = F.embedding(pack.tokens, self.embedding).expand(contexts.shape[0], -1, -1)
        if len(pack.slots):
            x = x.index_copy(1, pack.slot_indices, _gather_rows(contexts, pack.slots))
        return x + self.positions[pack.positions]


def _gather_rows(vectors: Tensor, indices: Tensor) -> Tensor:
    """Return `vectors[:, indices]`, summing a repeated row's gradients in a fixed order."""
    rows = F.embedding(indices, vectors.transpose(0, 1).flatten(1))
    return rows.unflatten(1, (-1, vectors.shape[-1])).transpose(0, 1)


def _apply_deep_prompt(x: Tensor, pack: Pack, prompt: Tensor) -> Tensor:
    """Replace each text's i-th slot, or a shared word after the slots, with `prompt[i]`."""
    prompt = prompt.expand(x.shape[0], -1, -1)
    prompt_length = prompt.shape[-2]
    if pack.has_leading_slots and prompt_length < pack.prefix_length:
        return torch.cat([x[:, :1], prompt, x[:, 1 + prompt_length :]], 1)
    if prompt_length > pack.min_slot_count:
        raise ManiptError(
            f"a deep prompt of {prompt_length} vectors does not fit texts with "
            f"{pack.min_slot_count} slots"
        )
    replacements = _gather_rows(prompt, pack.slot_ranks.clamp(max=prompt_length - 1))
    replacements = torch.where(
        pack.slot_ranks[:, None] < prompt_length, replacements, x[:, pack.slot_indices]
    )
    return x.index_copy(1, pack.slot_indices, replacements)
