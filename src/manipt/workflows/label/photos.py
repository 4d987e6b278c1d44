"""The photos of a labelling session: their order, their features and their thumbnails."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from manipt.data import Item
from manipt.data.custom.signatures import ResizedImageCache, read_signatures
from manipt.data.decoding import PillowDecoder
from manipt.data.image_files import DECODING_ERRORS, find_images, open_photo
from manipt.data.image_set import ImageSet
from manipt.data.transforms import create_eval_transform
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.method.head import extract_head_features, get_block_sizes
from manipt.models import Clip
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list

from .model import FeatureSet
from .store import is_storable

logger = get_logger(__name__)

MAX_PHOTO_COUNT = 200_000  # The features of SigLIP 2 B/16 take 20 kB of memory per photo.
# Each chunk is one file of the feature cache. The first ones are small, to fill a page early.
MIN_CHUNK_SIZE = 16
MAX_CHUNK_SIZE = 128


def list_photos(source: Path) -> list[str]:
    """Return the paths of the images under `source`, relative to it, in a fixed random order.

    The order is that of the paths' hashes, so each prefix is a uniform sample of the photos.

    Raises:
        ManiptError: If `source` is not a directory, or has no images or too many.
    """
    if not source.is_dir():
        raise ManiptError(f"{source} is not a directory; give a directory of photos")
    paths: list[str] = []
    omitted: list[str] = []
    for file in find_images(source):
        path = file.relative_to(source).as_posix()
        (paths if is_storable(path) else omitted).append(path)
        if len(paths) > MAX_PHOTO_COUNT:
            raise ManiptError(f"{source} has over {MAX_PHOTO_COUNT:,} images; give a subdirectory")
    if omitted:
        logger.info(
            f"A table cannot hold these file names; rename them to label them: "
            f"{abbreviate_list(map(ascii, omitted))}"
        )
    if not paths:
        raise ManiptError(f"there are no images in {source}")
    return sorted(paths, key=lambda path: hashlib.sha256(path.encode()).digest())


class PhotoCollection:
    """Photos whose features arrive over time. A photo's row is its index in `paths`.

    Args:
        source: The directory of the photos.
        paths: The result of `list_photos`.
        clip: The frozen model.

    Attributes:
        ids: An opaque identifier per row, which differs between sources.
        feature_set: The features, of which only the encoded rows are valid.
        is_encoded: A Boolean per row.
        errors: The error message of each unreadable row.
    """

    def __init__(self, source: Path, paths: Sequence[str], clip: Clip) -> None:
        self.source = source.resolve()
        self.paths = paths
        self.clip = clip
        self.ids = [
            hashlib.sha256(os.fsencode(f"{self.source}/{path}")).hexdigest()[:16] for path in paths
        ]
        block_sizes = get_block_sizes(clip)
        features = torch.empty(len(paths), sum(block_sizes.values()), dtype=torch.half)
        self.feature_set = FeatureSet(
            features, block_sizes, float(clip.scale), torch.arange(len(paths))
        )
        self.is_encoded = np.zeros(len(paths), dtype=bool)
        self.errors: dict[int, str] = {}
        self._rows_by_pixels: dict[bytes, int] = {}

    def encode(self, rows: list[int]) -> Iterator[None]:
        """Compute the features of `rows` through the cache of `fit`, and yield after each batch."""
        start = 0
        while start < len(rows):
            size = min(MAX_CHUNK_SIZE, max(MIN_CHUNK_SIZE, start))
            yield from self._encode_chunk(rows[start : start + size])
            start += size
            yield

    @torch.no_grad()
    def _encode_chunk(self, rows: list[int]) -> Iterator[None]:
        resized = ResizedImageCache(create_eval_transform(self.clip.backbone))
        signatures, errors = read_signatures([self.source / self.paths[r] for r in rows], resized)
        self.errors = self.errors | {rows[index]: message for index, message in errors.items()}
        readable_rows, digests = [], {}
        for row, signature in zip(rows, signatures, strict=True):
            if row not in self.errors:
                readable_rows.append(row)
                digests[self.paths[row]] = signature["file"].decode()
                original = self._rows_by_pixels.setdefault(signature["pixels"], row)
                self.feature_set.groups[row] = original
        if not readable_rows:
            return
        images = ImageSet(self.source, [Item(path, 0) for path in digests], "", True, digests)
        decoder = PillowDecoder(images, resized.transform, ready=resized.pixels)
        loader = BatchLoader(self.clip, decoder, pixels=False, inner=True)
        epoch = loader.plan_evaluation(range(len(images)), get_default_micro_batch_size(self.clip))
        with loader.open([epoch]) as batches:
            for batch, indices in batches:
                batch_rows = [readable_rows[index] for index in indices]
                self.feature_set.features[batch_rows] = extract_head_features(batch).half().cpu()
                self.is_encoded[batch_rows] = True
                yield


@lru_cache(maxsize=256)
def render_thumbnail(path: Path, size: int) -> bytes:
    """Return the photo at `path` as a JPEG without metadata, of at most `size` pixels per edge.

    Raises:
        InvalidImageError: If the photo cannot be read.
    """
    image = None
    # A JPEG decodes several times faster at a reduced scale.
    with suppress(ManiptError, *DECODING_ERRORS), Image.open(path, formats=["JPEG"]) as jpeg:
        jpeg.draft(None, (size, size))
        image = open_photo(jpeg).copy()
    image = image or open_photo(path)
    image.thumbnail((size, size))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, comment=b"")
    return buffer.getvalue()
