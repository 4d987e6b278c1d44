"""Frozen text features of the classes, from templates or descriptions."""

from itertools import chain

import torch
from torch import Tensor

from manipt.config import Key
from manipt.models import Clip
from manipt.models.open_clip_files import load_imagenet_templates

from .base import Classes, Method, unit

ANCHOR_SOURCES = ("template", "photo", "ensemble", "descriptions", "joined")
DESCRIPTION_SOURCES = ("descriptions", "joined")  # the sources that read the classes' descriptions


def create_anchor_key(default: str) -> Key:
    """Return a setting whose value is a `source` of `anchors`, initially `default`."""
    return Key(default, choices=ANCHOR_SOURCES)


def anchors(clip: Clip, classes: Classes, source: str) -> Tensor:
    """Compute one frozen text feature per class.

    Args:
        clip: The frozen backbone.
        classes: The classes. The sources in `DESCRIPTION_SOURCES` require their descriptions.
        source: The texts to encode: "template" (that of `classes`), "photo" ("a photo of a {}."),
            "ensemble" (CLIP's seven templates and that of `classes`), "descriptions", or "joined"
            (both of the last two).

    Returns:
        A tensor [classes, dim]. Each row has the direction of the sum of the texts' unit features,
        and their mean norm, so a single text yields its unnormalised feature.
    """
    if source == "joined":  # Both sources have equal weight, whatever their text counts.
        components = [anchors(clip, classes, name) for name in ("ensemble", "descriptions")]
        return _compute_prototype(torch.stack(components))
    groups = _list_class_texts(classes, source)
    prototypes = dict(classes.prototypes)
    missing = [group for group in groups if group not in prototypes]
    # One call covers all classes, which keeps a GPU busy and makes one cache entry.
    if missing and source == "descriptions":
        features = clip.frozen_text(list(chain(*missing))).split(list(map(len, missing)))
        prototypes |= dict(zip(missing, map(_compute_prototype, features), strict=True))
    elif missing:  # The texts of one template share a prefix, which is encoded once.
        by_template = [clip.frozen_text(texts) for texts in zip(*missing, strict=True)]
        prototypes |= dict(zip(missing, _compute_prototype(torch.stack(by_template)), strict=True))
    return torch.stack([prototypes[group].to(clip.device) for group in groups])


def compute_inference_prototypes(method: Method) -> dict[tuple[str, ...], Tensor]:
    """Return the frozen text features that `method` predicts with, as `Classes.prototypes`.

    With these, a method that does not tune the text encoder never loads it.
    """
    sources = []
    if not method.prompts_text(method.settings):
        values = [method.settings[name] for name in method.keys]
        sources = [source for source in ANCHOR_SOURCES if source in values]
    if method.needs_descriptions(method.settings, training=False):
        sources.append("descriptions")
    elif "descriptions" in sources or "joined" in sources:  # They are used only in training.
        return {}
    prototypes: dict[tuple[str, ...], Tensor] = {}
    for source in dict.fromkeys("ensemble" if name == "joined" else name for name in sources):
        features = anchors(method.clip, method.classes, source)
        prototypes.update(zip(_list_class_texts(method.classes, source), features, strict=True))
    return prototypes


def _list_class_texts(classes: Classes, source: str) -> list[tuple[str, ...]]:
    if source == "descriptions":
        assert classes.descriptions is not None
        return list(map(tuple, classes.descriptions))
    templates = ["a photo of a {}." if source == "photo" else classes.template]
    if source == "ensemble":  # as CoOp's ZeroshotCLIP2
        dataset_templates = [] if classes.dataset == "ImageNet" else templates
        templates = load_imagenet_templates("SIMPLE") + dataset_templates
    return list(zip(*map(classes.format_sentences, templates), strict=True))


def _compute_prototype(features: Tensor) -> Tensor:
    return unit(unit(features).sum(0)) * features.norm(dim=-1, keepdim=True).mean(0)
