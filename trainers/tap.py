"""TAP. Ding et al., Tree of Attributes Prompt Learning for Vision-Language Models, ICLR 2025.

An expert is an image token that represents one attribute. The class token is expert 0, and its
descriptions are the class name in seven templates.
"""

from collections import Counter
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt import ManiptError
from manipt.config import CfgNode, Key
from manipt.data.descriptions import get_attributes
from manipt.method import Classes, Clip, Images, Method, Stage, initialize_context, register, unit
from manipt.models import get_slot_token
from manipt.models.open_clip_files import load_imagenet_templates

CONTEXT = "a photo of a"
TEMPLATES = load_imagenet_templates("SIMPLE")


def find_shared_attributes(classes: Classes) -> list[str]:
    """Return the attributes of over half of `classes`. A flat list is one unnamed attribute."""
    class_attributes = get_attributes(classes.descriptions or [])
    counts = Counter(name for names in class_attributes for name in set(names))
    return sorted(name for name, count in counts.items() if 2 * count > len(classes))


def build_description_bags(classes: Classes, quantile: float) -> list[list[list[str]]]:
    """Group the descriptions by expert and class.

    Args:
        classes: The classes. The name replaces an attribute that a class lacks.
        quantile: Each attribute's bags are truncated to this quantile of their sizes.

    Returns:
        The sentences, indexed by expert and label.
    """
    assert classes.descriptions is not None
    trees = list(zip(classes.descriptions, get_attributes(classes.descriptions), strict=True))
    bags = [[[template.format(words) for template in TEMPLATES] for words in classes.display_names]]
    for attribute in find_shared_attributes(classes):
        class_bags = [
            [text for text, name in zip(*tree, strict=True) if name == attribute] or [f"{words}."]
            for tree, words in zip(trees, classes.display_names, strict=True)
        ]
        max_size = int(np.quantile(list(map(len, class_bags)), quantile))
        bags.append([texts[:max_size] for texts in class_bags])
    return bags


@register
class TAP(Method):
    """Aligns each expert token with attention-pooled descriptions of its attribute."""

    section = "TAP"
    replayable = True
    needs_class_token = True
    prefers_trees = True
    keys = {
        "ALPHA": Key(0.4, low=0, high=1),  # weight of the class token's logits
        "MAX_LEN_QUANTILE": Key(1.0, low=0, high=1),  # bags above this size are truncated
        "U1": Key(10.0, low=0, training=True),  # weight of the class token's L1 distance
        "U2": Key(2.5, low=0, training=True),  # weight of the divergence from zero-shot logits
        "U3": Key(1.5, low=0, training=True),  # weight of the contrast with frozen descriptions
        "VISION_EPOCHS": Key(5, low=1, training=True),  # per cycle, before TEXT_EPOCHS
        "TEXT_EPOCHS": Key(1, low=0, training=True),
        "TEXT_LR": Key(0.004, low=0, training=True),  # OPTIM.LR is the vision stage's
        "GPA_MEAN": Key(0.9, training=True),  # as fractions of a stage's epochs
        "GPA_STD": Key(0.2, low=0.001, training=True),
    }
    recipes = {
        "default": "lr4_u1.5",
        **dict.fromkeys(("Caltech101", "DescribableTextures", "OxfordFlowers"), "lr6_u3"),
        **dict.fromkeys(("StanfordCars", "UCF101"), "lr6_u3_q0.95"),
        **dict.fromkeys(("ImageNet", "SUN397"), "lr4_u1.5_q0.95"),
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.attributes = find_shared_attributes(classes)
        if not self.attributes:
            raise ManiptError("TAP needs an attribute that most classes' descriptions share")
        bags = build_description_bags(classes, settings.MAX_LEN_QUANTILE)
        self.sentences = [text for expert in bags for bag in expert for text in bag]
        context_length = len(clip.text.tokenize(CONTEXT))
        self.ctx = nn.Parameter(initialize_context(clip, CONTEXT, context_length)[0])
        slots = list(map(get_slot_token, range(context_length)))
        self.texts = clip.text.prepare([slots + clip.text.tokenize(t) for t in self.sentences])
        sizes = torch.tensor([list(map(len, expert)) for expert in bags])  # [experts, classes]
        present = torch.arange(int(sizes.max())) < sizes[..., None]  # [experts, classes, bag]
        rows = present.flatten().cumsum(0).view_as(present) - 1  # indices into the sentences
        self.sizes, self.present, self.rows = (t.to(clip.device) for t in (sizes, present, rows))

        vision = clip.vision
        expert_count = len(bags)
        bound = (6 / (3 * getattr(vision, "patch_size", 16) ** 2 + vision.width)) ** 0.5  # Xavier's
        self.experts = nn.Parameter(
            torch.empty(expert_count - 1, vision.width).uniform_(-bound, bound)
        )
        self.offsets = nn.Parameter(torch.zeros(vision.depth - 1, expert_count - 1, vision.width))
        self.query = nn.Parameter(0.02 * torch.randn(expert_count, clip.dim, clip.dim))
        self.query_bias = nn.Parameter(torch.zeros(expert_count, clip.dim))
        # The keys need no bias, since it cancels in the softmax.
        self.key = nn.Parameter(0.02 * torch.randn(expert_count, clip.dim, clip.dim))
        self.all_visible = torch.ones(1, 1, dtype=torch.bool, device=clip.device)
        self.stage = ""

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Return True, since inference also uses the descriptions."""
        return True

    def set_trained_classes(self, trained: Classes) -> None:
        """Require the attributes of the training classes, since each expert is tied to one."""
        attributes = find_shared_attributes(trained)
        if attributes != self.attributes:
            raise ManiptError(
                f"TAP was trained with the attributes {attributes}, and these descriptions have "
                f"{self.attributes}; give descriptions with the same attributes"
            )

    def stages(self, epochs: int) -> list[Stage]:
        """Alternate between VISION_EPOCHS for the experts and TEXT_EPOCHS for the context."""
        vision = Stage("vision", [p for p in self.parameters() if p is not self.ctx])
        text = Stage("text", [self.ctx], self.settings.TEXT_LR)
        period = self.settings.VISION_EPOCHS + self.settings.TEXT_EPOCHS
        return [vision if i % period < self.settings.VISION_EPOCHS else text for i in range(epochs)]

    @torch.no_grad()
    def begin_stage(self, name: str) -> None:
        """Encode the descriptions once per vision stage, in which the context is frozen."""
        self.stage = name
        if name == "vision":
            self.fixed_text = self.encode_descriptions()

    def epoch_weights(self, epochs: int) -> Tensor:
        """Return the weights of Gaussian prompt averaging, as in PromptSRC."""
        progress = torch.arange(1, epochs + 1) / epochs
        distance = (progress - self.settings.GPA_MEAN) / self.settings.GPA_STD
        return torch.softmax(-(distance**2) / 2, 0)

    @cached_property
    def frozen_text(self) -> Tensor:
        """The frozen unit features of the descriptions, [experts, classes, bag, dim]."""
        features = self.clip.frozen_text([f"{CONTEXT} {text}" for text in self.sentences])
        return unit(features)[self.rows]

    @cached_property
    def anchor(self) -> Tensor:
        """The frozen features of the templated class names."""
        return self.clip.frozen_text(self.classes.format_sentences(self.classes.template))

    def encode_descriptions(self) -> Tensor:
        """Return unit features [experts, classes, bag, dim], padded where `present` is False."""
        return F.embedding(self.rows, unit(self.clip.text(self.texts, self.ctx)))

    def class_features(self) -> Tensor:
        """Return the descriptions' features, and sample those for the contrastive loss."""
        if self.training and self.stage == "vision":
            return self.fixed_text
        if self.training:  # This selects one description of each bag, for all micro-batches.
            self.sample_fraction = torch.rand(self.sizes.shape, device=self.sizes.device)
        return self.encode_descriptions()

    def add_offsets(self, layer: int, tokens: Tensor) -> Tensor | None:
        """Add the deep prompts of `layer` to the expert `tokens`. Layer 0 has none."""
        return tokens + self.offsets[layer - 1] if layer else None

    def encode_experts(self, images: Images) -> Tensor:
        """Return the unit features [images, experts, dim] of `images`."""
        encoded = images.encode(extra=self.experts, mask=self.all_visible, rewrite=self.add_offsets)
        assert encoded.extra is not None
        return unit(torch.cat([encoded.features[:, None], encoded.extra], 1))

    def image_features(self, images: Images) -> Tensor:
        """Return the class token's feature."""
        return self.encode_experts(images)[:, 0]

    def compute_expert_logits(self, experts: Tensor, text: Tensor) -> Tensor:
        """Return logits [images, experts, classes] of `experts` against their pooled `text`."""
        queries = torch.einsum("ied,eqd->ieq", experts, self.query) + self.query_bias
        queries = torch.einsum("ieq,eqd->ied", queries, self.key) * self.clip.dim**-0.5
        attention = torch.einsum("ied,ecbd->iecb", queries, text)
        attention = attention.masked_fill(~self.present, -torch.inf).softmax(-1)
        # The pooled features would take images x experts x classes x dim, so they are not formed.
        products = (attention * torch.einsum("ied,ecbd->iecb", experts, text)).sum(-1)
        squares = (attention * torch.einsum("ieca,ecab->iecb", attention, text @ text.mT)).sum(-1)
        return self.clip.scale * products * squares.rsqrt()

    def mix_logits(self, logits: Tensor) -> Tensor:
        """Mix the class token's `logits`, with weight ALPHA, and the other experts' mean."""
        return torch.lerp(logits[:, 1:].mean(1), logits[:, 0], self.settings.ALPHA)

    def scores(self, images: Images, class_features: Tensor) -> Tensor:
        """Return the mixed logits of all experts."""
        logits = self.compute_expert_logits(self.encode_experts(images), class_features)
        return self.mix_logits(logits)

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Sum the cross-entropy, the divergence from zero-shot CLIP and the stage's term."""
        experts = self.encode_experts(images)
        log_probabilities = self.compute_expert_logits(experts, class_features).log_softmax(-1)
        self.measure_accuracy(self.mix_logits(log_probabilities), labels)
        zero_shot = self.logits(images.frozen, self.anchor).log_softmax(-1)[:, None]
        divergence = (zero_shot.exp() * (zero_shot - log_probabilities)).mean()
        loss = self.loss_term("cross_entropy", F.nll_loss(log_probabilities.mean(1), labels))
        loss = loss + self.loss_term("logit_consistency", self.settings.U2 * divergence)
        if self.training and self.stage == "text":
            contrast = self.compute_contrastive_loss(class_features)
            return loss + self.loss_term("text_contrast", self.settings.U3 * contrast)
        distance = F.l1_loss(experts[:, 0], unit(images.frozen))
        return loss + self.loss_term("image_consistency", self.settings.U1 * distance)

    def compute_contrastive_loss(self, text: Tensor) -> Tensor:
        """Return the InfoNCE loss between sampled rows of `text` and their frozen features."""
        indices = (self.sample_fraction * self.sizes).long()
        indices = indices[..., None, None].expand(-1, -1, 1, self.clip.dim)
        prompted, frozen = (t.gather(2, indices).flatten(0, 2) for t in (text, self.frozen_text))
        logits = self.clip.scale * prompted @ frozen.T
        targets = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
