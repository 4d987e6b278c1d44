"""Any method as a Dassl `TrainerX`: Dassl's data, epochs and evaluator, with manipt's files."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from dassl.data.data_manager import build_data_loader
from dassl.data.transforms import build_transform
from dassl.engine import TrainerX
from dassl.utils import set_random_seed
from torch import Tensor
from torch.utils.data import DataLoader

from manipt.config import CfgNode
from manipt.config.load import flatten_config
from manipt.data.decoding import START_METHOD
from manipt.inference.batches import get_default_micro_batch_size
from manipt.inference.metrics import Predictions
from manipt.inference.scoring import Scorer
from manipt.models import Images
from manipt.runs.run import Run, prepare_run, resolve_seed
from manipt.training.engine import ImageFunction
from manipt.training.execute import execute
from manipt.training.learner import Learner
from manipt.utils.console import command_context
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_json
from manipt.utils.seeds import derive_seed

from .data import DasslData, get_data_source
from .preprocessing import apply_backbone_defaults, repair_randaugment
from .settings import convert_host_cfg


def _set_start_method(loader: DataLoader[Any] | None) -> None:
    """Use the fast START_METHOD for the workers of `loader`, which Dassl restarts every epoch."""
    if loader is not None and loader.num_workers:
        loader.multiprocessing_context = START_METHOD


class DasslTrainer(TrainerX):  # type: ignore[misc]
    """The trainer that CoOp's train.py calls, and the `Engine` that executes its run.

    Args:
        cfg: The host's configuration, with the keys of `extend_cfg`.
    """

    name = "dassl"

    @command_context()
    def __init__(self, cfg: CfgNode) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ManiptError(
                "Dassl's engine runs in one process; use the built-in one with torchrun"
            )
        cfg = apply_backbone_defaults(cfg)
        self.settings = resolve_seed(convert_host_cfg(cfg))
        pipeline = flatten_config({"input": cfg.INPUT, "sampler": cfg.DATALOADER.TRAIN_X})
        del pipeline["sampler.DROP_LAST"]  # A manipt key, which Dassl ignores.
        # Dassl's augmentation depends on the number of workers.
        self.fingerprints = {
            "Dassl_data_settings": digest_json([pipeline, cfg.DATALOADER.NUM_WORKERS])
        }
        self.run: Run | None = None  # It is prepared once train.py has said whether it trains.
        self._losses: list[Tensor] = []
        super().__init__(cfg)
        repair_randaugment(self.train_loader_x.dataset.transform)
        for loader in (self.train_loader_x, self.val_loader, self.test_loader):
            _set_start_method(loader)

    @command_context()
    def train(self) -> None:
        """Train and test the run."""
        execute(self.prepare(training=True), self)

    @command_context()
    def load_model(self, directory: str, epoch: int | None = None) -> None:
        """Prepare an evaluation of the prompts in `directory`, from `epoch` or the final ones."""
        if directory:
            self.prepare(False, Path(directory), epoch)

    @command_context()
    def test(self, split: str | None = None) -> float | None:
        """Return the accuracy in percent on `split`, which defaults to TEST.SPLIT."""
        run = self.run or self.prepare(training=False)
        self.run = run = run.with_test_split(split) if split else run
        results = execute(run, self)
        return results["accuracy"] if results else None

    def prepare(
        self, training: bool, model_dir: Path | None = None, epoch: int | None = None
    ) -> Run:
        """Prepare the run on Dassl's data set, and return it.

        Args:
            training: Whether the run trains.
            model_dir: The directory of the prompts to evaluate.
            epoch: The epoch of those prompts. Defaults to the final ones.

        Raises:
            ManiptError: If the backbone needs a resize mode that Dassl lacks.
        """
        data = DasslData.from_dataset(self.dm.dataset)
        self.run = run = prepare_run(self.settings, training, model_dir, epoch, data)
        if run.method.clip.backbone.resize_mode != "shortest":
            raise ManiptError(
                "Dassl crops images, and this backbone needs another resize_mode; use the "
                "built-in engine"
            )
        self.model, self.device = run.method, run.method.clip.device
        self._models[self.settings.TRAINER.NAME] = self.model
        return run

    # Dassl's engine calls these.

    def build_model(self) -> None:
        """Do nothing: `prepare` builds the model."""

    def forward_backward(self, batch: dict[str, Any]) -> dict[str, float]:
        """Take one step on `batch`. Only the steps that Dassl prints return a loss.

        The other steps do not synchronise with the device.
        """
        labels = self.model.clip.to_device(batch["label"])
        views = [batch["img"]] if isinstance(batch["img"], Tensor) else list(batch["img"])
        if self.cfg.DATALOADER.RETURN_IMG0:
            views.append(batch["img0"])
        micro_batches = zip(
            self._split_micro_batches(views), labels.split(self._micro_batch_size), strict=True
        )
        self._losses.append(self._learner.step(micro_batches, len(labels)))
        step = self.batch_idx + 1
        print_period = self.cfg.TRAIN.PRINT_FREQ
        if step % print_period and print_period <= self.num_batches != step:
            return {}
        values = self._learner.check_finite(self._losses, step)
        self._losses = []
        return {"loss": sum(values) / len(values)}

    def get_current_lr(self, names: object = None) -> float:
        """Return the learner's learning rate. `names` is ignored."""
        return self._learner.learning_rate

    def model_inference(self, input: Tensor) -> Tensor:
        """Return the logits of the pixels `input`, and record their predictions."""
        logits = torch.cat([self._scorer(images) for images in self._split_micro_batches(input)])
        self._predictions.append(Predictions.from_logits(logits))
        return logits

    # These implement `Engine`.

    def writes_to(self, log_file: Path) -> bool:
        """Return whether standard output already goes to `log_file`."""
        # Dassl sends a rerun's output to log.txt-<time>, where parse_test_res.py never looks.
        file = getattr(sys.stdout, "file", None)
        return file is not None and log_file.exists() and log_file.samefile(file.name)

    def iterate_epochs(self, learner: Learner) -> Iterator[None]:
        """Take the steps of each remaining epoch, and yield after it."""
        self._learner = learner
        self.max_epoch = learner.optim.MAX_EPOCH
        self.init_writer(str(Path(self.output_dir, "tensorboard")))
        try:
            for epoch in range(learner.epoch, self.max_epoch):
                self.epoch = epoch
                set_random_seed(derive_seed(self.settings.SEED, self.epoch))  # for exact resuming
                self.run_epoch()
                yield
        finally:
            self.close_writer()
            self._writer = None

    def predict(self, split: str) -> Predictions:
        """Return the predictions for all images of `split`."""
        assert self.run is not None
        self._scorer = Scorer(self.model)
        self._predictions: list[Predictions] = []
        # A validation score must not reach the log in the form of a result.
        with nullcontext() if split == self.run.cfg.TEST.SPLIT else redirect_stdout(io.StringIO()):
            super().test(split)
        return Predictions(
            *(torch.cat(column).cpu() for column in zip(*self._predictions, strict=True))
        )

    @torch.no_grad()
    def map(self, function: ImageFunction, split: str, indices: Sequence[int]) -> list[Tensor]:
        """Apply `function` to the images of `split` at `indices`, as `Engine.map` describes."""
        source = get_data_source(self.dm.dataset, split)
        loader = build_data_loader(
            self.cfg,
            data_source=[source[index] for index in indices],
            batch_size=self.cfg.DATALOADER.TEST.BATCH_SIZE,
            tfm=build_transform(self.cfg, is_train=False),
            is_train=False,
        )
        _set_start_method(loader)
        results = [
            function(images)
            for batch in loader
            for images in self._split_micro_batches(batch["img"])
        ]
        return [torch.cat(column).cpu() for column in zip(*results, strict=True)]

    @property
    def _micro_batch_size(self) -> int:
        return self.settings.DATALOADER.MICRO_BATCH or get_default_micro_batch_size(self.model.clip)

    def _split_micro_batches(self, pixels: Tensor | list[Tensor]) -> Iterator[Images]:
        """Split `pixels`, which are one view or K_TRANSFORMS views, into micro-batches."""
        clip = self.model.clip
        views = [pixels] if isinstance(pixels, Tensor) else pixels
        micro_batches = zip(
            *(clip.to_device(view).split(self._micro_batch_size) for view in views), strict=True
        )
        return (Images(clip.vision, *micro_batch) for micro_batch in micro_batches)
