"""Tip-Adapter and Tip-Adapter-F. Zhang et al., Training-free Adaption of CLIP..., ECCV 2022."""

import torch
from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import (
    Classes,
    Clip,
    LabelledFeatures,
    Probe,
    TrainingImages,
    create_anchor_key,
    register,
    unit,
)

from .zsclip import ZeroshotCLIP

# The authors' ALPHA, MAX_ALPHA and MAX_BETA. Any other data set gets ImageNet's.
PUBLISHED_VALUES = {
    "ImageNet": (1.17, 3, 7),
    "Caltech101": (3, 5, 12),
    "StanfordCars": (3, 10, 20),
    "OxfordFlowers": (10, 50, 50),
    "Food101": (1.17, 10, 10),
    "FGVCAircraft": (5, 30, 30),
    "SUN397": (1.17, 10, 12),
    "DescribableTextures": (2, 13, 13),
    "EuroSAT": (2, 10, 12),
    "UCF101": (3, 3, 7),
}
DATASET_KEYS = ("ALPHA", "MAX_ALPHA", "MAX_BETA")
ALPHA_COUNT, BETA_COUNT, GRID_START = 20, 200, 0.1


@register
class TipAdapter(Probe, ZeroshotCLIP):
    """Adds the votes of a cache of the training images to zero-shot CLIP's logits."""

    section = "TIP_ADAPTER"
    aliases = ("Tip-Adapter",)
    learns = True
    replayable = True
    data_sized = ("cache_",)
    keys = {
        "TEXT": create_anchor_key("template"),
        "AUGMENT_EPOCHS": Key(10, low=0, training=True),  # 0: the centre crop
        "BETA": Key(1.0, low=0, training=True),
        **dict.fromkeys(DATASET_KEYS, Key(-1.0, low=-1, training=True)),  # -1: as published
    }
    recipes = {"default": "vit_b16", "ImageNet": "vit_b16_ensemble"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.cache_keys = nn.Parameter(torch.zeros(0, clip.dim))
        self.cache_labels = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.alpha = nn.Buffer(torch.tensor(settings.ALPHA))
        self.beta = nn.Buffer(torch.tensor(settings.BETA))

    @classmethod
    def check(cls, cfg: CfgNode) -> None:
        """Replace each negative one of `DATASET_KEYS` by its published value."""
        settings = cfg.TRAINER[cls.section]
        values = PUBLISHED_VALUES.get(cfg.DATASET.NAME, PUBLISHED_VALUES["ImageNet"])
        for name, value in zip(DATASET_KEYS, values, strict=True):
            settings[name] = float(value) if settings[name] < 0 else settings[name]

    @classmethod
    def prompts_text(cls, settings: CfgNode) -> bool:
        """Return False, since both encoders are frozen."""
        return False

    @classmethod
    def tied_to_classes(cls, settings: CfgNode) -> bool:
        """Return True, since the cache holds the training labels."""
        return True

    def before_steps(self, train: TrainingImages) -> None:
        """Fill the cache with each image's mean feature over random crops."""
        count = self.settings.AUGMENT_EPOCHS
        epochs: list[int | None] = list(range(count)) if count else [None]
        features = torch.stack([train.map(lambda x: x.frozen, epoch) for epoch in epochs])
        self.cache_keys = nn.Parameter(self.clip.to_device(unit(features.mean(0))))
        self.cache_labels = nn.Buffer(self.clip.to_device(train.labels))

    def compute_votes(self, affinities: Tensor, beta: Tensor | float) -> Tensor:
        """Sum exp(-`beta` (1 - `affinities`)) over the cached images of each class."""
        labels = torch.arange(len(self.classes), device=affinities.device)
        return (beta * (affinities - 1)).exp() @ (self.cache_labels[:, None] == labels).float()

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Add `alpha` times the cache's votes to the zero-shot logits."""
        votes = self.compute_votes(unit(image_features) @ self.cache_keys.T, self.beta)
        return super().logits(image_features, class_features) + self.alpha * votes

    @torch.no_grad()
    def fit(self, train: LabelledFeatures, val: LabelledFeatures) -> None:
        """Select the first pair of `beta` and `alpha` on a grid that is most accurate on `val`."""
        if not len(val.labels):
            return
        features, labels = map(self.clip.to_device, val)
        zero_shot = super().logits(features, self.anchor)
        affinities = unit(features) @ self.cache_keys.T
        alphas = torch.linspace(GRID_START, self.settings.MAX_ALPHA, ALPHA_COUNT + 1)[:-1]
        betas = torch.linspace(GRID_START, self.settings.MAX_BETA, BETA_COUNT + 1)[:-1]
        weights = self.clip.to_device(alphas)[:, None, None]
        correct_counts = [
            ((zero_shot + weights * self.compute_votes(affinities, beta)).argmax(2) == labels).sum(
                1
            )
            for beta in betas.tolist()
        ]
        beta_index, alpha_index = divmod(int(torch.cat(correct_counts).argmax()), ALPHA_COUNT)
        self.alpha.copy_(alphas[alpha_index])
        self.beta.copy_(betas[beta_index])

    def statistics(self) -> dict[str, float]:
        """Return `alpha` and `beta`."""
        return {"alpha": self.alpha.item(), "beta": self.beta.item()}


@register
class TipAdapterF(TipAdapter):
    """Tip-Adapter whose cached features are tuned before the search."""

    aliases = ("Tip-Adapter-F",)
    takes_steps = True
    replayable = True
    recipes = {
        "default": "vit_b16_ep20",
        "EuroSAT": "vit_b16_ep100",
        "ImageNet": "vit_b16_ep20_ensemble",
    }
