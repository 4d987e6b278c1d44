"""Computes the gradient of one batch by accumulating over its micro-batches."""

from collections.abc import Callable, Iterable

from torch import Tensor

from manipt.method import Method
from manipt.models import Images
from manipt.utils.graphs import CudaGraphRunner, TensorDicts

from .metric_accumulator import MetricAccumulator

MicroBatches = Iterable[tuple[Images, Tensor]]
LossScaler = Callable[[Tensor], Tensor]
Objective = Callable[[Images, Tensor, Tensor], Tensor]  # like `Method.loss`


def accumulate_gradient(
    method: Method,
    batch: MicroBatches,
    batch_size: int,
    scale_loss: LossScaler = Tensor.clone,
    metrics: MetricAccumulator | None = None,
    objective: Objective | None = None,
) -> Tensor:
    """Set the gradients of the method's parameters for one batch.

    The text tower runs one forward and one backward pass, whatever the number of micro-batches.

    Args:
        method: Defines the loss.
        batch: The images and labels of each micro-batch of this process.
        batch_size: The image count of the whole batch, over all processes.
        scale_loss: Scales the loss before the backward pass.
        metrics: Receives the loss and the method's measurements.
        objective: The loss to differentiate, if it is not `method.loss`.

    Returns:
        This process's contribution to the mean loss.
    """
    method.zero_grad()
    encoded = method.class_features()
    class_features = encoded.detach().requires_grad_(encoded.requires_grad)
    total_loss = encoded.new_zeros(())
    for images, labels in batch:
        method.measurements.clear()
        loss = (objective or method.loss)(images, labels, class_features)
        if metrics:
            metrics.add({"loss": loss.detach(), **method.measurements}, len(labels))
        loss = loss * (len(labels) / batch_size)
        if loss.requires_grad:
            scale_loss(loss).backward()
        total_loss += loss.detach()
    if class_features.grad is not None:
        encoded.backward(class_features.grad)
    return total_loss


def replay_gradient(
    graph_runner: CudaGraphRunner,
    method: Method,
    batch: MicroBatches,
    batch_size: int,
    scale_loss: LossScaler,
    metrics: MetricAccumulator,
    objective: Objective | None = None,
) -> Tensor:
    """Run `accumulate_gradient` as a function of tensors, which a CUDA graph can capture.

    `graph_runner` captures and replays it. The other arguments and the result are those of
    `accumulate_gradient`.
    """
    micro_batches = list(batch)
    parameters = dict(method.named_parameters())

    def compute_gradient(inputs: TensorDicts) -> TensorDicts:
        graph_images = [Images.from_tensors(method.clip.vision, tensors) for tensors in inputs[::2]]
        labels = [tensors["labels"] for tensors in inputs[1::2]]
        graph_metrics = MetricAccumulator()
        loss = accumulate_gradient(
            method,
            zip(graph_images, labels, strict=True),
            batch_size,
            scale_loss,
            graph_metrics,
            objective,
        )
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        return [
            {"loss": loss},
            graph_metrics.compute_local_means(),
            gradients,
            *(images.features for images in graph_images),
        ]

    inputs = [
        tensors
        for images, labels in micro_batches
        for tensors in (images.to_tensors(), {"labels": labels})
    ]
    result, means, gradients, *features = graph_runner(
        compute_gradient, inputs, (batch_size, objective)
    )
    for name, parameter in parameters.items():
        parameter.grad = gradients.get(name)
    for (images, _), computed in zip(micro_batches, features, strict=True):
        images.cache_features(computed)
    metrics.add(means, sum(len(labels) for _, labels in micro_batches))
    return result["loss"]
