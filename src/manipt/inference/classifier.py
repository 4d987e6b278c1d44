"""A method as a classifier of any image: `manipt.load` and `manipt.zero_shot`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import batched, chain, groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manipt.data.image_inputs import ImageInput, iterate_images, open_image_input
from manipt.data.transforms import create_eval_transform
from manipt.method import Classes, Method, unit
from manipt.method.test_time import require_inductive
from manipt.models import Images, find_backbone
from manipt.models.backbone import select_default_backbone
from manipt.runs import build
from manipt.runs.build import DescriptionsArgument, PathArgument
from manipt.runs.importing import open_prompts
from manipt.utils.errors import ManiptError, ManiptWarning, abbreviate_list
from manipt.utils.names import normalize_class_name

from .batches import get_default_micro_batch_size
from .file_features import MIN_CACHED_FILES, FileFeatureStore
from .scoring import Scorer
from .tables import UNKNOWN_LABEL

ImageInputs = ImageInput | Iterable[ImageInput]


class Prediction(NamedTuple):
    """A class name and its probability, or "unknown" and the outlier score."""

    label: str
    probability: float


class Classifier:
    """A thread-safe image classifier.

    Its methods take one image, a directory, a batch or an iterable of these. They raise
    `ManiptError` if an image cannot be read.

    Args:
        method: The method that computes the logits.
        interpolation: The resampling filter. Defaults to the backbone's.

    Attributes:
        classnames: The classes or tags, in the order of the columns.
        tag_thresholds: The probability from which each tag is predicted, with shape [tags]. It is
            None unless the run has several tags per image.
        is_one_class: Whether the run has one class, and `classnames` adds "unknown" to it.
    """

    def __init__(self, method: Method, interpolation: str | None = None) -> None:
        require_inductive(type(method), "be loaded or exported as a classifier")
        backbone = method.clip.backbone
        self.method = method
        self.classnames = method.classes.names
        head = method.head
        self.tag_thresholds = head.tag_thresholds.cpu() if head and head.has_tags else None
        self.is_one_class = bool(head and head.is_one_class)
        self.scorer = Scorer(method, serves=True)
        self.transform = create_eval_transform(backbone, interpolation)

    def logits(self, images: ImageInputs) -> Tensor:
        """Return the logits of `images`, with shape [images, classes], on the CPU."""
        return self._collect_outputs(images, self._classify, len(self.classnames))

    def predict_proba(self, images: ImageInputs) -> Tensor:
        """Return the probabilities of `images` over `classnames`, with shape [images, classes]."""
        return self.convert_logits(self.logits(images))

    def convert_logits(self, logits: Tensor) -> Tensor:
        """Return the probabilities for `logits`: their softmax, or with tags their sigmoid."""
        return logits.softmax(-1) if self.tag_thresholds is None else logits.sigmoid()

    def embed(self, images: ImageInputs) -> Tensor:
        """Return the method's unit-length features of `images`, with shape [images, dim]."""
        method = self.method
        return self._collect_outputs(
            images, lambda x: unit(method.image_features(x)), method.clip.dim
        )

    def predict(
        self, images: ImageInputs, top_k: int = 1, reject_unknown: bool = False
    ) -> list[list[Prediction]]:
        """Predict the most probable classes of each image.

        Args:
            images: One image or many.
            top_k: The number of classes per image. With tags, the default gives all tags that
                reach their thresholds, and a larger value that many tags, whether they do or not.
            reject_unknown: Whether an image below `threshold()` gets only the label "unknown".

        Returns:
            One list per image, in descending order of probability.

        Raises:
            ManiptError: If `top_k` is below 1, or `reject_unknown` is set and `threshold()` fails.
        """
        if top_k < 1:
            raise ManiptError(f"top_k must be at least 1, not {top_k}")
        threshold = self.threshold() if reject_unknown else None
        return [self.select_top_k(row, top_k, threshold) for row in self.logits(images)]

    def threshold(self) -> float:
        """Return the top logit below which an image belongs to none of the classes.

        Raises:
            ManiptError: If this classifier cannot reject unknown images.
        """
        head = self.method.head
        if head is None:
            reason = "needs a kernel head; use the default of `manipt fit`, or add --head"
        elif head.has_tags:
            reason = "does not apply to tags, since an image may have none"
        elif head.is_one_class:
            return 0.0  # No top logit is below that of the class "unknown".
        elif not head.covers_all_classes:
            reason = "works only among the classes that were trained on"
        elif head.threshold is None:
            reason = "needs two or more training images in most classes"
        elif UNKNOWN_LABEL in map(normalize_class_name, self.classnames):
            reason = f"cannot work with a class that is itself called {UNKNOWN_LABEL}; rename it"
        else:
            return head.threshold
        raise ManiptError(f"rejecting unknown images {reason}")

    def find_unknown(self, top_logits: Tensor, threshold: float | None) -> dict[int, float]:
        """Find the images that belong to none of the classes.

        Args:
            top_logits: The highest logit of each image, with shape [images].
            threshold: The result of `threshold()`, or None to reject no image.

        Returns:
            The outlier score of each rejected image, by its index in `top_logits`.
        """
        head = self.method.head
        if threshold is None or head is None:
            return {}
        indices = (top_logits < threshold).nonzero()[:, 0].tolist()
        return {index: head.compute_outlier_score(top_logits[index].item()) for index in indices}

    def select_top_k(
        self, logits: Tensor, top_k: int, threshold: float | None = None
    ) -> list[Prediction]:
        """Return the predictions for one image, the most probable first.

        Args:
            logits: The image's logits, with shape [classes].
            top_k: The maximum number of predictions.
            threshold: As for `find_unknown`.
        """
        if outlier_scores := self.find_unknown(logits.amax(0, keepdim=True), threshold):
            return [Prediction(UNKNOWN_LABEL, outlier_scores[0])]
        probabilities = self.convert_logits(logits)
        if self.tag_thresholds is not None and top_k == 1:
            is_predicted = probabilities >= self.tag_thresholds
            probabilities, top_k = probabilities * is_predicted, int(is_predicted.sum())
        top = probabilities.topk(min(top_k, len(logits)))
        labels = [self.classnames[index] for index in top.indices.tolist()]
        return list(map(Prediction, labels, top.values.tolist(), strict=True))

    def iterate_outputs(
        self, images: Iterable[ImageInput], function: Callable[[Images], Tensor] | None = None
    ) -> Iterator[Tensor | ManiptError]:
        """Yield each image's output or decoding error, with one batch in memory at a time.

        The frozen features of files are read from and written to the feature cache.

        Args:
            images: Single images.
            function: Maps a batch to one row per image. Defaults to computing the logits.
        """
        function = function or self._classify
        if self.method.prompts_vision(self.method.settings):
            yield from self._iterate_uncached_outputs(images, function)
            return
        for is_path, group in groupby(images, lambda image: isinstance(image, str | PathLike)):
            first_paths = list(islice(group, MIN_CACHED_FILES)) if is_path else []
            iterate = self._iterate_uncached_outputs
            if len(first_paths) == MIN_CACHED_FILES:
                iterate = self._iterate_cached_outputs
            yield from iterate(chain(first_paths, group), function)  # noqa: B031

    def _iterate_cached_outputs(
        self, images: Iterable[Any], function: Callable[[Images], Tensor]
    ) -> Iterator[Tensor | ManiptError]:
        clip = self.method.clip
        with closing(FileFeatureStore(clip, self.transform)) as store:
            for paths in batched(images, get_default_micro_batch_size(clip), strict=False):
                outputs = store.compute_outputs(paths, self.decode_images, function)
                yield from outputs or self._iterate_uncached_outputs(paths, function)

    def _iterate_uncached_outputs(
        self, images: Iterable[ImageInput], function: Callable[[Images], Tensor]
    ) -> Iterator[Tensor | ManiptError]:
        clip = self.method.clip
        remaining = iter(images)
        while batch := self.decode_images(islice(remaining, get_default_micro_batch_size(clip))):
            rows: Iterator[Tensor] = iter(())
            readable = [pixels for pixels in batch if isinstance(pixels, Tensor)]
            if readable:
                with torch.no_grad():
                    readable_images = Images(clip.vision, clip.normalize(torch.stack(readable)))
                    rows = iter(function(readable_images).cpu())
            yield from (next(rows) if isinstance(pixels, Tensor) else pixels for pixels in batch)

    def decode_images(self, images: Iterable[ImageInput]) -> list[Tensor | ManiptError]:
        """Return the pixels of each of the `images`, or the error that decoding it raised.

        Files are decoded in parallel, because decoding a photo can cost more than classifying it.
        """
        futures = []
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            for image in images:
                futures.append(pool.submit(self._decode_image, image))
                # The caller may close a file, refill an array or seek to the next frame.
                if not isinstance(image, str | PathLike | bytes):
                    futures[-1].result()
        return [future.result() for future in futures]

    def _decode_image(self, image: ImageInput) -> Tensor | ManiptError:
        try:
            return self.transform(open_image_input(image))
        except ManiptError as error:
            return error

    def _collect_outputs(
        self, images: ImageInputs, function: Callable[[Images], Tensor], column_count: int
    ) -> Tensor:
        rows = [torch.empty(0, column_count)]
        for row in self.iterate_outputs(iterate_images(images), function):
            if isinstance(row, ManiptError):
                raise row
            rows.append(row[None])
        return torch.cat(rows)

    def _classify(self, images: Images) -> Tensor:
        logits = self.scorer(images).cpu()
        if not logits.isfinite().all():
            raise ManiptError("some logits are not finite; use fp32 (--precision fp32)")
        return logits


def load(
    run_dir: PathArgument,
    classnames: Sequence[str] | None = None,
    descriptions: DescriptionsArgument | None = None,
    *,
    weights: PathArgument | None = None,
    precision: str | None = None,
    device: str = "",
    use_cuda: bool = True,
) -> Classifier:
    """Load a training run, or a checkpoint of CoOp's family, as a classifier.

    Args:
        run_dir: The run's directory, its prompts file, or `hf-hub:ORG/NAME[@REVISION]`.
        classnames: The classes to choose from. Defaults to those of the run.
        descriptions: A JSON file, or a mapping from class names to sentences. A run that classifies
            with descriptions needs them for new classes. Other runs ignore them, so one call serves
            all methods.
        weights: The new path of local CLIP weights that were moved.
        precision: "fp16", "bf16" or "fp32". Overrides the run's PREC.
        device: "cpu", "cuda", "cuda:N" or "mps". Defaults to a CUDA GPU if there is one.
        use_cuda: Whether the default device may be a GPU.

    Raises:
        ManiptError: If the run cannot be read, or the classes or descriptions are invalid.
    """
    prompts = open_prompts(Path(run_dir).expanduser(), Path(weights) if weights else None)
    method = build.restore_method(
        prompts, classnames, descriptions, weights, precision, device, use_cuda
    )
    if classnames is not None:
        head_classnames = prompts.get_field("classnames") if prompts.has_head else []
        build.check_distinct_tokens(method, head_classnames)
        _warn_about_new_classes(method.classes.names, head_classnames)
    return Classifier(method, prompts.metadata["interpolation"])


def _warn_about_new_classes(classnames: list[str], head_classnames: list[str]) -> None:
    head_names = set(map(normalize_class_name, head_classnames))
    new_names = [name for name in classnames if normalize_class_name(name) not in head_names]
    if head_names and new_names:
        warnings.warn(
            f"{len(new_names)} of the {len(classnames)} classes are new to the run, so its kernel "
            f"head does not score them: {abbreviate_list(map(repr, new_names), 10)}. It was "
            f"trained on {abbreviate_list(map(repr, head_classnames), 10)}",
            ManiptWarning,
            stacklevel=3,
        )


def zero_shot(
    classnames: Sequence[str],
    backbone: str | None = None,
    *,
    template: str = Classes.template,
    descriptions: DescriptionsArgument | None = None,
    weights: PathArgument | None = None,
    precision: str | None = None,
    device: str = "",
) -> Classifier:
    """Create a classifier from frozen CLIP, without training.

    Args:
        classnames: The classes to choose from.
        backbone: The name or the directory of the model. Defaults to SigLIP 2 B/16, or to ViT-B/16
            with `weights`.
        template: The sentence that the text tower encodes, with `{}` for the class name.
        descriptions: A JSON file, or a mapping from class names to sentences, to encode instead.
        weights: A local file or directory with the backbone's weights.
        precision: "fp16", "bf16" or "fp32". Defaults to half precision where that is faster.
        device: "cpu", "cuda", "cuda:N" or "mps". Defaults to a CUDA GPU if there is one.

    Raises:
        ManiptError: If the backbone cannot be loaded, or the classes or descriptions are invalid.
    """
    names = build.validate_candidate_names(classnames)
    texts = build.resolve_descriptions(names, descriptions, {}) if descriptions else None
    classes = Classes(names, template, texts)
    backbone = backbone or select_default_backbone(weights)
    clip = build.load_clip(
        find_backbone(str(backbone), str(weights or "")).without_cropping(),
        precision or "fp16",
        device,
    )
    method = build.create_zero_shot_method(clip, classes)
    build.check_distinct_tokens(method)
    return Classifier(method)
