"""Sparse-KgCoOp. Enhancing Visual-Language Prompt Tuning Through Sparse Knowledge-Guided
Context Optimization.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt import ManiptError
from manipt.config import CfgNode, Key
from manipt.method import Images, register, unit

from .coop import CoOp
from .kgcoop import KgCoOp


@register
class SparseKgCoOp(KgCoOp):
    """KgCoOp with sparsified class features and an L1 penalty on the context."""

    section = "SPARSE_KGCOOP"
    replayable = True
    keys = {
        **CoOp.keys,
        "CTX_INIT": Key("a photo of a"),
        "ALPHA": Key(16.0, low=0, training=True),  # weight of Eq. 4
        "LAMBDA": Key(8.0, low=0, training=True),  # weight of the context's mean absolute value
        "KEEP": Key(0.75, low=0.01, high=1),  # fraction of class feature entries that Eq. 6 keeps
    }
    recipes = {"default": "vit_b16_ep200_alpha16"}

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Also reject an L1 penalty with an optimiser other than SGD."""
        super().check(cfg)
        if cfg.TRAINER[cls.section].LAMBDA and cfg.OPTIM.NAME != "sgd":
            raise ManiptError("Sparse-KgCoOp's proximal step needs OPTIM.NAME sgd, or LAMBDA 0")

    @property
    def knowledge_weight(self) -> float:
        """The weight of the knowledge gap: ALPHA."""
        return self.settings.ALPHA

    def class_features(self) -> Tensor:
        """Return the class features, with all but their largest entries set to zero."""
        dense = super().class_features()
        top_indices = dense.abs().topk(max(1, round(self.settings.KEEP * self.clip.dim))).indices
        return unit(dense * torch.zeros_like(dense).scatter(1, top_indices, 1.0))  # Eq. 6

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Return KgCoOp's loss plus the L1 penalty."""
        l1 = self.ctx.detach().abs().mean()  # minimised by `after_step`, not by its subgradient
        sparsity = self.loss_term("sparsity", self.settings.LAMBDA * l1)
        return super().loss(images, labels, class_features) + sparsity  # Eq. 7

    @torch.no_grad()
    def after_step(self, step_size: float) -> None:
        """Take the proximal step for Eq. 7's L1 term, which can set entries to exactly zero."""
        self.ctx.copy_(F.softshrink(self.ctx, step_size * self.settings.LAMBDA / self.ctx.numel()))

    def statistics(self) -> dict[str, float]:
        """Return the fraction of the context's entries that are zero."""
        return {"context_sparsity": (self.ctx == 0).float().mean().item()}
