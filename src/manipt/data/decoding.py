"""Image files to batches of bytes, through Pillow and a transform."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import batched
from typing import Any, NamedTuple, Protocol

import PIL
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from manipt.utils.errors import ManiptError
from manipt.utils.seeds import ThreadLocalGenerator, derive_seed

from .image_set import ImageSet
from .transforms import EvalTransform, Transform

# Under Python's own default, each worker would import torch and run the user's script again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
BYTES_PER_PIXEL = 4  # Pillow pads RGB.
PRELOAD_BATCH = 32  # bounds the memory of images that are decoded and not yet counted


class Request(NamedTuple):
    """A batch to decode. An image's augmentation depends only on `seed` and its index."""

    indices: list[int]
    seed: int = 0


class Decoder(Protocol):
    """Returns values from 0 to 255, in the shape [views, images, 3, size, size]."""

    digests: Sequence[str]  # of each image's content
    preprocessing: list[Any]  # all else that decides the pixels, for the cache's key

    def decode(self, request: Request) -> Tensor:
        """Return the pixels of `request`, as bytes [views, images, 3, size, size]."""

    def prefetch(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        """The same as `decode` for each request, working ahead where it can."""


def describe_preprocessing(
    open_image: Callable[..., Image],
    transform: Transform,
    views: int = 1,
    last: Transform | None = None,
) -> list[Any]:
    """Return the value of `Decoder.preprocessing` for image files.

    Args:
        open_image: Decodes a file.
        transform: Converts a decoded image to a tensor.
        views: How many times `transform` is applied to each image.
        last: The transform of one additional view.
    """
    versions = PIL.__version__, version("torchvision")
    return [open_image.__name__, repr(transform), views, repr(last), versions]


class PillowDecoder:
    """Decodes in `workers` processes that last as long as it does, or else in threads."""

    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        views: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
        ready: Mapping[str, Tensor] | None = None,
        last: Transform | None = None,
        max_decoded_bytes: float = 0,
    ) -> None:
        """Create the data loader.

        Args:
            images: The images to decode.
            transform: Converts a decoded image to a tensor.
            views: How many times `transform` is applied to each image.
            workers: The number of worker processes.
            pin_memory: Whether batches are returned in pinned memory.
            ready: Images that are already transformed, by digest.
            last: The transform of one additional view, after the augmented views.
            max_decoded_bytes: The size of the cache of decoded images, which all epochs share.
        """
        self.digests: Sequence[str] = images.digests
        self.preprocessing = describe_preprocessing(images.open, transform, views, last)
        self._batches = _Batches(images, transform, views, ready or {}, last)
        self._requests = _Requests()
        workers = min(workers, os.cpu_count() or 1)
        # Forked workers share the decoded images. Spawned ones would each receive a copy.
        self._max_decoded_bytes = max_decoded_bytes if START_METHOD == "fork" or not workers else 0
        self._loader: DataLoader[Any] = DataLoader(
            self._batches,
            batch_size=None,
            sampler=self._requests,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context=START_METHOD if workers else None,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # This leaves the global one alone.
        )

    def decode(self, request: Request) -> Tensor:
        """Return the pixels of `request`, as bytes [views, images, 3, size, size]."""
        return self._batches.decode(request)

    def prefetch(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        """Yield the result of `decode` for each of `requests`, in order."""
        self._batches.preload(self._max_decoded_bytes)
        self._requests.pending = requests
        for views in self._loader:
            if isinstance(views, ManiptError):
                raise views
            yield views


class MemoryDecoder:
    """Serves transformed images from memory. Their digests are hashes of their pixels."""

    def __init__(self, pixels: Sequence[Tensor]) -> None:
        self._pixels = pixels
        self.digests: Sequence[str] = [
            hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in pixels
        ]
        self.preprocessing: list[Any] = ["memory"]

    def decode(self, request: Request) -> Tensor:
        """Return the pixels of `request`, as bytes [views, images, 3, size, size]."""
        return torch.stack([self._pixels[index] for index in request.indices])[None]

    def prefetch(self, requests: Iterable[Request]) -> Iterator[Tensor]:
        """Yield the result of `decode` for each of `requests`, in order."""
        return map(self.decode, requests)


class _Requests:
    """A sampler with replaceable requests, since a DataLoader's sampler cannot be replaced."""

    pending: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.pending)


class _Batches(Dataset[Tensor | ManiptError]):
    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        views: int,
        ready: Mapping[str, Tensor],
        last: Transform | None,
    ) -> None:
        self._ready = [ready.get(digest) for digest in images.digests]
        self._directory, self._items, self._open = images.directory, images.items, images.open
        self._transform, self._views = transform, [transform] * views + ([last] if last else [])
        self._decoded: dict[str, Image] = {}  # by path, since a file can be listed several times

    def preload(self, max_bytes: float) -> None:
        """Decode the images in order, and keep them until they fill `max_bytes`."""
        if self._decoded or not max_bytes:
            return
        paths = dict.fromkeys(item.path for item in self._items)
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            for batch in batched(paths, PRELOAD_BATCH):  # noqa: B911
                images = pool.map(self._open, [self._directory / path for path in batch])
                for path, image in zip(batch, images, strict=True):
                    max_bytes -= BYTES_PER_PIXEL * image.width * image.height
                    if max_bytes < 0:
                        return
                    self._decoded[path] = image

    def __getitem__(self, request: Request) -> Tensor | ManiptError:
        try:
            return self.decode(request)
        except ManiptError as error:
            return error  # Raising it in a worker would wrap the message in a traceback.

    def decode(self, request: Request) -> Tensor:
        """Random transforms share torch's generator, so only the reading runs in threads."""
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            if isinstance(self._transform, EvalTransform):
                return torch.stack(list(pool.map(self._read_resized, request.indices)))[None]
            images = zip(request.indices, pool.map(self._read, request.indices), strict=True)
            return torch.stack(
                [self._augment(image, derive_seed(request.seed, i)) for i, image in images], 1
            )

    def _read(self, index: int) -> Image:
        path = self._items[index].path
        return self._decoded.get(path) or self._open(self._directory / path)

    def _read_resized(self, index: int) -> Tensor:
        ready = self._ready[index]
        return self._transform(self._read(index)) if ready is None else ready

    def _augment(self, image: Image, seed: int) -> Tensor:
        with ThreadLocalGenerator(seed):
            return torch.stack([view(image) for view in self._views])
