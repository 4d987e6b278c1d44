"""`manipt evaluate` on a fitted run."""

import json

import pytest
from PIL import Image

from .support import snapshot_directory, write_photos


def test_evaluate_scores_every_new_image_and_lists_misclassifications(
    run_cli, tmp_path, assert_cli_error
):
    run_cli("fit photos --output-dir run")
    before = snapshot_directory(tmp_path / "run")
    new_directory = write_photos(tmp_path / "new", count=4, start_index=100)
    (new_directory / "0007/100.png").rename(new_directory / "=1+1/wrong.png")
    training_image = (tmp_path / "run/train_images.txt").read_text().split()[0]
    Image.open(tmp_path / "photos" / training_image).save(
        new_directory / training_image.replace(".png", "-copy.bmp")
    )

    metrics = json.loads(run_cli("evaluate run new --format json"))
    assert (metrics["total"], metrics["accuracy"]) == (12, pytest.approx(100 * 11 / 12))
    assert [(m["path"], m["true_label"], m["label"]) for m in metrics["mistakes"]] == [
        ("=1+1/wrong.png", "=1+1", "0007")
    ]
    output = tmp_path / "run/evaluations/new"
    assert run_cli("evaluate run new --format csv") == (output / "predictions.csv").read_text()
    assert "=1+1/wrong.png: =1+1, taken for 0007" in run_cli("evaluate run new")
    assert {p.name for p in output.glob("[!.]*")} == {
        "predictions.csv",
        "confusion.png",
        "mistakes.png",
    }
    assert before.items() <= snapshot_directory(tmp_path / "run").items()
    assert_cli_error(lambda: run_cli("evaluate run photos"), "trained on every image")

    (tmp_path / "predictions.csv").write_text("user")
    assert "predictions-2.csv" in run_cli("evaluate run new --output-dir .")
    assert (tmp_path / "predictions.csv").read_text() == "user"
    assert_cli_error(lambda: run_cli("evaluate run new --output-dir run"), "holds a run")
