"""ManiPTPlus, our own method: ManiPT with low-rank updates and joined anchors, under the head."""

from typing import Any

import torch
from torch import Tensor, nn

from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import Classes, Clip, Images, LoRA, Method, create_anchor_key, register
from manipt.method.class_offset import redistribute_probability
from manipt.models.layers import Linear
from manipt.utils.names import match_class_names

from .manipt import ManiPT

LORA_EPS = 1e-8  # With the recipe's OPTIM.EPS, small gradients would take smaller steps.


@register
class ManiPTPlus(ManiPT):
    """ManiPT whose prompted image branch also learns low-rank updates, under the kernel head."""

    section = "MANIPT_PLUS"
    replayable = True
    keys = ManiPT.keys | {
        "ANCHOR": create_anchor_key("joined"),
        "LORA_RANK": Key(0, low=0),  # 0: prompts only
        "LORA_LR": Key(2e-3, low=0, training=True),
        "NEW_CLASSES": create_choice_key("tuned", "frozen"),  # the model that scores them
    }
    recipes = ManiPT.recipes | dict.fromkeys(("default", "ImageNet"), "vit_b16_ep20_lora")

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.vision_updates = nn.ModuleDict()
        if settings.LORA_RANK and self.vision_prompts is not None:
            for name, layer in clip.vision.layers("q", "v").items():
                assert isinstance(layer, Linear)
                self.vision_updates[name] = LoRA(layer, settings.LORA_RANK)

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Also turn the kernel head on."""
        super().check(cfg)
        cfg.MODEL.KERNEL_HEAD = True

    def set_trained_classes(self, trained: Classes) -> None:
        """Record the classes that the tuned model scores."""
        is_tuned = [
            index is not None or self.settings.NEW_CLASSES == "tuned"
            for index in match_class_names(self.classes.names, trained.names)
        ]
        self.tuned_class_count = sum(is_tuned)
        self.is_tuned_class = torch.tensor(is_tuned, device=self.clip.device)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Give the low-rank updates their own learning rate, without weight decay."""
        if not self.vision_updates:
            return []
        options = {"lr": self.settings.LORA_LR, "eps": LORA_EPS, "weight_decay": 0}
        return [{"params": list(self.vision_updates.parameters()), **options}]

    def prompted_features(self, images: Images) -> Tensor:
        """Return the image features h, with prompts and low-rank updates."""
        return images.prompted(self.vision_prompts, self.vision_updates)

    def image_features(self, images: Images) -> Tensor:
        """Return the fused image features f."""
        if not self.vision_updates:
            return super().image_features(images)
        return self.fuse_vision(images.frozen, self.prompted_features(images))

    def scores(self, images: Images, class_features: Tensor) -> Tensor:
        """Keep frozen CLIP's probability of each class that the tuned model does not score."""
        if self.tuned_class_count == len(self.classes):
            return super().scores(images, class_features)
        frozen = Method.logits(self, images.frozen, self.frozen_text)
        if not self.tuned_class_count:
            return frozen
        tuned = super().scores(images, class_features)
        return redistribute_probability(frozen, tuned, self.is_tuned_class)
