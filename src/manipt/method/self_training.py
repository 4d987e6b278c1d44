"""Infers the classes of unlabelled images from a classifier's logits and the images' features.

Each iteration replaces the logits l of the unlabelled images by

    l = a z + b H softmax(l) + o

Here z are the classifier's logits, H gives the leave-one-out predictions of a kernel ridge
regression, so that no image votes for itself, and the class offsets o move the class totals towards
equal. Three guards adapt this to the data:

- The offsets weaken while the totals stay unequal. They remove a classifier's bias, but not the
  imbalance of long-tailed or absent classes.
- b is lower if the votes disagree with the labels, as where similar images share only a pose.
- a rises with the classifier's confidence.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .head import compute_feature_scale, normalize_blocks
from .kernel_ridge import apply_rbf_kernel


class Recipe(NamedTuple):
    """The constants that depend on whether any image has a label."""

    ridge: float  # of the unlabelled rows
    initial_weight: float  # of z before the first iteration
    prior_weight: float  # a, at REFERENCE_UNCERTAINTY
    uncertainty_exponent: float  # a is divided by the relative uncertainty of z to this power.
    vote_weights: tuple[float, float]  # b, at the lowest and at the highest agreement
    median_agreement: float  # The mean vote for an image's own class at which b is halfway.
    size_exponent: float  # A class's votes are divided by its relative total to this power.
    balance_strength: float  # of the offsets when the totals are equal
    imbalance_scale: float  # The KL divergence from equal totals that halves that strength.
    unguarded_iteration_count: int  # The first iterations, whose imbalance is ignored.
    residual_weight: float  # of z in the head, before the regression corrects it
    retained_weight: float  # of z in the head, beside the regression
    size_penalty: float  # in the head, times a class's log total, against favouring common classes


ZERO_SHOT = Recipe(
    ridge=0.8,
    initial_weight=0.8,
    prior_weight=0.72,
    uncertainty_exponent=0.8,
    vote_weights=(6.0, 15.5),
    median_agreement=0.42,
    size_exponent=0.4,
    balance_strength=7.8,
    imbalance_scale=0.05,
    unguarded_iteration_count=1,
    residual_weight=0.12,
    retained_weight=0.04,
    size_penalty=0.14,
)
FEW_SHOT = Recipe(
    ridge=0.3,
    initial_weight=0.8,
    prior_weight=0.7,
    uncertainty_exponent=0.2,
    vote_weights=(4.0, 7.0),
    median_agreement=0.35,
    size_exponent=0.2,
    balance_strength=6.0,
    imbalance_scale=0.05,
    unguarded_iteration_count=0,
    residual_weight=0.2,
    retained_weight=0.03,
    size_penalty=0.08,
)
REFERENCE_UNCERTAINTY, MIN_UNCERTAINTY = 0.3, 0.02  # 1 minus the mean top probability
AGREEMENT_SHARPNESS = 12.0
ITERATION_COUNT = 10
OFFSET_STEP_COUNT = 3
TOTAL_SMOOTHING = 0.07  # Added to each relative class total, which bounds an absent class's offset.
ASSIGNMENT_SHARPNESS = 3.0  # The factor on the logits when imbalance and agreement are measured.
GRID_WEIGHT = 0.5  # of the "grid" block in the kernel, relative to each other block
LABELLED_RIDGE = 0.03
# Larger sets are split into shards of about this many images per class, so the cost is linear.
SHARD_IMAGES_PER_CLASS = 100
MIN_SHARD_SIZE, MAX_SHARD_SIZE = 1024, 8192
MIN_IMAGES_PER_CLASS = 2  # With fewer unlabelled images than this, the classifier stays as it is.
CHUNK_SIZE = 1024


class Shard(NamedTuple):
    """Images that are solved together, the labelled ones first."""

    rows: Tensor  # their indices among all images
    labelled_count: int
    inverse: Tensor  # of the kernel matrix plus the ridge
    logits: Tensor  # the inferred logits of the unlabelled ones


def get_recipe(labelled_count: int) -> Recipe:
    """Return the constants for a set with `labelled_count` labelled images."""
    return FEW_SHOT if labelled_count else ZERO_SHOT


def embed_features(
    features: Tensor, block_sizes: Mapping[str, int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Standardize the features by their own statistics, and weight their blocks.

    Args:
        features: The concatenated feature blocks [images, dim], in any floating-point type.
        block_sizes: The name and the size of each block, in order.

    Returns:
        Unit vectors [images, dim] in fp16, and the tensors with which a `Head` computes them.
    """
    sizes = list(block_sizes.values())
    chunks = features.split(CHUNK_SIZE)
    centre = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(features)
    squares = torch.stack([(chunk - centre).square().sum(0) for chunk in chunks])
    scale = compute_feature_scale((squares.sum(0) / len(features)).sqrt(), block_sizes)
    weights = torch.tensor([GRID_WEIGHT if name == "grid" else 1.0 for name in block_sizes])
    factors = (weights / weights.sum()).sqrt()
    vectors = torch.empty(features.shape, dtype=torch.float16)
    for output, chunk in zip(vectors.split(CHUNK_SIZE), chunks, strict=True):
        blocks = normalize_blocks(chunk.float(), centre, scale, sizes)
        output.copy_(torch.cat([f * b for f, b in zip(factors, blocks, strict=True)], 1))
    tensors = {"centre": centre, "scale": scale, "sizes": torch.tensor(sizes), "shares": factors}
    return vectors, tensors


def iterate_shards(vectors: Tensor, logits: Tensor, labels: Tensor) -> Iterator[Shard]:
    """Infer the classes of the unlabelled images, each of which is in one shard.

    Args:
        vectors: The result of `embed_features`, with the labelled images first.
        logits: The classifier's logits [images, classes].
        labels: The class index of each labelled image. It may be empty.
    """
    class_count = logits.shape[1]
    shard_size = min(max(SHARD_IMAGES_PER_CLASS * class_count, MIN_SHARD_SIZE), MAX_SHARD_SIZE)
    # The shuffle hides the order of the files, which is often that of their classes.
    generator = torch.Generator().manual_seed(0)
    unlabelled_rows = len(labels) + torch.randperm(len(vectors) - len(labels), generator=generator)
    stride = max(1, math.ceil(len(labels) / MIN_SHARD_SIZE))
    order = labels.argsort(stable=True)
    shard_count = math.ceil(len(unlabelled_rows) / shard_size)
    for index, rows in enumerate(unlabelled_rows.tensor_split(shard_count)):
        labelled_rows = order[index % stride :: stride]
        all_rows = torch.cat([labelled_rows, rows])
        inverse = _invert_kernel(vectors[all_rows].float(), len(labelled_rows))
        targets = F.one_hot(labels[labelled_rows], class_count).float()
        yield Shard(all_rows, len(targets), inverse, _infer_logits(inverse, logits[rows], targets))


def transduce_logits(features: Tensor, block_sizes: Mapping[str, int], logits: Tensor) -> Tensor:
    """Classify a set of images jointly, without any label.

    Args:
        features: The concatenated feature blocks [images, dim].
        block_sizes: The name and the size of each block, in order.
        logits: A classifier's logits [images, classes].

    Returns:
        New logits [images, classes], or `logits` if there are too few images.
    """
    if len(logits) < MIN_IMAGES_PER_CLASS * logits.shape[1]:
        return logits
    vectors, _ = embed_features(features, block_sizes)
    result = torch.empty(logits.shape)
    for shard in iterate_shards(vectors, logits.float(), torch.empty(0, dtype=torch.long)):
        result[shard.rows] = shard.logits
    return result


def predict_leave_one_out(inverse: Tensor, targets: Tensor) -> Tensor:
    """Predict each row of `targets` from the others, given the `inverse` of a `Shard`."""
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def compute_relative_totals(targets: Tensor) -> Tensor:
    """Return each class's smoothed total in `targets` [images, classes], divided by their mean."""
    totals = targets.sum(0) + 1
    return totals / totals.mean()


def _invert_kernel(vectors: Tensor, labelled_count: int) -> Tensor:
    matrix = apply_rbf_kernel(vectors @ vectors.T)
    matrix.diagonal()[:labelled_count] += LABELLED_RIDGE
    matrix.diagonal()[labelled_count:] += get_recipe(labelled_count).ridge
    factor = torch.linalg.cholesky(matrix.mT, out=matrix.mT)
    return torch.cholesky_inverse(factor, out=factor)


def _infer_logits(inverse: Tensor, prior: Tensor, labelled_targets: Tensor) -> Tensor:
    """Run the iteration of the module's docstring on the unlabelled rows of one shard."""
    recipe = get_recipe(len(labelled_targets))
    class_count = prior.shape[1]
    uncertainty = MIN_UNCERTAINTY + 1 - compute_soft_labels(prior).amax(1).mean().item()
    prior_weight = (
        recipe.prior_weight * (REFERENCE_UNCERTAINTY / uncertainty) ** recipe.uncertainty_exponent
    )
    logits, imbalance = recipe.initial_weight * prior, 0.0
    offsets = _update_offsets(logits, torch.zeros(class_count), imbalance, recipe)
    for iteration in range(ITERATION_COUNT):
        assignments = compute_soft_labels(ASSIGNMENT_SHARPNESS * (logits + offsets))
        if iteration >= recipe.unguarded_iteration_count:
            shares = assignments.mean(0)
            imbalance = torch.xlogy(shares, class_count * shares).sum().item()
        targets = torch.cat([labelled_targets, compute_soft_labels(logits + offsets)])
        votes = predict_leave_one_out(inverse, targets)[len(labelled_targets) :]
        agreement = (votes * assignments).sum(1).mean()
        gate = torch.sigmoid(AGREEMENT_SHARPNESS * (agreement - recipe.median_agreement))
        low, high = recipe.vote_weights
        votes /= compute_relative_totals(targets) ** recipe.size_exponent
        logits = prior_weight * prior + (low + (high - low) * gate) * votes
        offsets = _update_offsets(logits, offsets, imbalance, recipe)
    return logits + offsets


def compute_soft_labels(logits: Tensor) -> Tensor:
    """Return the softmax of each row of `logits`, without the subnormals that slow a CPU down."""
    return (logits - logits.amax(1, keepdim=True)).clamp(min=-30).softmax(1)


def _update_offsets(logits: Tensor, offsets: Tensor, imbalance: float, recipe: Recipe) -> Tensor:
    """Take steps of unbalanced Sinkhorn scaling, whose strength falls with `imbalance`."""
    strength = recipe.balance_strength / (1 + (imbalance / recipe.imbalance_scale) ** 2)
    for _ in range(OFFSET_STEP_COUNT):
        totals = len(offsets) * compute_soft_labels(logits + offsets).mean(0)
        offsets = strength / (1 + strength) * (offsets - (totals + TOTAL_SMOOTHING).log())
        offsets -= offsets.mean()
    return offsets
