"""Selects the photos to label next.

The head's ridge regression is the mean of a Gaussian process. So the kernel tells how much one
label would lower the predictive variance of every other photo, before that label is known. Photos
are ranked greedily by this reduction, weighted by uncertainty. This prefers photos that resemble
many uncertain ones, and avoids outliers and near-duplicates.
"""

import random
from collections.abc import Sequence

import torch

from manipt.method.kernel_ridge import apply_rbf_kernel

from .model import LiveModel

PAGE_SIZE = 12
RANDOM_COUNT = 3  # The photos per page that extend the uniform sample of the accuracy estimate.
RANKING_LENGTH = 2 * PAGE_SIZE  # A page can be filled before the next refit has finished.
MAX_CANDIDATE_COUNT = 1024  # Each refit scores a new sample of this many unlabelled photos.
SHORTLIST_LENGTH = 256
NOISE_VARIANCE = 0.03


def rank_photos(model: LiveModel, unlabelled_rows: list[int]) -> list[int]:
    """Return the most informative rows, each given the labels of those before it.

    Args:
        model: The model of the current labels.
        unlabelled_rows: The rows without a label, in ascending order.
    """
    random_rows, candidates = unlabelled_rows[:RANDOM_COUNT], unlabelled_rows[RANDOM_COUNT:]
    if len(candidates) > MAX_CANDIDATE_COUNT:
        candidates = random.Random(len(candidates)).sample(candidates, MAX_CANDIDATE_COUNT)
    probabilities = model.predict_proba(candidates)
    if not candidates or probabilities.shape[1] < 2:
        return []
    first, second = probabilities.topk(2).values.unbind(1)
    uncertainties, indices = (1 - first + second).topk(min(SHORTLIST_LENGTH, len(candidates)))
    rows = [candidates[index] for index in indices.tolist()]

    vectors = model.embed(rows + random_rows + model.rows)
    kernel = apply_rbf_kernel(vectors @ vectors.T)
    size = len(rows)
    known = kernel[size:, size:] + NOISE_VARIANCE * torch.eye(len(kernel) - size)
    cross = kernel[size:, :size]
    covariance = kernel[:size, :size] - cross.T @ torch.linalg.solve(known, cross)
    selected: list[int] = []
    for _ in range(min(RANKING_LENGTH, size)):
        variances = covariance.diagonal() + NOISE_VARIANCE
        gains = uncertainties * (covariance.square() @ uncertainties) / variances
        gains[selected] = -torch.inf
        index = int(gains.argmax())
        selected.append(index)
        covariance -= torch.outer(covariance[index], covariance[index]) / variances[index]
    return [rows[index] for index in selected]


def compose_page(unlabelled_rows: list[int], ranking: Sequence[int]) -> list[int]:
    """Return RANDOM_COUNT random rows and then the best ranked ones, PAGE_SIZE in all.

    Args:
        unlabelled_rows: The rows without a label, in ascending and therefore random order.
        ranking: The result of `rank_photos`, which may precede the latest labels. Further random
            rows fill the page if it is too short.
    """
    ranked_rows = filter(set(unlabelled_rows).__contains__, ranking)
    rows = [*unlabelled_rows[:RANDOM_COUNT], *ranked_rows, *unlabelled_rows[:PAGE_SIZE]]
    return list(dict.fromkeys(rows))[:PAGE_SIZE]
