"""`MODEL.COMPILE` gives the result of eager execution."""

import torch
from torch._dynamo.utils import counters

from .support import assert_same_run, create_fp32_settings, load_prompt_tensors


def test_compiled_run_matches_the_eager_run(train):
    """A run that was never compiled, or whose prompts hardly move, would agree with any other."""
    settings = create_fp32_settings("IVLP") | {"OPTIM.MAX_EPOCH": 1}
    torch.compiler.reset()
    counters.clear()
    compiled = train("IVLP", settings=settings | {"MODEL.COMPILE": True})
    assert counters["stats"]["unique_graphs"] >= 2  # at least one for each tower
    assert_same_run(compiled, train("IVLP", "eager", settings=settings))
    initial = load_prompt_tensors(train("IVLP", "start", settings=settings | {"OPTIM.LR": 0}))
    for name, tensor in load_prompt_tensors(compiled).items():
        assert (tensor - initial[name]).abs().max() > 1e-3
