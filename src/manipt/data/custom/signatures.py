"""Computes each image's signature (digests and thumbnails) from one decode of its file."""

import hashlib
import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from manipt.data.image_files import (
    convert_to_display_rgb,
    decode_image,
    get_orientation,
    wrap_decode_errors,
)
from manipt.data.transforms import EvalTransform
from manipt.utils.cache import FeatureCache, digest_source_directory
from manipt.utils.console import create_progress_bar
from manipt.utils.errors import ManiptError

# The side lengths of the thumbnails.
BRIGHTNESS_SIZE = 16
COLOUR_SIZE = 4
SIGNATURE = np.dtype(
    [
        ("file", "S64"),  # the SHA-256 of the file
        ("pixels", "S64"),  # the SHA-256 of the image as it is displayed
        ("format", "S8"),
        ("size", "<i4", 2),
        ("orientation", "u1"),
        ("brightness", "<f4", (BRIGHTNESS_SIZE, BRIGHTNESS_SIZE)),
        ("colour", "<f4", (COLOUR_SIZE, COLOUR_SIZE, 3)),
        ("encoding", "<u4"),  # the CRC-32 of the format and of a JPEG's quantization tables
    ]
)
Signatures = NDArray[np.void]  # one SIGNATURE for each image
MAX_CACHED_BYTES = 2**30  # The memory limit of a `ResizedImageCache`.


class ResizedImageCache:
    """An in-memory cache of images at the model's size, which saves a second decode.

    Args:
        transform: The model's preprocessing.

    Attributes:
        pixels: The transformed images, by the SHA-256 of their files.
    """

    def __init__(self, transform: EvalTransform) -> None:
        self.transform = transform
        self.pixels: dict[str, Tensor] = {}

    def add(self, digest: str, image: Image.Image) -> None:
        """Cache `image` under `digest`, unless it is small, and so cheap to decode again."""
        area = self.transform.size**2
        if image.width * image.height > area and len(self.pixels) * 3 * area < MAX_CACHED_BYTES:
            self.pixels[digest] = self.transform(image)


def read_signatures(
    paths: Sequence[Path], resized: ResizedImageCache | None = None
) -> tuple[Signatures, dict[int, str]]:
    """Decode each file that is not in the cache, so that damage is found before any training.

    Args:
        paths: The image files.
        resized: Receives the decoded images at the model's size.

    Returns:
        One signature per path, and the error message of each unreadable file by its index.
    """
    signatures = np.zeros(len(paths), SIGNATURE)
    errors: dict[int, str] = {}
    package_directory = Path(__file__).parent
    scope = (
        digest_source_directory(package_directory),
        digest_source_directory(package_directory.parent),
        PIL.__version__,
    )
    table = FeatureCache(scope).get_table("signatures")
    lock = threading.Lock()

    def read_signature(index: int) -> None:
        try:
            with wrap_decode_errors(paths[index]):
                content = paths[index].read_bytes()
                digest = hashlib.sha256(content).hexdigest()
                with lock:
                    cached = table.get([digest])
                if cached is not None:
                    signatures[index] = cached.numpy().view(SIGNATURE).item()
                    return
                stored = decode_image(content)
                image = convert_to_display_rgb(stored)
            signatures[index] = _compute_signature(digest, stored, image)
            if resized:
                resized.add(digest, image)
            with lock:
                table.put(
                    [digest], torch.from_numpy(signatures[index : index + 1].view("u1"))[None]
                )
        except ManiptError as error:
            errors[index] = str(error).removesuffix("; replace it")

    # A decoded photo takes tens of megabytes, so few are in memory at a time.
    workers = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers) as pool, create_progress_bar(len(paths), "image") as bar:
        for indices in batched(range(len(paths)), 1024, strict=False):
            for _ in pool.map(read_signature, indices):
                bar.update()
    table.flush()
    return signatures, errors


def _compute_signature(digest: str, stored: Image.Image, image: Image.Image) -> tuple[object, ...]:
    pixels = hashlib.sha256(b"%d %d " % image.size)
    pixels.update(image.tobytes())
    # Fractions of a grey level are all that tells two tiles of open sea apart.
    brightness = image.convert("F").resize(
        (BRIGHTNESS_SIZE, BRIGHTNESS_SIZE), Image.Resampling.BILINEAR
    )
    colour = image.resize((COLOUR_SIZE, COLOUR_SIZE), Image.Resampling.BILINEAR, reducing_gap=8)
    code = get_orientation(stored)
    return (
        digest,
        pixels.hexdigest(),
        stored.format,
        image.size,
        code if code in range(1, 9) else 1,
        np.asarray(brightness),
        np.asarray(colour),
        zlib.crc32(repr((stored.format, getattr(stored, "quantization", None))).encode()),
    )
