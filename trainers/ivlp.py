"""Independent vision-language prompting, the baseline of MaPLe (Khattak et al., CVPR 2023)."""

from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    create_deep_text_prompts,
    normal,
    register,
    resolve_depth,
)


@register
class IVLP(Method):
    """Learns independent deep prompts for the text encoder and the image encoder."""

    section = "IVLP"
    replayable = True
    keys = {
        "N_CTX_TEXT": Key(2, low=1),
        "N_CTX_VISION": Key(2, low=1),
        "CTX_INIT": Key("a photo of a"),
        "PROMPT_DEPTH_TEXT": Key(9, low=1),
        "PROMPT_DEPTH_VISION": Key(9, low=0),
    }
    recipes = {"default": "vit_b16_c2_ep20_batch4_4+4ctx"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        depth = resolve_depth(settings, "PROMPT_DEPTH_TEXT", clip.text.depth)
        self.text_prompts, self.texts = create_deep_text_prompts(
            clip, classes, settings.CTX_INIT, settings.N_CTX_TEXT, depth
        )
        depth = resolve_depth(settings, "PROMPT_DEPTH_VISION", clip.vision.depth)
        prompts = normal(depth, settings.N_CTX_VISION, clip.vision.width)
        self.vision_prompts = nn.Parameter(prompts) if depth else None

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return whether PROMPT_DEPTH_VISION is positive."""
        return settings.PROMPT_DEPTH_VISION > 0

    def class_features(self) -> Tensor:
        """Encode the class names with the deep text prompts."""
        return self.clip.text(self.texts, self.text_prompts[0], self.text_prompts[1:])

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with the deep vision prompts."""
        return images.prompted(self.vision_prompts)
