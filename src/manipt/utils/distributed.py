"""Collective operations for a run under `torchrun`. In a single process they are no-ops."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .errors import ManiptError


@contextmanager
def init_process_group(use_cuda: bool, device: str = "") -> Iterator[None]:
    """Initialise the process group for the block, if `torchrun` started several processes.

    Args:
        use_cuda: The value of USE_CUDA, which applies if `device` is empty.
        device: The value of DEVICE.

    Raises:
        ManiptError: If `device` names one GPU, or there are more local processes than GPUs.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield
        return
    if device not in ("", "cpu", "cuda"):
        raise ManiptError(f"torchrun assigns one GPU to each process; omit DEVICE {device}")
    is_cuda = (device == "cuda" if device else use_cuda) and torch.cuda.is_available()
    if is_cuda:
        local_rank = int(os.environ["LOCAL_RANK"])
        gpu_count = torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise ManiptError(f"this machine has {gpu_count} GPUs; lower --nproc-per-node to that")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    """Return the number of processes of the run."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return the index of this process among those of the run."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_shard[T](items: list[T]) -> list[T]:
    """Return this process's shard of `items`. There is no padding, so no item is counted twice."""
    return items[get_rank() :: get_world_size()]


def broadcast[T](value: T) -> T:
    """Return the `value` of rank 0 in every process."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects)
    return objects[0]


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all processes in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def sum_gradients(parameters: list[nn.Parameter], loss: Tensor) -> Tensor:
    """Sum the gradients and the loss over all processes.

    Args:
        parameters: The parameters whose `grad` is replaced by the sum.
        loss: This process's term of the batch's loss.

    Returns:
        The loss of the whole batch.
    """
    if get_world_size() == 1:
        return loss
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    local_gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    total = all_reduce(torch.cat([tensor.flatten() for tensor in [*local_gradients, loss]]))
    *gradients, loss = total.split([*(p.numel() for p in parameters), 1])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.view_as(parameter)
    return loss[0]
