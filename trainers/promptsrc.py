"""PromptSRC. Khattak et al., Self-regulating Prompts: Foundational Model Adaptation without
Forgetting, ICCV 2023.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt.config import Key
from manipt.method import Images, register, unit
from manipt.models.open_clip_files import load_imagenet_templates

from .ivlp import IVLP

TEMPLATES = load_imagenet_templates("OPENAI")[:60]
LATE_GPA_DATASETS = [
    "StanfordCars",
    "OxfordFlowers",
    "FGVCAircraft",
    "DescribableTextures",
    "EuroSAT",
]


@register
class PromptSRC(IVLP):
    """IVLP regularised towards frozen CLIP, with prompts averaged over the epochs."""

    section = "PROMPTSRC"
    replayable = True
    keys = {
        **IVLP.keys,
        "N_CTX_TEXT": Key(4, low=1),
        "N_CTX_VISION": Key(4, low=1),
        "TEXT_LOSS_WEIGHT": Key(25.0, low=0, training=True),
        "IMAGE_LOSS_WEIGHT": Key(10.0, low=0, training=True),
        "GPA_MEAN": Key(15.0, training=True),
        "GPA_STD": Key(1.0, low=0.001, training=True),
    }
    recipes = {
        "default": "vit_b16_c2_ep20_batch4_4+4ctx",
        "xd": "vit_b16_c2_ep20_batch4_4+4ctx_cross_datasets",
        "fewshot": "vit_b16_c2_ep50_batch4_4+4ctx_few_shot",
        **{
            f"fewshot/{name}": "vit_b16_c2_ep50_batch4_4+4ctx_few_shot_gpa45"
            for name in LATE_GPA_DATASETS
        },
    }

    @cached_property
    def anchor(self) -> Tensor:
        """The unit mean of the frozen features of `TEMPLATES`."""
        features = [self.clip.frozen_text(self.classes.format_sentences(t)) for t in TEMPLATES]
        return unit(torch.stack(features).mean(0))

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Add the L1 distances to frozen CLIP's features and the KL divergence from its logits."""
        prompted = self.image_features(images)
        logits = self.logits(prompted, class_features)
        frozen_logits = self.logits(images.frozen, self.anchor)
        divergence = F.kl_div(
            logits.log_softmax(1), frozen_logits.log_softmax(1), reduction="sum", log_target=True
        )
        text = F.l1_loss(unit(class_features), self.anchor)
        image = F.l1_loss(unit(prompted), unit(images.frozen))
        return (
            self.classification_loss(logits, labels)
            + self.loss_term("text_consistency", self.settings.TEXT_LOSS_WEIGHT * text)
            + self.loss_term("image_consistency", self.settings.IMAGE_LOSS_WEIGHT * image)
            + self.loss_term("logit_consistency", divergence / logits.numel())
        )

    def epoch_weights(self, epochs: int) -> Tensor:
        """Return the weights of Gaussian prompt averaging."""
        distance = (torch.arange(1, epochs + 1) - self.settings.GPA_MEAN) / self.settings.GPA_STD
        return torch.softmax(-(distance**2) / 2, 0)
