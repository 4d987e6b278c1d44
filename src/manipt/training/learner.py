"""A method with its optimiser: the training step and the state that a resume needs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from manipt.config import CfgNode
from manipt.config.load import override_config
from manipt.method import Images, Method
from manipt.models.precision import get_precision_name
from manipt.utils import distributed
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.graphs import CudaGraphRunner
from manipt.utils.seeds import derive_seed

from .gradient import MicroBatches, Objective, accumulate_gradient, replay_gradient
from .metric_accumulator import MetricAccumulator
from .optim import build_optimizer, compute_learning_rate, compute_step_size

# GradScaler's default of 65,536 would skip several of the 100 steps that a small run has.
INITIAL_LOSS_SCALE = 1024.0
# A CUDA graph holds all pixels of its batch, and a larger batch saturates the GPU without one.
MAX_GRAPH_BATCH_SIZE = 256


class Learner:
    """A method with its optimiser, loss scaler and training progress.

    Args:
        method: The method to train.
        optim: The OPTIM section, with the effective MAX_EPOCH.
        steps_per_epoch: The number of batches per epoch.
    """

    def __init__(self, method: Method, optim: CfgNode, steps_per_epoch: int = 1) -> None:
        self.method = method
        self.optim = optim
        self.steps_per_epoch = steps_per_epoch
        self.on_step: Callable[[], None] = lambda: None  # called after each step
        device = method.clip.device
        self.optimizer = build_optimizer(
            _create_parameter_groups(method), optim, device.type == "cuda"
        )
        # Small fp16 gradients underflow unless they are scaled. A step that overflows is skipped.
        self.scaler = GradScaler(
            device.type, INITIAL_LOSS_SCALE, enabled=method.clip.dtype == torch.float16
        )
        # The scale is created by the first call, which a process without images never makes.
        self.scaler.scale(torch.zeros((), device=device))
        self.epoch = 0  # epochs completed
        self.metrics = MetricAccumulator()
        self._unlabelled_metrics = MetricAccumulator()  # of a second stream
        self.best_accuracy, self.best_epoch = -1.0, 0
        self.best_tensors: dict[str, Tensor] = {}  # the learned tensors that reached it
        self.averaged_tensors: dict[str, Tensor] = {}  # the weighted sum over the epochs so far
        # A run may resume on a device with another precision.
        self.precisions = {get_precision_name(method.clip.dtype)}
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._unused_parameters = {
            name: p for name, p in method.named_parameters() if p.requires_grad
        }
        self._trainable = dict(self._unused_parameters)
        self._stages = method.stages(optim.MAX_EPOCH)
        self._stage_name = ""  # of the current stage
        self._schedule_cache: dict[int, tuple[CfgNode, int]] = {}
        self._epoch_step = 0  # steps completed in this epoch
        self._graph_runner = CudaGraphRunner(device)

    @property
    def learning_rate(self) -> float:
        """The learning rate of this epoch's latest step, or of its first step before any."""
        return compute_learning_rate(*self._get_schedule_position(max(0, self._epoch_step - 1)))

    @property
    def completed_step_count(self) -> int:
        """The number of completed steps over all epochs, including those before a resume."""
        return self.epoch * self.steps_per_epoch + self._epoch_step

    @property
    def total_step_count(self) -> int:
        """The number of steps of the whole training."""
        return self.optim.MAX_EPOCH * self.steps_per_epoch

    def _get_schedule(self) -> tuple[CfgNode, int]:
        """Return OPTIM for the current stage, and the stage's number of completed epochs."""
        if not self._stages:
            return self.optim, self.epoch
        if self.epoch not in self._schedule_cache:
            stage = self._stages[self.epoch]
            is_same_stage = [other.name == stage.name for other in self._stages]
            overrides = {
                "MAX_EPOCH": sum(is_same_stage),
                "LR": self.optim.LR if stage.lr is None else stage.lr,
            }
            self._schedule_cache = {
                self.epoch: (
                    override_config(self.optim, overrides),
                    sum(is_same_stage[: self.epoch]),
                )
            }
        return self._schedule_cache[self.epoch]

    def _get_schedule_position(self, step: int) -> tuple[CfgNode, float]:
        """Return OPTIM and the epoch at `step`, which is fractional under STEPS_PER_SHOT."""
        optim, epoch = self._get_schedule()
        return optim, epoch + (step / self.steps_per_epoch if optim.STEPS_PER_SHOT else 0)

    def _begin_stage(self) -> None:
        if self._stages and (stage := self._stages[self.epoch]).name != self._stage_name:
            self._stage_name = stage.name
            trained = set(stage.parameters)
            for parameter in self._trainable.values():
                parameter.requires_grad_(parameter in trained)
            self.method.begin_stage(stage.name)
            self._graph_runner = CudaGraphRunner(self.method.clip.device)

    def _compute_gradient(
        self, objective: Objective, batch: MicroBatches, batch_size: int, metrics: MetricAccumulator
    ) -> Tensor:
        arguments = self.method, batch, batch_size, self.scaler.scale, metrics, objective
        if self.method.uses_cuda_graphs and batch_size <= MAX_GRAPH_BATCH_SIZE:
            return replay_gradient(self._graph_runner, *arguments)
        return accumulate_gradient(*arguments)

    def _compute_unlabelled_loss(self, images: Images, _: Tensor, class_features: Tensor) -> Tensor:
        return self.method.unlabelled_loss(images, class_features)

    def _get_gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.method.named_parameters() if p.grad is not None}

    def _compute_auxiliary_gradients(
        self, batch: MicroBatches, batch_size: int
    ) -> dict[str, Tensor]:
        """Return the unscaled gradients of the auxiliary loss, summed over all processes."""
        method = self.method
        loss = self._compute_gradient(method.auxiliary_loss, batch, batch_size, MetricAccumulator())
        distributed.sum_gradients(list(method.parameters()), loss)
        scale = self.scaler.scale(torch.ones_like(loss))
        return {name: gradient / scale for name, gradient in self._get_gradients().items()}

    def _add_unlabelled_gradient(self, batch: MicroBatches, batch_size: int) -> Tensor:
        labelled_gradients = self._get_gradients()
        objective = self._compute_unlabelled_loss
        loss = self._compute_gradient(objective, batch, batch_size, self._unlabelled_metrics)
        for name, gradient in labelled_gradients.items():
            parameter = self.method.get_parameter(name)
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
        return loss

    def _adjust_gradients(self, auxiliary: dict[str, Tensor]) -> None:
        """Unscaling is a further pass over the gradients, so only a method with the hook has it."""
        if type(self.method).adjust_gradients is Method.adjust_gradients:
            return
        for gradient in self._get_gradients().values():
            # Zero times infinity is NaN, so an overflow of the auxiliary loss skips the step too.
            gradient += sum((0 * other).sum() for other in auxiliary.values())
        self.scaler.unscale_(self.optimizer)
        with torch.no_grad():
            self.method.adjust_gradients(auxiliary)

    def pop_epoch_metrics(self) -> dict[str, float]:
        """Return the mean of each metric since the last call, over all processes."""
        metrics = self.metrics.pop_global_means()
        if self.method.uses_labels and self.method.uses_unlabelled:
            unlabelled = self._unlabelled_metrics.pop_global_means()
            metrics["loss_unlabelled"] = unlabelled.pop("loss")
            metrics["loss"] += metrics["loss_unlabelled"]
            return unlabelled | metrics
        return metrics

    def step(
        self,
        batch: MicroBatches,
        batch_size: int,
        unlabelled_batch: MicroBatches = (),
        unlabelled_batch_size: int = 0,
    ) -> Tensor:
        """Take one optimiser step.

        It synchronises with the device only for GradScaler on an optimiser that is not fused.

        Args:
            batch: The images and labels of each micro-batch of this process.
            batch_size: The image count of the whole batch, over all processes.
            unlabelled_batch: Like `batch`, for a method that learns from both kinds of images.
                Its labels are ignored.
            unlabelled_batch_size: Like `batch_size`, for `unlabelled_batch`.

        Returns:
            The mean loss, on the device.
        """
        self.method.train()
        self._begin_stage()
        _seed_device(self.method.clip.device, self._epoch_step)
        auxiliary = {}
        if self.method.has_auxiliary_loss:
            batch = list(batch)
            auxiliary = self._compute_auxiliary_gradients(batch, batch_size)
        objective = self.method.loss if self.method.uses_labels else self._compute_unlabelled_loss
        loss = self._compute_gradient(objective, batch, batch_size, self.metrics)
        if unlabelled_batch_size:
            loss = loss + self._add_unlabelled_gradient(unlabelled_batch, unlabelled_batch_size)
        self._unused_parameters = {
            name: p for name, p in self._unused_parameters.items() if p.grad is None
        }
        loss = distributed.sum_gradients(list(self.method.parameters()), loss)
        position = self._get_schedule_position(self._epoch_step)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            lr_ratio = peak / self.optim.LR if self.optim.LR else 1
            group["lr"] = lr_ratio * compute_learning_rate(*position)
        if any(parameter.grad is not None for parameter in self.method.parameters()):
            self._adjust_gradients(auxiliary)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.method.after_step(compute_step_size(*position))
        self._epoch_step += 1
        self.on_step()
        return loss

    def check_finite(self, losses: list[Tensor], step_count: int) -> list[float]:
        """Check the losses and parameters. It synchronises, so do not call it after every step.

        Args:
            losses: The losses of the latest steps.
            step_count: The number of completed steps in this epoch.

        Returns:
            The losses as floats.

        Raises:
            ManiptError: If a loss or a parameter is not finite.
        """
        finite = (
            torch.cat([p.detach().flatten() for p in self.method.parameters()]).isfinite().all()
        )
        values: list[float]
        *values, are_parameters_finite = torch.stack([*losses, finite]).tolist()
        is_invalid = [not math.isfinite(value) for value in values]
        if any(is_invalid) or not are_parameters_finite:
            quantity, step = "the update", step_count
            if any(is_invalid):
                quantity, step = "the loss", step_count - len(values) + is_invalid.index(True) + 1
            raise ManiptError(
                f"{quantity} is not finite at epoch {self.epoch + 1}, step {step}; lower OPTIM.LR "
                f"or set TRAINER.{self.method.section}.PREC fp32, in a new output directory"
            )
        return values

    def end_epoch(self) -> None:
        """Update the weighted average of the tensors, and advance to the next epoch.

        Raises:
            ManiptError: If a trainable parameter has had no gradient.
        """
        unused = [name for name, p in self._unused_parameters.items() if p.requires_grad]
        unused = distributed.broadcast(unused)  # Only rank 0 is guaranteed to have had images.
        if unused:
            raise ManiptError(
                f"{type(self.method).__name__}'s parameters {abbreviate_list(unused, 6)} get no "
                "gradient; use them in the loss, or set their requires_grad to False"
            )
        optim, epoch = self._get_schedule()
        weights = self.method.epoch_weights(optim.MAX_EPOCH)
        if weights is not None:
            frozen_names = {name for name, p in self._trainable.items() if not p.requires_grad}
            averaged_tensors = {
                name: weights[epoch].item() * tensor + self.averaged_tensors.get(name, 0)
                for name, tensor in self.method.state_dict().items()
                if name not in frozen_names
            }
            self.averaged_tensors |= averaged_tensors
            if epoch + 1 == optim.MAX_EPOCH:
                self.method.load_state_dict(averaged_tensors, strict=False)
        self.epoch += 1
        self._epoch_step = 0

    def keep_if_best(self, accuracy: float) -> None:
        """Store the method's tensors if the validation `accuracy` is the highest so far."""
        if accuracy > self.best_accuracy:
            self.best_accuracy, self.best_epoch = accuracy, self.epoch
            self.best_tensors = {name: t.clone() for name, t in self.method.state_dict().items()}

    def finish(self) -> int:
        """Load the final tensors into the method, and return the epoch that they are from."""
        self._graph_runner = CudaGraphRunner(self.method.clip.device)  # Frees the graphs' memory.
        for parameter in self._trainable.values():
            parameter.requires_grad_()
        if self.best_tensors:
            self.method.load_state_dict(self.best_tensors)
        return self.best_epoch or self.epoch

    def get_state(self) -> dict[str, Tensor]:
        """Return a CPU copy of all tensors that a resume needs."""
        scaler = self.scaler.state_dict()
        state = {
            **{f"precision/{name}": torch.ones(()) for name in self.precisions},
            **{f"scaler/{k}": torch.tensor(v, dtype=torch.float64) for k, v in scaler.items()},
            "epoch": torch.tensor(self.epoch),
            "best_epoch": torch.tensor(self.best_epoch),
            "best_accuracy": torch.tensor(self.best_accuracy, dtype=torch.float64),
            **{f"best/{name}": tensor for name, tensor in self.best_tensors.items()},
            **{f"average/{name}": tensor for name, tensor in self.averaged_tensors.items()},
            **{f"method/{name}": tensor for name, tensor in self.method.state_dict().items()},
            **{
                f"optimizer/{index}/{name}": tensor
                for index, entries in self.optimizer.state_dict()["state"].items()
                for name, tensor in entries.items()
            },
        }
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Load `state`, which is a result of `Learner.get_state`."""

        def select_prefix(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}

        self.epoch = int(state["epoch"])
        self.best_accuracy = float(state["best_accuracy"])
        self.best_epoch = int(state["best_epoch"])
        self.best_tensors = select_prefix("best/")
        self.averaged_tensors = {
            k: t.to(self.method.clip.device) for k, t in select_prefix("average/").items()
        }
        self.precisions |= set(select_prefix("precision/"))
        self.method.load_state_dict(select_prefix("method/"))
        groups = self.optimizer.state_dict()["param_groups"]
        moments = {i: select_prefix(f"optimizer/{i}/") for group in groups for i in group["params"]}
        self.optimizer.load_state_dict({"state": moments, "param_groups": groups})
        if self.scaler.is_enabled() and (saved := select_prefix("scaler/")):
            defaults = self.scaler.state_dict()
            self.scaler.load_state_dict({k: type(v)(saved[k].item()) for k, v in defaults.items()})


def _seed_device(device: torch.device, step: int) -> None:
    """Seed the device's generator, which dropout uses, from the epoch's seed for exact resumes."""
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        generator.manual_seed(derive_seed(torch.initial_seed(), step))
    elif device.type == "mps":
        torch.mps.manual_seed(derive_seed(torch.initial_seed(), step))


def _create_parameter_groups(method: Method) -> list[dict[str, Any]]:
    """Return a group of all ungrouped parameters, followed by the method's parameter groups."""
    groups = [group | {"params": list(group["params"])} for group in method.parameter_groups()]
    grouped = {parameter for group in groups for parameter in group["params"]}
    return [{"params": [p for p in method.parameters() if p not in grouped]}, *groups]
