"""The model that is refitted during labelling: the kernel head of `fit`, on features in memory."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manipt.method.head import Head, fit_head, normalize_blocks

MAX_TRAINING_PHOTOS = 500  # Bounds the duration of a refit. The saved model uses every label.
CHUNK_SIZE = 256


class FeatureSet(NamedTuple):
    """The frozen features of photos.

    Attributes:
        features: The result of `extract_head_features` [photos, dim], in any floating-point type.
        block_sizes: The result of `get_block_sizes`.
        scale: The backbone's factor from cosine similarities to logits.
        groups: An integer per photo. Photos with the same one are left out together.
    """

    features: Tensor
    block_sizes: Mapping[str, int]
    scale: float
    groups: Tensor


class LiveModel:
    """Zero-shot scores, which a kernel head corrects once two classes have labels.

    Args:
        photos: The features of all photos.
        text: The unit text feature of each class [classes, dim].
        labels: The class index of each labelled photo, by its row in `photos`, the oldest first.

    Attributes:
        rows: The rows that the head is fitted to, at most MAX_TRAINING_PHOTOS.
    """

    @torch.no_grad()
    def __init__(self, photos: FeatureSet, text: Tensor, labels: Mapping[int, int]) -> None:
        self._photos = photos
        self._text = text
        self._head: Head | None = None
        self._held_out: dict[int, Tensor] = {}
        self._offsets = torch.zeros(len(text))
        self.rows = _sample_training_rows(labels)
        if not self.rows:
            return
        features = photos.features[self.rows].float()
        scores = self._compute_text_scores(features)
        classes, targets = torch.tensor([labels[row] for row in self.rows]).unique(
            return_inverse=True
        )
        # The head keeps the zero-shot probability of a class without labels. Each labelled photo
        # that the text assigned to such a class is evidence against that probability.
        self._offsets = (-2 * scores.softmax(1).sum(0).log1p()).index_fill(0, classes, 0)
        if len(classes) < 2:
            return
        scores = scores[:, classes]
        tensors, held_out = fit_head(
            features,
            photos.block_sizes,
            scores,
            scores / photos.scale,
            targets,
            groups=photos.groups[self.rows],
        )
        names = list(map(str, range(len(text))))
        self._head = Head(tensors, [names[i] for i in classes], names, features.device)
        probabilities = torch.zeros(len(self.rows), len(text))
        probabilities[:, classes] = held_out.softmax(1) * held_out.any(1, keepdim=True)
        self._held_out = dict(zip(self.rows, probabilities, strict=True))

    @property
    def is_validated(self) -> bool:
        """Whether enough classes have two labels for leave-one-out predictions."""
        return any(probabilities.any() for probabilities in self._held_out.values())

    @torch.no_grad()
    def predict_proba(self, rows: list[int]) -> Tensor:
        """Return the probabilities [rows, classes], none of which uses the photo's own label.

        They are all zero for a training photo that is the only one of its class.
        """
        probabilities = torch.empty(len(rows), len(self._text))
        positions = []
        for position, row in enumerate(rows):
            if row in self._held_out:
                probabilities[position] = self._held_out[row]
            else:
                positions.append(position)
        for start in range(0, len(positions), CHUNK_SIZE):
            chunk = positions[start : start + CHUNK_SIZE]
            features = self._photos.features[[rows[position] for position in chunk]].float()
            probabilities[chunk] = self.compute_logits(features).softmax(1)
        return probabilities

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the logits [photos, classes] for the fp32 `features` of new photos."""
        scores = self._compute_text_scores(features) + self._offsets
        return self._head(features, scores) if self._head else scores

    def embed(self, rows: list[int]) -> Tensor:
        """Return the unit vectors [rows, dim] that the head compares, or else final features."""
        features = self._photos.features[rows].float()
        if self._head is None:
            return F.normalize(features[:, : self._text.shape[1]], dim=1)
        tensors = self._head.tensors
        sizes = tensors["sizes"].tolist()
        blocks = normalize_blocks(features, tensors["centre"], tensors["scale"], sizes)
        return torch.cat([f * b for f, b in zip(tensors["shares"], blocks, strict=True)], 1)

    def find_neighbours(self, row: int) -> list[tuple[int, float]]:
        """Return the other training rows and their cosine similarities to `row`, nearest first."""
        support = self._head.support if self._head else self.embed(self.rows)
        similarities = (support @ self.embed([row])[0]).tolist()
        pairs = zip(self.rows, similarities, strict=True)
        return sorted((pair for pair in pairs if pair[0] != row), key=lambda pair: -pair[1])

    def _compute_text_scores(self, features: Tensor) -> Tensor:
        return self._photos.scale * features[:, : self._text.shape[1]] @ self._text.T


def _sample_training_rows(labels: Mapping[int, int]) -> list[int]:
    """Take the newest rows of each class, in equal numbers where possible, and at least two."""
    counts: dict[int, int] = {}
    ranks = {}
    for row in reversed(list(labels)):
        ranks[row] = counts[labels[row]] = counts.get(labels[row], 0) + 1
    return sorted(sorted(ranks, key=ranks.__getitem__)[: max(MAX_TRAINING_PHOTOS, 2 * len(counts))])
