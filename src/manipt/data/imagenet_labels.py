"""The labels of ImageNet's validation images, which are published apart from the images."""

import csv
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from manipt.utils.errors import ManiptError
from manipt.utils.files import read_lines

DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
KAGGLE_LABELS = "LOC_val_solution.csv"


def find_labels(root: Path) -> Path | None:
    """Return the path of Kaggle's label file or the official devkit under `root`, or None."""
    directories = (root / "imagenet", root / "imagenet" / "images", root / "archives")
    paths = (directory / name for name in (KAGGLE_LABELS, DEVKIT) for directory in directories)
    return next(filter(Path.is_file, paths), None)


def read_labels(path: Path) -> dict[str, str]:
    """Read the labels of the validation images.

    Args:
        path: The result of `find_labels`.

    Returns:
        The WordNet id for each image's file stem.

    Raises:
        ManiptError: If the file is corrupt or malformed.
    """
    return _read_devkit(path) if path.name == DEVKIT else _read_kaggle(path)


def _read_devkit(path: Path) -> dict[str, str]:
    from torchvision.datasets.imagenet import load_meta_file, parse_devkit_archive

    with TemporaryDirectory() as temporary_directory:
        try:
            parse_devkit_archive(temporary_directory, str(path.absolute()))
        except RuntimeError as error:
            raise ManiptError(f"{path} fails its checksum; get it again") from error
        wordnet_ids = load_meta_file(temporary_directory)[1]
    return {
        f"ILSVRC2012_val_{number:08}": wordnet_id
        for number, wordnet_id in enumerate(wordnet_ids, 1)
    }


def _read_kaggle(path: Path) -> dict[str, str]:
    """Read the CSV file, whose rows list an image's boxes as a WordNet id and four coordinates."""
    format_error = ManiptError(
        f"{path} must have the columns ImageId and PredictionString, and one row for each image; "
        "get it again from Kaggle"
    )
    try:
        rows = list(csv.DictReader(read_lines(path), strict=True))
    except csv.Error as error:
        raise format_error from error
    labels = {}
    for row in rows:
        image = row.get("ImageId")
        match = re.match(r"n\d{8}\b", row.get("PredictionString") or "")
        if not image or not match or image in labels:
            raise format_error
        labels[image] = match[0]
    return labels
