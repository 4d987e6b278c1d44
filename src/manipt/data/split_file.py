"""Reads CoOp's `split_zhou_<name>.json` files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_json, read_json

from .benchmark import Item, Splits
from .checksums import has_checksum
from .sources import find_image_directory, require_path

SPLIT_NAMES = ("train", "val", "test")


@dataclass(frozen=True)
class SplitFile:
    """A `Benchmark.read` function for a JSON file with lists of [path, label, class name].

    A missing file is an error. Unlike CoOp, this never generates a random split.

    Attributes:
        file: The split file, relative to the data root.
        images: The image directory, relative to the data root.
        official: A prefix of the digest of the official file's parsed content.
        blob: The git object id of the official file.
        subdirectories: The subdirectories of `images` that are downloaded separately.
    """

    file: str
    images: str
    official: str = ""
    blob: str = ""
    subdirectories: tuple[str, ...] = ()

    def __call__(self, root: Path) -> Splits:
        """Read the splits under the data root `root`.

        Raises:
            ManiptError: If the file is missing or malformed, or lists an image in train and test.
        """
        path = require_path(root / self.file, "CoOp's split file")
        images = find_image_directory(root / self.images)
        content = read_json(path)
        if not isinstance(content, dict) or not all(
            _is_row_list(content.get(split)) for split in SPLIT_NAMES
        ):
            raise ManiptError(
                f"{path} must hold train, val and test lists of [path, label, name]; correct it"
            )
        rows = {split: content[split] for split in SPLIT_NAMES}
        names = {int(label): name for _, label, name in rows["train"]}
        if sorted(names) != list(range(len(names))):
            raise ManiptError(f"the training labels in {path} do not run from 0 up; correct it")
        for split in SPLIT_NAMES:
            for image, label, name in rows[split]:
                if names.get(int(label)) != name:
                    raise ManiptError(
                        f"in {path}, {image!r:.100} has label {label!s:.20} and class "
                        f"{name!r:.100}, which disagrees with the training list; correct it"
                    )
        train, val, test = (
            [Item(row[0], int(row[1])) for row in rows[split]] for split in SPLIT_NAMES
        )
        leaked = {item.path for item in train} & {item.path for item in test}
        if leaked:
            raise ManiptError(f"{path} lists {min(leaked)!r:.100} under train and test; keep one")
        train, val, test = (self._resolve_paths(images, items) for items in (train, val, test))
        classnames = [names[label] for label in range(len(names))]
        return Splits(images, classnames, train, val, test, self._is_official(path, rows))

    def _resolve_paths(self, images: Path, items: list[Item]) -> list[Item]:
        """Return `items` with their actual paths, since an unpacked subdirectory may be nested."""
        prefixes = {item.path.partition("/")[0] for item in items}.intersection(self.subdirectories)
        actual = {
            prefix: find_image_directory(images / prefix).relative_to(images).as_posix()
            for prefix in prefixes
        }
        components = ((*path.partition("/"), label) for path, label in items)
        return [
            Item(actual.get(prefix, prefix) + slash + rest, label)
            for prefix, slash, rest, label in components
        ]

    def _is_official(self, path: Path, rows: dict[str, Any]) -> bool | None:
        if self.official:
            return digest_json(rows).startswith(self.official)
        # A file with other bytes can contain the same lists, so a mismatch is inconclusive.
        return True if self.blob and has_checksum(path, f"git:{self.blob}") else None


def _is_row_list(rows: Any) -> bool:
    return isinstance(rows, list) and all(
        isinstance(row, list)
        and len(row) == 3
        and isinstance(row[0], str)
        and str(row[1]).isdecimal()
        and len(str(row[1])) < 10
        and isinstance(row[2], str)
        for row in rows
    )
