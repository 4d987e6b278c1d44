"""Builds the text and image encoders for a backbone's family."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .backbone import Backbone
from .encoders import ImageEncoder, TextEncoder
from .families import Family
from .generic import GenericText, GenericVision
from .open_clip_models import load_model
from .resnet import ResNet
from .siglip_text import SiglipText
from .siglip_vision import SiglipVision
from .text import TextTransformer
from .vision import VisionTransformer
from .weights import Weights


class Towers(NamedTuple):
    """The encoders, with the affine map from cosine similarities to logits."""

    load_text: Callable[[], TextEncoder]
    vision: ImageEncoder
    logit_scale: float
    logit_bias: float


def load_towers(backbone: Backbone, path: Path, device: torch.device, dtype: torch.dtype) -> Towers:
    """Load the image encoder of a backbone, and defer its text encoder and tokenizer.

    Args:
        backbone: The architecture.
        path: The weights file.
        device: The encoders' device.
        dtype: The dtype of the matrix products.

    Returns:
        The frozen image encoder, the loader of the text encoder, and the logit parameters.

    Raises:
        ManiptError: If the file does not match the architecture.
    """
    if backbone.family is Family.GENERIC:
        model = load_model(backbone, path)
        logit_parameters = _convert_logit_parameters(
            model.logit_scale, getattr(model, "logit_bias", None)
        )
        model.to(device)
        return Towers(
            partial(GenericText, backbone, model),
            GenericVision(backbone, model, dtype),
            *logit_parameters,
        )
    weights = Weights.read(path, backbone.name, device, dtype)
    vision: ImageEncoder
    if backbone.family is Family.SIGLIP:
        vision = SiglipVision(backbone, weights.with_prefix("visual.trunk."), dtype)
    else:
        encoder_class = ResNet if backbone.is_resnet else VisionTransformer
        vision = encoder_class(backbone.architecture, weights.with_prefix("visual."), dtype)
    scale = weights.take_scalar("logit_scale")
    bias = weights.take_scalar("logit_bias") if "logit_bias" in weights.tensors else None
    load_text = partial(_load_text_encoder, backbone, weights, dtype)
    return Towers(load_text, vision, *_convert_logit_parameters(scale, bias))


def _load_text_encoder(backbone: Backbone, weights: Weights, dtype: torch.dtype) -> TextEncoder:
    """Leave `weights` unchanged, so that a failed download of the tokenizer can be retried."""
    weights = replace(weights, tensors=dict(weights.tensors))
    text: TextEncoder
    if backbone.family is Family.SIGLIP:
        text = SiglipText(backbone, weights.with_prefix("text."), dtype)
    else:
        text = TextTransformer(backbone.architecture, weights, dtype)
    weights.check_all_taken()
    return text


def _convert_logit_parameters(log_scale: Tensor, bias: Tensor | None) -> tuple[float, float]:
    return log_scale.exp().item(), 0.0 if bias is None else bias.item()
