"""`Fp16Adam` takes the steps that PyTorch's Adam takes on fp16 parameters."""

import pytest
import torch
from torch import nn

from manipt.training.fp16_adam import Fp16Adam

OPTIONS = {"lr": 0.0025, "betas": (0.9, 0.999), "eps": 1e-3, "weight_decay": 5e-4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def compute_displacement(optimizer_class, dtype, device):
    """Return the change of 4,096 parameters in 30 steps, with gradients from 1e-4 to 0.1."""
    generator = torch.Generator().manual_seed(0)
    initial = (0.02 * torch.randn(4096, generator=generator)).half().to(device)
    parameter = nn.Parameter(initial.to(dtype, copy=True))
    optimizer = optimizer_class([parameter], **OPTIONS)
    for _ in range(30):
        gradient = torch.logspace(-4, -1, 4096) * (1 + torch.randn(4096, generator=generator))
        parameter.grad = gradient.to(device, dtype)
        optimizer.step()
    return parameter.detach().float() - initial


@pytest.mark.parametrize("device", DEVICES)
def test_steps_equal_those_of_fp16_adam_and_differ_from_fp32(device):
    expected = compute_displacement(torch.optim.Adam, torch.float16, device)
    actual = compute_displacement(Fp16Adam, torch.float32, device)
    in_fp32 = compute_displacement(torch.optim.Adam, torch.float32, device)
    assert (actual - expected).norm() < 0.002 * expected.norm()
    assert (in_fp32 - expected).norm() > 0.2 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_scaled_gradient_is_unscaled_and_an_overflow_is_skipped(device):
    actual, expected = (nn.Parameter(torch.ones(3, device=device)) for _ in range(2))
    optimizer, scaler = Fp16Adam([actual], **OPTIONS), torch.amp.GradScaler(device, 1024.0)
    for slope in (torch.inf, 0.002):
        optimizer.zero_grad()
        scaler.scale(slope * actual.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    (0.002 * expected.sum()).backward()
    Fp16Adam([expected], **OPTIONS).step()
    assert torch.equal(actual, expected)
    assert (actual < 1).all()
    assert optimizer.state[actual]["step"] == 1
