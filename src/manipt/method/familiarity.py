"""The familiarity score, by which a kernel head rejects images of unknown classes.

    familiarity = top logit + sum over i of w_i (s_i - m_i)

The similarities s_i are to the top class: the zero-shot score of its text, and for each feature
block the mean cosine to its nearest labelled images.
The head adds the sum to all logits of an image, which changes no probability. So the top logit is
the score wherever logits go, also in ONNX.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from scipy.special import stdtrit
from torch import Tensor, nn

from .kernel_ridge import get_non_singleton_mask

ACCEPTANCE_RATE = 0.95  # The fraction of images of known classes that pass the threshold.
NEIGHBOUR_COUNT = 3
SIMILARITY_WEIGHT = 0.5  # The standard deviation of each term, relative to the top logit's.
FOLD_COUNT = 4
MAX_CALIBRATION_IMAGES = 2048
CHUNK_SIZE = 256


def assign_folds(labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Divide each class into FOLD_COUNT runs of consecutive groups, to be left out together.

    Consecutive files often share a subject, a session or a camera that new images do not share.
    Leave-one-out scores would then be higher than those of new images.

    Args:
        labels: Each image's class index, in the order of the files.
        groups: An integer per image. A group in several classes counts for its first image's.

    Returns:
        An integer per image, which is equal within a fold.
    """
    image_groups = range(len(labels)) if groups is None else groups.tolist()
    group_labels: dict[int, int] = {}
    for group, label in zip(image_groups, labels.tolist(), strict=True):
        group_labels.setdefault(group, label)
    class_groups: dict[int, list[int]] = {}
    for group, label in group_labels.items():
        class_groups.setdefault(label, []).append(group)
    folds = {
        group: label * FOLD_COUNT + rank * FOLD_COUNT // len(members)
        for label, members in class_groups.items()
        for rank, group in enumerate(members)
    }
    return torch.tensor([folds[group] for group in image_groups])


def fit_familiarity(
    features: Tensor,
    block_sizes: Mapping[str, int],
    labels: Tensor,
    groups: Tensor | None,
    fold_logits: Tensor | None = None,
    text_scores: Tensor | None = None,
) -> dict[str, Tensor]:
    """Select the weights and the threshold of the score.

    Args:
        features: The concatenated feature blocks [images, dim] of the labelled images.
        block_sizes: The name and the size of each block, in order.
        labels: Each image's class index.
        groups: An integer per image, as for `assign_folds`.
        fold_logits: Each image's logits without its fold. With one class there are none.
        text_scores: The method's logits [images, classes], unless it was tuned on these images.

    Returns:
        The tensors for `Familiarity`. If fewer than two images have their class in another fold,
        there is only an empty "familiarity".
    """
    folds = assign_folds(labels, groups)
    rows = get_non_singleton_mask(labels, folds).nonzero()[:, 0]
    if len(rows) < 2:
        return {"familiarity": torch.empty(0)}
    rows = rows[:: math.ceil(len(rows) / MAX_CALIBRATION_IMAGES)]
    # These blocks made the score no better. The logits already cover the final feature.
    unused_names = ["grid"] if fold_logits is None else ["grid", "final"]
    indices = [index for index, name in enumerate(block_sizes) if name not in unused_names] or [0]
    blocks = features.split(list(block_sizes.values()), 1)
    tensors = {f"reference/{index}": F.normalize(blocks[index]).half() for index in indices}
    references = [reference.float() for reference in tensors.values()]

    chunk_terms = []
    for chunk in rows.split(CHUNK_SIZE):
        is_other_fold = folds[chunk, None] != folds
        top_logits, classes = torch.zeros(len(chunk)), labels[chunk]
        if fold_logits is not None:
            logits = fold_logits[chunk]
            counts = torch.zeros_like(logits).index_add(1, labels, is_other_fold.float())
            top_logits, classes = logits.masked_fill(counts == 0, -math.inf).max(1)
        is_candidate = is_other_fold & (classes[:, None] == labels)
        similarities = [average_nearest(r[chunk] @ r.T, is_candidate) for r in references]
        texts = torch.zeros(len(chunk)) if text_scores is None else text_scores[chunk, classes]
        chunk_terms.append(torch.stack([top_logits, texts, *similarities], 1))
    terms = torch.cat(chunk_terms)
    deviations, means = torch.std_mean(terms, 0)
    scale = 1 if fold_logits is None else SIMILARITY_WEIGHT * deviations[0]
    weights = scale / deviations.clamp(min=1e-4) * (deviations > 0)
    weights[0], means[0] = 1, 0
    scores = ((terms - means) @ weights).sort().values
    # A group is one sample. So are the two groups of a class, which share their similarity.
    samples = torch.stack([labels[rows], rows if groups is None else groups[rows]], 1).unique(dim=0)
    sample_count = len(samples) - int((samples[:, 0].bincount() == 2).sum())
    return tensors | {
        "reference_labels": labels,
        "similarity_weights": weights[1:],
        "similarity_means": means[1:],
        "familiarity": scores,
        "threshold": torch.tensor(_compute_lower_bound(scores, max(2, sample_count))),
    }


def get_threshold(tensors: Mapping[str, Tensor]) -> float | None:
    """Return the threshold of a head's `tensors`, or None if it has none."""
    if "threshold" in tensors:
        return tensors["threshold"].item()
    scores = tensors["familiarity"]  # Release 0.2.0 stored only its leave-one-out top logits.
    return scores[max(0, _get_quantile_index(len(scores)))].item() if len(scores) else None


class Familiarity(nn.Module):
    """Computes the term that turns a top logit into the familiarity score.

    Args:
        tensors: A head's tensors, with those of `fit_familiarity`.
        device: The device of the buffers.
    """

    labels: Tensor
    weights: Tensor
    means: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self._block_sizes: list[int] = tensors["sizes"].tolist()
        self._indices = [i for i in range(len(self._block_sizes)) if f"reference/{i}" in tensors]
        buffers = {f"reference_{i}": tensors[f"reference/{i}"].float() for i in self._indices} | {
            "labels": tensors["reference_labels"],
            "weights": tensors["similarity_weights"],
            "means": tensors["similarity_means"],
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.to(device), persistent=False)

    def forward(self, features: Tensor, classes: Tensor, text_scores: Tensor) -> Tensor:
        """Return the weighted sum [images] of the similarities to each image's top class.

        Args:
            features: The concatenated feature blocks [images, dim].
            classes: The index of each image's top class among the trained classes.
            text_scores: The method's logit [images] of that class.
        """
        blocks: Sequence[Tensor] = features.split(self._block_sizes, 1)
        is_candidate = classes[:, None] == self.labels
        similarities = [
            average_nearest(
                F.normalize(blocks[i]) @ getattr(self, f"reference_{i}").T, is_candidate
            )
            for i in self._indices
        ]
        return ((torch.stack([text_scores, *similarities], 1) - self.means) * self.weights).sum(1)


def average_nearest(cosines: Tensor, is_candidate: Tensor) -> Tensor:
    """Return the mean of each row's NEIGHBOUR_COUNT highest candidates, or of all if fewer."""
    excluded = -2.0
    count = min(NEIGHBOUR_COUNT, cosines.shape[1])
    nearest = cosines.masked_fill(~is_candidate, excluded).topk(count).values
    is_valid = (nearest > excluded).float()
    return (nearest * is_valid).sum(1) / is_valid.sum(1).clamp(min=1)


def _get_quantile_index(count: int) -> int:
    """Return the index of the conformal threshold in `count` sorted scores, or -1 if too few."""
    return int((1 - ACCEPTANCE_RATE) * (count + 1)) - 1


def _compute_lower_bound(scores: Tensor, count: int) -> float:
    """Return the value that a new score exceeds at ACCEPTANCE_RATE.

    A new score is below all of n others once in n + 1, which is too often for n under 19. There,
    Student's prediction bound extrapolates.

    Args:
        scores: The sorted scores.
        count: The number of independent samples among them.
    """
    index = _get_quantile_index(count)
    if index >= 0:
        return scores[(index + 1) * len(scores) // count - 1].item()
    margin = float(stdtrit(count - 1, ACCEPTANCE_RATE)) * math.sqrt(1 + 1 / count)
    return min(scores[0].item(), (scores.mean() - margin * scores.std()).item())
