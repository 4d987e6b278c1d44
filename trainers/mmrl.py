"""MMRL. Guo and Gu, MMRL: Multi-Modal Representation Learning for Vision-Language Models,
CVPR 2025.
"""

from copy import deepcopy
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    build_template_texts,
    cosine_distance,
    normal,
    register,
    resolve_depth,
    unit,
)
from manipt.utils.names import match_class_names

RECIPE_SUFFIXES = {  # The authors tune REG_WEIGHT for each data set, and REP_DIM for EuroSAT.
    "Caltech101": "w0.5",
    "DescribableTextures": "w6",
    "EuroSAT": "w0.01_dim2048",
    "FGVCAircraft": "w6",
    "Food101": "w5",
    "OxfordFlowers": "w4",
    "OxfordPets": "w0.2",
    "StanfordCars": "w7",
    "SUN397": "w6",
    "UCF101": "w3",
}


class RepresentationProjection(nn.Module):
    """The class token keeps CLIP's frozen projection, and the tokens after it get a learned one."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(width**-0.5 * torch.randn(width, dim))

    def forward(self, tokens: Tensor, projected: Tensor) -> Tensor:
        """Keep the class token of `projected`, and project the other `tokens` with `weight`."""
        return torch.cat([projected[:, :1], tokens[:, 1:] @ self.weight], 1)


@register
class MMRL(Method):
    """Inserts tokens from a shared representation space into the last layers of both encoders."""

    section = "MMRL"
    replayable = True
    needs_class_token = True
    keys = {
        "N_REP_TOKENS": Key(5, low=1),
        "REP_DIM": Key(512, low=1),
        "REP_DEPTH": Key(7, low=1),  # the last layers: layers 6 to 12 of ViT-B/16
        "ALPHA": Key(0.7, low=0, high=1),  # the class feature's weight
        "REG_WEIGHT": Key(1.0, low=0, training=True),
    }
    recipes = {
        "default": "ep10_w1",
        "fewshot": "ep50_w0.5",
        "xd": "ep1_w0.2",
        "ImageNet": "ep5_w0.5",
        "fewshot/ImageNet": "ep5_w0.5",
        **{name: f"ep10_{suffix}" for name, suffix in RECIPE_SUFFIXES.items()},
        **{f"fewshot/{name}": f"ep50_{suffix}" for name, suffix in RECIPE_SUFFIXES.items()},
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        depth = resolve_depth(settings, "REP_DEPTH", min(clip.text.depth, clip.vision.depth))
        self.space = nn.Parameter(normal(settings.N_REP_TOKENS, settings.REP_DIM))
        to_text, to_vision = (
            nn.Linear(settings.REP_DIM, encoder.width) for encoder in (clip.text, clip.vision)
        )
        self.to_text = nn.ModuleList(deepcopy(to_text) for _ in range(depth))
        self.to_vision = nn.ModuleList(deepcopy(to_vision) for _ in range(depth))
        self.projection = RepresentationProjection(clip.vision.width, clip.dim)
        self.texts = build_template_texts(clip, classes)
        self.is_base_task = True

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    def set_trained_classes(self, trained: Classes) -> None:
        """Record whether all classes are training classes of the same data set."""
        indices = match_class_names(self.classes.names, trained.names)
        self.is_base_task = None not in indices and self.classes.dataset == trained.dataset

    @cached_property
    def anchor(self) -> Tensor:
        """The frozen features of the templated class names."""
        return self.clip.frozen_text(self.classes.format_sentences(self.classes.template))

    def class_features(self) -> Tensor:
        """Encode the templated class names with the representation tokens."""
        return self.clip.text(self.texts, inserted=[layer(self.space) for layer in self.to_text])

    def compute_vision_tokens(self, layer: int, _: Tensor) -> Tensor | None:
        """Return the representation tokens for `layer`, or None before the last REP_DEPTH."""
        first_layer = self.clip.vision.depth - len(self.to_vision)
        return self.to_vision[layer - first_layer](self.space) if layer >= first_layer else None

    def encode_images(self, images: Images) -> tuple[Tensor, Tensor]:
        """Return the unit features of the class token and of the representation tokens' mean."""
        edits = {"vision/projection": self.projection}
        encoded = images.encode(rewrite=self.compute_vision_tokens, edits=edits)
        assert encoded.extra is not None
        return unit(encoded.features), unit(encoded.extra.mean(1))

    def image_features(self, images: Images) -> Tensor:
        """Mix both features for a base task. A new task uses only the class token's."""
        general, specific = self.encode_images(images)
        return torch.lerp(specific, general, self.settings.ALPHA) if self.is_base_task else general

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Skip normalising the mixed feature, so that the result is the mix of both logits."""
        return self.clip.scale * image_features @ unit(class_features).T

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Sum both features' cross-entropies and the distances to frozen CLIP's features."""
        general, specific = self.encode_images(images)
        consistency = cosine_distance(general, images.frozen)
        consistency = consistency + cosine_distance(class_features, self.anchor)
        alpha = self.settings.ALPHA
        general_logits, specific_logits = (
            self.logits(features, class_features) for features in (general, specific)
        )
        self.measure_accuracy(torch.lerp(specific_logits, general_logits, alpha), labels)
        return (
            self.loss_term("class_token", alpha * F.cross_entropy(general_logits, labels))
            + self.loss_term(
                "representation", (1 - alpha) * F.cross_entropy(specific_logits, labels)
            )
            + self.loss_term("consistency", self.settings.REG_WEIGHT * consistency)
        )
