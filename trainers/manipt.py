"""ManiPT. Prompt Tuning for CLIP on the Pretrained Manifold.

The paper's z is `frozen` here, h is `prompted`, f is `fused` and w is `anchor`.
"""

from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import (
    DESCRIPTION_SOURCES,
    Classes,
    Clip,
    Images,
    Method,
    anchors,
    class_texts,
    cosine_distance,
    create_anchor_key,
    normal,
    register,
    resolve_depth,
    unit,
)

FUSION_MODES = ("additive", "gate", "none")
# The released code's keys, and the keys that each one sets here.
RELEASED_KEYS = {
    "PROMPT_DEPTH": ("PROMPT_DEPTH_TEXT", "PROMPT_DEPTH_VISION"),
    "SEMANTIC_REFERENCE_LOSS_WEIGHT": ("LAMBDA",),
}
WITHOUT_REFERENCE = {"FUSION_TEXT": "none", "FUSION_VISION": "none", "LAMBDA": 0, "ANCHOR": "photo"}


class Fusion(nn.Module):
    """The structural bias of one modality, and Table 8's alternatives."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        if mode == "gate":
            self.gate = nn.Parameter(torch.zeros(()))  # alpha = sigmoid(gate) starts at 1/2

    def forward(self, frozen: Tensor, prompted: Tensor) -> Tensor:
        """Return the unit-length fusion of the `frozen` and `prompted` features."""
        if self.mode == "additive":
            return unit(unit(frozen) + unit(prompted))  # Eq. 11
        if self.mode == "gate":
            return unit(torch.lerp(unit(prompted), unit(frozen), self.gate.sigmoid()))
        return unit(prompted)


@register
class ManiPT(Method):
    """Deep prompts whose features are fused with frozen CLIP's and regularised towards them."""

    section = "MANIPT"
    replayable = True
    keys = {
        "N_CTX": Key(16, low=1),  # Figure 6
        "CTX_INIT": Key("", training=True),  # initial words of the first layer's text prompts
        "PROMPT_DEPTH_TEXT": Key(-1, low=-1),  # -1: every layer; 0: no prompts (Table 15)
        "PROMPT_DEPTH_VISION": Key(-1, low=-1),
        "FUSION_TEXT": create_choice_key(*FUSION_MODES),  # Tables 8 and 12
        "FUSION_VISION": create_choice_key(*FUSION_MODES),
        "ANCHOR": create_anchor_key("descriptions"),  # Table 9
        "FROZEN_TEXT": create_choice_key("anchor", "template", "photo"),
        "CLASS_TEXT": create_choice_key("name", "template"),  # what follows the text prompts
        "LAMBDA": Key(12.0, low=0, training=True),  # Figure 5
        "CONSISTENCY_TEXT": Key(True, training=True),  # Table 10
        "CONSISTENCY_VISION": Key(True, training=True),
        "DISTANCE": create_choice_key("cosine", "l1", "l2", training=True),  # Table 11
        "TARGET": create_choice_key("fused", "prompt", training=True),  # Table 13
        "INIT": create_choice_key("normal", "kaiming_uniform", training=True),  # Table 14
    }
    recipes = {
        "default": "vit_b16_c2_ep50_batch32_16ctx",
        "ImageNet": "vit_b16_c2_ep40_batch128_16ctx",
        "fewshot": "vit_b16_c2_ep50_batch32_16ctx_few_shot",
        "fewshot/ImageNet": "vit_b16_c2_ep40_batch128_16ctx",
        "xd": "vit_b16_c2_ep5_batch32_2ctx_cross_datasets",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.text_prompts = self._create_prompts(
            "PROMPT_DEPTH_TEXT", clip.text.depth, clip.text.width
        )
        self.vision_prompts = self._create_prompts(
            "PROMPT_DEPTH_VISION", clip.vision.depth, clip.vision.width
        )
        tokens = clip.text.tokenize(settings.CTX_INIT.replace("_", " "))
        if tokens and self.text_prompts is not None:
            repeated_tokens = list(islice(cycle(tokens), settings.N_CTX))
            self.text_prompts.data[0] = clip.text.embed(repeated_tokens)
        self.fuse_text = Fusion(settings.FUSION_TEXT)
        self.fuse_vision = Fusion(settings.FUSION_VISION)
        template = classes.template if settings.CLASS_TEXT == "template" else "{}."
        self.texts = class_texts(clip, classes, settings.N_CTX, template=template)
        self.anchor = anchors(clip, classes, settings.ANCHOR)  # Eq. 8, summed as for Eq. 10
        source = settings.FROZEN_TEXT
        self.frozen_text = self.anchor if source == "anchor" else anchors(clip, classes, source)

    def _create_prompts(self, key: str, layer_count: int, width: int) -> nn.Parameter | None:
        depth = resolve_depth(self.settings, key, layer_count)
        if not depth:
            return None
        prompts = normal(depth, self.settings.N_CTX, width)
        if self.settings.INIT == "kaiming_uniform":
            nn.init.kaiming_uniform_(prompts.view(-1, width))
        return nn.Parameter(prompts)

    @classmethod
    def translate_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Accept the keys of the released code. Its reference model is the frozen backbone."""
        settings, prefix = dict(settings), f"TRAINER.{cls.section}."
        # There, PREC also decides the optimiser's precision.
        if settings.get(f"{prefix}PREC") in ("fp32", "amp"):
            settings.setdefault("OPTIM.FP16_STATE", False)
        elif f"{prefix}SEMANTIC_REFERENCE_MODEL_NAME" in settings:  # one of its YAML files
            settings.setdefault("OPTIM.FP16_STATE", True)
        backbone = settings.get("MODEL.BACKBONE.NAME", "ViT-B/16")
        reference = settings.pop(f"{prefix}SEMANTIC_REFERENCE_MODEL_NAME", backbone)
        if reference != backbone:
            raise ManiptError(
                f"{prefix}SEMANTIC_REFERENCE_MODEL_NAME is {reference!r}, but it must equal "
                f"MODEL.BACKBONE.NAME, which is {backbone!r}"
            )
        translated: dict[str, Any] = {}
        for released_name, names in RELEASED_KEYS.items():
            if prefix + released_name in settings:
                translated |= dict.fromkeys(names, settings.pop(prefix + released_name))
        enabled_key = f"{prefix}SEMANTIC_REFERENCE_ENABLED"
        if not Key(True).parse(enabled_key, settings.pop(enabled_key, True)):
            translated |= WITHOUT_REFERENCE
        return {prefix + name: value for name, value in translated.items()} | settings

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Require prompts in at least one encoder."""
        settings = cfg.TRAINER[cls.section]
        if not (settings.PROMPT_DEPTH_TEXT or settings.PROMPT_DEPTH_VISION):
            raise ManiptError("both prompt depths are 0; raise one, or use --trainer ZeroshotCLIP")

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return whether PROMPT_DEPTH_VISION is nonzero."""
        return settings.PROMPT_DEPTH_VISION != 0

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Return whether ANCHOR uses descriptions."""
        return settings.ANCHOR in DESCRIPTION_SOURCES

    def class_features(self) -> Tensor:
        """Return the prompted text features h."""
        if self.text_prompts is None:
            return self.frozen_text
        return self.clip.text(self.texts, self.text_prompts[0], self.text_prompts[1:])  # Eq. 3

    def image_features(self, images: Images) -> Tensor:
        """Return the fused image features f."""
        return self.fuse_vision(
            *images.encode_frozen_and_prompted(self.vision_prompts)
        )  # Eq. 4, 11

    def prompted_features(self, images: Images) -> Tensor:
        """Return the prompted image features h."""
        return images.prompted(self.vision_prompts)

    def final_class_features(self, class_features: Tensor) -> Tensor:
        """Return the fused text features f."""
        return self.fuse_text(self.frozen_text, class_features)  # Eq. 11

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Compare the fused features of both modalities."""
        return super().logits(image_features, self.final_class_features(class_features))  # Eq. 12

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Add LAMBDA times both consistency terms to the cross-entropy."""
        prompted = self.prompted_features(images)
        prompted_text = class_features
        fused = self.fuse_vision(images.frozen, prompted)
        fused_text = self.final_class_features(prompted_text)
        loss = self.classification_loss(super().logits(fused, fused_text), labels)  # Eq. 13

        consistency = {}
        if self.settings.CONSISTENCY_VISION and self.vision_prompts is not None:
            consistency["image"] = self._compute_distance(prompted, fused, images.frozen)  # Eq. 9
        if self.settings.CONSISTENCY_TEXT and self.text_prompts is not None:
            distance = self._compute_distance(prompted_text, fused_text, self.anchor)  # Eq. 10
            consistency["text"] = distance
        return loss + sum(  # Eq. 14
            self.loss_term(f"{modality}_consistency", self.settings.LAMBDA * distance)
            for modality, distance in consistency.items()
        )

    def _compute_distance(self, prompted: Tensor, fused: Tensor, anchor: Tensor) -> Tensor:
        if self.settings.DISTANCE == "cosine":
            return cosine_distance(fused if self.settings.TARGET == "fused" else prompted, anchor)
        # Appendix C.2.4 applies these before normalisation, where no fused feature exists.
        return (F.l1_loss if self.settings.DISTANCE == "l1" else F.mse_loss)(prompted, anchor)
