"""MaPLe. Khattak et al., MaPLe: Multi-modal Prompt Learning, CVPR 2023."""

from copy import deepcopy

from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    create_deep_text_prompts,
    register,
    resolve_depth,
)


@register
class MaPLe(Method):
    """Learns deep text prompts, and linear maps from them to the vision prompts."""

    section = "MAPLE"
    replayable = True
    keys = {"N_CTX": Key(2, low=1), "CTX_INIT": Key("a photo of a"), "PROMPT_DEPTH": Key(9, low=1)}
    recipes = {
        "default": "vit_b16_c2_ep5_batch4_2ctx",
        "xd": "vit_b16_c2_ep2_batch4_2ctx_cross_datasets",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        depth = resolve_depth(settings, "PROMPT_DEPTH", min(clip.text.depth, clip.vision.depth))
        self.text_prompts, self.texts = create_deep_text_prompts(
            clip, classes, settings.CTX_INIT, settings.N_CTX, depth
        )
        first_coupling, deep_coupling = (
            nn.Linear(clip.text.width, clip.vision.width) for _ in range(2)
        )
        self.couplings = nn.ModuleList(
            [first_coupling, *(deepcopy(deep_coupling) for _ in range(depth - 1))]
        )

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    def class_features(self) -> Tensor:
        """Encode the class names with the deep text prompts."""
        return self.clip.text(self.texts, self.text_prompts[0], self.text_prompts[1:])

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with each layer's projected text prompt."""
        layers = zip(self.couplings, self.text_prompts, strict=True)
        return images.prompted([couple(prompt) for couple, prompt in layers])
