"""Finds the files that a table's cells name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from manipt.data.image_files import has_image_suffix, list_files
from manipt.data.tables import Table, quote_cell
from manipt.utils.errors import ManiptError, abbreviate_list

PathKey = tuple[str, ...]
ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]|\w+://")
# Label Studio gives an upload a random prefix, and removes spaces and punctuation from its name.
UPLOAD_PREFIX = re.compile(r".*/data/upload/\d+/[\da-f]{8}-")
URL_PREFIX = re.compile(r".*/data/local-files/\?d=|\w+://")


def _get_path_key(path: str) -> PathKey:
    """Return the components of a path, ignoring case and Unicode normalisation."""
    components = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return tuple(component for component in components if component not in ("", "."))


def _get_upload_key(name: str) -> PathKey:
    return ("", *_get_path_key(re.sub(r"[^-\w.]", "", name.replace(" ", "_"))))


class ImageFinder:
    """Resolves cells to local files. A cell may omit the suffix and the leading directories.

    Args:
        table: The label table.
        images: The value of `--images`: the directory to search, relative to the table's.

    Raises:
        ManiptError: `images` is not a directory.
    """

    def __init__(self, table: Table, images: str) -> None:
        self._table = table
        self._prefix = Path(images).expanduser()
        self.directory = table.file.parent / self._prefix
        if not self.directory.is_dir():
            raise ManiptError(f"--images must be a directory, but {self.directory} is not")

    @cached_property
    def _index(self) -> tuple[dict[PathKey, list[str]], dict[PathKey, list[str]]]:
        """The images by their relative path, and by each tail of their absolute path."""
        by_path, by_tail = defaultdict(list), defaultdict(list)
        root = _get_path_key(self.directory.resolve().as_posix())
        for path in filter(has_image_suffix, list_files(self.directory)):
            by_tail[_get_upload_key(path.rpartition("/")[2])].append(path)
            for key in (_get_path_key(path), _get_path_key(path.rpartition(".")[0])):
                by_path[key].append(path)
                for start in range(len(root) + len(key)):
                    by_tail[(root + key)[start:]].append(path)
        return dict(by_path), dict(by_tail)

    def _find_direct(self, cell: str) -> list[str]:
        path = cell.replace("\\", "/")
        if os.path.isfile(self.directory / path):  # noqa: PTH113, pathlib raises for a long name
            return [PurePosixPath(path).as_posix()]
        return [] if ABSOLUTE_PATH.match(cell) else self._index[0].get(_get_path_key(cell), [])

    def _find_nested(self, cell: str, hints: tuple[str, ...] = ()) -> list[str]:
        """Search at any depth. `hints` are directories that distinguish files of one name."""
        by_path, by_tail = self._index
        if upload := UPLOAD_PREFIX.match(cell):
            names = cell.rpartition("/")[2], cell[upload.end() :]
            return next(filter(None, (by_tail.get(_get_upload_key(unquote(n))) for n in names)), [])
        url = URL_PREFIX.match(cell)
        key = _get_path_key(unquote(cell[url.end() :].partition("?")[0]) if url else cell)
        tails = [key[start:] for start in range(len(key))]
        if ABSOLUTE_PATH.match(cell):  # from another machine
            matches = [*map(by_path.get, tails), *map(by_tail.get, tails if url else [])]
            return next(filter(None, matches), [])
        paths = by_tail.get(key, [])
        for hint in hints if len(paths) > 1 else ():
            if len(by_tail.get(_get_path_key(hint) + key, [])) == 1:
                return by_tail[_get_path_key(hint) + key]
        return paths

    def exists(self, cell: str) -> bool:
        """Return whether `cell` names at least one file."""
        return bool(cell) and bool(self._find_direct(cell) or self._find_nested(cell))

    def find_paths(self, column: int, labels: list[str | None], splits: list[str]) -> list[str]:
        """Return each row's file relative to the table's directory, or "" if it does not exist.

        Args:
            column: The index of the path column.
            labels: Each row's class, which distinguishes files of the same name.
            splits: Each row's split cell or "", for the same purpose.

        Raises:
            ManiptError: A cell matches several files, or no cell matches any.
        """
        table = self._table
        cells = table.get_values(column)
        matches = list(map(self._find_direct, cells))
        # If some paths are relative to the directory, a file elsewhere is not the missing one.
        search_all = not any(matches)
        for index, (cell, label, split) in enumerate(zip(cells, labels, splits, strict=True)):
            if not matches[index] and (search_all or ABSOLUTE_PATH.match(cell)):
                hints = split or table.file.stem, label or ""
                matches[index] = self._find_nested(cell, ("/".join(hints), *reversed(hints)))
            if len(matches[index]) > 1:
                raise ManiptError(
                    f"{table.format_location(table.rows[index])}: {quote_cell(cell)} may be "
                    f"{abbreviate_list(matches[index])}; give the directory with --images, or "
                    "write the path in full"
                )
        if not any(matches):
            raise ManiptError(
                f"{table.format_location(table.rows[0])}: {quote_cell(cells[0])} does not exist in "
                f"{self.directory}, nor does any other path; give their directory with --images"
            )
        return [(self._prefix / paths[0]).as_posix() if paths else "" for paths in matches]
