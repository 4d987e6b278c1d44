"""Detects from an open_clip model configuration which encoders can run the model."""

import re
from enum import Enum
from typing import Any, NamedTuple

Config = dict[str, Any]


class Family(Enum):
    """A group of architectures that share an implementation of the encoders."""

    CLIP = "clip"  # a ViT or ResNet that is built like OpenAI's
    SIGLIP = "siglip"  # SigLIP and SigLIP 2 at a fixed resolution
    GENERIC = "generic"  # any other, which runs as open_clip's own modules


# Any other open_clip option changes the architecture in a way that our encoders do not support.
CLIP_OPTIONS = {
    "embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "image_size", "layers", "width",
    "head_width", "mlp_ratio", "patch_size", "context_length", "vocab_size", "heads",
    "init_logit_scale", "init_logit_bias", "patch_dropout",
}  # fmt: skip
SIGLIP_OPTIONS = {
    "embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "custom_text", "init_logit_scale",
    "init_logit_bias", "image_size", "timm_model_name", "timm_model_pretrained", "timm_pool",
    "timm_proj", "timm_model_kwargs", "context_length", "vocab_size", "hf_tokenizer_name",
    "tokenizer_kwargs", "width", "heads", "layers", "mlp_ratio", "no_causal_mask", "pool_type",
    "proj_bias", "proj_type", "norm_kwargs", "act_kwargs",
}  # fmt: skip


class TimmViT(NamedTuple):
    """The arguments of one of timm's SigLIP towers, under timm's names."""

    patch_size: int
    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float
    act_layer: str


# These duplicate timm's definitions to avoid importing it. A test compares them.
TIMM_SIZES = {
    "base": (768, 12, 12, 4.0),
    "large": (1024, 24, 16, 4.0),
    "so400m": (1152, 27, 16, 3.7362),
    "giantopt": (1536, 40, 16, 4.0),
}
TIMM_TANH_GELU_PATTERN = r"base_patch32|large_patch16_siglip_512|so400m_patch16|giantopt"


def detect_family(architecture: Config) -> Family:
    """Return the family of `architecture`, which is open_clip's `model_cfg`."""
    vision, text = (architecture.get(tower, {}) for tower in ("vision_cfg", "text_cfg"))
    options = {*architecture, *vision, *text}
    has_sizes = {"layers", "width", "patch_size"} <= set(vision) or isinstance(
        vision.get("layers"), list
    )
    has_sizes = (
        has_sizes and isinstance(vision.get("image_size"), int) and {"layers", "width"} <= set(text)
    )
    if options <= CLIP_OPTIONS and has_sizes:
        return Family.CLIP
    if (
        options <= SIGLIP_OPTIONS
        and architecture.get("custom_text")
        and not architecture.get("quick_gelu")
        and parse_siglip_vit(vision)
        and _is_siglip_text(text)
    ):
        return Family.SIGLIP
    return Family.GENERIC


def parse_siglip_vit(vision: Config) -> TimmViT | None:
    """Return the ViT arguments in a `vision_cfg`, or None if it is no supported SigLIP ViT."""
    name = str(vision.get("timm_model_name"))
    match = re.fullmatch(rf"vit_({'|'.join(TIMM_SIZES)})_patch(\d+)_siglip_\d+", name)
    overrides = vision.get("timm_model_kwargs") or {}
    has_attention_pool = vision.get("timm_pool") == "map" and vision.get("timm_proj") == "none"
    if not (match and has_attention_pool and set(overrides) <= set(TimmViT._fields)):
        return None
    activation = "gelu_tanh" if re.search(TIMM_TANH_GELU_PATTERN, name) else "gelu"
    vit = TimmViT(int(match[2]), *TIMM_SIZES[match[1]], activation)._replace(**overrides)
    return vit if vit.act_layer in ("gelu", "gelu_tanh") else None


def _is_siglip_text(text: Config) -> bool:
    return bool(
        {"context_length", "vocab_size", "hf_tokenizer_name", "width", "heads", "layers"}
        <= set(text)
        and text.get("no_causal_mask")
        and text.get("pool_type") == "last"
        and (text.get("proj_bias") or text.get("proj_type") == "none")
        and text.get("norm_kwargs") == {"eps": 1e-6}
        and text.get("act_kwargs") in (None, {"approximate": "tanh"})
        and text.get("tokenizer_kwargs") == {"clean": "canonicalize"}
    )
