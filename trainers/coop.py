"""CoOp. Zhou et al., Learning to Prompt for Vision-Language Models, IJCV 2022."""

from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import Classes, Clip, Method, class_texts, initialize_context, normal, register


@register
class CoOp(Method):
    """Learns context vectors for the input of the text encoder."""

    section = "COOP"
    replayable = True
    keys = {
        "N_CTX": Key(16, low=1),
        "CTX_INIT": Key(""),
        "CSC": Key(False),  # class-specific context
        "CLASS_TOKEN_POSITION": create_choice_key("end", "middle", "front"),
    }
    recipes = {
        "default": "vit_b16_ctxv1",
        "ImageNet": "vit_b16_ep50_ctxv1",
        "fewshot": "vit_b16",
        "fewshot/1": "vit_b16_ep50",
        "fewshot/2": "vit_b16_ep100",
        "fewshot/4": "vit_b16_ep100",
        "fewshot/ImageNet": "vit_b16_ep50",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        ctx, fixed = initialize_context(clip, settings.CTX_INIT, settings.N_CTX)
        is_class_specific = self.tied_to_classes(settings)
        self.ctx = nn.Parameter(normal(len(classes), *ctx.shape) if is_class_specific else ctx)
        position = settings.get("CLASS_TOKEN_POSITION", "end")
        self.texts = class_texts(clip, classes, settings.N_CTX, fixed, position, is_class_specific)

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Set N_CTX to the word count of a non-empty CTX_INIT, which excludes CSC."""
        settings = cfg.TRAINER[cls.section]
        words = settings.CTX_INIT.replace("_", " ").split()
        if words:
            if cls.tied_to_classes(settings):
                raise ManiptError(
                    f'class-specific context is random; add TRAINER.{cls.section}.CTX_INIT ""'
                )
            settings.N_CTX = len(words)

    @classmethod
    def tied_to_classes(cls, settings: CfgNode) -> bool:
        """Return whether the context is class-specific."""
        return settings.get("CSC", False)

    def class_features(self) -> Tensor:
        """Encode the class names with the learned context."""
        return self.clip.text(self.texts, self.ctx.flatten(0, -2))
