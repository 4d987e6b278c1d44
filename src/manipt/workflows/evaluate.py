"""Scores a trained run on any labelled source: `manipt.evaluate`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from manipt.data import Item
from manipt.data.custom.images import read_images
from manipt.data.custom.listing import Layout, Listing, relative_to_table
from manipt.data.custom.manifest import Manifest
from manipt.data.custom.signatures import ResizedImageCache
from manipt.data.custom.sources import list_class_names, read_source
from manipt.data.custom.splitting import group_images
from manipt.data.custom.tag_sets import join_tags, split_tags
from manipt.data.decoding import PillowDecoder
from manipt.data.image_set import ImageSet
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.inference.classifier import Classifier, load
from manipt.inference.metrics import Predictions, compute_metrics, score_groups
from manipt.inference.scoring import map_images
from manipt.inference.tables import (
    UNKNOWN_LABEL,
    format_predictions,
    parse_predictions,
    read_predictions,
)
from manipt.inference.tag_metrics import score_tags
from manipt.runs.build import PathArgument
from manipt.runs.directory import RunDirectory
from manipt.runs.hub_prompts import HUB_PREFIX
from manipt.runs.importing import open_prompts
from manipt.runs.provenance import read_provenance
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.extra_inputs import parse_extra_inputs
from manipt.utils.names import match_class_names

from .evaluation import Evaluation, write_figures, write_predictions

logger = get_logger(__name__)


def evaluate(
    run_dir: PathArgument,
    source: PathArgument,
    output_dir: PathArgument | None = None,
    *,
    classnames: Sequence[str] | None = None,
    reject_unknown: bool = False,
    skip_invalid: bool = False,
    find_groups: bool = True,
    path_column: str = "",
    label_column: str = "",
    split_column: str = "",
    images: PathArgument | None = None,
    class_level: int = 0,
    group_column: str = "",
    class_from_name: bool = False,
    tags: bool = False,
    **options: Any,
) -> Evaluation:
    """Score each distinct image of `source`, except training images and those related to one.

    Args:
        run_dir: A run's directory, or its prompts file.
        source: Labelled images, in any form that `fit` reads. All splits are scored.
        output_dir: The output directory. The default is `evaluations/<source's name>` in the run.
            A number is appended to names that another evaluation or the user has taken.
        classnames: The classes to choose from, if not those of the run.
        reject_unknown: Whether to answer "unknown" below the head's threshold. That is then the
            right answer for an image of a class that the run lacks.
        skip_invalid: As for `fit`, like `find_groups` and the arguments that describe a layout.
        **options: Keyword arguments of `manipt.load`.

    Returns:
        The metrics and predictions, with the paths of the written files.

    Raises:
        ManiptError: If the source is invalid, or has no image that may be scored.
    """
    run_path = Path(run_dir).expanduser()
    source = Path(source).expanduser()
    if output_dir and RunDirectory(output_dir).is_run():
        raise ManiptError(
            f"{output_dir} holds a run and its predictions; choose another --output-dir"
        )
    model = load(run_path, classnames, **options)
    image_root = relative_to_table(images, source) if images else ""
    columns = path_column, label_column, split_column
    layout = Layout(*columns, image_root, class_level, group_column, class_from_name, tags)
    weights = options.get("weights")
    checkpoint = open_prompts(run_path, Path(weights) if weights else None).path
    evaluation = compute_evaluation(
        model, checkpoint, source, layout, reject_unknown, skip_invalid, find_groups
    )
    if not output_dir and run_path.as_posix().startswith(HUB_PREFIX):
        output_dir = Path("evaluations", source.resolve().stem)  # not inside the hub's cache
    table_path = write_predictions(evaluation, source.resolve().stem, output_dir)
    return write_figures(evaluation, table_path)


def compute_evaluation(
    model: Classifier,
    checkpoint: Path,
    source: Path,
    layout: Layout,
    reject_unknown: bool = False,
    skip_invalid: bool = False,
    find_groups: bool = True,
) -> Evaluation:
    """Score `model` as `evaluate` does, without writing a table or a figure.

    Args:
        model: The classifier.
        checkpoint: The file that it was loaded from, whose run lists its training images.
        source: Labelled images.
        layout: How to read `source`.
        reject_unknown: Whether to predict "unknown" below the head's threshold.
        skip_invalid: Whether to continue without missing, undecodable and conflicting files.
        find_groups: Whether file names and similarity relate images, besides the group column.

    Returns:
        An evaluation that lists no files.

    Raises:
        ManiptError: If the source is invalid, or has no image that may be scored.
    """
    threshold = model.threshold() if reject_unknown else None
    has_tags = model.tag_thresholds is not None
    layout = replace(layout, tags=layout.tags or has_tags)
    listing = read_source(
        source, layout, training=False, allow_tags=has_tags, allow_one_class=model.is_one_class
    )
    if has_tags and not listing.has_tags:
        raise ManiptError(f"the run has tags, so {source} must be a table of each image's tags")
    if listing.predicted:
        raise ManiptError(f"the labels in {source} are a model's predictions; give true labels")
    if has_tags:
        labels, names = _get_tag_set_labels(source, listing, model)
    else:
        labels, names = _get_labels(source, listing, model, reject_unknown)
    resized = ResizedImageCache(model.transform)
    source_images = read_images(listing, resized, skip_invalid)
    provenance = read_provenance(checkpoint, source)
    splits = dict.fromkeys(source_images.distinct, "test")
    splits |= provenance.match(source_images, find_groups)
    manifest = source_images.create_manifest(splits, group_images(source_images, find_groups))
    manifest = replace(manifest, unchecked=list(provenance.unchecked))
    for line in manifest.describe():
        logger.info(line)
    entries = manifest.select("test")
    if not entries:
        raise ManiptError(_explain_no_images(source, manifest))

    items = [Item(entry.path, labels[manifest.get_label_name(entry)]) for entry in entries]
    digests = {entry.path: entry.digest for entry in entries}
    test_images = ImageSet(listing.root, items, "test", photos=True, digests=digests)
    if model.tag_thresholds is not None:
        (logits,) = _map_logits(model, test_images, resized, lambda logits: [logits])
        predictions, results, names = score_tags(
            logits, model.tag_thresholds, model.classnames, test_images.labels, names
        )
    elif model.is_one_class:
        (logits,) = _map_logits(model, test_images, resized, lambda logits: [logits])
        predictions, results = _score_one_class(logits, test_images.labels, names)
    else:
        predictions = _predict_images(model, test_images, resized, threshold)
        results = compute_metrics(predictions, test_images.labels, names)
    results |= score_groups(results, [entry.group for entry in entries])
    results["precision"] = model.method.clip.image_precision
    results["extra_inputs"] = list(map(str, parse_extra_inputs(model.method.extra_inputs)))

    rows = parse_predictions(format_predictions(items, predictions, names))
    directory = RunDirectory(checkpoint.parent)
    suspects = read_predictions(directory.suspects)
    return Evaluation(results, rows, suspects, manifest, listing.root, directory)


def _get_labels(
    source: Path, listing: Listing, model: Classifier, reject_unknown: bool
) -> tuple[dict[str, int], list[str]]:
    """Return the label of each class of the source, and the names of all labels."""
    names = list_class_names(listing.examples)
    indices = dict(zip(names, match_class_names(names, model.classnames), strict=True))
    unknown_names = [name for name, index in indices.items() if index is None]
    if model.is_one_class and names == unknown_names:
        raise ManiptError(
            f"{source} has {abbreviate_list(names)}, but not the run's class "
            f"{abbreviate_list(set(model.classnames) - {UNKNOWN_LABEL})}; rename the one that is, "
            f"or else rename one to {UNKNOWN_LABEL}"
        )
    if unknown_names and not (reject_unknown or model.is_one_class):
        raise ManiptError(
            f"{source} has classes that the run lacks ({abbreviate_list(unknown_names)}); list all "
            "classes after --classes, or add --reject-unknown to expect `unknown` for those"
        )
    adds_unknown = reject_unknown and not model.is_one_class
    label_names = [*model.classnames, UNKNOWN_LABEL] if adds_unknown else model.classnames
    return {
        name: label_names.index(UNKNOWN_LABEL) if index is None else index
        for name, index in indices.items()
    }, label_names


def _get_tag_set_labels(
    source: Path, listing: Listing, model: Classifier
) -> tuple[dict[str, int], list[str]]:
    """Return the label of each set of tags of the source, and its name in the model's spelling."""
    tags = list_class_names(listing.examples, has_tags=True)
    indices = match_class_names(tags, model.classnames)
    spellings = {
        t: model.classnames[i] for t, i in zip(tags, indices, strict=True) if i is not None
    }
    if unknown_tags := [tag for tag in tags if tag not in spellings]:
        raise ManiptError(
            f"{source} has tags that the run lacks ({abbreviate_list(unknown_tags)}); remove them"
        )
    renamed = {
        name: join_tags(spellings[tag] for tag in split_tags(name))
        for name in list_class_names(listing.examples)
    }
    labels = {name: label for label, name in enumerate(dict.fromkeys(renamed.values()))}
    return {name: labels[model_name] for name, model_name in renamed.items()}, list(labels)


def _score_one_class(
    logits: Tensor, labels: Tensor, names: list[str]
) -> tuple[Predictions, dict[str, Any]]:
    """Return the predictions and the metrics, with AUROC if both labels have images."""
    predictions = Predictions.from_logits(logits)
    results = compute_metrics(predictions, labels, names)
    if len(labels.unique()) > 1:
        from sklearn.metrics import roc_auc_score  # It takes a second to import.

        results["auroc"] = 100 * float(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
    return predictions, results


def _explain_no_images(source: Path, manifest: Manifest) -> str:
    if manifest.select("related"):
        return (
            f"every image in {source} was trained on or is related to a training image; give new "
            "images, or add --no-find-groups and --group-column none if they are independent"
        )
    if manifest.select("validated"):
        return f"the run was trained or selected on every image in {source}; give new images"
    if manifest.select("trained"):
        return f"the run was trained on every image in {source}; give new images"
    return f"{source} has no valid labelled image"


def _map_logits(
    model: Classifier,
    images: ImageSet,
    resized: ResizedImageCache,
    function: Callable[[Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    method, clip = model.method, model.method.clip
    decoder = PillowDecoder(images, model.transform, ready=resized.pixels)
    loader = BatchLoader(clip, decoder, method.prompts_vision(method.settings), bool(method.head))
    return map_images(
        lambda batch: function(model.scorer(batch)),
        loader,
        range(len(images)),
        get_default_micro_batch_size(clip),
    )


def _predict_images(
    model: Classifier, images: ImageSet, resized: ResizedImageCache, threshold: float | None
) -> Predictions:
    labels, probabilities, top_logits = _map_logits(
        model, images, resized, lambda logits: [*Predictions.from_logits(logits), logits.amax(1)]
    )
    for row, outlier_score in model.find_unknown(top_logits, threshold).items():
        labels[row], probabilities[row] = len(model.classnames), outlier_score
    return Predictions(labels, probabilities)
