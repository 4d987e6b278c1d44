"""CoPrompt. Roy and Etemad, Consistency-guided Prompt Learning for Vision-Language Models,
ICLR 2024.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import Classes, Clip, Images, cosine_distance, register, unit

from .maple import MaPLe


class Adapter(nn.Module):
    """A bottleneck MLP whose output is mixed into its input with weight `ratio`."""

    def __init__(self, dim: int, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio
        self.down = nn.Linear(dim, dim // 4, bias=False)
        self.up = nn.Linear(dim // 4, dim, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the adapted `features`."""
        return torch.lerp(features, self.up(self.down(features).relu()).relu(), self.ratio)


@register
class CoPrompt(MaPLe):
    """MaPLe with output adapters and a consistency loss against frozen CLIP."""

    section = "CoPrompt"
    replayable = True
    keys = {
        **MaPLe.keys,
        "W": Key(8.0, low=0, training=True),
        "DISTILL": create_choice_key("cosine", "mse", training=True),
    }
    recipes = {  # the authors tune depth, length and W for each data set
        "default": "d12_c4_w8",
        "Caltech101": "d12_c4_w4",
        "DescribableTextures": "d12_c2_w8",
        "EuroSAT": "d12_c2_w0.1",
        "FGVCAircraft": "d9_c4_w2",
        "Food101": "d9_c4_w0.5_ep5",
        "OxfordFlowers": "d9_c4_w8",
        "OxfordPets": "d12_c2_w0.1",
        "StanfordCars": "d12_c4_w4",
        "UCF101": "d12_c4_w2",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.image_adapter = Adapter(clip.dim, 0.1)
        self.text_adapter = Adapter(clip.dim, 0.2)
        # Uniform in [0, 1). It selects the description for all micro-batches of a step.
        self.sample_fraction = torch.zeros((), device=clip.device)

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Require descriptions for training only."""
        return training

    @cached_property
    def description_features(self) -> tuple[Tensor, Tensor]:
        """The unit features of all descriptions in class order, and their count per class."""
        assert self.classes.descriptions is not None
        features = [unit(self.clip.frozen_text(texts)) for texts in self.classes.descriptions]
        counts = torch.tensor(list(map(len, features)), device=self.clip.device)
        return torch.cat(features), counts

    def class_features(self) -> Tensor:
        """Apply the text adapter to MaPLe's features, and sample this step's description."""
        if self.training:
            self.sample_fraction = torch.rand((), device=self.clip.device)
        return self.text_adapter(super().class_features())

    def image_features(self, images: Images) -> Tensor:
        """Apply the image adapter to MaPLe's features."""
        return self.image_adapter(super().image_features(images))

    def prompted_features(self, images: Images) -> Tensor:
        """Return the image features before the adapter."""
        return super().image_features(images)

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Add the distances to a sampled description and to the frozen image feature."""
        prompted = self.image_features(images)
        features, counts = self.description_features
        anchor = features[counts.cumsum(0) - counts + (self.sample_fraction * counts).long()]
        distance = cosine_distance if self.settings.DISTILL == "cosine" else F.mse_loss
        text = distance(unit(class_features), anchor)
        image = distance(unit(prompted), unit(images.frozen))
        return (
            self.classification_loss(self.logits(prompted, class_features), labels)
            + self.loss_term("text_consistency", self.settings.W * text)
            + self.loss_term("image_consistency", self.settings.W * image)
        )
