"""`manipt drift`."""

import json

import numpy as np
import pytest
import torch

from manipt import ManiptError
from manipt.cli import main
from manipt.method import unit
from manipt.models.vision import VisionTransformer
from manipt.workflows.drift import compute_drift
from manipt.workflows.reproduce.jobs import Job

from .support import TINY_CLASS_NAMES, read_run_results, snapshot_directory


def compute_reference_drift(z, h, rank):
    mu = z.mean(0)
    v = np.linalg.svd(z - mu, full_matrices=False)[2][:rank].T
    outside = np.eye(z.shape[1]) - v @ v.T
    ratio = [(((x - mu) @ outside) ** 2).sum() / (((x - mu) ** 2).sum() + 1e-12) for x in (z, h)]
    return ratio[1] - ratio[0]


@pytest.mark.parametrize(("images", "rank"), [(200, 8), (200, 39), (20, 18)])
def test_drift_matches_the_reference_and_is_zero_for_equal_features(images, rank):
    torch.manual_seed(0)
    frozen = unit(torch.randn(images, 40) * torch.linspace(0.1, 2, 40) + 1)
    tuned = unit(frozen + 0.05 * torch.randn(images, 40))
    expected = compute_reference_drift(frozen.double().numpy(), tuned.double().numpy(), rank)
    assert compute_drift(frozen, tuned, rank) == pytest.approx(expected, abs=1e-10)
    assert compute_drift(frozen, frozen, rank) == 0


@pytest.mark.parametrize(("images", "rank"), [(20, 19), (200, 40), (200, 0)])
def test_invalid_rank_is_rejected(images, rank):
    with pytest.raises(ManiptError, match="support ranks up to"):
        compute_drift(torch.ones(images, 40), torch.ones(images, 40), rank)


def test_the_command_measures_new_classes_and_saves_features(
    train, evaluate, tmp_path, assert_cli_error
):
    run = train(
        directory=Job("base2new_train", "ManiPT", "eurosat", 1, tmp_path / "output", 4).directory
    )
    assert_cli_error(lambda: main(["drift", str(run)]), "9 images", "not 32")
    main(["drift", str(run), "--ranks", "2", "--save", str(tmp_path / "saved.npz")])
    saved, summary = np.load(tmp_path / "saved.npz"), json.loads((run / "drift.json").read_text())
    assert list(saved["classnames"]) == TINY_CLASS_NAMES[3:]
    assert (saved["predicted"] == saved["labels"]).sum() == read_run_results(evaluate(run))[
        "correct"
    ]
    assert summary["drift"]["2"] == pytest.approx(
        compute_reference_drift(saved["frozen"], saved["tuned"], 2), abs=1e-4
    )
    cosines = (saved["frozen"] * saved["prompted"]).sum(1)
    assert summary["cosine"]["prompted"]["5th_percentile"] == pytest.approx(
        np.percentile(cosines, 5)
    )
    assert summary["cosine"]["tuned"]["mean"] == pytest.approx(np.sqrt((1 + cosines) / 2).mean())
    main(["report", str(tmp_path / "output")])
    assert (tmp_path / "output/figures/drift.png").exists()


@pytest.mark.parametrize(
    "trainer", ["ManiPTPlus", "PromptSRC", "CoPrompt", "TAC", "TAP", "MMRL", "CLIPLoRA"]
)
def test_features_and_drift_take_no_more_tuned_passes_than_a_test(
    train, evaluate, monkeypatch, trainer
):
    tuned = {"TRAINER.MANIPT_PLUS.NEW_CLASSES": "tuned"} if trainer == "ManiPTPlus" else {}
    run, passes, forward = train(trainer, settings=tuned), [], VisionTransformer.forward

    def count_forward(tower, stem, *prompts, **options):
        passes.extend(prompts)  # A frozen pass has no prompts.
        return forward(tower, stem, *prompts, **options)

    def count_passes(command):
        passes.clear()
        command()
        return len(passes)

    monkeypatch.setattr(VisionTransformer, "forward", count_forward)
    features = {"TEST.SAVE_FEATURES": "test"}
    assert (plain := count_passes(lambda: evaluate(run, trainer)))
    assert count_passes(lambda: evaluate(run, trainer, "saved", settings=features)) == plain
    assert count_passes(lambda: main(["drift", str(run), "--ranks", "2"])) == plain
    validated = tuned | {"TEST.VALIDATE": True, "TEST.SAVE_FEATURES": "val"}
    assert (
        count_passes(lambda: train(trainer, settings=validated)) == plain
    )  # Each split is one batch.
    alone, beside = (run.with_name(name) / "predictions.csv" for name in ("new", "saved"))
    assert beside.read_text() == alone.read_text()


def test_a_text_only_method_has_no_drift_and_shows_its_sparsity(train, capsys):
    run = train("SparseKgCoOp")
    main(["drift", str(run), "--ranks", "2"])
    printed = capsys.readouterr().out
    assert "drift at rank 2: 0.0000" in printed
    assert f"context_sparsity: {read_run_results(run)['context_sparsity']:.4f}" in printed


def test_sample_is_labelled_and_never_replaces_the_full_measurement(train, capsys):
    run = train()
    main(["drift", str(run), "--ranks", "2", "--limit", "5"])
    output = capsys.readouterr().out
    assert "a sample of 5 of the 9 test images" in output
    assert "(on 5 images)" in output
    main(["drift", str(run), "--ranks", "2"])
    assert "Measured on all 9 test images" in capsys.readouterr().out
    before = snapshot_directory(run)
    main(["drift", str(run), "--ranks", "2", "--limit", "5"])
    assert snapshot_directory(run) == before


def test_tree_measures_each_base_class_run_once(
    train, evaluate, tmp_path, capsys, assert_cli_error
):
    first, second = train(directory="tree/a"), train("CoOp", "tree/b/c")
    evaluate(first, directory="tree/new")
    train("ZeroshotCLIP", "tree/zero-shot")
    (first / "drift.json").write_text("my notes")
    arguments = ["drift", str(tmp_path / "tree"), "--ranks", "2", "--figure-format", "pdf"]
    assert_cli_error(lambda: main(arguments), "1 of 2 runs failed")
    assert (first / "drift.json").read_text() == "my notes"
    (first / "drift.json").unlink()
    capsys.readouterr()
    main(arguments)
    assert f"measured already: {second}" in capsys.readouterr().out
    assert sorted(path.parent for path in tmp_path.rglob("drift.pdf")) == [first, second]
    assert_cli_error(lambda: main([*arguments, "--save", str(tmp_path / "features")]), "is a tree")
