"""StatA. Zanella et al., Realistic Test-Time Adaptation of Vision-Language Models, CVPR 2025."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt.config import Key
from manipt.method import Transductive, register, unit

from .zsclip import ZeroshotCLIP

TEMPERATURE = 50.0  # divides the Gaussians' log-likelihoods
ASSIGNMENT_STEPS = 5  # per iteration
MIN_MASS = MIN_VARIANCE = 1e-12  # for a class without images, and for a single image
SIMILARITY_ROWS = 2048  # bounds the memory of the search for neighbours


def find_neighbours(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and indices [images, `count`] of the nearest other `features`."""
    count = min(count + 1, len(features))
    nearest = [(rows @ features.T).topk(count) for rows in features.split(SIMILARITY_ROWS)]
    cosines, indices = (torch.cat(column)[:, 1:] for column in zip(*nearest, strict=True))
    return cosines, indices


def sum_neighbours(z: Tensor, cosines: Tensor, indices: Tensor) -> Tensor:
    """Return (W + Wᵀ) `z`, where row i of W has `cosines[i]` in the columns `indices[i]`."""
    total = torch.zeros_like(z)
    for weights, columns in zip(cosines.T[..., None], indices.T, strict=True):
        total = (total + weights * z[columns]).index_add(0, columns, weights * z)
    return total


@register
class StatA(Transductive, ZeroshotCLIP):
    """Fits a Gaussian per class to the test set, anchored to statistics from the class texts."""

    section = "STATA"
    replayable = True
    keys = {
        **ZeroshotCLIP.keys,
        "ALPHA": Key(1.0, low=1e-6),  # the anchor's weight, in images
        "LAPLACIAN_WEIGHT": Key(1.0, low=0),
        "NEIGHBOURS": Key(3, low=1),
        "ITERATIONS": Key(10, low=0),
    }

    def transduce(self, features: Tensor, logits: Tensor, class_features: Tensor) -> Tensor:
        """Alternate between the assignments z and the diagonal Gaussians, and return log z."""
        settings = self.settings
        features, anchor = unit(features), unit(class_features)
        neighbours = find_neighbours(features, settings.NEIGHBOURS)
        laplacian_weight = settings.LAPLACIAN_WEIGHT / (2 * settings.NEIGHBOURS)
        # Squared distances are expanded into matrix products, which round less around this centre.
        centre = features.mean(0)
        x = features - centre
        squares = x.square()

        def sum_squared_errors(z: Tensor, means: Tensor) -> Tensor:
            offsets = means - centre
            return z.T @ squares - 2 * offsets * (z.T @ x) + z.sum(0)[:, None] * offsets.square()

        prior = log_z = logits.log_softmax(1)
        means = anchor
        anchor_variance = sum_squared_errors(prior.exp(), anchor).sum(0) / len(x)
        variances = anchor_variance.expand_as(anchor)
        for _ in range(settings.ITERATIONS + 1):
            offsets, precisions = means - centre, 1 / variances.clamp(min=MIN_VARIANCE)
            distances = squares @ precisions.T - 2 * x @ (offsets * precisions).T
            distances += (offsets.square() * precisions - precisions.log()).sum(1)
            evidence = prior - distances / (2 * TEMPERATURE)
            for _ in range(ASSIGNMENT_STEPS):
                smoothing = laplacian_weight * sum_neighbours(log_z.exp(), *neighbours)
                log_z = (evidence + smoothing).log_softmax(1)
            z = log_z.exp()
            counts = F.one_hot(z.argmax(1), len(anchor)).sum(0)[:, None]
            beta = counts / (counts + settings.ALPHA)
            means = unit(beta * unit(z.T @ features) + (1 - beta) * anchor)
            observed = sum_squared_errors(z, means) / z.sum(0)[:, None].clamp(min=MIN_MASS)
            variances = beta * observed + (1 - beta) * (anchor_variance + (anchor - means).square())
        return log_z
