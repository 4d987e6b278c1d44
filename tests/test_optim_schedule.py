"""The learning-rate schedule."""

import pytest

from manipt.training.optim import compute_learning_rate

from .support import make_cfg


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {0: 1e-5, 1: 2e-3, 2: 1.9511e-3, 5: 1.3090e-3, 9: 1.9098e-4}),
        ({"WARMUP_RECOUNT": False}, {0: 1e-5, 1: 2e-3, 2: 1.8544e-3, 9: 5.0171e-5}),
        ({"WARMUP_TYPE": "linear", "WARMUP_EPOCH": 4}, {0: 1e-5, 1: 5e-4, 3: 1.5e-3, 4: 2e-3}),
        ({"LR_SCHEDULER": "multi_step", "STEPSIZE": (2, 4)}, {2: 2e-3, 3: 2e-4, 5: 2e-5}),
        ({"LR_SCHEDULER": "single_step", "STEPSIZE": (3,)}, {3: 2e-3, 4: 2e-4, 7: 2e-5}),
    ],
)
def test_the_schedule_matches_dassl(changes, expected):
    optim = make_cfg("CoOp").OPTIM
    optim.update(MAX_EPOCH=10, **changes)
    assert {e: compute_learning_rate(optim, e) for e in expected} == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("warmup_type", ["constant", "linear"])
@pytest.mark.parametrize("recount", [True, False])
@pytest.mark.parametrize(("epochs", "warmup"), [(1, 1), (1, 5), (3, 3), (3, 9), (2, 1)])
def test_the_warm_up_excludes_the_last_epoch(warmup_type, recount, epochs, warmup):
    optim = make_cfg("CoOp").OPTIM
    optim.update(
        MAX_EPOCH=epochs, WARMUP_EPOCH=warmup, WARMUP_TYPE=warmup_type, WARMUP_RECOUNT=recount
    )
    *before, last = (compute_learning_rate(optim, epoch) for epoch in range(epochs))
    assert last == pytest.approx(optim.LR)
    assert all(rate < optim.LR for rate in before)
