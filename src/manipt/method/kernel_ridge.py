"""Solves the kernel head: ridge regression with hyperparameters selected by leave-one-out.

With a kernel matrix K, G = (K + r I)⁻¹ and targets T, the coefficients are G T, and the prediction
for image i from all others is T_i - (G T)_i / G_ii. So no validation images are needed.
Related images are left out together: for a group B the predictions are T_B - (G_BB)⁻¹ (G T)_B.
In every function, `groups` holds one integer per image, and None makes each image its own group.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Candidate weights of the feature blocks in the kernel, by block name.
BLOCK_WEIGHTS = [
    {"final": 0.7, "mean": 0.3, "grid": 0.0},
    {"final": 0.3, "mean": 0.7, "grid": 0.0},
    {"final": 0.2, "mean": 0.4, "grid": 0.4},
    {"final": 0.05, "mean": 0.05, "grid": 0.9},
]
UNLISTED_BLOCK_WEIGHTS = (0.0, 1.0)  # Candidates for blocks of any other name.
# The weights without validation: of the "final" block, and of each other one.
DEFAULT_FINAL_WEIGHT = 0.3
DEFAULT_BLOCK_WEIGHT = 0.35
DEFAULT_RIDGE = 0.03
RIDGES = (0.003, 0.03, 0.3)
TEXT_WEIGHTS = (0.0, 2.0, 4.0)
TEMPERATURES = torch.logspace(math.log10(2), math.log10(60), 24)
RBF_GAMMA = 0.5
CLASS_PSEUDO_COUNT = 6.0  # A class of this many images gets twice the targets of a very large one.
MAX_SEARCH_IMAGES = 1024  # The sample size for selecting the hyperparameters.
MAX_SOLVE_IMAGES = 16_384  # Larger sets are solved in shards, whose solutions are averaged.


class Hyperparameters(NamedTuple):
    """The values that leave-one-out selects."""

    block_weights: tuple[float, ...]  # one per feature block; they sum to 1
    ridge: float
    text_weight: float
    temperature: float


class Solution(NamedTuple):
    """A solved ridge regression."""

    coefficients: Tensor  # [images, classes]
    held_out: Tensor  # [images, classes] each image's scores, had its group been left out
    other_held_out: Sequence[Tensor] = ()  # the same for each of `other_groupings`


def apply_rbf_kernel(similarities: Tensor) -> Tensor:
    """Convert the cosine `similarities` to RBF kernel values in place, and return them."""
    return similarities.sub_(1).mul_(RBF_GAMMA).exp_()


def create_targets(labels: Tensor, class_count: int) -> Tensor:
    """Create one-hot regression targets.

    The ridge shrinks the scores of a small class more, so its targets are raised to compensate.

    Args:
        labels: Each image's class index.
        class_count: The number of classes.

    Returns:
        Targets of shape [images, classes].
    """
    counts = labels.bincount(minlength=class_count).clamp(min=1)
    shrinkage = counts / (counts + CLASS_PSEUDO_COUNT)
    return F.one_hot(labels, class_count) * (shrinkage.max() / shrinkage)


def get_non_singleton_mask(labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Return the mask of the images whose class has an image in another group."""
    class_sizes = labels.bincount()[labels]
    if groups is None:
        return class_sizes > 1
    pairs = groups * (int(labels.max()) + 1) + labels
    _, inverse, counts = pairs.unique(return_inverse=True, return_counts=True)
    return class_sizes > counts[inverse]


def can_validate(labels: Tensor, groups: Tensor | None = None) -> bool:
    """Return whether half of the classes, and at least two, have more than one group."""
    class_count = len(labels[get_non_singleton_mask(labels, groups)].unique())
    return class_count >= max(2, (int(labels.max()) + 1) / 2)


def are_texts_informative(cosines: Tensor, labels: Tensor) -> bool:
    """Return whether the class texts agree with the labels, as codes like "A17" seldom do.

    The agreement must exceed two standard errors. Two or three classes cannot reach that, so there
    it must exceed two thirds of the value that perfect agreement gives.

    Args:
        cosines: The similarities [images, classes] to the class texts.
        labels: Each image's class index.
    """
    class_count = cosines.shape[1]
    maximum = (class_count - 1) * math.sqrt(1 - 1 / class_count**2)
    required = 2 if maximum > 2 else maximum * 2 / 3
    return _compute_agreement(cosines, labels) * math.sqrt(class_count - 1) > required


def _compute_agreement(cosines: Tensor, labels: Tensor) -> float:
    """Return the mean margin of the labelled class, in standard deviations of the class means."""
    class_count = cosines.shape[1]
    counts = labels.bincount(minlength=class_count).clamp(min=1)
    means = torch.zeros(class_count, class_count).index_add(0, labels, cosines) / counts[:, None]
    centred = means - means.mean(0) - means.mean(1, keepdim=True) + means.mean()
    return (centred.diagonal().mean() / centred.std()).item()


def select_hyperparameters(
    blocks: Mapping[str, Tensor], cosines: Tensor, labels: Tensor, groups: Tensor | None = None
) -> Hyperparameters:
    """Select the hyperparameters with the lowest leave-one-out cross-entropy.

    Args:
        blocks: Unit feature vectors [images, block size], by block name.
        cosines: The similarities [images, classes] to the class texts.
        labels: Each image's class index.
        groups: Each image's group.

    Returns:
        The best candidate, or fixed defaults if too few classes have two groups.
    """
    if not can_validate(labels, groups):
        return _get_default_hyperparameters(blocks, cosines, labels)
    rows = _sample_search_rows(labels)
    groups = None if groups is None else groups[rows]
    if not get_non_singleton_mask(labels[rows], groups).any():
        return _get_default_hyperparameters(blocks, cosines, labels)
    classes, labels = labels[rows].unique(return_inverse=True)
    cosines = cosines[rows][:, classes]
    targets = create_targets(labels, len(classes))
    trials = []
    for candidate, scores in generate_trials(blocks, rows, cosines, targets, groups):
        loss, temperature = calibrate_temperature(scores, labels, groups)
        trials.append((loss, Hyperparameters(*candidate, temperature)))
    return min(trials)[1]


def generate_trials(
    blocks: Mapping[str, Tensor],
    rows: Tensor,
    cosines: Tensor,
    targets: Tensor,
    groups: Tensor | None,
) -> Iterator[tuple[tuple[tuple[float, ...], float, float], Tensor]]:
    """Yield each candidate (block weights, ridge, text weight) with its leave-one-out scores.

    Args:
        blocks: Unit feature vectors [images, block size], by block name.
        rows: The images to use. The remaining arguments have only these.
        cosines: The similarities [rows, classes] to the class texts.
        targets: The regression targets [rows, classes].
        groups: Each row's group.
    """
    similarities = torch.stack([block[rows] @ block[rows].T for block in blocks.values()], -1)
    for block_weights, ridge in product(_list_block_weights(blocks), RIDGES):
        matrix = apply_rbf_kernel(similarities @ torch.tensor(block_weights)).double()
        solution = _solve_system(matrix, ridge, torch.cat([targets, cosines], 1), [groups])
        held_out_targets, held_out_cosines = solution.held_out.chunk(2, 1)
        for text_weight in TEXT_WEIGHTS:
            scores = held_out_targets + text_weight * (cosines - held_out_cosines)
            yield (block_weights, ridge, text_weight), scores


def get_default_block_weights(names: Collection[str]) -> tuple[float, ...]:
    """Return the weights of the blocks `names` for a training set that allows no validation."""
    weights = [DEFAULT_FINAL_WEIGHT if name == "final" else DEFAULT_BLOCK_WEIGHT for name in names]
    return _normalize_weights(weights)


def _list_block_weights(names: Collection[str]) -> list[tuple[float, ...]]:
    """Return the distinct candidate weights for the blocks `names`, each normalized to sum to 1."""
    candidates = (
        [weights.get(name, unlisted_weight) for name in names]
        for weights, unlisted_weight in product(BLOCK_WEIGHTS, UNLISTED_BLOCK_WEIGHTS)
    )
    return list(dict.fromkeys(_normalize_weights(c) for c in candidates if any(c)))


def _normalize_weights(weights: list[float]) -> tuple[float, ...]:
    return tuple(weight / math.fsum(weights) for weight in weights)


def solve_ridge(
    support: Tensor,
    ridge: float,
    targets: Tensor,
    labels: Tensor,
    groups: Tensor | None = None,
    other_groupings: Sequence[Tensor] = (),
) -> Solution:
    """Solve the kernel ridge regression.

    Above MAX_SOLVE_IMAGES, the images are split into stratified shards, so the cost is linear.

    Args:
        support: The unit feature vectors [images, dim].
        ridge: The value that is added to the diagonal of the kernel matrix.
        targets: The regression targets [images, columns].
        labels: Each image's class index.
        groups: Each image's group.
        other_groupings: Further groups to leave out, which cost no further matrix inverse.

    Returns:
        The coefficients and the leave-one-out predictions.
    """
    shard_count = math.ceil(len(support) / MAX_SOLVE_IMAGES)
    order = labels.argsort(stable=True)
    groupings = [groups, *other_groupings]
    coefficients = torch.empty_like(targets)
    held_out = [torch.empty_like(targets) for _ in groupings]
    for shard in range(shard_count):
        rows = order[shard::shard_count]
        vectors = support[rows].float()
        matrix = torch.empty(len(rows), len(rows), dtype=torch.float64)
        for block, chunk in zip(matrix.split(2048), vectors.split(2048), strict=True):
            block.copy_(apply_rbf_kernel(chunk @ vectors.T))
        del vectors
        shard_groupings = [None if grouping is None else grouping[rows] for grouping in groupings]
        solution = _solve_system(matrix, ridge, targets[rows], shard_groupings)
        coefficients[rows] = solution.coefficients / shard_count
        for index, scores in enumerate([solution.held_out, *solution.other_held_out]):
            held_out[index][rows] = scores
        del matrix
    return Solution(coefficients, held_out[0], held_out[1:])


def calibrate_temperature(
    held_out: Tensor, labels: Tensor, groups: Tensor | None = None
) -> tuple[float, float]:
    """Select the temperature that minimizes the cross-entropy of leave-one-out scores.

    All classes have equal weight. As in Platt scaling, the labels are smoothed, since few images
    cannot justify full confidence.

    Args:
        held_out: The leave-one-out scores [images, classes].
        labels: Each image's class index.
        groups: Each image's group.

    Returns:
        The lowest loss, and its temperature.
    """
    rows = get_non_singleton_mask(labels, groups)
    scores, labels = held_out[rows], labels[rows]
    weights = F.normalize(1 / labels.bincount()[labels], p=1, dim=0)
    label_smoothing = 1 / (len(labels if groups is None else groups[rows].unique()) + 2)
    target_scores = (1 - label_smoothing) * scores.gather(1, labels[:, None])[
        :, 0
    ] + label_smoothing * scores.mean(1)
    losses = torch.stack(
        [weights @ ((t * scores).logsumexp(1) - t * target_scores) for t in TEMPERATURES]
    )
    return losses.min().item(), TEMPERATURES[losses.argmin()].item()


def _solve_system(
    matrix: Tensor, ridge: float, targets: Tensor, groupings: Sequence[Tensor | None]
) -> Solution:
    """Solve one system. This overwrites `matrix`, since at 16,000 images a copy takes 2 GB."""
    matrix.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(matrix.mT, out=matrix.mT)
    inverse = torch.cholesky_inverse(factor, out=factor)
    coefficients = (inverse @ targets.double()).float()
    held_out = [targets - _compute_residuals(inverse, coefficients, groups) for groups in groupings]
    return Solution(coefficients, held_out[0], held_out[1:])


def _compute_residuals(inverse: Tensor, coefficients: Tensor, groups: Tensor | None) -> Tensor:
    """Return each image's residual when its group is left out."""
    residuals = coefficients / inverse.diagonal().float()[:, None]
    if groups is not None:
        order = groups.argsort(stable=True)
        for rows in order.split(groups[order].unique_consecutive(return_counts=True)[1].tolist()):
            if len(rows) > 1:
                block = inverse[rows[:, None], rows]
                residuals[rows] = torch.linalg.solve(block, coefficients[rows].double()).float()
    return residuals


def _sample_search_rows(labels: Tensor) -> Tensor:
    """Return evenly spaced images of evenly spaced classes. A class of up to 64 stays whole."""
    if len(labels) <= MAX_SEARCH_IMAGES:
        return torch.arange(len(labels))
    class_rows = labels.argsort(stable=True).split(labels.bincount().tolist())
    samples = [rows for rows in class_rows if len(rows) > 1]
    max_class_size = max(64, MAX_SEARCH_IMAGES // len(samples))
    samples = [rows[:: math.ceil(len(rows) / max_class_size)] for rows in samples]
    return torch.cat(samples[:: math.ceil(sum(map(len, samples)) / MAX_SEARCH_IMAGES)])


def _get_default_hyperparameters(
    block_names: Collection[str], cosines: Tensor, labels: Tensor
) -> Hyperparameters:
    """For one group per class. The texts get weight if they agree with the labels even weakly."""
    weights = get_default_block_weights(block_names)
    text_weight = 4.0 if _compute_agreement(cosines, labels) > 0.3 else 0.0
    temperature = 6 * math.log(cosines.shape[1] + 1)
    return Hyperparameters(weights, DEFAULT_RIDGE, text_weight, temperature)
