"""The benchmark runs and its checks pass. No time is asserted."""

import subprocess
import sys

import pytest

from .test_scripts import CHECKOUT

pytestmark = pytest.mark.usefixtures("forked_python")


def test_every_suite_runs_on_a_tiny_model(tiny_model):
    arguments = [sys.executable, CHECKOUT / "tools/benchmark.py", "--backbone", tiny_model[0]]
    arguments += [
        "--repeats=1",
        "--images=10",
        "--rows=ManiPT:40:3",
        "--runs=CoOp:2:2:1:4:1",
        "--heads=3:2",
    ]
    output = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "\n| 3 | 6 |" in output
    assert "FAILED" not in output
    assert "| ManiPT | 40 | 3 |" in output
    assert "| ManiPT:40:3 |" in output
    assert "| CoOp | 2 | 4 | 2 | 1 | warm |" in output
    assert "\n| 100 |" in output


@pytest.mark.parametrize(
    ("tool", "flags", "row"),
    [("few_shot", ["--shots=2"], "| eurosat | 2 |"), ("stand_ins", [], "| EuroSAT | joined |")],
)
def test_the_accuracy_studies_run_on_a_tiny_model(tool, flags, row, tiny_model, root):
    arguments = [sys.executable, CHECKOUT / f"tools/{tool}.py", "eurosat", "--root", root, *flags]
    arguments += ["--backbone", tiny_model[0]]
    assert row in subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
