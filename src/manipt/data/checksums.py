"""Checksums of downloads, written as "<algorithm>:<hex>"."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_file, digest_json, read_json, read_lines


def compute_md5(path: Path) -> str:
    """Return the hexadecimal MD5 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def compute_git_blob_id(path: Path) -> str:
    """Return the object id that git gives the file at `path`."""
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


# "json" and "lines" hash the parsed content, so they ignore differences in whitespace.
ALGORITHMS: dict[str, Callable[[Path], str]] = {
    "md5": compute_md5,
    "sha256": digest_file,
    "git": compute_git_blob_id,
    "json": lambda path: digest_json(read_json(path))[:16],
    "lines": lambda path: digest_json(read_lines(path))[:16],
}


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file at `path` has `checksum`."""
    algorithm, _, expected = checksum.partition(":")
    try:
        return ALGORITHMS[algorithm](path) == expected
    except ManiptError:  # The file cannot be parsed.
        return False


def verify_download(path: Path, checksum: str) -> None:
    """Raise a ManiptError if a download is an HTML page, or does not have `checksum`."""
    with path.open("rb") as file:  # Google Drive answers a refused download with status 200.
        if file.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise ManiptError(f"{path} is a web page, not the file; download it again in a browser")
    if checksum and not has_checksum(path, checksum):
        raise ManiptError(f"{path.name} does not have the checksum {checksum}")
