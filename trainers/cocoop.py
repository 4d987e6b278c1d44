"""CoCoOp. Zhou et al., Conditional Prompt Learning for Vision-Language Models, CVPR 2022."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from manipt.config import CfgNode
from manipt.method import Classes, Clip, register, unit

from .coop import CoOp


@register
class CoCoOp(CoOp):
    """CoOp with a context that a small network shifts for each image."""

    section = "COCOOP"
    replayable = True
    keys = {name: CoOp.keys[name] for name in ("N_CTX", "CTX_INIT")}
    recipes = {"default": "vit_b16_c4_ep10_batch1_ctxv1"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        hidden_dim = clip.dim // 16
        self.meta_net = nn.Sequential(
            OrderedDict(
                linear1=nn.Linear(clip.dim, hidden_dim),
                relu=nn.ReLU(),
                linear2=nn.Linear(hidden_dim, clip.text.width),
            )
        )

    def class_features(self) -> Tensor:
        """Return the context vectors, since the text features depend on the image."""
        return self.ctx

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Encode the class texts once per image, with that image's shifted context."""
        image = unit(image_features)
        contexts = class_features + self.meta_net(image)[:, None]  # [images, n_ctx, width]
        text = unit(self.clip.text(self.texts, contexts))  # [images, classes, dim]
        return self.clip.scale * torch.einsum("id,icd->ic", image, text) + self.clip.bias
