"""The base classes and helper functions for the methods in `trainers/`."""

from manipt.models import Adapter, Clip, Images, LoRA, TunedNorm

from .anchors import DESCRIPTION_SOURCES, anchors, create_anchor_key
from .base import (
    METHODS,
    Classes,
    LabelledFeatures,
    Method,
    Probe,
    Stage,
    TrainingImages,
    cosine_distance,
    register,
    unit,
)
from .context import (
    build_template_texts,
    class_texts,
    create_deep_text_prompts,
    initialize_context,
    normal,
    resolve_depth,
)
from .frozen import Frozen, FrozenEncoder, Teacher
from .test_time import Adaptive, Transductive, Views

__all__ = [
    "DESCRIPTION_SOURCES",
    "METHODS",
    "Adapter",
    "Adaptive",
    "Classes",
    "Clip",
    "Frozen",
    "FrozenEncoder",
    "Images",
    "LabelledFeatures",
    "LoRA",
    "Method",
    "Probe",
    "Stage",
    "Teacher",
    "TrainingImages",
    "Transductive",
    "TunedNorm",
    "Views",
    "anchors",
    "build_template_texts",
    "class_texts",
    "cosine_distance",
    "create_anchor_key",
    "create_deep_text_prompts",
    "initialize_context",
    "normal",
    "register",
    "resolve_depth",
    "unit",
]
