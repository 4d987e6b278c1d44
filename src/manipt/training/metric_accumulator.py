"""Accumulates an epoch's loss terms and accuracy without synchronising with the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from manipt.utils import distributed


class MetricAccumulator:
    """Running means of scalar metrics, weighted by image count."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._image_count = 0

    def add(self, batch_means: Mapping[str, Tensor], image_count: int) -> None:
        """Add the metrics of one micro-batch.

        Args:
            batch_means: The mean of each metric, by name.
            image_count: The size of the micro-batch.
        """
        self._image_count += image_count
        for name, mean in batch_means.items():
            if name not in self._sums:
                self._sums[name] = mean.new_zeros((), dtype=torch.float32)
            self._sums[name].add_(mean.reshape(()), alpha=image_count)

    def compute_local_means(self) -> dict[str, Tensor]:
        """Return the means over this process's images, on the device."""
        return {name: total / self._image_count for name, total in self._sums.items()}

    def pop_global_means(self) -> dict[str, float]:
        """Return the means over all processes, and reset them. Synchronises with the device."""
        # Only rank 0 is guaranteed to have had images.
        names = distributed.broadcast(list(self._sums))
        local_sums = [float(self._sums.get(name, 0)) for name in names]
        totals = distributed.all_reduce(
            torch.tensor([*local_sums, self._image_count], dtype=torch.float64)
        )
        self._sums, self._image_count = {}, 0
        return dict(zip(names, (totals[:-1] / totals[-1]).tolist(), strict=True))
