"""Puts trained and new classes into one label space.

The offset between them depends on an image's mean cosine to its nearest training images. Each
training image gives one sample of that for a trained class, and one for a new class when its own
class is left out. The offset is a multiple of the log-likelihood ratio of two Gaussians, with one
variance, fitted to these samples.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .familiarity import CHUNK_SIZE, MAX_CALIBRATION_IMAGES, average_nearest
from .kernel_ridge import get_non_singleton_mask

BLOCK_INDEX = 1  # The feature block "mean".
RATIO_WEIGHT = 0.5
MAX_OFFSET = 2.0  # Images from another source have a low similarity, whatever their class.


def redistribute_probability(scores: Tensor, logits: Tensor, is_trained_class: Tensor) -> Tensor:
    """Return `scores`, with the trained classes' total probability divided as in `logits`.

    Args:
        scores: Logits [images, classes] that are valid for all classes.
        logits: Logits of the same shape, of which only the trained classes' are read.
        is_trained_class: A Boolean per class. At least one is true.
    """
    log_total = scores.masked_fill(~is_trained_class, -math.inf).logsumexp(1, keepdim=True)
    log_probabilities = logits.masked_fill(~is_trained_class, -math.inf).log_softmax(1)
    return torch.where(is_trained_class, log_total + log_probabilities, scores)


def fit_class_offset(reference: Tensor, labels: Tensor, groups: Tensor | None) -> Tensor:
    """Return the slope and the intercept of the offset, as a function of the mean cosine.

    Args:
        reference: The unit features [images, dim] of the training images.
        labels: Each image's class index. At least two images have their class in another group.
        groups: An integer per image. Images with the same one are left out together.
    """
    reference = reference.float()
    rows = get_non_singleton_mask(labels, groups).nonzero()[:, 0]
    rows = rows[:: math.ceil(len(rows) / MAX_CALIBRATION_IMAGES)]
    groups = torch.arange(len(labels)) if groups is None else groups
    samples = []
    for chunk in rows.split(CHUNK_SIZE):
        cosines = reference[chunk] @ reference.T
        is_other_group = groups[chunk, None] != groups
        masks = is_other_group, is_other_group & (labels[chunk, None] != labels)
        samples.append(torch.stack([average_nearest(cosines, mask) for mask in masks], 1))
    variances, (trained_mean, new_mean) = torch.var_mean(torch.cat(samples), 0)
    slope = RATIO_WEIGHT * (trained_mean - new_mean) / variances.mean().clamp(min=1e-10)
    return torch.stack([slope, -slope * (trained_mean + new_mean) / 2])


def compute_class_offset(block: Tensor, reference: Tensor, line: Tensor) -> Tensor:
    """Return the offset [images, 1] of the trained classes' logits.

    Args:
        block: The images' features [images, dim] of the block BLOCK_INDEX.
        reference: The unit features of the training images in that block.
        line: The result of `fit_class_offset`.
    """
    cosines = F.normalize(block) @ reference.T
    similarity = average_nearest(cosines, torch.ones_like(cosines, dtype=torch.bool))
    return (line[0] * similarity + line[1]).clamp(-MAX_OFFSET, MAX_OFFSET)[:, None]
