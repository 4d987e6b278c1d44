"""Adam with the rounding of fp16 parameters and moments, as in ManiPT's released code."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _round_to_fp16(tensor: Tensor) -> Tensor:
    return tensor.half().float()


class Fp16Adam(torch.optim.Optimizer):
    """Computes on fp32 tensors what `torch.optim.Adam` computes on fp16 tensors on a GPU.

    Each operation's result is rounded to fp16. The second moment of a gradient under about 5.5e-3
    therefore stays zero, and such an entry moves by `lr * exp_avg / eps`, which can exceed `lr`.

    Args:
        parameters: fp32 parameters, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: The term added to the denominator.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
    """

    # GradScaler then sets `grad_scale` and `found_inf`, and does not wait for the device.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(parameters, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update each parameter that has a gradient, unless GradScaler found an overflow."""
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["step"] = parameter.new_zeros(())
                    state["exp_avg"] = torch.zeros_like(parameter)
                    state["exp_avg_sq"] = torch.zeros_like(parameter)
                gradient = parameter.grad if grad_scale is None else parameter.grad / grad_scale
                tensors = parameter, state["step"], state["exp_avg"], state["exp_avg_sq"]
                updated = _compute_update(group, gradient, *tensors)
                for tensor, value in zip(tensors, updated, strict=True):
                    tensor.copy_(value if found_inf is None else tensor.where(found_inf > 0, value))


def _compute_update(
    group: dict[str, Any],
    gradient: Tensor,
    parameter: Tensor,
    step: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> tuple[Tensor, ...]:
    """Return the next values of `parameter`, `step`, `exp_avg` and `exp_avg_sq`."""
    beta1, beta2 = group["betas"]
    parameter, step = _round_to_fp16(parameter), step + 1
    gradient = _round_to_fp16(_round_to_fp16(gradient).add(parameter, alpha=group["weight_decay"]))
    exp_avg = _round_to_fp16(exp_avg.lerp(gradient, 1 - beta1))
    exp_avg_sq = _round_to_fp16(exp_avg_sq * beta2)
    exp_avg_sq = _round_to_fp16(exp_avg_sq.addcmul(gradient, gradient, value=1 - beta2))
    deviation = _round_to_fp16(_round_to_fp16(exp_avg_sq.sqrt()) / (1 - beta2**step).sqrt())
    denominator = _round_to_fp16(deviation + group["eps"])
    step_size = group["lr"] / (1 - beta1**step)
    return _round_to_fp16(parameter - step_size * exp_avg / denominator), step, exp_avg, exp_avg_sq
