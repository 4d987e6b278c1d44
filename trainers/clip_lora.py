"""CLIP-LoRA. Zanella and Ben Ayed, Low-Rank Few-Shot Adaptation of Vision-Language Models,
CVPR Workshops 2024.
"""

from functools import cached_property

from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import Classes, Clip, Images, LoRA, Method, build_template_texts, register
from manipt.models.layers import Linear


@register
class CLIPLoRA(Method):
    """Learns low-rank updates of the attention projections in both encoders."""

    section = "CLIP_LORA"
    replayable = True
    aliases = ("CLIP-LoRA",)
    keys = {
        "RANK": Key(2, low=1),
        "ALPHA": Key(1.0, low=0),
        "MATRICES": Key(("q", "k", "v"), choices=("q", "k", "v", "out")),
        "ENCODER": create_choice_key("both", "text", "vision"),
        "DROPOUT": Key(0.25, low=0, high=0.99, training=True),
    }
    recipes = {"default": "vit_b16_500_steps_a_shot"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        scale = settings.ALPHA / settings.RANK**0.5  # as in the authors' code; LoRA's is alpha / r
        self.updates = nn.ModuleDict(
            {
                name: LoRA(layer, settings.RANK, scale, settings.DROPOUT)
                for encoder_name, encoder in (("text", clip.text), ("vision", clip.vision))
                if settings.ENCODER in (encoder_name, "both")
                for name, layer in encoder.layers(*settings.MATRICES).items()
                if isinstance(layer, Linear)
            }
        )
        self.texts = build_template_texts(clip, classes)

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Require some MATRICES, and default to the authors' template."""
        if not cfg.TRAINER[cls.section].MATRICES:
            raise ManiptError(f"TRAINER.{cls.section}.MATRICES is empty; list some of q, k, v, out")
        cfg.DATASET.TEMPLATE = cfg.DATASET.TEMPLATE or Classes.template  # same for all data sets

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return whether ENCODER includes the image encoder."""
        return settings.ENCODER != "text"

    @cached_property
    def frozen_text(self) -> Tensor:
        """The frozen text features, for ENCODER "vision"."""
        return self.clip.frozen_text(self.classes.format_sentences(self.classes.template))

    def class_features(self) -> Tensor:
        """Encode the templated class names with the low-rank updates."""
        if self.settings.ENCODER == "vision":
            return self.frozen_text
        return self.clip.text(self.texts, edits=self.updates)

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with the low-rank updates."""
        return images.prompted(edits=None if self.settings.ENCODER == "text" else self.updates)
