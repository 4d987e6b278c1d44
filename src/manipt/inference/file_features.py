"""Serves image files to a classifier through the feature cache that `fit` uses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from manipt.data.decoding import Request, describe_preprocessing
from manipt.data.image_files import open_photo
from manipt.data.transforms import EvalTransform
from manipt.models import Clip, Images
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_file

from .batches import CachedImages, Epoch, EpochStore

# A call adds a file that all later calls open, so one with fewer images does not use the cache.
MIN_CACHED_FILES = 4
MAX_HASHED_BYTES = 2**27  # A video that is named by mistake is rejected without being read.

FilePath = str | PathLike[str]


class _FileDecoder:
    """A `Decoder` of the files of the current batch."""

    def __init__(self, transform: EvalTransform) -> None:
        self.paths: Sequence[FilePath] = []
        self.digests: Sequence[str] = []
        self.preprocessing = describe_preprocessing(open_photo, transform)
        self._transform = transform

    def decode(self, request: Request) -> Tensor:
        images = (open_photo(self.paths[index]) for index in request.indices)
        return torch.stack(list(map(self._transform, images)))[None]

    def prefetch(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        return map(self.decode, requests)


class FileFeatureStore:
    """The cached features of files, keyed by their content. One thread uses an instance.

    Args:
        clip: The frozen model.
        transform: Its preprocessing.
    """

    def __init__(self, clip: Clip, transform: EvalTransform) -> None:
        self._clip = clip
        self._decoder = _FileDecoder(transform)
        self._store = EpochStore(clip, self._decoder, Epoch([]), ["inner", "frozen"])

    @torch.no_grad()
    def compute_outputs(
        self,
        paths: Sequence[FilePath],
        decode_images: Callable[[list[FilePath]], list[Tensor | ManiptError]],
        function: Callable[[Images], Tensor],
    ) -> list[Tensor | ManiptError] | None:
        """Apply a function to one batch of files, and decode only those that are not cached.

        Args:
            paths: The image files.
            decode_images: Returns each file's pixels or decoding error.
            function: Maps a batch to one row per image.

        Returns:
            Each file's row or decoding error, or None if a file cannot be hashed.
        """
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            digests = list(pool.map(_digest_image_file, paths))
        if not all(digests):
            return None
        self._decoder.paths, self._decoder.digests = paths, digests
        cached = [index for index in range(len(paths)) if self._store.contains([index])]
        uncached = [index for index in range(len(paths)) if index not in cached]
        outputs = dict(zip(uncached, decode_images([paths[i] for i in uncached]), strict=True))
        decoded = {index: value for index, value in outputs.items() if isinstance(value, Tensor)}
        pixels = torch.stack(list(decoded.values()))[None] if decoded else None
        for indices, views in ((list(decoded), pixels), (cached, None)):
            if indices:
                images = CachedImages(self._clip.vision, self._store, Request(indices), views)
                images.inner  # noqa: B018, since this pass computes all features that `fit` needs
                outputs.update(zip(indices, function(images).cpu(), strict=True))
        return [outputs[index] for index in range(len(paths))]

    def close(self) -> None:
        """Write the new features to the cache."""
        self._store.close()


def _digest_image_file(location: FilePath) -> str:
    path = Path(location)
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_HASHED_BYTES:
            return digest_file(path)
    return ""
