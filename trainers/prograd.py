"""ProGrad. Zhu et al., Prompt-aligned Gradient for Prompt Tuning, ICCV 2023."""

from collections.abc import Mapping
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    class_texts,
    initialize_context,
    register,
    unit,
)

# The authors' CTX_INIT, where it is not "a photo of a".
PUBLISHED_WORDS = {
    "OxfordPets": "a type of pet, a photo of a",
    "OxfordFlowers": "a type of flower, a photo of a",
    "FGVCAircraft": "a type of aircraft, a photo of a",
    "Food101": "a type of food, a photo of",
    "DescribableTextures": "a texture of",
    "EuroSAT": "a centered satellite photo of",
    "UCF101": "a photo of a person doing",
}


@register
class ProGrad(Method):
    """Learns CoOp's context, without the part of the gradient that opposes zero-shot CLIP."""

    section = "PROGRAD"
    replayable = True
    has_auxiliary_loss = True
    keys = {
        "N_CTX": Key(16, low=1),
        "CTX_INIT": Key(""),  # empty: as published
        "LAMBDA": Key(1.0, low=0, high=1, training=True),
    }
    recipes = {
        "default": "vit_b16_ep100",
        "fewshot/1": "vit_b16_ep50",
        "fewshot/8": "vit_b16_ep200",
        "fewshot/16": "vit_b16_ep200",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        word_count = len(settings.CTX_INIT.split())
        ctx, fixed = initialize_context(clip, settings.CTX_INIT, word_count)
        self.ctx = nn.Parameter(F.pad(ctx, (0, 0, settings.N_CTX - word_count, 0)))
        self.texts = class_texts(clip, classes, settings.N_CTX, fixed)

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Fill in an empty CTX_INIT, which must have at most N_CTX words."""
        settings = cfg.TRAINER[cls.section]
        words = settings.CTX_INIT.replace("_", " ").strip()
        settings.CTX_INIT = words or PUBLISHED_WORDS.get(cfg.DATASET.NAME, "a photo of a")
        if len(settings.CTX_INIT.split()) > settings.N_CTX:
            raise ManiptError(
                f"TRAINER.{cls.section}.CTX_INIT {settings.CTX_INIT!r} has more words than N_CTX "
                f"{settings.N_CTX}; shorten it, or raise N_CTX"
            )

    @cached_property
    def anchor(self) -> Tensor:
        """The frozen features of CTX_INIT followed by each class name."""
        words = self.settings.CTX_INIT
        return self.clip.frozen_text([f"{words} {name}." for name in self.classes.display_names])

    def class_features(self) -> Tensor:
        """Encode the class names with the learned context."""
        return self.clip.text(self.texts, self.ctx)

    def auxiliary_loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Return the KL divergence from zero-shot CLIP's prediction, up to a constant."""
        zero_shot = self.logits(images.frozen, self.anchor).softmax(1)
        return -(zero_shot * self.scores(images, class_features).log_softmax(1)).sum(1).mean()

    def adjust_gradients(self, auxiliary: Mapping[str, Tensor]) -> None:
        """At an obtuse angle to the divergence's gradient, remove LAMBDA of that component."""
        gradient = self.ctx.grad
        assert gradient is not None
        direction = unit(auxiliary["ctx"].flatten()).view_as(gradient)
        gradient -= self.settings.LAMBDA * (gradient * direction).sum().clamp(max=0) * direction
