"""A run that is killed, interrupted or out of disk space resumes to the same result."""

import json
import os
import random
import re
import signal
import subprocess
import sys

import pytest

from .processes import (
    ForkedProcess,
    record_executed_lines,
    run_with_file_size_limit,
    send_signal_at_line,
)
from .support import (
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    read_run_results,
)

TWO_SMALL_BATCHES = {"DATASET.NUM_SHOTS": 2, "DATALOADER.TRAIN_X.BATCH_SIZE": 3}
SETTINGS = {
    "ManiPT": TWO_SMALL_BATCHES,
    "PromptSRC": TWO_SMALL_BATCHES | {"TRAINER.PROMPTSRC.GPA_MEAN": 1},
}


@pytest.mark.parametrize(
    ("trainer", "signal_number", "sample_count"),
    [
        ("ManiPT", signal.SIGKILL, 20),
        ("PromptSRC", signal.SIGKILL, 20),
        ("ManiPT", signal.SIGINT, 4),
        ("PromptSRC", signal.SIGTERM, 4),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_resume_after_a_signal_at_a_random_line(
    build_train_arguments, train, tmp_path, monkeypatch, trainer, signal_number, sample_count
):
    """Half of the sampled lines are in `write_atomically`."""
    expected, trace_file, overrides = (
        tmp_path / "expected",
        tmp_path / "lines.json",
        SETTINGS[trainer],
    )
    arguments = build_train_arguments(trainer, expected, settings=overrides)
    assert (
        ForkedProcess(tmp_path / "cache", record_executed_lines, arguments, trace_file).wait()[0]
        == 0
    )
    lines, sample = (
        json.loads(trace_file.read_text()),
        random.Random(f"{trainer} {signal_number.name}").sample,
    )
    save_lines = [line for line, function in enumerate(lines) if function == "write_atomically"]

    last_epoch_line = max(
        line for line, function in enumerate(lines) if function == "Learner.end_epoch"
    )
    resume_count = 0
    for line in {
        last_epoch_line,
        *sample(save_lines, sample_count // 2),
        *sample(range(len(lines)), sample_count // 2),
    }:
        arguments, cache = (
            build_train_arguments(trainer, f"run{line}", settings=overrides),
            tmp_path / f"cache{line}",
        )
        exit_code, output = ForkedProcess(
            cache, send_signal_at_line, arguments, line, signal_number
        ).wait()
        assert exit_code == (-signal_number if signal_number == signal.SIGKILL else 130)
        assert "Traceback" not in output

        monkeypatch.setenv("MANIPT_CACHE", str(cache))
        run = train(trainer, f"run{line}", settings=overrides)
        assert are_tensors_equal(load_prompt_tensors(run), load_prompt_tensors(expected))
        assert read_run_results(run)["per_class"] == read_run_results(expected)["per_class"]
        assert not any(run.glob("*.partial"))
        assert not (run / "resume.safetensors").exists()
        resume_count += "Resuming" in (run / "log.txt").read_text()
    assert resume_count


def test_resume_restores_the_schedule_best_score_and_weight_average(train, monkeypatch):
    overrides = {
        "TRAINER.PROMPTSRC.GPA_MEAN": 2,
        "OPTIM.MAX_EPOCH": 5,
        "TEST.FINAL_MODEL": "best_val",
    }
    expected = train("PromptSRC", "expected", settings=overrides)
    interrupt_training(monkeypatch, lambda: train("PromptSRC", settings=overrides), epoch=3)
    run = train("PromptSRC", settings=overrides)

    def read_learning_rates(directory):
        return dict(re.findall(r"epoch \[(\d)/.* lr (\S+)", (directory / "log.txt").read_text()))

    assert read_learning_rates(run) == read_learning_rates(expected)
    assert len(set(read_learning_rates(run).values())) == 5
    assert are_tensors_equal(load_prompt_tensors(run), load_prompt_tensors(expected))


@pytest.mark.parametrize(
    ("max_bytes", "file"), [(1000, "config.yaml"), (20_000, "resume.safetensors")]
)
def test_full_disk_error_names_the_file_and_the_run_resumes(
    build_train_arguments, train, tmp_path, max_bytes, file
):
    exit_code, output = ForkedProcess(
        tmp_path / "cache", run_with_file_size_limit, build_train_arguments(), max_bytes
    ).wait()
    assert exit_code == 1
    assert output.endswith(f"{tmp_path / 'run' / file}'; free disk space, and repeat the command\n")
    assert are_tensors_equal(
        load_prompt_tensors(train()), load_prompt_tensors(train(directory="expected"))
    )


def test_full_disk_preserves_the_last_checkpoint(
    build_train_arguments, train, tmp_path, monkeypatch
):
    interrupt_training(monkeypatch, train, epoch=2)
    saved = (tmp_path / "run/resume.safetensors").read_bytes()
    arguments = build_train_arguments()
    process = ForkedProcess(tmp_path / "cache", run_with_file_size_limit, arguments, 20_000)
    exit_code, output = process.wait()
    assert exit_code == 1
    assert "free disk space" in output
    assert (tmp_path / "run/resume.safetensors").read_bytes() == saved


def test_read_only_root_and_cache_give_the_same_result_offline(
    build_train_arguments, train, root, tmp_path
):
    (cache := tmp_path / "locked").mkdir()
    for path in (cache, root, *root.rglob("*")):
        path.chmod(0o555)
    # The superuser must drop CAP_DAC_OVERRIDE for file permissions to apply.
    drop_privileges = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    arguments = [*drop_privileges, sys.executable, "-m", "manipt"]
    arguments += build_train_arguments(settings={"DATASET.DOWNLOAD": True})
    environment = os.environ | {"MANIPT_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    subprocess.run(arguments, env=environment, check=True)
    assert not any(cache.iterdir())
    assert are_tensors_equal(
        load_prompt_tensors(tmp_path / "run"), load_prompt_tensors(train(directory="expected"))
    )
