"""ImageNet and its four test-only variants, with one directory of images per class.

The directories are validated against `classnames.txt`, since a missing one would shift the labels.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from manipt import ManiptError
from manipt.data.archives import extract_archive
from manipt.data.benchmark import Benchmark, Item, Splits, register
from manipt.data.image_files import IMAGE_SUFFIXES, is_system_file
from manipt.data.imagenet_labels import DEVKIT, KAGGLE_LABELS, find_labels, read_labels
from manipt.data.sources import (
    Source,
    create_archive_source,
    create_promptkd_source,
    find_image_directory,
    get_drive_url,
    is_present,
    require_path,
)
from manipt.utils.errors import abbreviate_list
from manipt.utils.files import read_lines

# CoOp's layout comes first. Kaggle's copy may have been unpacked into either directory.
LAYOUTS = ("images", "ILSVRC/Data/CLS-LOC", "images/ILSVRC/Data/CLS-LOC")


def read_class_names(*directories: Path) -> dict[str, str]:
    """Return the class name for each WordNet id, from the first classnames.txt in `directories`."""
    paths = [directory / "classnames.txt" for directory in directories]
    path = require_path(next(filter(Path.exists, paths), paths[0]), "ImageNet's classnames.txt")
    rows = [line.split(maxsplit=1) for line in read_lines(path)]
    names = {row[0]: row[1] for row in rows if len(row) == 2}
    if len(names) != len(rows) or not rows:
        raise ManiptError(f"each line of {path} must be a different WordNet id and its name")
    return names


def list_class_directories(images: Path) -> list[str]:
    """Return the sorted names of the subdirectories of `images`, except system files."""
    with os.scandir(images) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    return [name for name in names if not is_system_file(name) and not name.startswith("__")]


def list_image_names(directory: Path) -> list[str]:
    """Return the sorted names of the image files in `directory`."""
    with os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if not is_system_file(entry.name))
    return [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]


def list_images(images: Path, directories: Sequence[str], split: str = "") -> list[Item]:
    """List the images of a split that has one directory per class.

    Args:
        images: The directory that the paths are relative to.
        directories: The expected directory names, indexed by label.
        split: The subdirectory of `images` that contains them.

    Returns:
        The images, sorted by label and name.

    Raises:
        ManiptError: If a directory is missing, unexpected or empty.
    """
    actual = list_class_directories(images / split)
    mismatched = sorted(set(actual) ^ set(directories))
    if mismatched:
        raise ManiptError(
            f"{images / split} has {len(actual)} class directories for {len(directories)} classes "
            f"(missing or unknown: {abbreviate_list(mismatched)}); it needs exactly one per class"
        )
    items = []
    for label, directory in enumerate(directories):
        subdirectory = Path(split, directory).as_posix()
        files = list_image_names(images / subdirectory)
        if not files:
            raise ManiptError(f"{images / subdirectory} holds no images; unpack the data set again")
        items += [Item(f"{subdirectory}/{file}", label) for file in files]
    return items


def list_flat_images(root: Path, images: Path, ids: Sequence[str], split: str) -> list[Item]:
    """List validation images that are all in one directory.

    Args:
        root: The data root, which contains the label file.
        images: The directory that the paths are relative to.
        ids: The WordNet ids, indexed by label.
        split: The subdirectory of `images` that contains the files.

    Returns:
        The images, in the order of `list_images`.

    Raises:
        ManiptError: If the label file has other classes than `ids`.
    """
    labels = {wordnet_id: label for label, wordnet_id in enumerate(ids)}
    files = read_image_labels(root, images / split)
    mismatched = sorted(set(files.values()) ^ set(ids))
    if mismatched:
        raise ManiptError(
            f"{find_labels(root)} and classnames.txt have other classes (missing or unknown: "
            f"{abbreviate_list(mismatched)}); both must be those of ILSVRC 2012"
        )
    items = (Item(f"{split}/{file}", labels[wordnet_id]) for file, wordnet_id in files.items())
    return sorted(items, key=lambda item: (item.label, item.path))


def read_image_labels(root: Path, directory: Path) -> dict[str, str]:
    """Return the WordNet id for each file name in `directory`, from the labels under `root`.

    Raises:
        ManiptError: If there is no label file, or it does not list exactly these images.
    """
    path = find_labels(root)
    if not path:
        raise ManiptError(
            f"{directory} is flat, so its labels are needed; put Kaggle's {KAGGLE_LABELS} or the "
            f"official {DEVKIT} in {root / 'imagenet'}"
        )
    ids = read_labels(path)
    files = {Path(file).stem: file for file in list_image_names(directory)}
    mismatched = sorted(ids.keys() ^ files.keys())
    if mismatched:
        raise ManiptError(
            f"{directory} has {len(files):,} images and {path} has {len(ids):,} labels (missing or "
            f"unknown: {abbreviate_list(f'{name:.60}' for name in mismatched)}); each image needs "
            "exactly one label"
        )
    return {file: ids[stem] for stem, file in files.items()}


def find_image_root(root: Path) -> Path:
    """Return the directory under the data root `root` that contains `train` and `val`."""
    directories = [root / "imagenet" / layout for layout in LAYOUTS]
    existing = (
        directory
        for directory in directories
        if is_present(directory / "train") or is_present(directory / "val")
    )
    return next(existing, directories[0])


def has_class_directories(directory: Path) -> bool:
    """Return whether `directory` exists and has subdirectories."""
    return is_present(directory) and bool(list_class_directories(find_image_directory(directory)))


def read_imagenet(root: Path) -> Splits:
    """Return the splits under `root`. As in CoOp, the official validation set is the test split."""
    names = read_class_names(root / "imagenet")
    images = find_image_root(root)
    ids = sorted(names)
    train, val = (
        find_image_directory(images / p).relative_to(images).as_posix() for p in ("train", "val")
    )
    if has_class_directories(images / val):
        test = list_images(images, ids, val)
    else:
        test = list_flat_images(root, images, ids, val)
    return Splits(
        images, [names[wordnet_id] for wordnet_id in ids], list_images(images, ids, train), [], test
    )


@dataclass(frozen=True)
class Variant:
    """A `Benchmark.read` function for a test-only variant of ImageNet.

    Attributes:
        directory: The data set's directory under the data root.
        images: The subdirectory that contains the class directories.
        numbered: Whether class directories are named by line index in classnames.txt.
        subset: The number of ImageNet's classes that are scored, or 0 for all.
    """

    directory: str
    images: str
    numbered: bool = False
    subset: int = 0

    @property
    def target(self) -> str:
        """The image directory, relative to the data root."""
        return f"{self.directory}/{self.images}"

    def __call__(self, root: Path) -> Splits:
        names = read_class_names(root / self.directory, root / "imagenet")
        images = find_image_directory(root / self.target)
        if self.numbered:
            names = {str(line): name for line, name in enumerate(names.values())}
        directories = list(names) if self.numbered else sorted(names)
        if self.subset:
            directories = [
                directory for directory in list_class_directories(images) if directory in names
            ]
            if len(directories) != self.subset:
                raise ManiptError(
                    f"{images} has {len(directories)} class directories instead of {self.subset}; "
                    "unpack the data set again"
                )
        return Splits(
            images,
            [names[directory] for directory in directories],
            [],
            [],
            list_images(images, directories),
        )


def _unpack_classes(directory: Path, root: Path) -> None:
    """Extract the training archive's nested tar files, one per class."""
    for class_archive in sorted(directory.glob("*.tar")):
        extract_archive(class_archive, class_archive.with_suffix(""))
        class_archive.unlink()


def _group_validation_images(directory: Path, root: Path) -> None:
    """Move the validation images into one directory per class, as in CoOp's layout."""
    for file, wordnet_id in read_image_labels(root, directory).items():
        (directory / wordnet_id).mkdir(exist_ok=True)
        (directory / file).rename(directory / wordnet_id / file)


REGISTRATION = (
    f"it needs registration at image-net.org, or Kaggle's copy in imagenet/ with {KAGGLE_LABELS}"
)
HENDRYCKS = "https://people.eecs.berkeley.edu/~hendrycks"
HUB = "https://huggingface.co/datasets"
CLASS_NAME_SOURCES = (
    Source(
        "imagenet/classnames.txt",
        "classnames.txt",
        "https://raw.githubusercontent.com/sIncerass/MVLPT/"
        "6fa518bb34055975b537be86a74cbc490a9e3383/scripts/classnames.txt",
        "git:91710b143a9ea19996f66d1b92af859f99e96e8e",
    ),
    Source(
        "imagenet/classnames.txt",
        "classnames.txt",
        get_drive_url("1-61f_ol79pViBFDG_IDlUQSwoLcn2XXF"),
        "lines:715e8689317368d2",
    ),
)
OFFICIAL_SOURCES = (
    Source(
        f"imagenet/{DEVKIT}",
        DEVKIT,
        checksum="md5:fa75699e90414af021442c21a62c3abf",
        advice=REGISTRATION,
        satisfied=lambda root: (
            bool(find_labels(root)) or has_class_directories(find_image_root(root) / "val")
        ),
    ),
    Source(
        "imagenet/images/val",
        "ILSVRC2012_img_val.tar",
        checksum="md5:29b22e2961454d5413ddabcf34fc5622",
        member=".",
        advice=REGISTRATION,
        arrange=_group_validation_images,
        satisfied=lambda root: is_present(find_image_root(root) / "val"),
    ),
    Source(
        "imagenet/images/train",
        "ILSVRC2012_img_train.tar",
        checksum="md5:1d675b47d978889d74fa0da5fadfb00e",
        member=".",
        advice=REGISTRATION,
        arrange=_unpack_classes,
        satisfied=lambda root: is_present(find_image_root(root) / "train"),
    ),
)


def _build_variant(
    name: str, short_name: str, variant: Variant, image_count: int, *sources: Source
) -> Benchmark:
    def has_local_names(root: Path) -> bool:
        return (root / variant.directory / "classnames.txt").is_file()

    return Benchmark(
        name,
        short_name,
        variant,
        descriptions="imagenet_prompt.json",
        counts=(variant.subset or 1000, 0, image_count),
        sources=(
            *sources,
            create_promptkd_source(variant.target, f"{variant.directory}.zip"),
            *(replace(source, satisfied=has_local_names) for source in CLASS_NAME_SOURCES),
        ),
    )


V2 = Variant("imagenetv2", "imagenetv2-matched-frequency-format-val", numbered=True)
SKETCH = Variant("imagenet-sketch", "images")
ADVERSARIAL = Variant("imagenet-adversarial", "imagenet-a", subset=200)
RENDITION = Variant("imagenet-rendition", "imagenet-r", subset=200)
SKETCH_CHECKSUM = "sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed"

register(
    Benchmark(
        "ImageNet",
        "imagenet",
        read_imagenet,
        descriptions="imagenet_prompt.json",
        counts=(1000, 1_281_167, 50_000),
        sources=(*OFFICIAL_SOURCES, *CLASS_NAME_SOURCES),
    ),
    _build_variant(
        "ImageNetV2",
        "imagenetv2",
        V2,
        10_000,
        create_archive_source(
            V2.target,
            f"{HUB}/vaishaal/ImageNetV2/resolve/d626240be2538720e83103a0e1178d24aca8b12c/"
            "imagenetv2-matched-frequency.tar.gz",
            "sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c",
        ),
    ),
    _build_variant(
        "ImageNetSketch",
        "imagenet_sketch",
        SKETCH,
        50_889,
        create_archive_source(
            SKETCH.target,
            f"{HUB}/nateraw/imagenet-sketch-data/resolve/d00ab762ad9e29dcd6b08a9d542b2057550162d1/"
            "ImageNet-Sketch.zip",
            SKETCH_CHECKSUM,
            member="sketch",
        ),
        create_archive_source(
            SKETCH.target,
            f"{HUB}/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip",
            SKETCH_CHECKSUM,
            member="sketch",
        ),
        Source(
            SKETCH.target,
            "ImageNet-Sketch.zip",
            get_drive_url("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA"),
            member="sketch",
        ),
    ),
    _build_variant(
        "ImageNetA",
        "imagenet_a",
        ADVERSARIAL,
        7_500,
        create_archive_source(
            ADVERSARIAL.target,
            f"{HENDRYCKS}/imagenet-a.tar",
            "md5:c3e55429088dc681f30d81f4726b6595",
        ),
    ),
    _build_variant(
        "ImageNetR",
        "imagenet_r",
        RENDITION,
        30_000,
        create_archive_source(
            RENDITION.target, f"{HENDRYCKS}/imagenet-r.tar", "md5:a61312130a589d0ca1a8fca1f2bd3337"
        ),
    ),
)
