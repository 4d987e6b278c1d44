"""The kernel head as a scikit-learn estimator."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, assert_all_finite, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from manipt.data.custom.listing import parse_label
from manipt.data.decoding import MemoryDecoder
from manipt.data.image_inputs import CHANNEL_COUNTS, ImageInput, iterate_images
from manipt.method import Classes
from manipt.method.head import Head, validate_head_size
from manipt.method.head_fitting import MapImages, add_head
from manipt.method.unlabelled_head import add_unlabelled_head, get_min_unlabelled_count
from manipt.models import Images, find_backbone
from manipt.models.backbone import DEFAULT_BACKBONE, select_default_precision
from manipt.runs.build import create_zero_shot_method, load_clip, validate_candidate_names
from manipt.utils.cache import read_only_cache
from manipt.utils.console import warn_python_caller
from manipt.utils.errors import ManiptError

from .batches import BatchLoader, get_default_micro_batch_size
from .classifier import Classifier
from .scoring import map_images

MAX_DECODED_IMAGES = 1024  # bounds the pixels in memory
UNLABELLED = -1


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A few-shot image classifier that takes the same images as `Classifier`, and writes no run.

    `fit` caches its features by the images' pixels, so the folds of a cross-validation share them.

    Args:
        backbone: The name or the directory of the frozen model.
        template: The sentence that the text tower encodes, with `{}` for the class name.
        precision: "fp16", "bf16", "fp32" or "int8". The default is that of `manipt.fit`.
        device: "cpu", "cuda", "cuda:N" or "mps". Defaults to a GPU if there is one.
        classnames: The name of each class for the text tower: indexed by the label if the labels
            are indices, and otherwise in the order of the sorted labels. Defaults to the labels
            as text. Set it for numeric labels, and for tools that encode the labels, such as
            `cross_val_predict(method="predict_proba")`.
        encoders: timm models whose features the head also reads.
    """

    # These defaults serve an estimator that release 0.2.0 pickled.
    classnames: Sequence[str] | None = None
    encoders: Sequence[str] = ()
    _is_fitted_on_grayscale_stack = False
    _uses_whole_image = False
    _default_precision = "fp16"

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        template: str = Classes.template,
        precision: str | None = None,
        device: str = "",
        classnames: Sequence[str] | None = None,
        encoders: Sequence[str] = (),
    ) -> None:
        self.backbone = backbone
        self.template = template
        self.precision = precision
        self.device = device
        self.classnames = classnames
        self.encoders = encoders

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Solve the kernel head on the images `X` with the labels `y`.

        `y` has one label per image, or is a 0/1 matrix [images, tags]. The names of the tags are
        `classnames`, or the columns of a data frame. As in `sklearn.semi_supervised`, the label -1
        marks an unlabelled image; among numeric labels that needs `classnames`. It is a class
        beside just 1, or beside another negative label. If all are -1, the head learns from
        `classnames` alone.

        Raises:
            ValueError: If `y` has missing or continuous values, or is not such a matrix.
            ManiptError: If an image cannot be read, or the lengths or `classnames` do not match.
        """
        values = np.asarray(y.toarray() if issparse(y) else y, dtype=object)
        assert_all_finite(values)  # Among strings, NumPy makes NaN "nan".
        has_tags = values.ndim == 2 and values.shape[1] > 1
        has_lists = any(isinstance(value, list | tuple | set) for value in values.flat)
        if has_lists or (has_tags and not set(values.flat) <= {0, 1}):
            raise ValueError(
                "y with several tags per image must be a matrix of 0 and 1; convert lists of tags "
                "with sklearn.preprocessing.MultiLabelBinarizer"
            )
        if has_tags:
            classes = np.asarray(getattr(y, "columns", range(values.shape[1])))
            labels = values.astype(bool)
        else:
            classes, labels = self._encode_labels(y)
        images = list(_iterate_images(X, prefers_stack=True))
        if len(images) != len(labels):
            raise ManiptError(f"X has {len(images):,} images for {len(labels):,} labels in y")
        validate_head_size(len(labels), len(classes))
        is_unlabelled = np.zeros(len(labels), bool) if has_tags else labels == UNLABELLED
        self._uses_whole_image = True
        self._default_precision = select_default_precision(str(self.backbone))
        model = self._create_classifier(classes)
        _fit_heads(model, images, torch.as_tensor(labels), is_unlabelled)
        assert model.method.head is not None
        self.classes_, self.head_ = classes, model.method.head.tensors
        self._is_fitted_on_grayscale_stack = getattr(X, "ndim", 0) == 3
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the probabilities [images, classes] for one image or many, as in `classes_`."""
        model, logits = self._compute_logits(X)
        return model.convert_logits(logits.double()).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable label of each image in `X`, or its 0/1 row of tags."""
        probabilities = self.predict_proba(X)
        if "tag_thresholds" in self.head_:
            return (probabilities >= self.tag_thresholds_).astype(int)
        return self.classes_[probabilities.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, from 0 to 1, on the images in `X` that have a label in `y`."""
        predictions = self.predict(X)
        if predictions.ndim == 1 and not _match_label(self.classes_, UNLABELLED).any():
            check_consistent_length(predictions, y, sample_weight)
            targets = column_or_1d(y)
            is_labelled = ~_match_label(targets, UNLABELLED)
            y, predictions = targets[is_labelled].tolist(), predictions[is_labelled]
            if sample_weight is not None:
                sample_weight = np.asarray(sample_weight)[is_labelled]
        return float(accuracy_score(y, predictions, sample_weight=sample_weight))

    def find_unknown(self, X: Any) -> NDArray[np.bool_]:
        """Return the mask of the images in `X` that belong to none of the classes.

        Raises:
            ManiptError: If the estimator has tags, or most classes had one training image.
        """
        model, logits = self._compute_logits(X)
        unknown = model.find_unknown(logits.amax(1), model.threshold())
        return np.isin(np.arange(len(logits)), list(unknown))

    @property
    def tag_thresholds_(self) -> NDArray[np.float32]:
        """The probability from which each tag is predicted, if `y` was a matrix."""
        if "tag_thresholds" not in self.head_:
            raise AttributeError("tag_thresholds_ exists only after `fit` with a matrix y")
        return self.head_["tag_thresholds"].numpy()

    def _encode_labels(self, y: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the classes, and each image's index among them or UNLABELLED."""
        targets = column_or_1d(y, warn=True)
        is_labelled = ~_match_label(targets, UNLABELLED)
        if is_labelled.any() and not is_labelled.all() and self._is_minus_one_a_class(targets):
            is_labelled[:] = True
        labels = np.full(len(targets), UNLABELLED)
        if not is_labelled.any():
            if self.classnames is None:
                raise ValueError("every label in y is -1, so classnames must list the classes")
            return np.asarray(validate_candidate_names(self.classnames)), labels
        if not is_labelled.all():
            targets = np.asarray(targets[is_labelled].tolist())
            class_count = len(set(targets.tolist()))
            if class_count < max(2, 0 if self.classnames is None else len(self.classnames)):
                raise ValueError(
                    "-1 in y marks unlabelled images, which needs two or more classes and a "
                    f"labelled image of each, but {class_count} have one"
                )
        for label in dict.fromkeys(targets.tolist()):
            if label is None or (self.classnames is None and parse_label(str(label)) is None):
                raise ValueError(
                    f"y contains {label!r}, which is no class; label unlabelled images with -1"
                )
        check_classification_targets(targets)
        classes, labels[is_labelled] = np.unique(targets, return_inverse=True)
        return classes, labels

    def _is_minus_one_a_class(self, targets: NDArray[Any]) -> bool:
        """Return whether -1 is a class among `targets`, which also have other labels.

        Raises:
            ValueError: If it may be either a class or the mark of unlabelled images.
        """
        others = targets[~_match_label(targets, UNLABELLED)]
        labels = set(others.astype(str).tolist())
        if not all(re.fullmatch(r"-?\d+(\.0)?", label) for label in labels):
            return False
        if _match_label(others, 1).all() or any(label.startswith("-") for label in labels):
            return True
        if self.classnames is None:
            raise ValueError(
                "-1 among numeric labels may be a class or mark unlabelled images; for a class, "
                "use another label, and for unlabelled images, set classnames to the other classes"
            )
        return False

    def _compute_logits(self, X: Any) -> tuple[Classifier, Tensor]:
        check_is_fitted(self)
        model = self._create_classifier(self.classes_, self.head_)
        images = _iterate_images(X, self._is_fitted_on_grayscale_stack)
        with read_only_cache():  # Each call would add a file that all later calls have to open.
            (logits,) = _map_images(model, lambda batch: [model.scorer(batch)], images)
        return model, logits

    def _get_classnames(self, classes: NDArray[Any]) -> list[str]:
        if self.classnames is None:
            return [str(label) for label in classes]
        names = validate_candidate_names(self.classnames)
        if classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < len(names):
            return [names[label] for label in classes]
        if len(names) != len(classes):
            raise ManiptError(
                f"classnames has {len(names)} names, but y has {len(classes)} classes; give one "
                "name per class"
            )
        return names

    def _create_classifier(
        self, classes: NDArray[Any], head: dict[str, Tensor] | None = None
    ) -> Classifier:
        """Create the classifier. It is cheap and not stored, so the estimator can be pickled."""
        names = validate_candidate_names(self._get_classnames(classes))
        backbone = find_backbone(str(self.backbone)).with_encoders(self.encoders)
        if self._uses_whole_image:
            backbone = backbone.without_cropping()
        clip = load_clip(backbone, self.precision or self._default_precision, self.device)
        method = create_zero_shot_method(clip, Classes(names, self.template))
        method.head = Head(head, names, names, clip.device) if head else None
        return Classifier(method)


def _match_label(targets: NDArray[Any], label: int) -> NDArray[np.bool_]:
    """Return the mask of the `targets` that equal `label`, also as a float or as text."""
    return np.isin(targets.astype(str), [str(label), str(float(label))])


def _fit_heads(
    model: Classifier, images: list[ImageInput], labels: Tensor, is_unlabelled: NDArray[np.bool_]
) -> None:
    """Assign a head to the method of `model`, which also learns from enough unlabelled images."""

    def create_mapper(mask: NDArray[np.bool_]) -> MapImages:
        return lambda function: _map_images(model, function, compress(images, mask))

    method, labels = model.method, labels[torch.from_numpy(~is_unlabelled)]
    count = int(is_unlabelled.sum())
    min_count = get_min_unlabelled_count(len(labels), len(method.classes))
    if 0 < count < min_count:
        message = f"at least {min_count:,} unlabelled images are needed, but y has {count:,}"
        if not len(labels):
            raise ValueError(message)
        warn_python_caller(f"{message}, so they are not used")
    if len(labels):
        add_head(method, create_mapper(~is_unlabelled), labels)
    if count >= min_count:
        add_unlabelled_head(
            method, create_mapper(~is_unlabelled), labels, create_mapper(is_unlabelled)
        )


def _iterate_images(images: Any, prefers_stack: bool) -> Iterator[ImageInput]:
    """Yield each image of an array, a one-column table of paths, or what `Classifier` takes.

    Args:
        images: One image or many.
        prefers_stack: Whether shape [3, height, width] is three grayscale images, and not one.
    """
    if hasattr(images, "to_numpy"):
        images = images.to_numpy()
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        images = list(images.ravel())
    elif isinstance(images, np.ndarray | Tensor) and images.ndim == 3:
        is_channels_first = images.shape[0] in CHANNEL_COUNTS and not prefers_stack
        if images.shape[-1] not in CHANNEL_COUNTS and not is_channels_first:
            images = list(images)
    return iterate_images(images)


def _map_images(
    model: Classifier, function: Callable[[Images], Sequence[Tensor]], images: Iterator[ImageInput]
) -> list[Tensor]:
    clip = model.method.clip
    results = []
    while decoded := model.decode_images(islice(images, MAX_DECODED_IMAGES)):
        pixels = []
        for result in decoded:
            if isinstance(result, ManiptError):
                raise result
            pixels.append(result)
        loader = BatchLoader(clip, MemoryDecoder(pixels), pixels=False, inner=True)
        results.append(
            map_images(function, loader, range(len(loader)), get_default_micro_batch_size(clip))
        )
    if not results:
        raise ManiptError("there are no images")
    return [torch.cat(column) for column in zip(*results, strict=True)]
