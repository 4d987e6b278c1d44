"""KgCoOp. Yao et al., Visual-Language Prompt Tuning with Knowledge-guided Context
Optimization, CVPR 2023.
"""

from functools import cached_property

from torch import Tensor

from manipt.config import Key
from manipt.method import Images, cosine_distance, register

from .coop import CoOp

TEMPLATE_OVERRIDES = {"DescribableTextures": "a photo of a {}, a type of texture."}


@register
class KgCoOp(CoOp):
    """CoOp with a penalty on the distance between learned and hand-written text features."""

    replayable = True
    keys = {**CoOp.keys, "W": Key(8.0, low=0, training=True)}
    recipes = {"default": "vit_b16_ep100_ctxv1"}

    @cached_property
    def anchor(self) -> Tensor:
        """The frozen features of the hand-written template."""
        template = TEMPLATE_OVERRIDES.get(self.classes.dataset, self.classes.template)
        return self.clip.frozen_text(self.classes.format_sentences(template))

    @property
    def knowledge_weight(self) -> float:
        """The weight of the knowledge gap in the loss."""
        return self.settings.W

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Add the knowledge gap, the cosine distance to `anchor`, to the cross-entropy."""
        gap = self.knowledge_weight * cosine_distance(class_features, self.anchor)
        return super().loss(images, labels, class_features) + self.loss_term("knowledge_gap", gap)
