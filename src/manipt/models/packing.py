"""Packs texts so that the text encoder computes no token twice and almost no padding.

Attention is causal, so the common prefix of all texts has the same activations in each, and tokens
after the end token have no effect. A pack is the prefix followed by rows of equal length. Each row
holds the suffixes of several texts, which a mask separates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_ROW_TOKENS = 64  # longer rows have less padding but more masked attention
MAX_PACK_TOKENS = 4096  # bounds the memory of one pass through the tower


@dataclass(frozen=True)
class Pack:
    """The texts of one pass through the causal text encoder."""

    prefix_length: int  # number of shared tokens
    tokens: Tensor  # [prefix + rows * length] ids; 0 for slots and padding
    positions: Tensor  # [prefix + rows * length]
    slot_indices: Tensor  # [slots] indices into `tokens`
    slots: Tensor  # [slots] row indices in the context
    slot_ranks: Tensor  # [slots] how many slots precede each in its text
    min_slot_count: int  # the minimum number of slots in a text
    has_leading_slots: bool  # whether every text's slots directly follow its start token
    mask: Tensor  # [rows, 1, length, prefix + length] True where a token may attend
    ends: Tensor  # [texts] indices of the end tokens, counted from the first row
    spans: list[tuple[int, int]]  # the range of each text's suffix, counted likewise


def pack_texts(texts: Sequence[Sequence[int]], device: torch.device) -> list[Pack]:
    """Pack token sequences.

    Args:
        texts: Token ids and slots, each from a start token to an end token.
        device: The device of the packs' tensors.

    Returns:
        Packs of at most about `MAX_PACK_TOKENS` tokens, with the texts in their original order.
    """
    min_length = min(map(len, texts))
    # The end token is never shared: it is where a text's feature is read.
    prefix_length = next(
        (i for i in range(min_length - 1) if any(text[i] != texts[0][i] for text in texts)),
        min_length - 1,
    )
    suffixes = [text[prefix_length:] for text in texts]
    length = max(MIN_ROW_TOKENS, *map(len, suffixes))
    rows = list(_fill_rows(suffixes, length))
    rows_per_pack = max(1, MAX_PACK_TOKENS // length)
    return [
        _build_pack(texts[0][:prefix_length], rows[i : i + rows_per_pack], device)
        for i in range(0, len(rows), rows_per_pack)
    ]


def _fill_rows(suffixes: list[Sequence[int]], length: int) -> Iterator[list[Sequence[int]]]:
    row: list[Sequence[int]] = []
    used_length = 0
    for suffix in suffixes:
        if used_length + len(suffix) > length:
            yield row
            row, used_length = [], 0
        row.append(suffix)
        used_length += len(suffix)
    yield row


def _build_pack(
    prefix: Sequence[int], rows: list[list[Sequence[int]]], device: torch.device
) -> Pack:
    length = max(sum(map(len, row)) for row in rows)
    tokens, positions = list(prefix), list(range(len(prefix)))
    prefix_slots = [position for position, token in enumerate(prefix) if token < 0]
    ranks, slot_counts, has_leading_slots = list(range(len(prefix_slots))), [], True
    text_ids: list[int] = []
    spans: list[tuple[int, int]] = []
    for row in rows:
        for suffix in row:
            tokens += suffix
            positions += range(len(prefix), len(prefix) + len(suffix))
            spans.append((len(text_ids), len(text_ids) + len(suffix)))
            text_ids += [len(spans)] * len(suffix)
            slots = prefix_slots + [len(prefix) + i for i, token in enumerate(suffix) if token < 0]
            ranks += range(len(prefix_slots), len(slots))
            slot_counts.append(len(slots))
            has_leading_slots &= not slots or slots[-1] == len(slots)
        padding = -len(text_ids) % length
        tokens += [0] * padding
        positions += [0] * padding
        text_ids += [-1] * padding

    def to_tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    text_id = to_tensor(text_ids).view(len(rows), 1, length, 1)
    causal_mask = (text_id == text_id.mT).tril()
    return Pack(
        prefix_length=len(prefix),
        tokens=to_tensor(tokens).clamp(min=0),
        positions=to_tensor(positions),
        slot_indices=to_tensor([index for index, token in enumerate(tokens) if token < 0]),
        slots=to_tensor([-1 - token for token in tokens if token < 0]),
        slot_ranks=to_tensor(ranks),
        min_slot_count=min(slot_counts),
        has_leading_slots=has_leading_slots,
        mask=torch.cat([causal_mask.new_ones(len(rows), 1, length, len(prefix)), causal_mask], -1),
        ends=to_tensor([stop - 1 for _, stop in spans]),
        spans=spans,
    )
