"""Measures how well an exported ONNX graph agrees with its model on real images."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from manipt.data import DATASETS
from manipt.data.benchmark import CUSTOM_DATASET
from manipt.data.custom.manifest import Manifest
from manipt.data.image_inputs import list_image_files, open_image_input
from manipt.data.sampling import subsample_classes
from manipt.inference.classifier import Classifier
from manipt.runs.directory import RunDirectory
from manipt.runs.provenance import read_stored_settings
from manipt.utils.console import create_progress_bar
from manipt.utils.errors import ManiptError, abbreviate_list, require_extra

MAX_IMAGE_COUNT = 200


class Agreement(NamedTuple):
    """The result of `measure_agreement`.

    Attributes:
        equal_count: The number of images that get the same top class or tags, and the same
            verdict under `reject_unknown`.
        image_count: The number of compared images.
        max_difference: The largest difference of any probability.
    """

    equal_count: int
    image_count: int
    max_difference: float


def select_images(run: Path, sources: Sequence[Path]) -> list[Path]:
    """Return at most MAX_IMAGE_COUNT evenly spaced image files to compare on.

    Args:
        run: The run, whose test images are the default.
        sources: Image files or directories to use instead.

    Raises:
        ManiptError: If there is no image.
    """
    files = [file for source in sources for file in list_image_files(source)]
    if sources and not any(map(Path.is_file, files)):
        raise ManiptError(f"there are no images in --images {abbreviate_list(sources)}")
    if not sources:
        with suppress(ManiptError):
            files = _list_run_images(RunDirectory(run))
    indices = np.linspace(0, len(files) - 1, min(len(files), MAX_IMAGE_COUNT)).round()
    files = [files[int(index)] for index in indices if files[int(index)].is_file()]
    if not files:
        raise ManiptError(
            f"the images of {run} were not found, and --int8 needs some to measure its agreement; "
            "add --images DIRECTORY"
        )
    return files


def _list_run_images(directory: RunDirectory) -> list[Path]:
    settings = read_stored_settings(directory)
    if not settings:
        return []
    root = Path(settings["DATASET.ROOT"]).expanduser()
    if settings["DATASET.NAME"] != CUSTOM_DATASET:
        splits = DATASETS[settings["DATASET.NAME"]].read(root)
        splits = subsample_classes(splits, settings["DATASET.SUBSAMPLE_CLASSES"])
        return [splits.images / item.path for item in splits.test]
    manifest = Manifest.read(directory.path) or Manifest([])
    root = root if root.is_dir() else root.parent
    entries = manifest.select("test") or manifest.select("train")
    return [root / entry.path for entry in entries] or list(map(Path, manifest.unlabelled))


def measure_agreement(model: Classifier, path: Path, files: Sequence[Path]) -> Agreement:
    """Run a graph in onnxruntime, and compare its predictions with the model's.

    Args:
        model: The classifier that was exported.
        path: The ONNX file.
        files: The images. Unreadable ones are left out.

    Raises:
        ManiptError: If onnxruntime is not installed, or no image is readable.
    """
    with require_extra("onnx"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    thresholds: list[float | None] = [None]
    with suppress(ManiptError):
        thresholds.append(model.threshold())
    matches, differences = [], []
    with create_progress_bar(len(files), "image") as bar:
        for file, expected in zip(files, model.iterate_outputs(files), strict=True):
            bar.update()
            if isinstance(expected, ManiptError):
                continue
            image = open_image_input(file)
            if input_name == "image":
                pixels = np.asarray(image)[None]
            else:
                pixels = model.method.clip.normalize(model.transform(image)[None]).numpy()
            actual = torch.from_numpy(session.run(None, {input_name: pixels})[0][0])
            actual_labels, expected_labels = (
                [{label for label, _ in model.select_top_k(logits, 1, t)} for t in thresholds]
                for logits in (actual, expected)
            )
            matches.append(actual_labels == expected_labels)
            differences.append(
                (model.convert_logits(actual) - model.convert_logits(expected)).abs().max().item()
            )
    if not matches:
        raise ManiptError(f"no image is readable: {abbreviate_list(files)}; give other --images")
    return Agreement(sum(matches), len(matches), max(differences))
