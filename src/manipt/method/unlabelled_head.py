"""Extends a kernel head by a second one, which is solved on labelled and unlabelled images.

The second head corrects the logits of the first. It leaves each image's top logit as it is, so the
threshold for unknown images depends on the labelled images alone.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt.models import Images
from manipt.utils.extra_inputs import ExtraInput

from . import self_training
from .base import Method
from .head import UNLABELLED_PREFIX, Head, extract_head_features, get_block_sizes
from .head_fitting import MapImages

TARGET_SHARPNESS = 2.0  # The factor on the inferred logits that gives the regression targets.
TEMPERATURES = torch.logspace(-1, 2, 46)
MAX_CALIBRATION_IMAGES = 2048
MAX_LABELLED_RATIO = 4  # Labelled images per unlabelled one, above which those add too little.


def get_min_unlabelled_count(labelled_count: int, class_count: int) -> int:
    """Return how many unlabelled images a head needs in order to learn from them.

    Args:
        labelled_count: The number of labelled training images.
        class_count: The number of classes.
    """
    return max(
        self_training.MIN_IMAGES_PER_CLASS * class_count, labelled_count // MAX_LABELLED_RATIO
    )


@torch.no_grad()
def add_unlabelled_head(
    method: Method, map_labelled: MapImages, labels: Tensor, map_unlabelled: MapImages
) -> None:
    """Extend `method.head`, so that it also learns from unlabelled images.

    Args:
        method: A method after `add_head`, or without a head if `labels` is empty.
        map_labelled: Applies a function to the labelled images, if there are any.
        labels: The class index of each labelled image.
        map_unlabelled: Applies a function to the unlabelled images.
    """
    names, block_sizes = method.classes.names, get_block_sizes(method.clip)
    class_features = method.eval().class_features()

    def compute_outputs(images: Images) -> list[Tensor]:
        return [extract_head_features(images).half(), method(images, class_features).float()]

    mappers = [map_labelled, map_unlabelled] if len(labels) else [map_unlabelled]
    features, logits = map(torch.cat, zip(*(m(compute_outputs) for m in mappers), strict=True))
    tensors = method.head.tensors if method.head else create_identity_head(block_sizes, len(names))
    tensors = tensors | fit_unlabelled_head(features, block_sizes, logits, labels)
    method.head = Head(tensors, names, names, method.clip.device)
    method.extra_inputs.add(ExtraInput.UNLABELLED_IMAGES)


def fit_unlabelled_head(
    features: Tensor, block_sizes: Mapping[str, int], logits: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """Solve the second head on the labels and on the inferred soft labels.

    Args:
        features: The concatenated feature blocks [images, dim], with the labelled images first.
        block_sizes: The name and the size of each block, in order.
        logits: The first head's logits [images, classes].
        labels: The class index of each labelled image. It may be empty.

    Returns:
        The tensors to add to those of the first head.
    """
    recipe = self_training.get_recipe(len(labels))
    slope = recipe.residual_weight + recipe.retained_weight
    logits = logits - logits.mean(1, keepdim=True)
    vectors, tensors = self_training.embed_features(features, block_sizes)
    coefficients, held_out = torch.zeros_like(logits), slope * logits
    shard_count = 0
    for rows, labelled_count, inverse, inferred in self_training.iterate_shards(
        vectors, logits, labels
    ):
        one_hot = F.one_hot(labels[rows[:labelled_count]], logits.shape[1]).float()
        soft_labels = self_training.compute_soft_labels(TARGET_SHARPNESS * inferred)
        targets = torch.cat([one_hot, soft_labels])
        targets -= recipe.size_penalty * self_training.compute_relative_totals(targets).log()
        residuals = targets - recipe.residual_weight * logits[rows]
        coefficients[rows] += inverse @ residuals
        held_out[rows] += self_training.predict_leave_one_out(inverse, residuals)
        shard_count += 1
    temperature = _match_confidence(held_out[len(labels) :], logits[len(labels) :])
    tensors |= {
        "support": vectors,
        "coefficients": temperature / shard_count * coefficients,
        "line": torch.tensor([temperature * slope, 0]),
        "familiarity": torch.empty(0),
    }
    return {UNLABELLED_PREFIX + name: tensor for name, tensor in tensors.items()}


def create_identity_head(block_sizes: Mapping[str, int], class_count: int) -> dict[str, Tensor]:
    """Return the tensors of a head that has no labelled image, and so changes no logit.

    Args:
        block_sizes: The name and the size of each feature block, in order.
        class_count: The number of classes.
    """
    dim = sum(block_sizes.values())
    return {
        "centre": torch.zeros(dim),
        "scale": torch.ones(dim),
        "sizes": torch.tensor(list(block_sizes.values())),
        "shares": torch.zeros(len(block_sizes)),
        "support": torch.zeros(1, dim, dtype=torch.float16),
        "coefficients": torch.zeros(1, class_count),
        "line": torch.tensor([1.0, 0.0]),
        "familiarity": torch.empty(0),
    }


def _match_confidence(scores: Tensor, logits: Tensor) -> float:
    """Return the temperature that gives `scores` the mean top probability of `logits`.

    Inferred labels agree with the scores that produced them, so they cannot calibrate those.
    """
    stride = len(scores) // MAX_CALIBRATION_IMAGES + 1
    expected = F.softmax(logits[::stride], 1).amax(1).mean()
    actual = torch.stack([F.softmax(t * scores[::stride], 1).amax(1).mean() for t in TEMPERATURES])
    return TEMPERATURES[(actual - expected).abs().argmin()].item()
