"""Inference: the one path from a method and a batch of images to logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manipt.method import Method
from manipt.models import Images
from manipt.models.kernels import is_cpu_bf16
from manipt.utils import distributed
from manipt.utils.console import create_progress_bar
from manipt.utils.graphs import CudaGraphRunner, TensorDicts

from .batches import BatchLoader, CachedImages, Epoch, split_into_chunks
from .metrics import Predictions

# bf16 moves the gap between two logits by about 0.02, so it may swap two that are closer than this.
NEAR_TIE = 0.05
MAX_GRAPH_BATCH_SIZE = 16  # A larger batch hides the latency of kernel launches.


class Scorer:
    """Computes logits with class features that are encoded once.

    Args:
        method: The method, which is put in evaluation mode.
        groups: Ranges of classes within which the caller also takes the argmax.
        serves: Whether to expect many small batches, and use CUDA graphs for them.
    """

    @torch.no_grad()
    def __init__(self, method: Method, groups: Sequence[slice] = (), serves: bool = False) -> None:
        self.method = method.eval()
        self.class_features = method.class_features()
        is_low_precision = is_cpu_bf16(method.clip.vision.dtype, method.clip.device)
        names = method.classes.names
        self._tie_groups = [
            group for group in (slice(None), *groups) if is_low_precision and len(names[group]) > 1
        ]
        self._graph_runner = (
            CudaGraphRunner(method.clip.device) if serves and method.uses_cuda_graphs else None
        )

    @torch.no_grad()
    def compute_native_logits(self, images: Images) -> Tensor:
        """Return the logits [images, classes] of `images`, in the encoders' precision."""
        if (
            self._graph_runner is None
            or isinstance(images, CachedImages)  # A graph would need the pixels.
            or len(images.views[0]) > MAX_GRAPH_BATCH_SIZE
        ):
            return self.method(images, self.class_features)

        def compute_logits(inputs: TensorDicts) -> TensorDicts:
            static_images = Images.from_tensors(self.method.clip.vision, inputs[0])
            return [{"logits": self.method(static_images, self.class_features)}]

        # The graph outlives the caller's inference mode, so it cannot hold that mode's tensors.
        with torch.inference_mode(False), torch.no_grad():
            return self._graph_runner(compute_logits, [images.to_tensors()])[0]["logits"]

    @torch.no_grad()
    def __call__(self, images: Images) -> Tensor:
        """Return the logits of `images`. In bf16 on a CPU, near ties are recomputed in fp32."""
        logits = self.compute_native_logits(images)
        if self._tie_groups:
            top_logits = torch.stack(
                [logits[:, group].topk(2).values for group in self._tie_groups]
            )
            margins = top_logits[..., 0] - top_logits[..., 1]
            rows = (margins < NEAR_TIE).any(0).nonzero()[:, 0].tolist()
            if rows:
                logits[rows] = self.method(images.to_fp32(rows), self.class_features)
        return logits


@torch.no_grad()
def map_images(
    function: Callable[[Images], Sequence[Tensor]],
    loader: BatchLoader,
    indices: Sequence[int],
    batch_size: int,
    seed: int | None = None,
) -> list[Tensor]:
    """Apply a function to images in batches.

    Args:
        function: Maps a batch to tensors with one row per image.
        loader: The source of the images.
        indices: The images to process.
        batch_size: The number of images per pass through the encoder.
        seed: The seed of the loader's augmentation, if it has any.

    Returns:
        Each output of `function` for all images, in the order of `indices`, on the CPU.
    """
    results, order = [], []
    if seed is None:
        epoch = loader.plan_evaluation(indices, batch_size)
    else:
        epoch = Epoch(split_into_chunks(indices, batch_size), seed)
    with (
        loader.open([epoch]) as batches,
        create_progress_bar(len(indices), "image") as bar,
    ):
        for images, rows in batches:
            results.append(function(images))
            order += rows
            bar.update(len(rows))
    positions = {index: position for position, index in enumerate(order)}
    rows = [positions[index] for index in indices]
    return [torch.cat(column).cpu()[rows] for column in zip(*results, strict=True)]


def predict(method: Method, loader: BatchLoader, batch_size: int) -> Predictions:
    """Predict the classes of all images of a loader, sharded across processes.

    Args:
        method: The trained method.
        loader: The source of the images.
        batch_size: The number of images per pass through the encoder.

    Returns:
        The top class and its probability for each image, the same in every process.
    """
    scorer = Scorer(method)
    image_count = len(loader)
    labels, probabilities = torch.zeros(image_count, dtype=torch.long), torch.zeros(image_count)
    if rows := distributed.get_shard(list(range(image_count))):
        predictions = map_images(
            lambda images: Predictions.from_logits(scorer(images)), loader, rows, batch_size
        )
        labels[rows], probabilities[rows] = predictions
    return Predictions(distributed.all_reduce(labels), distributed.all_reduce(probabilities))
