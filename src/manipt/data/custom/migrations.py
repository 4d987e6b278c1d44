"""Rebuilds the manifest of a run that was stored without one.

The listing of release 0.1.0 is frozen here and must not change. It checks little, since a run's
recorded fingerprints verify the result.
"""

import csv
import io
import random
from collections.abc import Iterator
from pathlib import Path

from manipt.data.benchmark import Item
from manipt.data.image_files import find_images, has_image_suffix, is_system_file
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_file, read_text

from .listing import Example, clean_name
from .manifest import Entry, Manifest

SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= {"val": "val", "valid": "val", "validation": "val"}
HEADERS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split",),
}
UNSUPPORTED_SUFFIXES = (".pbm", ".pnm", ".jp2", ".hif")


def create_release_0_1_manifest(source: Path) -> Manifest:
    """Return the manifest that release 0.1.0 would have stored.

    Args:
        source: A directory of class directories, or a label table.

    Raises:
        ManiptError: If that release could not have read `source`.
    """
    directory = source if source.is_dir() else source.parent
    try:
        examples = sorted(
            set(_read_class_directories(source) if source.is_dir() else _read_label_table(source))
        )
        names = sorted({str(example.name) for example in examples if example.split == "train"})
        labels = {name: label for label, name in enumerate(names)}
        train, val, test = (
            [Item(e.path, labels[str(e.name)]) for e in examples if e.split == split]
            for split in ("train", "val", "test")
        )
        digests = {e.path: digest_file(directory / e.path) for e in examples}
    except (OSError, LookupError, csv.Error) as error:
        raise ManiptError(
            f"{source} has changed since the run was created; restore it, or choose another "
            "--output-dir"
        ) from error
    if not test:
        train, test = (train, val) if val else _hold_out(train, digests)
        val = []
    test_digests = {digests[item.path] for item in test}
    train = [item for item in train if digests[item.path] not in test_digests]
    splits = {"train": train, "val": val, "test": test}
    rows = [(split, item) for split, items in splits.items() for item in items]
    return Manifest(
        [
            Entry(path, digests[path], (names[label],), split, group, split)
            for group, (split, (path, label)) in enumerate(rows)
        ]
    )


def _hold_out(items: list[Item], digests: dict[str, str]) -> tuple[list[Item], list[Item]]:
    by_class: dict[int, dict[str, Item]] = {}
    for item in items:
        by_class.setdefault(item.label, {}).setdefault(digests[item.path], item)
    train, test = [], []
    for distinct in by_class.values():
        shuffled = random.Random(0).sample(list(distinct.values()), len(distinct))
        count = min(max(1, round(0.2 * len(shuffled))), 50, len(shuffled) - 1)
        test += sorted(shuffled[:count])
        train += sorted(shuffled[count:])
    return train, test


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(e for e in directory.iterdir() if e.is_dir() and not is_system_file(e.name))


def _read_class_directories(root: Path) -> Iterator[Example]:
    split_directories = {
        f: SPLIT_ALIASES[f.name.lower()]
        for f in _list_subdirectories(root)
        if f.name.lower() in SPLIT_ALIASES
    }
    train_directories = [
        directory for directory, split in split_directories.items() if split == "train"
    ]
    has_splits = train_directories and (
        len(split_directories) > 1
        or all(i.parent != train_directories[0] for i in find_images(train_directories[0]))
    )
    for split_directory, split in (split_directories if has_splits else {root: "train"}).items():
        for directory in _list_subdirectories(split_directory):
            for image in find_images(
                directory, frozenset({root.resolve(), split_directory.resolve()})
            ):
                if has_image_suffix(image.name) and not image.name.lower().endswith(
                    UNSUPPORTED_SUFFIXES
                ):
                    yield Example(
                        image.relative_to(root).as_posix(), clean_name(directory.name), split
                    )


def _find_columns(row: list[str]) -> dict[str, int]:
    cells = ["".join(filter(str.isalnum, cell.lower())) for cell in row]
    columns: dict[str, int] = {}
    for column, spellings in HEADERS.items():
        for spelling in spellings:
            if spelling in cells:
                columns.setdefault(column, cells.index(spelling))
    return columns


def _read_label_table(file: Path) -> Iterator[Example]:
    text = read_text(file)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header = next(
            (row for row in reader if {"path", "label"} <= _find_columns(row).keys()), None
        )
        if header:
            columns = _find_columns(header)
            for row in reader:
                if row != header and any(map(str.strip, row)):
                    cells = {column: row[index].strip() for column, index in columns.items()}
                    path = Path(cells["path"].replace("\\", "/")).as_posix()
                    split = SPLIT_ALIASES[cells.get("split", "train").lower()]
                    yield Example(path, clean_name(cells["label"]), split)
            return
    raise LookupError("no header")
