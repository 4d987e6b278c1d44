"""The `Engine` protocol, and the built-in engine with manipt's data pipeline."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, islice, tee
from pathlib import Path
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from manipt.config import CfgNode
from manipt.data.decoding import Decoder, PillowDecoder
from manipt.data.sampling import sample_batches
from manipt.data.transforms import (
    Transform,
    create_eval_transform,
    create_train_transform,
    create_unaugmented_transform,
    validate_augmentation,
)
from manipt.inference.batches import (
    BatchLoader,
    Epoch,
    get_default_micro_batch_size,
    split_into_chunks,
)
from manipt.inference.metrics import Predictions
from manipt.inference.scoring import map_images, predict
from manipt.models import Images
from manipt.runs.data import UNLABELLED_TRAIN
from manipt.runs.run import Run
from manipt.utils import distributed
from manipt.utils.console import create_progress_bar, get_logger
from manipt.utils.seeds import RandomStream, derive_seed

from .gradient import MicroBatches
from .learner import Learner
from .optim import compute_epoch_batch_sizes

logger = get_logger(__name__)

ImageFunction = Callable[[Images], Sequence[Tensor]]


def get_worker_count(cfg: CfgNode, device: torch.device) -> int:
    """Return DATALOADER.NUM_WORKERS, or 0 on a CPU, where workers would compete with the model."""
    return cfg.DATALOADER.NUM_WORKERS if device.type in ("cuda", "mps") else 0


class Engine(Protocol):
    """Runs the loops over a run's images. A `split` is "train", "val", "test" or "refit"."""

    name: str
    fingerprints: dict[str, str]  # of the engine's settings that affect the result

    def writes_to(self, log_file: Path) -> bool:
        """Return whether standard output is already redirected to `log_file`."""

    def iterate_epochs(self, learner: Learner) -> Iterator[None]:
        """Take the steps of each remaining epoch of `learner`, and yield after each epoch."""

    def predict(self, split: str) -> Predictions:
        """Return the top label and its probability for each image of `split`."""

    def map(self, function: ImageFunction, split: str, indices: Sequence[int]) -> list[Tensor]:
        """Apply a function to batches of unaugmented images.

        Args:
            function: Returns tensors with one row per image.
            split: The name of the split.
            indices: The images to use.

        Returns:
            Each output of `function`, concatenated over the batches, on the CPU.
        """


class BuiltinEngine:
    """The default `Engine`.

    Args:
        run: The run whose images it loads.
    """

    name = "builtin"

    def __init__(self, run: Run) -> None:
        validate_augmentation(run.cfg)
        self.fingerprints: dict[str, str] = {}
        self._run, self._cfg, self._clip = run, run.cfg, run.method.clip
        self._micro_batch_size = run.cfg.DATALOADER.MICRO_BATCH or get_default_micro_batch_size(
            self._clip
        )
        self._test_batch_size = min(run.cfg.DATALOADER.TEST.BATCH_SIZE, self._micro_batch_size)
        self._decoders: dict[str, Decoder] = {}  # Cached to reuse their worker processes.

    def writes_to(self, log_file: Path) -> bool:
        """Return whether standard output already goes to `log_file`."""
        return False

    def iterate_epochs(self, learner: Learner) -> Iterator[None]:
        """Train each epoch with a seed that depends only on SEED and the epoch's index."""
        cfg, run = self._cfg, self._run
        epochs = range(learner.epoch, learner.optim.MAX_EPOCH)
        seeds = [derive_seed(cfg.SEED, epoch) for epoch in epochs]
        batch_sizes = compute_epoch_batch_sizes(cfg, len(run.data.get_images(run.epoch_split)))
        step_count = len(batch_sizes)
        step_logger = _StepLogger(learner)
        with ExitStack() as stack:
            streams = [self._iterate_batches(run.epoch_split, batch_sizes, seeds)]
            if run.method.uses_labels and run.method.uses_unlabelled:
                image_count = len(run.data.unlabelled_train)
                sizes = [min(cfg.DATALOADER.TRAIN_U.BATCH_SIZE, image_count)] * step_count
                unlabelled_seeds = [derive_seed(seed) for seed in seeds]
                streams.append(self._iterate_batches(UNLABELLED_TRAIN, sizes, unlabelled_seeds))
            for stream in streams:
                stack.callback(stream.close)
            bar = stack.enter_context(
                create_progress_bar(learner.total_step_count, "step", learner.completed_step_count)
            )
            for seed in seeds:
                losses = []
                random_stream = RandomStream(seed)
                for step in range(1, step_count + 1):
                    batch = next(streams[0])
                    unlabelled = next(streams[1]) if len(streams) > 1 else ((), 0)
                    with random_stream.activate():
                        losses.append(learner.step(*batch, *unlabelled))
                    bar.update()
                    if step % cfg.TRAIN.PRINT_FREQ == 0 or step == step_count:
                        step_logger.write(losses, step)
                        losses = []
                yield

    def _iterate_batches(
        self, split: str, batch_sizes: list[int], seeds: Sequence[int]
    ) -> Generator[tuple[MicroBatches, int]]:
        """Yield this process's part of each augmented batch and its whole size, for each seed."""
        labels = self._run.data.get_images(split).labels

        def plan_epoch(seed: int) -> tuple[list[list[list[int]]], int]:
            batches = sample_batches(len(labels), batch_sizes, seed)
            return [
                split_into_chunks(distributed.get_shard(batch), self._micro_batch_size)
                for batch in batches
            ], seed

        plans, prefetch_plans = tee(map(plan_epoch, seeds))
        epochs = (Epoch(list(chain(*batches)), seed) for batches, seed in prefetch_plans)
        with self.create_augmented_loader(split).open(epochs) as stream:
            labelled = (
                (images, self._clip.to_device(labels[indices])) for images, indices in stream
            )
            for batches, _ in plans:
                for batch, batch_size in zip(batches, batch_sizes, strict=True):
                    yield islice(labelled, len(batch)), batch_size

    def predict(self, split: str) -> Predictions:
        """Return the predictions for all images of `split`."""
        return predict(self._run.method, self.create_loader(split), self._test_batch_size)

    def map(self, function: ImageFunction, split: str, indices: Sequence[int]) -> list[Tensor]:
        """Apply `function` to the images of `split` at `indices`, as `Engine.map` describes."""
        return map_images(function, self.create_loader(split), indices, self._test_batch_size)

    def create_loader(self, split: str) -> BatchLoader:
        """Return a loader of the unaugmented images of `split`."""
        if split not in self._decoders:
            transform = create_eval_transform(self._clip.backbone, self._cfg.INPUT.INTERPOLATION)
            self._decoders[split] = self._create_decoder(split, transform)
        has_head = self._run.method.head or (
            split in ("train", "refit", "unlabelled") and self._cfg.MODEL.KERNEL_HEAD
        )
        reads_inner = bool(has_head) or self._cfg.TEST.TRANSDUCTIVE
        return BatchLoader(self._clip, self._decoders[split], self._needs_pixels, reads_inner)

    @property
    def _needs_pixels(self) -> bool:
        return self._run.method.needs_pixels

    def create_augmented_loader(self, split: str) -> BatchLoader:
        """Return a loader of the images of `split` with the training augmentation."""
        return BatchLoader(self._clip, self._create_train_decoder(split), self._needs_pixels)

    def _create_train_decoder(self, split: str) -> Decoder:
        cfg = self._cfg
        image_size = self._clip.backbone.image_size
        max_bytes = 1e9 * cfg.DATALOADER.DECODED_GB / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        view_count = cfg.DATALOADER.K_TRANSFORMS
        last_view_transform = create_unaugmented_transform(image_size, cfg)
        return self._create_decoder(
            split,
            create_train_transform(image_size, cfg.INPUT),
            view_count,
            last_view_transform,
            max_bytes,
        )

    def _create_decoder(
        self,
        split: str,
        transform: Transform,
        view_count: int = 1,
        last_view_transform: Transform | None = None,
        max_decoded_bytes: float = 0,
    ) -> Decoder:
        data = self._run.data
        device_type = self._clip.device.type
        worker_count = get_worker_count(self._cfg, self._clip.device)
        resized_pixels = (
            data.resized.pixels if data.resized and data.resized.transform == transform else {}
        )
        return PillowDecoder(
            data.get_images(split),
            transform,
            view_count,
            worker_count,
            device_type == "cuda",
            resized_pixels,
            last_view_transform,
            max_decoded_bytes,
        )


class TrainingSplit:
    """The `TrainingImages` of a run. Under Dassl too, it has the built-in augmentation.

    Args:
        run: The run in training.
        engine: Supplies the unaugmented images.
    """

    def __init__(self, run: Run, engine: Engine) -> None:
        self.labels = run.data.get_images("train").labels
        self._run, self._engine = run, engine

    @cached_property
    def _augmented_loader(self) -> BatchLoader:
        return BuiltinEngine(self._run).create_augmented_loader("train")

    def map(self, function: Callable[[Images], Tensor], epoch: int | None = None) -> Tensor:
        """Apply `function` to the images of `epoch`, as `TrainingImages.map` describes."""
        cfg, indices = self._run.cfg, range(len(self.labels))
        if epoch is None or set(cfg.INPUT.TRANSFORMS) <= {"normalize"}:  # No transform is random.
            return self._engine.map(lambda images: [function(images)], "train", indices)[0]
        size = cfg.DATALOADER.MICRO_BATCH or get_default_micro_batch_size(self._run.method.clip)
        seed = derive_seed(cfg.SEED, epoch, 0)  # The steps of that epoch have other crops.
        return map_images(lambda x: [function(x)], self._augmented_loader, indices, size, seed)[0]


class _StepLogger:
    """Logs the training progress in the format of CoOp's logs."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._start_step = learner.completed_step_count
        self._start_time = time.monotonic()

    def write(self, losses: list[Tensor], step: int) -> None:
        """Log the mean of `losses`, which end at the 1-based `step` of the current epoch."""
        learner = self._learner
        loss = fmean(learner.check_finite(losses, step))
        completed = learner.completed_step_count
        seconds_per_step = (time.monotonic() - self._start_time) / (completed - self._start_step)
        eta = tqdm.format_interval(seconds_per_step * (learner.total_step_count - completed))
        metrics = "".join(f" {k} {v:.4f}" for k, v in learner.method.statistics().items())
        logger.info(
            f"epoch [{learner.epoch + 1}/{learner.optim.MAX_EPOCH}] "
            f"batch [{step}/{learner.steps_per_epoch}] loss {loss:.4f}{metrics} "
            f"lr {learner.learning_rate:.4e} eta {eta}"
        )
