"""Solves the kernel head for several tags per image.

The regression is that of `head`, with a 0/1 target per tag. Each tag's leave-one-out scores then
give its probability, by Platt scaling, and its threshold.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernel_ridge
from .head import create_support, standardize_blocks

# A tag's logit is gain * (score - 0.5) + bias. These are the normal priors of gain and bias.
PRIOR_MEANS = (8.0, 0.0)
PRIOR_DEVIATIONS = (6.0, 3.0)
MIN_GAIN = 1.0  # Leave-one-out scores of a rare tag can be anticorrelated with it.
RARE_TAG_THRESHOLD = 0.2  # For a tag of one group, whose scores the ridge shrinks the most.
NEWTON_STEP_COUNT = 25


def fit_tag_head(
    features: Tensor,
    block_sizes: Mapping[str, int],
    scores: Tensor,
    score_scale: float,
    has_tag: Tensor,
    groups: Tensor | None = None,
) -> tuple[dict[str, Tensor], Tensor]:
    """Solve a head whose logits are independent log-odds, one per tag.

    Args:
        features: The concatenated feature blocks [images, dim].
        block_sizes: The name and the size of each block, in order.
        scores: Zero-shot CLIP's logits [images, tags].
        score_scale: The factor from its cosine similarities to those logits.
        has_tag: The Boolean labels [images, tags].
        groups: An integer per image. Images with the same one are left out together.

    Returns:
        The tensors for `Head`, and the leave-one-out logits.
    """
    centre, scale, blocks = standardize_blocks(features, block_sizes)
    frequencies, mean_scores = has_tag.float().mean(0), scores.mean(0)
    targets, cosines = has_tag.float() - frequencies, (scores - mean_scores) / score_scale
    is_validated = _count_groups(has_tag, groups).minimum(_count_groups(~has_tag, groups)) > 1
    block_weights, ridge, text_weight = _select_hyperparameters(
        blocks, cosines[:, is_validated], targets[:, is_validated], groups
    )
    factors, support = create_support(blocks, block_weights)
    del blocks

    tag_sets = has_tag.unique(dim=0, return_inverse=True)[1]
    residuals = targets - text_weight * cosines
    solution = kernel_ridge.solve_ridge(support, ridge, residuals, tag_sets, groups)
    offsets = frequencies - 0.5
    held_out = solution.held_out + text_weight * cosines + offsets
    parameters = torch.tensor(PRIOR_MEANS).repeat(len(offsets), 1)
    parameters[is_validated] = _fit_sigmoids(held_out[:, is_validated], has_tag[:, is_validated])
    gains, biases = parameters[:, 0].clamp(min=MIN_GAIN), parameters[:, 1]
    logits = gains * held_out + biases
    default_thresholds = torch.where(frequencies < 0.5, RARE_TAG_THRESHOLD, 0.5)
    slope = text_weight / score_scale
    tensors = {
        "centre": centre,
        "scale": scale,
        "sizes": torch.tensor(list(block_sizes.values())),
        "shares": factors,
        "support": support,
        "coefficients": solution.coefficients,
        "line": torch.tensor([slope, 0.0]),
        "familiarity": torch.empty(0),
        "tag_gains": gains,
        "tag_biases": biases + gains * (offsets - slope * mean_scores),
        "tag_thresholds": _select_thresholds(logits, has_tag).where(
            is_validated, default_thresholds
        ),
    }
    return tensors, logits


def _count_groups(mask: Tensor, groups: Tensor | None) -> Tensor:
    """Return the number of groups that have a true value in each column of `mask`."""
    if groups is None:
        return mask.sum(0)
    indices = groups.unique(return_inverse=True)[1]
    return torch.zeros(mask.shape).index_add(0, indices, mask.float()).count_nonzero(0)


def _select_hyperparameters(
    blocks: Mapping[str, Tensor], cosines: Tensor, targets: Tensor, groups: Tensor | None
) -> tuple[tuple[float, ...], float, float]:
    """Select the block weights, ridge and text weight whose scores correlate best with the tags."""
    if not targets.numel():
        return (
            kernel_ridge.get_default_block_weights(blocks),
            kernel_ridge.DEFAULT_RIDGE,
            kernel_ridge.TEXT_WEIGHTS[1],
        )
    rows = torch.arange(0, len(targets), math.ceil(len(targets) / kernel_ridge.MAX_SEARCH_IMAGES))
    targets, groups = targets[rows], None if groups is None else groups[rows]
    trials = [
        (F.cosine_similarity(scores - scores.mean(0), targets, 0).mean().item(), candidate)
        for candidate, scores in kernel_ridge.generate_trials(
            blocks, rows, cosines[rows], targets, groups
        )
    ]
    return max(trials)[1]


def _fit_sigmoids(scores: Tensor, has_tag: Tensor) -> Tensor:
    """Return the most probable gain and bias [tags, 2], with Platt's smoothed labels."""
    positive_counts, negative_counts = has_tag.sum(0), (~has_tag).sum(0)
    targets = torch.where(has_tag, 1 - 1 / (positive_counts + 2), 1 / (negative_counts + 2)).T
    inputs = torch.stack([scores.T, torch.ones_like(scores.T)], 2)  # [tags, images, 2]
    means, precisions = torch.tensor(PRIOR_MEANS), torch.tensor(PRIOR_DEVIATIONS) ** -2
    parameters = torch.zeros(len(inputs), 2)
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = (inputs * parameters[:, None]).sum(2).sigmoid()
        gradient = (inputs * (probabilities - targets)[..., None]).sum(1)
        hessian = inputs.mT @ (inputs * (probabilities * (1 - probabilities))[..., None])
        parameters -= torch.linalg.solve(
            hessian + precisions.diag(), gradient + precisions * (parameters - means)
        )
    return parameters


def _select_thresholds(logits: Tensor, has_tag: Tensor) -> Tensor:
    """Return half of each tag's best F1, which is the probability threshold that maximizes F1.

    That holds for calibrated probabilities, and is steadier than the best observed cut.
    """
    true_positives = has_tag.gather(0, logits.argsort(0, descending=True)).cumsum(0)
    predicted_counts = torch.arange(1, len(logits) + 1)[:, None]
    return (true_positives / (predicted_counts + has_tag.sum(0))).amax(0)
