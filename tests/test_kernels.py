"""Tests of the optimized kernels against PyTorch's plain operations."""

import pytest
import torch
import torch.nn.functional as F

from manipt.models import kernels, layers


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("shape", [(1, 48), (3, 17, 48)])
def test_onednn_linear_matches_pytorch(monkeypatch, dtype, tolerance, shape):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(kernels, "get_onednn_dtypes", lambda: {dtype})
    layer = layers.Linear("test", torch.randn(80, 48) / 7, torch.randn(80))
    x = torch.randn(shape, requires_grad=True)
    actual, expected = layer(x.to(dtype)), F.linear(x, layer.weight, layer.bias)
    assert "OneDnn" in actual.grad_fn.name()
    gradients = [torch.autograd.grad(y.float().square().sum(), x)[0] for y in (actual, expected)]
    for a, b in ((actual, expected), gradients):
        assert (a - b).norm() < tolerance * b.norm()


def test_folded_quick_gelu_mlp_matches_the_plain_mlp(clip):
    block, x = clip.vision.blocks[0], torch.randn(2, 5, clip.vision.width, requires_grad=True)
    hidden = block.up(x)
    plain = block.down(hidden * torch.sigmoid(1.702 * hidden))
    folded, weights = (
        kernels._FoldedQuickGeluMlp.apply(x, block.up, block.down),
        torch.randn_like(x),
    )
    assert torch.allclose(folded, plain, atol=1e-5)
    assert torch.allclose(
        *(torch.autograd.grad(y, x, weights)[0] for y in (folded, plain)), atol=1e-5
    )
