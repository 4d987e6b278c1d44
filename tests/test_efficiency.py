"""The measurements that a base-class run records for ManiPT's Table 16."""

import pytest
import torch

from .support import load_prompt_tensors, read_run_results


def test_base_class_training_records_latency_and_parameter_count(train, evaluate):
    run = train("CoOp")
    efficiency = read_run_results(run)["efficiency"]
    assert efficiency.keys() == {"device_name", "latency_ms", "parameter_count"}
    assert efficiency["parameter_count"] == sum(
        tensor.numel() for tensor in load_prompt_tensors(run).values()
    )
    assert efficiency["latency_ms"] > 0
    assert "CPU" in efficiency["device_name"]
    assert "efficiency" not in read_run_results(evaluate(run, "CoOp"))


@pytest.mark.cuda
def test_peak_memory_excludes_earlier_allocations(train):
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    efficiency = read_run_results(train(settings={"USE_CUDA": True}))["efficiency"]
    assert 0 < efficiency["peak_memory_bytes"] < 2**30
    assert efficiency["device_name"] == torch.cuda.get_device_name()
