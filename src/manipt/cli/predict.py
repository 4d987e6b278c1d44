"""Classify image files or directories with a trained run, or with zero-shot CLIP."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from manipt.utils.errors import ManiptError, abbreviate_list, escape_control_characters
from manipt.utils.files import format_csv

from . import classes, flags

if TYPE_CHECKING:
    from manipt.inference.classifier import Classifier, Prediction

DEFAULT_UNSURE_BELOW = 0.8

FilePredictions = Iterator[tuple[str, "list[Prediction]"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt predict` to `parser`."""
    add = parser.add_argument
    add("run", type=Path, help="a run's directory or hf-hub:ORG/NAME; left out with --zero-shot")
    # With nargs="*", no flag could stand between the run and the images.
    add("images", type=Path, nargs="+", default=[], metavar="IMAGE_OR_DIRECTORY").required = False
    classes.add_arguments(parser)
    add("--top-k", type=int, default=1, help="labels for each image (default: 1, or its tags)")
    add("--format", choices=FORMATTERS, default="table")
    add("--sort-into", type=Path, metavar="DIRECTORY", help="copy each image to DIRECTORY/CLASS")
    add(
        "--unsure-below",
        type=float,
        metavar="PROBABILITY",
        help=f"for DIRECTORY/unsure (default: {DEFAULT_UNSURE_BELOW})",
    )
    flags.add_reject_unknown(parser)
    flags.add_hardware(parser)
    add = parser.add_argument_group("without a run").add_argument
    add("--zero-shot", action="store_true", help="classify by the names after --classes alone")
    add("--backbone", help="default: hf-hub:timm/ViT-B-16-SigLIP2")
    add("--template", help='default: "a photo of a {}."')


def _format_table(results: FilePredictions) -> Iterator[str]:
    for path, predictions in results:
        line = f"{path}  {', '.join(f'{label} {p:.1%}' for label, p in predictions) or 'none'}"
        yield f"{escape_control_characters(line)}\n"


def _format_csv(results: FilePredictions) -> Iterator[str]:
    yield format_csv([["path", "rank", "label", "probability"]])
    for path, predictions in results:
        rows = [[path, rank, label, round(p, 6)] for rank, (label, p) in enumerate(predictions, 1)]
        yield format_csv(rows or [[path, "", "none", ""]])  # An image may have no tag.


def _format_json(results: FilePredictions) -> Iterator[str]:
    yield "["
    for index, (path, predictions) in enumerate(results):
        entry = {"path": path, "predictions": [prediction._asdict() for prediction in predictions]}
        yield f"{',' if index else ''}\n{json.dumps(entry)}"
    yield "\n]\n"


FORMATTERS = {"table": _format_table, "csv": _format_csv, "json": _format_json}


def _load_classifier(args: argparse.Namespace) -> Classifier:
    from manipt.inference.classifier import zero_shot
    from manipt.runs.directory import RunDirectory

    if not args.zero_shot:
        if conflicting := list(flags.get_overrides(args, "backbone", "template")):
            flag = conflicting[0]
            raise ManiptError(f"--{flag} requires --zero-shot, because a run stores its {flag}")
        return classes.open_run(args, args.run, **flags.get_overrides(args, *flags.HARDWARE))
    if RunDirectory(args.run).is_run():
        raise ManiptError(f"--zero-shot takes no run; leave out {args.run}")
    names = classes.parse_class_names(args.classes)
    if not names:
        raise ManiptError("--zero-shot needs --classes NAME NAME ..., after the images")
    options = flags.get_overrides(
        args, "backbone", "template", "descriptions", "weights", *flags.HARDWARE
    )
    return zero_shot(names, **options)


def _get_unsure_threshold(args: argparse.Namespace) -> float:
    if args.unsure_below is None:
        return DEFAULT_UNSURE_BELOW
    if not args.sort_into:
        raise ManiptError("--unsure-below requires --sort-into")
    if not 0 <= args.unsure_below <= 1:
        raise ManiptError(f"--unsure-below must be from 0 to 1, not {args.unsure_below}")
    return args.unsure_below


def execute(args: argparse.Namespace) -> None:
    """Print the predictions for the images in `args`.

    Raises:
        ManiptError: If the arguments are invalid or, after all output, if an image was unreadable.
    """
    from manipt.data.image_inputs import list_image_files
    from manipt.utils.console import create_progress_bar
    from manipt.workflows.sorting import ImageSorter

    min_probability = _get_unsure_threshold(args)
    if args.top_k < 1:
        raise ManiptError(f"--top-k must be at least 1, not {args.top_k}")
    input_paths = [args.run, *args.images] if args.zero_shot else args.images
    if not input_paths:
        raise ManiptError("give a run's directory and then the images, or add --zero-shot")
    paths = [file for path in input_paths for file in list_image_files(path)]
    if not paths:
        raise ManiptError(f"there are no images in {abbreviate_list(input_paths)}")
    model = _load_classifier(args)
    threshold = model.threshold() if args.reject_unknown else None
    sorter = None
    if args.sort_into:
        sorter = ImageSorter(args.sort_into, model.classnames, min_probability)
        paths = list(sorter.iterate_inputs(input_paths))
        if not paths:
            raise ManiptError(
                f"all images are in the class directories of --sort-into {args.sort_into}; "
                "choose another directory"
            )
    unreadable_paths = []

    def predict_files() -> FilePredictions:
        with create_progress_bar(len(paths), "image") as bar:
            for path, logits in zip(paths, model.iterate_outputs(paths), strict=True):
                bar.update()
                if isinstance(logits, ManiptError):
                    unreadable_paths.append(path)
                    bar.write(f"skipped: {logits}", sys.stderr)
                    continue
                bar.clear()  # the terminal may show both streams
                if sorter:
                    sorter.copy_image(path, model.select_top_k(logits, 1, threshold))
                yield str(path), model.select_top_k(logits, args.top_k, threshold)

    for text in FORMATTERS[args.format](predict_files()):
        if sys.stdout.isatty():  # A file or a pipe gets the exact names.
            text = escape_control_characters(text, keep="\n")
        print(text, end="", flush=True)
    if sorter:  # Standard output may be CSV or JSON.
        print(escape_control_characters(sorter.format_summary()), file=sys.stderr)
    if unreadable_paths:
        raise ManiptError(
            f"{len(unreadable_paths)} of {len(paths)} images could not be read: "
            f"{abbreviate_list(unreadable_paths)}"
        )
