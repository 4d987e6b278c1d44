"""Loads micro-batches of images for a method, with cached frozen features where available."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from manipt import data
from manipt.data.decoding import Decoder, Request
from manipt.models import Clip, Images
from manipt.models.encoders import ImageEncoder
from manipt.utils.cache import FeatureTable, digest_source_directory
from manipt.utils.files import digest_json

CACHED_BATCH_SIZE = 64  # Images whose features are cached cost little, so they use larger batches.


def split_into_chunks[T](values: Sequence[T], size: int) -> list[list[T]]:
    """Return `values` as consecutive lists of `size` elements, of which the last may be shorter."""
    return [list(values[i : i + size]) for i in range(0, len(values), size)]


def get_default_micro_batch_size(clip: Clip) -> int:
    """Return the number of images per pass through the image encoder of `clip`.

    With ViT-B/16, a CPU is no faster with more than 4.
    """
    token_budget = 800 if clip.device.type == "cpu" else 12800
    relative_cost = max(1, clip.vision.width * clip.vision.depth / (768 * 12))
    return max(1, int(token_budget / relative_cost / clip.backbone.image_token_count))


class Epoch(NamedTuple):
    """One pass over images.

    Attributes:
        micro_batches: The image indices of each micro-batch.
        seed: The seed of the augmentation, or None without augmentation.
    """

    micro_batches: list[list[int]]
    seed: int | None = None


Batches = Generator[tuple[Images, list[int]]]  # images, and their indices


class BatchLoader:
    """Yields `Images` whose frozen features are read from and written to the feature cache.

    `pixels` and `inner` only control prefetching. Pixels that are needed anyway are decoded on
    demand.

    Args:
        clip: The frozen model.
        decoder: The source of the pixels.
        pixels: Whether the method needs more than frozen features.
        inner: Whether it reads the inner features, as the kernel head does.
    """

    def __init__(self, clip: Clip, decoder: Decoder, pixels: bool, inner: bool = False) -> None:
        self._clip = clip
        self._decoder = decoder
        self._needs_pixels = pixels
        self._feature_names = ["inner", "frozen"] if inner else ["frozen"]

    def __len__(self) -> int:
        return len(self._decoder.digests)

    def plan_evaluation(self, indices: Sequence[int], batch_size: int) -> Epoch:
        """Batch uncached and cached images separately, so that no feature is computed twice.

        Args:
            indices: The images to evaluate.
            batch_size: The number of images per pass through the encoder.

        Returns:
            An epoch without augmentation, with the uncached images first.
        """
        store = EpochStore(self._clip, self._decoder, Epoch([]), self._feature_names)
        cached = {index for index in indices if store.contains([index])}
        uncached = [index for index in indices if index not in cached]
        cached_batch_size = batch_size if self._needs_pixels else max(batch_size, CACHED_BATCH_SIZE)
        return Epoch(
            split_into_chunks(uncached, batch_size)
            + split_into_chunks(sorted(cached), cached_batch_size)
        )

    def open(self, epochs: Iterable[Epoch]) -> closing[Batches]:
        """Open one stream over `epochs`, so that prefetching continues across their boundaries.

        Returns:
            A context manager for an iterator of batches and their image indices.
        """
        return closing(self._iter_batches(epochs))

    def _iter_batches(self, epochs: Iterable[Epoch]) -> Batches:
        plan, prefetch_plan = tee(self._plan_requests(epochs))
        decoded = self._decoder.prefetch(
            request for _, request, needs_pixels in prefetch_plan if needs_pixels
        )
        current = None
        try:
            for store, request, needs_pixels in plan:
                if current and current is not store:
                    current.close()
                current = store
                pixels = next(decoded) if needs_pixels else None
                yield CachedImages(self._clip.vision, store, request, pixels), request.indices
        finally:
            if current:
                current.close()

    def _plan_requests(self, epochs: Iterable[Epoch]) -> Iterator[tuple[EpochStore, Request, bool]]:
        for epoch in epochs:
            store = EpochStore(self._clip, self._decoder, epoch, self._feature_names)
            for indices in epoch.micro_batches:
                needs_pixels = self._needs_pixels or not store.contains(indices)
                yield store, Request(indices, epoch.seed or 0), needs_pixels


class EpochStore:
    """One epoch's pixels and cached features.

    An unaugmented image is keyed by its content. Crops are a function of the seed, so they are
    cached too. Their key includes the micro-batch, whose size can affect a feature's rounding, so
    they are shared by all methods and batch sizes that yield the same micro-batches.

    Args:
        clip: The frozen model.
        decoder: The source of the pixels and their digests.
        epoch: Supplies the seed of the augmentation.
        feature_names: The features that the method reads.
    """

    def __init__(
        self, clip: Clip, decoder: Decoder, epoch: Epoch, feature_names: Sequence[str]
    ) -> None:
        self.feature_names = feature_names
        self._clip = clip
        self._decoder = decoder
        self._is_augmented = epoch.seed is not None
        code = digest_source_directory(Path(data.__file__).parent)
        self._key: list[object] = [code, decoder.preprocessing]
        if self._is_augmented:
            self._key += [epoch.seed, list(decoder.digests)]
        self._tables: dict[tuple[str, torch.dtype], FeatureTable] = {}

    def get_row_keys(self, indices: list[int]) -> list[str]:
        """Return the cache's row name for each image in the micro-batch `indices`."""
        if not self._is_augmented:
            return [self._decoder.digests[index] for index in indices]
        batch_digest = digest_json(indices)[:16]
        return [f"{index}:{batch_digest}" for index in indices]

    def get_table(self, feature_name: str, dtype: torch.dtype) -> FeatureTable:
        """Return the table of the feature `feature_name`, as computed in `dtype`."""
        if (feature_name, dtype) not in self._tables:
            self._tables[feature_name, dtype] = self._clip.cache.get_table(
                [feature_name, str(dtype), self._key]
            )
        return self._tables[feature_name, dtype]

    def contains(self, indices: list[int]) -> bool:
        """Return whether every feature of the images at `indices` is cached."""
        tables = [
            self.get_table(feature_name, self._clip.vision.dtype)
            for feature_name in self.feature_names
        ]
        return all(name in table for name in self.get_row_keys(indices) for table in tables)

    def load_views(self, request: Request, pixels: Tensor | None) -> Sequence[Tensor]:
        """Return the normalized views of `request`, which is decoded if `pixels` is None."""
        pixels = self._decoder.decode(request) if pixels is None else pixels
        return self._clip.normalize(pixels).unbind()

    def get(self, feature_name: str, dtype: torch.dtype, indices: list[int]) -> Tensor | None:
        """Return the rows `indices` of `get_table`, or None if one is missing."""
        features = self.get_table(feature_name, dtype).get(self.get_row_keys(indices))
        return None if features is None else self._clip.to_device(features)

    def close(self) -> None:
        """Write the new features to the cache."""
        while self._tables:
            self._tables.popitem()[1].flush()


class CachedImages(Images):
    """A batch that reads its features from the cache, and writes those that it computes.

    Args:
        tower: The image encoder.
        store: The cached features.
        request: The images of the batch.
        pixels: Their decoded pixels, or None to decode them on demand.
    """

    def __init__(
        self, tower: ImageEncoder, store: EpochStore, request: Request, pixels: Tensor | None
    ) -> None:
        super().__init__(tower)
        self._store = store
        self._request = request
        self._pixels = pixels

    @cached_property
    def views(self) -> Sequence[Tensor]:
        """The normalized pixels of each view."""
        return self._store.load_views(self._request, self._pixels)

    def to_fp32(self, indices: list[int]) -> Images:
        """Return the images at `indices` as a batch whose products are computed in fp32."""
        request = self._request._replace(indices=[self._request.indices[i] for i in indices])
        pixels = None if self._pixels is None else self._pixels[:, indices]
        return CachedImages(self._tower.to_fp32(), self._store, request, pixels)

    def _can_encode_jointly(self) -> bool:
        return False

    def to_tensors(self) -> dict[str, Tensor]:
        """Omit the pixels if every feature that the method reads is cached."""
        is_cached = [self._has_feature(feature_name) for feature_name in self._store.feature_names]
        return self._features if all(is_cached) and self._pixels is None else super().to_tensors()

    def cache_features(self, features: Mapping[str, Tensor]) -> None:
        """Store frozen `features` by name, and write the new ones to the cache."""
        row_keys = self._store.get_row_keys(self._request.indices)
        for feature_name in features.keys() - self._features.keys():
            self._store.get_table(feature_name, self._tower.dtype).put(
                row_keys, features[feature_name]
            )
        super().cache_features(features)

    def _has_feature(self, feature_name: str) -> bool:
        if feature_name not in self._features:
            cached = self._store.get(feature_name, self._tower.dtype, self._request.indices)
            super().cache_features({} if cached is None else {feature_name: cached})
        return feature_name in self._features
