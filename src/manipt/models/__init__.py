"""Frozen CLIP, with encoders that accept prompts and skip computation that the output ignores."""

from .backbone import Backbone, find_backbone
from .clip import Clip
from .edits import Adapter, LoRA, TunedNorm
from .encoders import Texts, get_slot_token
from .images import Images

__all__ = [
    "Adapter",
    "Backbone",
    "Clip",
    "Images",
    "LoRA",
    "Texts",
    "TunedNorm",
    "find_backbone",
    "get_slot_token",
]
