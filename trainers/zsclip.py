"""Zero-shot CLIP. Radford et al., Learning Transferable Visual Models..., ICML 2021."""

from torch import Tensor

from manipt.config import CfgNode, create_choice_key
from manipt.method import (
    DESCRIPTION_SOURCES,
    Classes,
    Clip,
    Method,
    anchors,
    create_anchor_key,
    register,
)


@register
class ZeroshotCLIP(Method):
    """Compares frozen image features with the frozen text features that TEXT selects."""

    section = "ZEROSHOT"
    replayable = True
    keys = {"TEXT": create_anchor_key("template")}
    recipes = {"default": "vit_b16"}
    learns = False

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.anchor = anchors(clip, classes, settings.TEXT)

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Return whether TEXT uses descriptions."""
        return settings.TEXT in DESCRIPTION_SOURCES

    def class_features(self) -> Tensor:
        """Return the frozen text features."""
        return self.anchor


@register
class ZeroshotCLIP2(ZeroshotCLIP):
    """CoOp's name for the template ensemble."""

    section = "ZEROSHOT2"
    replayable = True
    keys = {"TEXT": create_choice_key("ensemble")}
