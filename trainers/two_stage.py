"""2SFS. Farina et al., Rethinking Few-Shot Adaptation of Vision-Language Models in Two Stages,
CVPR 2025.
"""

import torch
from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    Stage,
    TunedNorm,
    build_template_texts,
    register,
    unit,
)
from manipt.models.layers import LayerNorm
from manipt.utils.names import match_class_names


@register
class TwoStageFewShot(Method):
    """Tunes the layer norms, then trains a classifier for the training classes."""

    section = "TWO_STAGE"
    replayable = True
    aliases = ("2SFS",)
    keys = {"ALPHA": Key(0.6, low=0, high=1, training=True)}  # fraction of epochs in stage 1
    recipes = {"default": "vit_b16_300_steps_a_shot"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        # As in the authors' code, the norms before and after the blocks stay frozen.
        layers = clip.text.layers("ln_1", "ln_2") | clip.vision.layers("ln_1", "ln_2")
        self.norms = nn.ModuleDict(
            {name: TunedNorm(norm) for name, norm in layers.items() if isinstance(norm, LayerNorm)}
        )
        self.texts = build_template_texts(clip, classes)
        self.stage = ""

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Default to the authors' template."""
        cfg.DATASET.TEMPLATE = cfg.DATASET.TEMPLATE or Classes.template  # same for all data sets

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    def set_trained_classes(self, trained: Classes) -> None:
        """Create one classifier row per training class, which is zero until the second stage."""
        device = self.clip.device
        indices = match_class_names(self.classes.names, trained.names)
        self.classifier = nn.Parameter(torch.zeros(len(trained), self.clip.dim, device=device))
        self.is_trained = torch.tensor([index is not None for index in indices], device=device)
        self.rows = torch.tensor([index or 0 for index in indices], device=device)

    def stages(self, epochs: int) -> list[Stage]:
        """Train the layer norms for a fraction ALPHA of the epochs, then the classifier."""
        norms = Stage("norms", list(self.norms.parameters()))
        norm_epochs = round(self.settings.ALPHA * epochs)
        classifier = Stage("classifier", [self.classifier])
        return [norms] * norm_epochs + [classifier] * (epochs - norm_epochs)

    @torch.no_grad()
    def begin_stage(self, name: str) -> None:
        """Initialise the classifier from the tuned text features, unless training resumes."""
        self.stage = name
        if name == "classifier":
            self.classifier.copy_(self.select_class_features(unit(self.encode_text())))

    def encode_text(self) -> Tensor:
        """Encode the templated class names with the tuned layer norms."""
        return self.clip.text(self.texts, edits=self.norms)

    def select_class_features(self, text_features: Tensor) -> Tensor:
        """Return the classifier row of each trained class, and `text_features` for the others."""
        rows = self.classifier[self.rows]
        return torch.where((self.is_trained & rows.any(1))[:, None], rows, text_features)

    def class_features(self) -> Tensor:
        """Return the current stage's features in training, and the selected ones otherwise."""
        if self.training and self.stage:
            return self.classifier if self.stage == "classifier" else self.encode_text()
        return self.select_class_features(self.encode_text())

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with the tuned layer norms."""
        return images.prompted(edits=self.norms)
