"""A run directory detects corrupt files, other settings and concurrent jobs."""

import pytest

from manipt.cli import main

from .processes import (
    ForkedProcess,
)
from .support import (
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    read_run_results,
    snapshot_directory,
    truncate_file,
)


def test_changed_settings_do_not_reuse_a_stored_result(train, assert_cli_error):
    before = snapshot_directory(run := train())
    assert_cli_error(lambda: train(settings={"OPTIM.LR": 0.1}), "OPTIM.LR 0.0025, not 0.1")
    assert_cli_error(lambda: train("CoOp"), "TRAINER.NAME 'ManiPT'")
    assert snapshot_directory(run) == before


def test_truncated_checkpoint_is_reported_and_preserved(
    train, assert_cli_error, tmp_path, monkeypatch
):
    interrupt_training(monkeypatch, train, epoch=2)
    truncate_file(checkpoint := tmp_path / "run/resume.safetensors")
    assert_cli_error(train, f"{checkpoint} is damaged", "delete it")
    checkpoint.unlink()
    assert are_tensors_equal(
        load_prompt_tensors(train()), load_prompt_tensors(train(directory="expected"))
    )


@pytest.mark.parametrize("file", ["prompts.safetensors", "results.json", "inputs.json"])
def test_truncated_file_of_a_finished_run_is_reported_and_preserved(train, assert_cli_error, file):
    truncate_file((run := train()) / file)
    before = snapshot_directory(run)
    assert_cli_error(train, str(run / file))
    assert snapshot_directory(run) == before


def test_concurrent_jobs_share_a_cache_and_an_output_directory(
    build_train_arguments, train, tmp_path
):
    jobs = [
        ForkedProcess(
            tmp_path / f"job{index}",
            main,
            build_train_arguments(directory=directory),
            cache=tmp_path / "shared",
        )
        for index, directory in enumerate(("run", "run", "other"))
    ]
    for exit_code, output in [job.wait() for job in jobs]:
        assert exit_code == 0 or output.startswith("error: another job is running")
    expected = train(directory="expected")
    for run in (tmp_path / "run", tmp_path / "other"):
        assert are_tensors_equal(load_prompt_tensors(run), load_prompt_tensors(expected))
        assert read_run_results(run)["per_class"] == read_run_results(expected)["per_class"]
        assert (run / "log.txt").read_text().count("=> result") == 1


def test_resume_with_other_settings_does_not_advise_overwrite(train, tmp_path, monkeypatch):
    interrupt_training(monkeypatch, lambda: train("CoOp"), 2)
    with pytest.raises(SystemExit, match=r"OPTIM\.LR .* or omit --resume$"):
        train("CoOp", "other", ["--resume", tmp_path / "run"], {"OPTIM.LR": 0.1})
