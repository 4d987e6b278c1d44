"""Labelled image files, which are validated and hashed before they are used."""

import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

import torch
from PIL import Image

from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.files import digest_json

from .benchmark import Item
from .image_files import (
    convert_to_display_rgb,
    decode_image,
    open_photo,
    open_rgb,
    wrap_decode_errors,
)

HASH_CHUNK_SIZE = 256
EMPTY_SPLIT_ADVICE = {
    "train": "evaluate on it with --eval-only --model-dir",
    "val": "LinearProbe, best_val and TEST.SPLIT val need some: lower the shots, or add a val set",
    "test": "check its split file",
}


def require_files(directory: Path, items: Sequence[Item], split: str = "") -> None:
    """Check that the file of each item exists.

    Args:
        directory: The directory that the paths are relative to.
        items: The labelled paths.
        split: "train", "val" or "test" if `items` must not be empty, or else "".

    Raises:
        ManiptError: A file is missing, or the split is empty.
    """
    if split and not items:
        raise ManiptError(f"this data set has no {split} images; {EMPTY_SPLIT_ADVICE[split]}")
    missing = [item.path for item in items if not (directory / item.path).is_file()]
    if missing:
        raise ManiptError(
            f"{len(missing):,} of {len(items):,} images are missing from {directory} "
            f"({abbreviate_list(missing, 2)}); unpack the data set again"
        )


def compute_fingerprint(digests: Sequence[str], items: Sequence[Item]) -> str:
    """Return an order-dependent hash of the file hashes `digests` and the labels of `items`."""
    return digest_json([digests, [item.label for item in items]])


class ImageSet:
    """The image files of one split, with their labels, SHA-256 digests and fingerprint.

    Args:
        directory: The directory that the paths are relative to.
        items: The labelled paths.
        split: "train", "val" or "test" if `items` must not be empty, or else "".
        photos: Whether these are a user's images, which are decoded in full for validation and
            opened with their EXIF orientation and colour profile applied.
        digests: Known digests by path. These files are not read again.

    Raises:
        ManiptError: The split is empty, or a file is missing or cannot be decoded.
    """

    def __init__(
        self,
        directory: Path,
        items: Sequence[Item],
        split: str,
        photos: bool = False,
        digests: Mapping[str, str] | None = None,
    ) -> None:
        require_files(directory, items, split)
        self.directory = directory
        self.items = items
        self._known_digests = digests or {}
        self.open: Callable[[Path], Image.Image] = open_photo if photos else open_rgb
        chunks = batched(items, HASH_CHUNK_SIZE, strict=False)
        with ThreadPoolExecutor() as pool:  # Data roots are often on a network file system.
            self.digests = list(chain.from_iterable(pool.map(self._hash_items, chunks)))
        self.labels = torch.tensor([item.label for item in items])
        self.fingerprint = compute_fingerprint(self.digests, items)

    def __len__(self) -> int:
        return len(self.items)

    def _hash_items(self, items: Sequence[Item]) -> list[str]:
        return [
            self._known_digests.get(path) or self._hash_file(self.directory / path)
            for path, _ in items
        ]

    def _hash_file(self, path: Path) -> str:
        with wrap_decode_errors(path):
            content = path.read_bytes()
            if self.open is open_photo:  # A user's file has not been verified by a checksum.
                convert_to_display_rgb(decode_image(content))
            else:
                Image.open(io.BytesIO(content))  # reads the header only
        return hashlib.sha256(content).hexdigest()
