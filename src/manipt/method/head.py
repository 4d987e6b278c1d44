"""The kernel head: corrects a method's scores from one frozen pass over the training images.

    logits = t (w z + k (K + r I)⁻¹ (Y - w Z))

Here z are the method's scores, k is the kernel between the image and the training images, and K, Z
and Y are the kernel, the scores and the one-hot labels of the training images.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.models import Clip, Images
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.names import match_class_names

from . import kernel_ridge
from .class_offset import (
    BLOCK_INDEX,
    compute_class_offset,
    fit_class_offset,
    redistribute_probability,
)
from .familiarity import FOLD_COUNT, Familiarity, assign_folds, fit_familiarity, get_threshold
from .kernel_ridge import apply_rbf_kernel

ONE_CLASS_GAIN = 1.5  # Log-odds per standard deviation of a one-class head's score.
TUNED_WEIGHT_BONUS = 4.0  # Added to w for the scores of a tuned method.
MAX_COEFFICIENTS = 200_000_000  # The limit on training images times classes.
# The tensors whose last dimension is the class.
CLASS_TENSORS = ("coefficients", "tag_gains", "tag_biases", "tag_thresholds")
UNLABELLED_PREFIX = "unlabelled/"  # of the tensors of the head that unlabelled images add


def extract_head_features(images: Images) -> Tensor:
    """Return the frozen unit feature of each of `images`, followed by its inner activations."""
    inner = images.inner  # This pass also computes the frozen feature, so it comes first.
    return torch.cat([F.normalize(images.frozen, dim=-1), inner], 1)


def get_block_sizes(clip: Clip) -> dict[str, int]:
    """Return the name and the size of each block in the head's features for `clip`, in order."""
    mean_size, grid_size = clip.vision.inner_sizes
    further = {f"encoder{i}": encoder.dim for i, encoder in enumerate(clip.vision.extractors)}
    return {"final": clip.dim, "mean": mean_size, "grid": grid_size} | further


def validate_head_size(image_count: int, class_count: int) -> None:
    """Validate the size of a head.

    Args:
        image_count: The number of training images.
        class_count: The number of classes.

    Raises:
        ManiptError: If their product exceeds MAX_COEFFICIENTS.
    """
    if image_count * class_count <= MAX_COEFFICIENTS:
        return
    max_shots = MAX_COEFFICIENTS // class_count**2
    advice = f"use --shots {max_shots} or fewer" if max_shots else "use fewer classes"
    if image_count < 2 * class_count:
        advice += ". Most classes have one image: if the labels are ids, set --label-column"
    raise ManiptError(
        f"{image_count:,} images times {class_count:,} classes exceed the kernel head's limit of "
        f"{MAX_COEFFICIENTS:,}; {advice}"
    )


def validate_one_class_size(group_count: int) -> None:
    """Raise a ManiptError if `group_count` groups of training images are too few for one class."""
    if group_count < FOLD_COUNT:
        raise ManiptError(
            f"one class needs {FOLD_COUNT} or more unrelated training images, not {group_count}, "
            "besides the held-out ones; add images, or a second class"
        )


def fit_head(
    features: Tensor,
    block_sizes: Mapping[str, int],
    scores: Tensor,
    cosines: Tensor,
    labels: Tensor,
    is_tuned: bool = False,
    groups: Tensor | None = None,
) -> tuple[dict[str, Tensor], Tensor]:
    """Solve a head on the training images.

    A tuned method has been trained on these images, so leave-one-out would overestimate the weight
    of its scores. All hyperparameters are therefore selected with `cosines`, and `scores` are
    scaled to the same standard deviation. Tuning does improve on informative texts, so in that case
    the weight is raised by TUNED_WEIGHT_BONUS.

    Args:
        features: The concatenated feature blocks [images, dim].
        block_sizes: The name and the size of each block, in order. Any number is allowed. Every
            block except "final" is standardized per dimension.
        scores: The method's logits [images, classes].
        cosines: Zero-shot CLIP's cosine similarities [images, classes].
        labels: Each image's class index.
        is_tuned: Whether the method has learned parameters.
        groups: An integer per image. Images with the same one are left out together.

    Returns:
        The tensors for `Head`, and the leave-one-out logits. These are zero for an image whose
        class has no other group.
    """
    centre, scale, blocks = standardize_blocks(features, block_sizes)
    cosines = cosines - cosines.mean()
    block_weights, ridge, text_weight, temperature = kernel_ridge.select_hyperparameters(
        blocks, cosines, labels, groups
    )
    factors, support = create_support(blocks, block_weights)
    del blocks

    gain = _compute_centred_std(cosines) / _compute_centred_std(scores).clamp(min=1e-12)
    prior = gain * (scores - scores.mean())
    prior_weight = text_weight
    if is_tuned and kernel_ridge.are_texts_informative(cosines, labels):
        prior_weight += TUNED_WEIGHT_BONUS
    targets = kernel_ridge.create_targets(labels, scores.shape[1])
    residuals = torch.cat([targets - prior_weight * prior, targets - text_weight * cosines], 1)
    folds = assign_folds(labels, groups)
    solution = kernel_ridge.solve_ridge(support, ridge, residuals, labels, groups, [folds])
    held_out, fold_scores = (
        text_weight * cosines + corrections.chunk(2, 1)[1]
        for corrections in (solution.held_out, *solution.other_held_out)
    )
    familiarity = {"familiarity": torch.empty(0)}
    is_scored = kernel_ridge.get_non_singleton_mask(labels, groups)
    if kernel_ridge.can_validate(labels, groups):
        temperature = kernel_ridge.calibrate_temperature(held_out, labels, groups)[1]
        familiarity = fit_familiarity(
            features,
            block_sizes,
            labels,
            groups,
            temperature * fold_scores,
            None if is_tuned else scores,
        )
        if (reference := familiarity.get(f"reference/{BLOCK_INDEX}")) is not None:
            familiarity["class_offset"] = fit_class_offset(reference, labels, groups)
    else:
        is_scored.fill_(False)
    slope = temperature * prior_weight * gain
    tensors = {  # Stored runs have these names.
        "centre": centre,
        "scale": scale,
        "sizes": torch.tensor(list(block_sizes.values())),
        "shares": factors,
        "support": support,
        "coefficients": temperature * solution.coefficients.chunk(2, 1)[0],
        "line": torch.stack([slope, -slope * scores.mean()]),
    }
    return tensors | familiarity, temperature * held_out * is_scored[:, None]


def fit_one_class_head(
    features: Tensor, block_sizes: Mapping[str, int], groups: Tensor | None = None
) -> dict[str, Tensor]:
    """Fit a head to the images of one class. Its second class stands for all other images.

    The first logit is the familiarity score's margin above its threshold, and the second is 0.

    Args:
        features: The concatenated feature blocks [images, dim].
        block_sizes: The name and the size of each block, in order.
        groups: An integer per image. Images with the same one are left out together.

    Returns:
        The tensors for `Head`.

    Raises:
        ManiptError: If there are fewer than FOLD_COUNT groups.
    """
    labels = torch.zeros(len(features), dtype=torch.long)
    validate_one_class_size(len(labels if groups is None else groups.unique()))
    tensors = fit_familiarity(features, block_sizes, labels, groups)
    gain = ONE_CLASS_GAIN / tensors["familiarity"].std().clamp(min=1e-4)
    return tensors | {"sizes": torch.tensor(list(block_sizes.values())), "one_class_gain": gain}


def compute_feature_scale(deviations: Tensor, block_sizes: Mapping[str, int]) -> Tensor:
    """Return the divisor of each feature: its smoothed deviation, or 1 in the block "final"."""
    scale = deviations + (1e-3 * deviations.mean() + 1e-12)
    for name, block_scale in zip(block_sizes, scale.split(list(block_sizes.values())), strict=True):
        if name == "final":
            block_scale.fill_(1)
    return scale


def standardize_blocks(
    features: Tensor, block_sizes: Mapping[str, int]
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the centre and the scale of `features`, and their normalized blocks by name."""
    sizes = list(block_sizes.values())
    centre, scale = features.mean(0), compute_feature_scale(features.std(0), block_sizes)
    blocks = normalize_blocks(features, centre, scale, sizes)
    return centre, scale, dict(zip(block_sizes, blocks, strict=True))


def create_support(
    blocks: Mapping[str, Tensor], block_weights: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return the factor of each of the `blocks`, and their weighted concatenation in fp16."""
    factors = torch.tensor(block_weights).sqrt()
    weighted = [(factor * b).half() for factor, b in zip(factors, blocks.values(), strict=True)]
    return factors, torch.cat(weighted, 1)


class Head(nn.Module):
    """A fitted head, applied to a list of classes that need not be the trained ones.

    It has no parameters and only non-persistent buffers, so it follows a method to its device but
    is absent from the method's `state_dict`. A run stores `tensors` instead.

    Args:
        tensors: The result of `fit_head`, `fit_one_class_head` or `fit_tag_head`. Those of
            `fit_unlabelled_head` among them form a second head, which corrects this one's logits.
        trained_names: The classes that the head was fitted to.
        classnames: The classes to score.
        device: The device of the buffers.

    Attributes:
        tensors: The tensors to store, unchanged.
        classnames: The classes that the head was fitted to.
        covers_all_classes: Whether every class to score is a trained one.
        covers_any_class: Whether at least one is.
        has_tags: Whether the logits are independent log-odds, one per tag.
        is_one_class: Whether the head was fitted to one class, and its other class is "unknown".

    Raises:
        ManiptError: If a head for tags or for one class is applied to a new class.
    """

    is_trained_class: Tensor
    coefficients: Tensor
    centre: Tensor
    scale: Tensor
    support: Tensor
    columns: Tensor
    class_offset: Tensor
    reference: Tensor
    tag_gains: Tensor
    tag_biases: Tensor
    tag_thresholds: Tensor

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        trained_names: Sequence[str],
        classnames: Sequence[str],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.tensors = dict(tensors)
        self.classnames = list(trained_names)
        columns = match_class_names(classnames, trained_names)
        is_trained_class = [column is not None for column in columns]
        self.covers_all_classes = all(is_trained_class)
        self.covers_any_class = any(is_trained_class)
        self.has_tags = "tag_thresholds" in tensors
        self.is_one_class = "one_class_gain" in tensors
        if (self.has_tags or self.is_one_class) and not self.covers_all_classes:
            raise ManiptError(
                f"a run with {'tags' if self.has_tags else 'one class'} scores only "
                f"{abbreviate_list(map(repr, trained_names), 10)}; leave out the other --classes"
            )
        self._block_sizes: list[int] = tensors["sizes"].tolist()
        self._threshold = get_threshold(tensors) if self.covers_all_classes else None
        has_references = self._threshold is not None and "reference_labels" in tensors
        self.familiarity = Familiarity(tensors, device) if has_references else None
        self._slope = 0.0
        indices = torch.tensor([column or 0 for column in columns])
        buffers = {"is_trained_class": torch.tensor(is_trained_class), "columns": indices}
        if self.is_one_class:
            self._one_class_gain = tensors["one_class_gain"].item()
        else:
            self._block_factors: list[float] = tensors["shares"].tolist()
            self._slope, self._offset = tensors["line"].tolist()
            buffers |= {name: tensors[name].float() for name in ("centre", "scale", "support")}
            buffers |= {
                name: tensors[name][..., indices] for name in CLASS_TENSORS if name in tensors
            }
        self._has_class_offset = "class_offset" in tensors and not self.covers_all_classes
        if self._has_class_offset:
            reference = tensors[f"reference/{BLOCK_INDEX}"].float()
            buffers |= {"class_offset": tensors["class_offset"], "reference": reference}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.to(device), persistent=False)
        nested = {
            name.removeprefix(UNLABELLED_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(UNLABELLED_PREFIX)
        }
        self.unlabelled_head = Head(nested, trained_names, classnames, device) if nested else None

    def forward(self, features: Tensor, scores: Tensor) -> Tensor:
        """Correct a method's scores.

        The head redistributes the probability that `scores` assigns to the trained classes.
        Beside new classes, it also shifts their logits by `compute_class_offset`.

        Args:
            features: The concatenated feature blocks [images, dim], as in `fit_head`.
            scores: The method's logits [images, classes].

        Returns:
            Logits of shape [images, classes]. With a threshold, each image's are shifted so that
            the highest is its familiarity score.
        """
        logits = self._compute_labelled_logits(features, scores)
        if self.unlabelled_head is None:
            return logits
        corrected = self.unlabelled_head(features, logits)
        # Unlabelled images may be of unknown classes, so they must not raise the top logit.
        return corrected - corrected.amax(1, keepdim=True) + logits.amax(1, keepdim=True)

    def _compute_labelled_logits(self, features: Tensor, scores: Tensor) -> Tensor:
        if self.is_one_class:
            assert self.familiarity is not None
            assert self._threshold is not None
            zeros = torch.zeros_like(scores[:, 0])
            score = self.familiarity(features, zeros.long(), zeros)
            margin = self._one_class_gain * (score - self._threshold)
            return margin[:, None] * (self.columns == 0)
        blocks = normalize_blocks(features, self.centre, self.scale, self._block_sizes)
        vectors = torch.cat([f * b for f, b in zip(self._block_factors, blocks, strict=True)], 1)
        kernel = apply_rbf_kernel(vectors @ self.support.T)
        logits = self._slope * scores + self._offset + kernel @ self.coefficients
        if self.has_tags:
            return self.tag_gains * logits + self.tag_biases
        if self.familiarity is not None:
            top_logits, classes = logits.max(1)
            text_scores = scores.gather(1, classes[:, None])[:, 0]
            score = top_logits + self.familiarity(features, self.columns[classes], text_scores)
            return logits - logits.amax(1, keepdim=True) + score[:, None]
        if self.covers_all_classes:
            return logits
        logits = redistribute_probability(scores, logits, self.is_trained_class)
        if not self._has_class_offset:
            return logits
        block = features.split(self._block_sizes, 1)[BLOCK_INDEX]
        offset = compute_class_offset(block, self.reference, self.class_offset)
        return logits + offset * self.is_trained_class

    @property
    def uses_scores(self) -> bool:
        """Whether the method's scores have any weight among the trained classes."""
        return bool(self._slope)

    @property
    def threshold(self) -> float | None:
        """The top logit below which an image is unknown.

        It is None if leave-one-out was impossible, if some class is not a trained one, and for
        tags. With one class it is 0, the logit of "unknown".
        """
        return 0.0 if self.is_one_class else self._threshold

    def compute_outlier_score(self, top_logit: float) -> float:
        """Return the fraction of the training images' held-out scores that exceed `top_logit`."""
        scores = self.tensors["familiarity"]
        return int((scores > top_logit).sum()) / (len(scores) + 1)


def normalize_blocks(
    features: Tensor, centre: Tensor, scale: Tensor, sizes: Sequence[int]
) -> list[Tensor]:
    """Standardize `features`, and split them into blocks of unit length.

    Args:
        features: The concatenated blocks [images, dim].
        centre: The value [dim] to subtract.
        scale: The value [dim] to divide by.
        sizes: The size of each block.

    Returns:
        One tensor [images, size] per block.
    """
    blocks = zip(*(x.split(list(sizes), -1) for x in (features, centre, scale)), strict=True)
    return [F.normalize((x - mean) / deviation, dim=-1) for x, mean, deviation in blocks]


def _compute_centred_std(scores: Tensor) -> Tensor:
    return (scores - scores.mean(1, keepdim=True)).std()
