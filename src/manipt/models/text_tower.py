"""The base class of the causal and the bidirectional text transformer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from manipt.utils.errors import ManiptError

from .edits import Edits, ForwardContext
from .encoders import Prompts, TextEncoder, Texts
from .kernels import is_cpu_bf16
from .packing import MAX_PACK_TOKENS

# Above this token count, activation checkpointing recomputes activations in the backward pass.
CHECKPOINT_THRESHOLD_TOKENS = 4 * MAX_PACK_TOKENS


class TextTower(TextEncoder):
    """A text transformer that accepts prompts and edits, and encodes texts in chunks."""

    positions: Tensor

    def create_forward_context(self, edits: Edits | None) -> ForwardContext:
        """Use fp32 instead of CPU bf16 at inference, where an error would bias a whole class."""
        use_fp32 = not torch.is_grad_enabled() and is_cpu_bf16(self.dtype, self.positions.device)
        return (
            super()
            .create_forward_context(edits)
            ._replace(dtype=torch.float32 if use_fp32 else self.dtype)
        )

    def _encode_in_chunks(
        self,
        encode: Callable[..., Tensor],
        texts: Texts,
        context: Tensor | None,
        deep: Prompts,
        use_reentrant: bool,
    ) -> Tensor:
        """Call `encode(chunk, contexts, *deep)` on each chunk, and concatenate the features.

        Reentrant checkpointing needs less memory, but differentiates only with respect to
        arguments.
        """
        contexts = self._stack_contexts(context)
        token_count = sum(chunk.tokens.numel() for chunk in texts)
        if (
            torch.is_grad_enabled()
            and token_count * contexts.shape[0] > CHECKPOINT_THRESHOLD_TOKENS
        ):
            encode = partial(checkpoint, encode, use_reentrant=use_reentrant)
        # An exported graph cannot loop over a batch of unknown size.
        is_exporting = torch.compiler.is_exporting()
        groups = (
            [contexts] if is_exporting else contexts.split(max(1, MAX_PACK_TOKENS // token_count))
        )
        features = torch.cat(
            [torch.cat([encode(chunk, group, *deep) for chunk in texts], 1) for group in groups]
        )
        return features if contexts is context else features[0]

    def _stack_contexts(self, context: Tensor | None) -> Tensor:
        """Return zero, one or several contexts as one tensor [n, slots, width]."""
        if context is None:
            return self.positions.new_empty(1, 0, self.width)
        return context if context.ndim == 3 else context[None]

    def _check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.depth:
            raise ManiptError(
                f"layer={layer} is not in the text encoder; use 0 to {self.depth - 1}"
            )
