"""Encoders that wrap open_clip's modules for any architecture, and provide only frozen features."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt.utils.errors import ManiptError

from .backbone import Backbone
from .edits import Edits
from .encoders import (
    GRID_SIZE,
    ImageEncoder,
    ImageEncoderOutput,
    Prompts,
    TextEncoder,
    Texts,
    create_too_long_error,
    is_any_option_set,
    pool_inner_features,
    select_inner_layers,
)
from .kernels import autocast, select_autocast_dtype
from .layers import LayerNorm, Linear
from .open_clip_models import load_tokenizer
from .packing import MAX_PACK_TOKENS


def _create_frozen_only_error(name: str) -> ManiptError:
    return ManiptError(
        f"{name} gives only frozen features, and takes no prompts, tokens or edits; "
        "use a backbone such as ViT-B/16 or SigLIP"
    )


class GenericText(TextEncoder):
    """Runs in fp32, since some language models overflow in fp16 and each text is encoded once.

    Args:
        backbone: The source of the tokenizer.
        model: The open_clip model.
    """

    depth = width = 0
    dtype = torch.float32
    libraries = ("open_clip_torch", "transformers")

    def __init__(self, backbone: Backbone, model: Any) -> None:
        super().__init__()
        self.name = backbone.name
        self.model = model
        self.tokenizer = load_tokenizer(backbone)

    def layers(self, *roles: str) -> dict[str, Linear | LayerNorm]:
        """Raise ManiptError, because this encoder gives only frozen features."""
        raise _create_frozen_only_error(self.name)

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without the start and end tokens."""
        return self.tokenizer.encode(text)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Raise ManiptError, because this encoder gives only frozen features."""
        raise _create_frozen_only_error(self.name)

    def prepare(self, texts: Sequence[Sequence[int]]) -> Texts:
        """Raise ManiptError, because this encoder gives only frozen features."""
        raise _create_frozen_only_error(self.name)

    def prepare_sentences(self, sentences: Sequence[str]) -> Texts:
        """Tokenize and lay out `sentences`, which have no slots."""
        max_tokens = self.tokenizer.context_length
        for sentence in sentences:
            length = len(self.tokenizer.encode(sentence, add_special_tokens=True))
            if length > max_tokens:
                raise create_too_long_error(sentence, length, max_tokens)
        tokens = self.tokenizer(list(sentences)).to(self.model.logit_scale.device)
        return tokens.split(max(1, MAX_PACK_TOKENS // max_tokens))

    def get_cache_key(self, sentences: Sequence[str]) -> object:
        """Return what determines the tokens of `sentences`, for the cache key."""
        return self.tokenizer(list(sentences)).tolist()

    def forward(
        self,
        texts: Texts,
        context: Tensor | None = None,
        deep: Prompts = (),
        edits: Edits | None = None,
        **options: Any,
    ) -> Tensor:
        """Encode `texts`; see `TextEncoder.forward`."""
        if context is not None or len(deep) or edits or is_any_option_set(options):
            raise _create_frozen_only_error(self.name)
        return torch.cat([self.model.encode_text(chunk, normalize=False) for chunk in texts])


class GenericVision(ImageEncoder):
    """Runs in fp32 on a CPU, and under autocast on other devices.

    Args:
        backbone: The model's name and image size.
        model: The open_clip model.
        dtype: The autocast dtype.
    """

    depth = width = 0
    libraries = ("open_clip_torch", "timm")

    def __init__(self, backbone: Backbone, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        device, size = model.logit_scale.device, backbone.image_size
        self.name = backbone.name
        self.model = model
        self.dtype = torch.float32  # until `_select_stages` has compared its outputs
        self._stages: list[int] = []  # the layers whose maps `extract_features` reads
        self._is_transformer = False
        self._select_stages(
            torch.linspace(-1, 1, 3 * size**2, device=device).view(1, 3, size, size)
        )
        self.dtype = select_autocast_dtype(device, dtype)

    @torch.no_grad()
    def _select_stages(self, pixels: Tensor) -> None:
        """Probe `forward_intermediates`, which some towers lack or pool differently."""
        features = self(self.stem(pixels)).features
        self.inner_sizes = features.shape[1], features.shape[1]
        with suppress(AttributeError, AssertionError, LookupError, RuntimeError, TypeError,
                      ValueError):  # fmt: skip
            maps = self.model.visual.forward_intermediates(pixels)["image_intermediates"]
            self._is_transformer = len({stage.shape for stage in maps}) == 1
            last_three = [max(0, len(maps) - offset) for offset in (3, 2, 1)]
            stages = select_inner_layers(len(maps)) if self._is_transformer else last_three
            pooled, inner = self._extract_stage_features(pixels, stages)
            if pooled.shape == features.shape and torch.allclose(pooled, features, 1e-3, 1e-4):
                grid_width = GRID_SIZE**2 * maps[stages[1]].shape[1]
                self._stages, self.inner_sizes = stages, (inner.shape[1] - grid_width, grid_width)

    def layers(self, *roles: str) -> dict[str, Linear | LayerNorm]:
        """Raise ManiptError, because this encoder gives only frozen features."""
        raise _create_frozen_only_error(self.name)

    def stem(self, pixels: Tensor, edits: Edits | None = None) -> Sequence[Tensor]:
        """Return the work on `pixels` that calls can share; see `ImageEncoder.stem`."""
        return (pixels,)

    def forward(
        self, stem: Sequence[Tensor], prompts: Prompts = (), **options: Any
    ) -> ImageEncoderOutput:
        """Encode the result of `stem`; see `Images.encode` for the options."""
        if len(prompts) or is_any_option_set(options):
            raise _create_frozen_only_error(self.name)
        with autocast(stem[0].device, self.dtype):
            return ImageEncoderOutput(self.model.encode_image(stem[0], normalize=False).float())

    def extract_features(self, stem: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Without inner feature maps, the normalized feature replaces both inner features."""
        if self._stages:
            return self._extract_stage_features(stem[0], self._stages)
        features = self(stem).features
        return features, F.normalize(features, dim=-1).repeat(1, 2)

    def _extract_stage_features(self, pixels: Tensor, stages: list[int]) -> tuple[Tensor, Tensor]:
        indices = sorted(set(stages))
        with autocast(pixels.device, self.dtype):
            output = self.model.visual.forward_intermediates(pixels, indices=indices)
        maps_by_stage = dict(zip(indices, output["image_intermediates"], strict=True))
        maps = [maps_by_stage[stage].permute(0, 2, 3, 1) for stage in stages]
        inner = pool_inner_features(maps, normalize=self._is_transformer)
        return output["image_features"].float(), inner
