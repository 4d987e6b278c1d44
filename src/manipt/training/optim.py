"""Dassl's optimisers and learning-rate schedules, from cfg.OPTIM."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from manipt.config import CfgNode
from manipt.config.load import override_config
from manipt.data.sampling import compute_batch_sizes
from manipt.utils.errors import ManiptError

from .fp16_adam import Fp16Adam


def build_optimizer(
    parameters: Iterable[Any], optim: CfgNode, fused: bool = False
) -> torch.optim.Optimizer:
    """Create the optimiser that `optim.NAME` selects.

    Args:
        parameters: The parameters or parameter groups.
        optim: The OPTIM section.
        fused: Whether to prefer the fused kernel, which can skip a step without synchronising with
            the device.

    Raises:
        ManiptError: If Nesterov momentum is combined with dampening or zero momentum.
    """
    fused = fused and not (optim.NAME == "sgd" and optim.SGD_DAMPNING)
    options = {"lr": optim.LR, "weight_decay": optim.WEIGHT_DECAY, "fused": fused or None}
    if optim.NAME != "sgd":
        betas = optim.ADAM_BETA1, optim.ADAM_BETA2
        if optim.FP16_STATE and optim.NAME == "adam":
            return Fp16Adam(parameters, optim.LR, betas, optim.EPS, optim.WEIGHT_DECAY)
        adam_class = torch.optim.AdamW if optim.NAME == "adamw" else torch.optim.Adam
        return adam_class(parameters, betas=betas, eps=optim.EPS, **options)
    if optim.SGD_NESTEROV and (optim.SGD_DAMPNING or not optim.MOMENTUM):
        raise ManiptError(
            "OPTIM.SGD_NESTEROV requires OPTIM.MOMENTUM above 0 and OPTIM.SGD_DAMPNING 0, but "
            f"they are {optim.MOMENTUM} and {optim.SGD_DAMPNING}"
        )
    sgd = torch.optim.SGD(
        parameters,
        momentum=optim.MOMENTUM,
        dampening=optim.SGD_DAMPNING,
        nesterov=optim.SGD_NESTEROV,
        **options,
    )
    # If fused SGD skips its first step, it leaves the momentum uninitialised.
    if fused and optim.MOMENTUM:
        for group in sgd.param_groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def compute_epoch_batch_sizes(cfg: CfgNode, image_count: int) -> list[int]:
    """Return the batch size of each step of an epoch over `image_count` images under `cfg`."""
    return compute_batch_sizes(
        image_count, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.DATALOADER.TRAIN_X.DROP_LAST
    )


def resolve_schedule(cfg: CfgNode, image_count: int, class_count: int) -> tuple[CfgNode, int]:
    """Convert a schedule that OPTIM.STEPS_PER_SHOT defines in steps into epochs.

    Args:
        cfg: The run's configuration.
        image_count: The size of the training split.
        class_count: The number of training classes.

    Returns:
        `cfg.OPTIM` with the effective MAX_EPOCH, and the number of steps per epoch.
    """
    optim = cfg.OPTIM
    step_count = len(compute_epoch_batch_sizes(cfg, image_count))
    if not optim.STEPS_PER_SHOT:
        return optim, step_count
    shots = cfg.DATASET.NUM_SHOTS if cfg.DATASET.NUM_SHOTS > 0 else image_count / class_count
    epoch_count = max(1, round(optim.STEPS_PER_SHOT * shots / step_count))
    return override_config(optim, {"MAX_EPOCH": min(epoch_count, optim.MAX_EPOCH)}), step_count


def compute_learning_rate(optim: CfgNode, epoch: float) -> float:
    """Return the scheduled learning rate. It is stateless, so a resume cannot change it.

    Args:
        optim: The OPTIM section.
        epoch: The 0-based epoch, which may be fractional.
    """
    # A warm-up that took every epoch would leave the prompts almost untrained.
    warmup_epochs = min(max(optim.WARMUP_EPOCH, 0), optim.MAX_EPOCH - 1)
    if epoch < warmup_epochs:
        if optim.WARMUP_TYPE == "constant":
            return optim.WARMUP_CONS_LR
        return optim.LR * epoch / warmup_epochs if epoch else optim.WARMUP_MIN_LR
    min_lr = min(optim.MIN_LR, optim.LR)
    if optim.WARMUP_RECOUNT:
        return min_lr + (optim.LR - min_lr) * _compute_decay(optim, epoch - warmup_epochs)
    return min_lr + (optim.LR - min_lr) * _compute_decay(optim, epoch) / _compute_decay(
        optim, warmup_epochs
    )


def _compute_decay(optim: CfgNode, epoch: float) -> float:
    if optim.LR_SCHEDULER == "cosine":
        return (1 + math.cos(math.pi * epoch / optim.MAX_EPOCH)) / 2
    if optim.LR_SCHEDULER == "multi_step":
        return optim.GAMMA ** sum(epoch >= milestone for milestone in optim.STEPSIZE)
    decay_period = optim.STEPSIZE[-1] if optim.STEPSIZE else -1
    return optim.GAMMA ** (epoch // decay_period) if decay_period > 0 else 1.0


def compute_step_size(optim: CfgNode, epoch: float) -> float:
    """Return how far a constant unit gradient moves a parameter per SGD step, with momentum.

    Args:
        optim: The OPTIM section.
        epoch: The 0-based epoch, which may be fractional.
    """
    momentum_gain = (1 - optim.SGD_DAMPNING) / (1 - optim.MOMENTUM) if optim.MOMENTUM else 1
    return compute_learning_rate(optim, epoch) * momentum_gain
