"""Runs stored by a release open in every later release.

format_1/ holds one ManiPT run on OpenAI's ViT-B/16, finished and after two of its three epochs,
with its generated images and model-written descriptions. format_1_logits.json has the fp32 logits
that release 0.1.0 computes from the finished run. Never regenerate these files.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import manipt
from manipt.cli import main
from manipt.runs.prompts import read_tensors, write_tensors

from .support import load_prompt_tensors, read_run_results

LOGITS_FILE = Path(__file__).with_name("format_1_logits.json")


@pytest.fixture(autouse=True)
def use_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "saved"))


def repeat_run(run, output_directory, *flags):
    main(["train", "--config-file", f"{run}/config.yaml", "--output-dir", output_directory, *flags])
    return Path(output_directory)


@pytest.mark.real_weights
def test_a_finished_run_predicts_is_evaluated_and_is_known_as_finished(capsys):
    expected = json.loads(LOGITS_FILE.read_text())
    logits = manipt.load("finished", precision="fp32").logits(list(expected))
    # The relative term covers the rounding of another processor, about 1.5e-5 for these logits.
    torch.testing.assert_close(logits, torch.tensor(list(expected.values())), atol=1e-5, rtol=1e-6)
    tested = repeat_run("finished", "tested", "--eval-only", "--model-dir", "finished")
    assert (
        read_run_results(tested)["per_class"]
        == read_run_results(repeat_run("finished", "finished"))["per_class"]
    )
    assert "finished is already finished" in capsys.readouterr().out


@pytest.mark.real_weights
@pytest.mark.parametrize(("native_bf16", "tolerance"), [(False, 0.01), (True, 0.3)])
def test_an_unfinished_run_resumes(emulate_cpu, native_bf16, tolerance):
    emulate_cpu(native_bf16)
    saved = safetensors.torch.load_file("unfinished/resume.safetensors")
    resumed = load_prompt_tensors(repeat_run("unfinished", "unfinished"))
    for name, final in load_prompt_tensors(Path("finished")).items():
        last_step = (final - saved[f"method/{name}"]).norm()
        assert (final - resumed[name]).norm() < tolerance * last_step


def test_a_newer_version_is_refused_by_name():
    path = Path("finished/prompts.safetensors")
    learned, metadata = read_tensors(path)
    write_tensors(path, learned, {**metadata, "format_version": "2"})
    with pytest.raises(manipt.ManiptError, match="format version 2 and this release reads 1"):
        manipt.load("finished")
