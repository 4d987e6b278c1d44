"""TPT. Shu et al., Test-Time Prompt Tuning for Zero-Shot Generalization..., NeurIPS 2022."""

import math

import torch
from torch import Tensor

from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import Adaptive, Images, Views, register

from .coop import CoOp

BETA1, BETA2, EPS, WEIGHT_DECAY = 0.9, 0.999, 1e-8, 0.01  # AdamW's defaults
# The largest gradient that enters the text encoder. A confident image's would underflow in fp16.
GRADIENT_PEAK = 16.0


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Return the entropy over the last dimension of `log_probabilities`."""
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


@register
class TPT(Adaptive, CoOp):
    """Tunes the context for each test image, so that its most confident views agree."""

    section = "TPT"
    learns = False
    replayable = True
    starts_from = ("CoOp", "KgCoOp")
    keys = {
        **CoOp.keys,
        "VIEWS": Key(64, low=2, high=1024),
        "SELECTION": Key(0.1, low=0, high=1),  # the fraction of the views in the loss
        "STEPS": Key(1, low=0),
        "LR": Key(0.005, low=0),
        "AUGMIX": create_choice_key("published", "always", "never"),
    }
    recipes = {"default": "vit_b16_ctxv1"}

    @classmethod
    def prompts_text(cls, settings: CfgNode) -> bool:
        """Return True, since the context is tuned at test time."""
        return True

    def select_views(self) -> Views:
        """Return VIEWS views. The authors use AugMix except on ImageNet and its variants."""
        is_published = not self.classes.dataset.startswith("ImageNet")
        augmix = {"published": is_published, "always": True, "never": False}[self.settings.AUGMIX]
        return Views(self.settings.VIEWS, augmix)

    def compute_gradient(self, ctx: Tensor, features: Tensor) -> Tensor:
        """Differentiate the entropy of the mean prediction for `features` with respect to `ctx`."""
        ctx = ctx.detach().requires_grad_()
        text = self.clip.text(self.texts, ctx.flatten(0, -2))
        mean = self.logits(features, text).log_softmax(1).logsumexp(0) - math.log(len(features))
        (text_gradient,) = torch.autograd.grad(compute_entropy(mean), text)
        scale = GRADIENT_PEAK / text_gradient.abs().max().clamp(min=1e-30)
        text.backward(scale * text_gradient)
        assert ctx.grad is not None
        return ctx.grad / scale

    def adapt(self, views: Images, class_features: Tensor) -> Tensor:
        """Take STEPS steps of AdamW on a copy of the context, and score the centre crop."""
        features, lr = views.frozen, self.settings.LR
        entropies = compute_entropy(self.logits(features, class_features).log_softmax(1))
        count = max(1, int(self.settings.SELECTION * len(features)))
        confident = features[entropies.topk(count, largest=False).indices]
        ctx = self.ctx.detach()
        mean = square = torch.zeros_like(ctx)
        for step in range(1, self.settings.STEPS + 1):
            gradient = self.compute_gradient(ctx, confident)
            mean, square = gradient.lerp(mean, BETA1), gradient.square().lerp(square, BETA2)
            update = mean / (1 - BETA1**step) / ((square / (1 - BETA2**step)).sqrt() + EPS)
            ctx = ctx - lr * (update + WEIGHT_DECAY * ctx)
        with torch.no_grad():
            return self.logits(features[0], self.clip.text(self.texts, ctx.flatten(0, -2)))
