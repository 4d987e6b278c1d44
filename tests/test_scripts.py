"""The shell scripts and command-line entry points."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from manipt.cli import main
from manipt.method import METHODS
from manipt.workflows.reproduce.stages import STAGES

from .support import read_run_results

RECIPE = "vit_b16_c2_ep50_batch32_16ctx"
CHECKOUT = Path(__file__).parent.parent


def test_scripts_write_the_coop_output_tree_from_any_directory(
    tiny_model, root, tmp_path, forked_python
):
    virtual_environment = str(forked_python.parents[1])
    environment = {
        **os.environ,
        "VIRTUAL_ENV": virtual_environment,
        "SHOTS": "2",
        "OUTPUT": "my output",
    }
    for stage, directory in (("train", "train_base"), ("test", "test_new")):
        script = CHECKOUT / f"scripts/manipt/base2new_{stage}.sh"
        arguments = [
            "bash",
            script,
            "eurosat",
            "3",
            "--backbone",
            tiny_model[0],
            "OPTIM.MAX_EPOCH",
            "1",
        ]
        process = subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (process.returncode, process.stderr) == (0, "")
        run = tmp_path / f"my output/base2new/{directory}/eurosat/shots_2/ManiPT/{RECIPE}/seed3"
        assert read_run_results(run)["per_class"][0]["name"] == (
            "red" if stage == "train" else "yellow"
        )


def test_each_trainer_module_has_scripts():
    for file in (CHECKOUT / "trainers").glob("[a-z]*.py"):
        for stage in STAGES:
            script = (CHECKOUT / f"scripts/{file.stem}/{stage}.sh").read_text()
            trainer = re.search(rf'{stage} (\w+) "\$@"', script)[1]
            assert METHODS[trainer].__module__ == f"manipt.trainers.{file.stem}"


def test_train_py_fails_with_one_line():
    arguments = [sys.executable, CHECKOUT / "tools/train.py", "--trainer", "CoOp", "OPTIM.LR"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 1
    assert re.fullmatch(r"error: settings come as KEY VALUE pairs.*\n", process.stderr)


def test_help_does_not_import_torch():
    code = "import sys, manipt.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_demo_compares_zero_shot_with_tuned(tiny_model, tmp_path, capsys):
    settings = ["MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH", "1"]
    main(["demo", "--output-dir", str(tmp_path), *settings])
    accuracies = re.findall(r"(?:CLIP|ManiPT|head) +([\d.]+)%", capsys.readouterr().out)
    trainers = "ZeroshotCLIP", "ManiPT", "KernelHead"
    stored = [read_run_results(tmp_path / name)["accuracy"] for name in trainers]
    assert [float(value) for value in accuracies] == pytest.approx(stored, abs=0.05)
