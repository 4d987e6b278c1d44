"""Records which files of a directory manipt wrote, so that it never replaces any other.

The record is the file `.manipt-files`, with one JSON line `[name, SHA-256]` per write. It is only
appended to, so concurrent jobs need no lock. A file that the user has edited matches no line.
"""

import hashlib
import json
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from PIL import Image

from .files import digest_file, write_atomically

FILE_LIST = ".manipt-files"


def _read_digests(path: Path) -> set[str | None]:
    """Return the digests that are recorded for `path`. None stands for any content."""
    digests = set()
    with suppress(FileNotFoundError):
        for line in path.with_name(FILE_LIST).read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # A crash may truncate a line.
                name, sha256 = json.loads(line)
                if name == path.name:
                    digests.add(sha256)
    return digests


def record_file(path: Path, content: bytes | None = None) -> None:
    """Add `path` to its directory's list, before it is written.

    Args:
        path: The file. Its directory must exist.
        content: What it will contain, or None for a file that keeps changing, such as a log.
    """
    sha256 = None if content is None else hashlib.sha256(content).hexdigest()
    if sha256 not in _read_digests(path):
        with path.with_name(FILE_LIST).open("a", encoding="ascii") as file:
            file.write(json.dumps([path.name, sha256]) + "\n")


def write_owned_file(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` atomically, and record it as manipt's."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    record_file(path, content)
    write_atomically(path, content)


def is_owned(path: Path) -> bool:
    """Return whether `path` is a regular file that manipt wrote and that nobody has edited."""
    if path.is_symlink() or not path.is_file():
        return False
    digests = _read_digests(path)
    if not digests:
        return _is_legacy_figure(path)
    return None in digests or digest_file(path) in digests


def _is_legacy_figure(path: Path) -> bool:
    """Release 0.2.0 kept no list, and tagged its PNG files instead."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == "manipt"
    except OSError, Image.DecompressionBombError:
        return False


def is_writable(path: Path) -> bool:
    """Return whether writing to `path` would replace nothing of the user's."""
    return not path.exists(follow_symlinks=False) or is_owned(path)


def find_available_path(path: Path) -> Path:
    """Return the first of `path`, NAME-2, NAME-3, ... that `is_writable` accepts."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(filter(is_writable, chain([path], numbered)))
