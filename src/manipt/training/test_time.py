"""Tests the methods that learn from test images, and checks that no other method does."""

from typing import Any

import torch
from torch import Tensor

from manipt.data.augmix import AugMix
from manipt.data.decoding import PillowDecoder, Request
from manipt.data.transforms import Transform, create_eval_transform
from manipt.inference.scoring import Scorer
from manipt.method import Adaptive, Transductive
from manipt.models import Images
from manipt.runs.run import Run
from manipt.utils import distributed
from manipt.utils.console import create_progress_bar
from manipt.utils.errors import ManiptError
from manipt.utils.graphs import CudaGraphRunner, TensorDicts
from manipt.utils.seeds import derive_seed, use_deterministic_algorithms, use_seed

from .engine import Engine, get_worker_count

CHECKED_IMAGE_COUNT = 4
# Relative to the largest logit. Batches of one shape use the same kernels, so these are generous.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 1e-2


def _shuffle_indices(run: Run, split: str) -> Tensor:
    """Return a seeded permutation of `split`, whose own order usually reveals the labels."""
    generator = torch.Generator().manual_seed(run.cfg.SEED)
    return torch.randperm(len(run.data.get_images(split)), generator=generator)


@torch.no_grad()
def compute_transductive_logits(
    method: Transductive, run: Run, engine: Engine, split: str
) -> Tensor:
    """Score all images of a split jointly.

    Args:
        method: The method of `run`.
        run: The prepared run.
        engine: Runs the loops over its images.
        split: The name of the split.

    Returns:
        The logits [images, classes], on the CPU.
    """
    scorer = Scorer(method)

    def encode_batch(images: Images) -> list[Tensor]:
        images.reuse_passes()
        logits = scorer(images)  # First, so that a head's frozen pass is reused.
        return [method.image_features(images), logits]

    order = _shuffle_indices(run, split)
    outputs = engine.map(encode_batch, split, range(len(order)))
    features, logits = (method.clip.to_device(output[order]) for output in outputs)
    with use_seed(run.cfg.SEED), use_deterministic_algorithms(method.clip.device.type != "mps"):
        return method.transduce(features, logits, scorer.class_features).cpu()[order.argsort()]


def create_view_transform(size: int, augmix: bool) -> Transform:
    """Return the augmentation of `Views`, for images of `size` pixels, with or without `augmix`."""
    from torchvision import transforms as T  # Inference is spared this import's second.

    to_bytes: Any = AugMix() if augmix else T.PILToTensor()
    return T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), to_bytes])


def compute_adapted_logits(method: Adaptive, run: Run, split: str, is_collective: bool) -> Tensor:
    """Adapt to each image of a split by itself. Both engines use these views.

    Args:
        method: The method of `run`.
        run: The prepared run.
        split: The name of the split.
        is_collective: Whether all processes make this call, and so can share the images.

    Returns:
        The logits [images, classes], on the CPU.
    """
    cfg, clip, images = run.cfg, method.clip, run.data.get_images(split)
    view_count, augmix = method.select_views()
    decoder = PillowDecoder(
        images,
        create_view_transform(clip.backbone.image_size, augmix),
        view_count - 1,
        get_worker_count(cfg, clip.device),
        clip.device.type == "cuda",
        last=create_eval_transform(clip.backbone, cfg.INPUT.INTERPOLATION),
    )
    class_features = Scorer(method).class_features
    initial_state = {name: tensor.clone() for name, tensor in method.state_dict().items()}
    graph_runner = CudaGraphRunner(clip.device) if method.uses_cuda_graphs else None

    def adapt(inputs: TensorDicts) -> TensorDicts:
        pixels = clip.normalize(inputs[0]["pixels"].roll(1, 0))  # The centre crop comes first.
        with torch.enable_grad():
            return [{"logits": method.adapt(Images(clip.vision, pixels), class_features).detach()}]

    indices = _shuffle_indices(run, split).tolist()
    indices = distributed.get_shard(indices) if is_collective else indices
    logits = torch.zeros(len(images), len(method.classes), device=clip.device)
    decoded = decoder.prefetch(Request([index], cfg.SEED) for index in indices)
    with (
        use_deterministic_algorithms(clip.device.type != "mps"),
        create_progress_bar(len(indices), "image") as bar,
    ):
        for index, views in zip(indices, decoded, strict=True):
            inputs = [{"pixels": clip.to_device(views[:, 0])}]
            with use_seed(derive_seed(cfg.SEED, index, 0)):
                (outputs,) = graph_runner(adapt, inputs) if graph_runner else adapt(inputs)
            logits[index] = outputs["logits"]
            method.load_state_dict(initial_state)
            method.zero_grad()
            bar.update()
    return distributed.all_reduce(logits.cpu()) if is_collective else logits.cpu()


@torch.no_grad()
def validate_batch_independence(run: Run, engine: Engine, split: str) -> None:
    """Check that the logits of an image do not depend on the other images of its batch.

    The image has the same position in two batches of one shape, so its rounding is the same too.

    Args:
        run: The prepared run.
        engine: Runs the loops over its images.
        split: The split that the images are taken from.

    Raises:
        ManiptError: If the logits differ.
    """
    method, clip = run.method, run.method.clip
    total = len(run.data.get_images(split))
    count = min(total, CHECKED_IMAGE_COUNT)
    indices = [index * total // count for index in range(count)]
    (pixels,) = engine.map(lambda images: [images.views[0]], split, indices)
    class_features = Scorer(method).class_features

    def score_first_image(batch: Tensor) -> Tensor:
        # Both passes must sample the same noise, also from a GPU's generator.
        with (
            use_seed(0),
            torch.random.fork_rng([clip.device] if clip.device.type == "cuda" else []),
        ):
            return method(Images(clip.vision, clip.to_device(batch)), class_features)[0]

    expected, actual = score_first_image(pixels), score_first_image(pixels[[0] * count])
    tolerance = FP32_TOLERANCE if clip.vision.dtype == torch.float32 else HALF_TOLERANCE
    tolerance *= max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
    if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
        raise ManiptError(
            f"the logits of {type(method).__name__} for one image change by "
            f"{(actual - expected).abs().max():.3g} with the other images of its batch, so its "
            "accuracy would depend on the batch size and the cache; subclass `Transductive`, and "
            "move that computation to `transduce`"
        )
