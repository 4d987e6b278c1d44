"""TAC. Hao et al., Task-Aware Clustering for Prompting Vision-Language Models, CVPR 2025."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.config import CfgNode, Key, create_choice_key
from manipt.method import (
    Classes,
    Clip,
    Images,
    Method,
    class_texts,
    normal,
    register,
    resolve_depth,
    unit,
)
from manipt.models.open_clip_files import load_imagenet_templates

K_MEANS_ITERATIONS = 100
TEMPLATES = load_imagenet_templates("OPENAI")[:60]  # PromptSRC's ensemble


def compute_cluster_centres(features: Tensor, count: int) -> Tensor:
    """Run k-means with cosine similarity.

    Args:
        features: Unit vectors [n, dim].
        count: The number of clusters. If it exceeds n, some centres repeat.

    Returns:
        Unit centres [count, dim].
    """
    centres = features[(torch.randperm(len(features)).tolist() * count)[:count]]
    clusters = torch.arange(count, device=features.device)[:, None]
    for _ in range(K_MEANS_ITERATIONS):
        members = (centres @ features.T).argmax(0) == clusters  # [clusters, features]
        centres = torch.where(members.any(1, True), unit(members.float() @ features), centres)
    return centres


@register
class TAC(Method):
    """Deep prompts, preceded by task-aware tokens from clusters of the classes' text features."""

    section = "TAC"
    replayable = True
    needs_class_token = True
    keys = {
        "N_CLUSTERS": Key(5, low=1),
        "N_CTX_TEXT": Key(5, low=1),
        "N_CTX_VISION": Key(5, low=1),
        "CTX_INIT": Key("a photo of a"),
        "PROMPT_DEPTH_TEXT": Key(12, low=1),
        "PROMPT_DEPTH_VISION": Key(12, low=1),
        "ANCHOR": create_choice_key("descriptions", "ensemble", "template", training=True),
        "TEXT_LOSS_WEIGHT": Key(20.0, low=0, training=True),
        "IMAGE_LOSS_WEIGHT": Key(25.0, low=0, training=True),
        "DROPOUT": Key(0.3, low=0, high=0.99, training=True),
    }
    recipes = {
        "default": "vit_b16_c5_ep20",
        "DescribableTextures": "vit_b16_c5_ep20_ensemble",
        "EuroSAT": "vit_b16_c5_ep20_ensemble",
        "xd": "vit_b16_c10_ep5_cross_datasets",
    }

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        cluster_count = settings.N_CLUSTERS
        context_length = settings.N_CTX_TEXT
        centres = torch.zeros(cluster_count, clip.dim)  # Inference loads the saved centres.
        if classes.descriptions or settings.ANCHOR != "descriptions":
            self.anchor = unit(self.compute_mean_text_features())
            centres = compute_cluster_centres(self.anchor, cluster_count)
        self.centres = nn.Parameter(centres, requires_grad=False)
        self.to_text = nn.Linear(clip.dim, clip.text.width)
        self.to_vision = nn.Linear(clip.dim, clip.vision.width)

        depth = resolve_depth(settings, "PROMPT_DEPTH_TEXT", clip.text.depth)
        prompts = normal(depth, context_length, clip.text.width)
        tokens = clip.text.tokenize(settings.CTX_INIT.replace("_", " "))
        if tokens:  # The authors initialise the remaining vectors from the end and padding tokens.
            padded = tokens + clip.text.tokenize("<end_of_text>") + [0] * context_length
            prompts[0] = clip.text.embed(padded[:context_length])
        self.text_prompts = nn.Parameter(prompts)
        # The tokens of CTX_INIT also remain in the text, after the prompts.
        self.texts = class_texts(clip, classes, cluster_count + context_length, tokens)

        depth = resolve_depth(settings, "PROMPT_DEPTH_VISION", clip.vision.depth)
        self.vision_prompts = nn.Parameter(normal(depth, settings.N_CTX_VISION, clip.vision.width))
        token_count = clip.backbone.image_token_count
        self.mask = torch.ones(
            token_count, token_count + cluster_count, dtype=torch.bool, device=clip.device
        )
        self.mask[1:, token_count:] = False  # Patches do not attend to the cluster tokens.
        self.dropout = nn.Dropout(settings.DROPOUT)

    @classmethod
    def prompts_vision(cls, settings: CfgNode) -> bool:
        """Return True."""
        return True

    @classmethod
    def needs_descriptions(cls, settings: CfgNode, training: bool) -> bool:
        """Require descriptions for training, if ANCHOR uses them."""
        return training and settings.ANCHOR == "descriptions"

    def compute_mean_text_features(self) -> Tensor:
        """Return each class's mean frozen feature of the texts that ANCHOR selects."""
        clip, classes = self.clip, self.classes
        if self.settings.ANCHOR == "descriptions":
            assert classes.descriptions is not None
            return torch.stack([clip.frozen_text(texts).mean(0) for texts in classes.descriptions])
        templates = TEMPLATES if self.settings.ANCHOR == "ensemble" else [classes.template]
        return torch.stack([clip.frozen_text(classes.format_sentences(t)) for t in templates]).mean(
            0
        )

    def prepend_cluster_tokens(self, projection: nn.Linear, prompts: Tensor) -> Tensor:
        """Prepend the centres, mapped by `projection`, to each layer of `prompts`."""
        return torch.cat([projection(self.centres).expand(len(prompts), -1, -1), prompts], 1)

    def class_features(self) -> Tensor:
        """Encode the class names with the cluster tokens and text prompts."""
        prompts = self.prepend_cluster_tokens(self.to_text, self.text_prompts)
        return self.clip.text(self.texts, prompts[0], prompts[1:])

    def image_features(self, images: Images) -> Tensor:
        """Encode the images with the cluster tokens and vision prompts."""
        prompts = self.prepend_cluster_tokens(self.to_vision, self.vision_prompts)
        return images.encode(prompts, mask=self.mask).features

    def loss(self, images: Images, labels: Tensor, class_features: Tensor) -> Tensor:
        """Add the L1 distances to `anchor`, and from each crop to its image's frozen feature."""
        crops = images.split_views()
        prompted = unit(self.dropout(torch.cat([self.image_features(crop) for crop in crops])))
        frozen = unit(self.dropout(images.frozen)).repeat(len(crops), 1)
        logits = self.logits(prompted, class_features)
        text = F.l1_loss(unit(class_features), self.anchor)
        image = F.l1_loss(prompted, frozen)
        return (
            self.classification_loss(logits, labels.repeat(len(crops)))
            + self.loss_term("text_consistency", self.settings.TEXT_LOSS_WEIGHT * text)
            + self.loss_term("image_consistency", self.settings.IMAGE_LOSS_WEIGHT * image)
        )

    def epoch_weights(self, epochs: int) -> Tensor:
        """Average all epochs uniformly."""
        return torch.full([epochs], 1 / epochs)
