"""`manipt fit`: its defaults, its label check and refitting."""

import shutil

import manipt
from manipt.config.load import read_yaml
from manipt.data.custom import signatures
from manipt.inference.tables import read_predictions
from manipt.models.vision import VisionTransformer
from manipt.training import execute

from .support import CLASS_CODES, parse_csv, read_run_results, snapshot_directory, write_photos


def test_default_trainer_is_the_kernel_head_and_epochs_select_manipt(run_cli, tmp_path):
    assert "(95% interval" in run_cli("fit photos --output-dir run")
    run = tmp_path / "run"
    assert (read_run_results(run)["trainer"], read_run_results(run)["accuracy"]) == (
        "KernelHead",
        100,
    )
    assert len((run / "train_images.txt").read_text().split()) == 75
    assert len(parse_csv((run / "predictions.csv").read_text())) == read_run_results(run)["total"]
    for name, flags, trainer, has_head in (
        ("tuned", "--epochs 1", "ManiPT", True),
        ("plain", "--epochs 1 --trainer CoOp", "CoOp", False),
        ("both", "--epochs 1 --trainer CoOp --head", "CoOp", True),
    ):
        run_cli(f"fit photos --output-dir {name} --shots 4 {flags}")
        assert read_run_results(tmp_path / name)["trainer"] == trainer
        assert (manipt.load(name).method.head is not None) == has_head
        prediction_rows = read_predictions(tmp_path / name / "predictions.csv")
        assert read_run_results(tmp_path / name)["total"] == len(prediction_rows) > 0
        if has_head:
            assert read_run_results(tmp_path / name)["accuracy"] == 100
        else:
            predicted = manipt.load(name).predict([f"photos/{row.path}" for row in prediction_rows])
            assert [prediction.label for (prediction,) in predicted] == [
                row.label for row in prediction_rows
            ]


def test_one_image_per_class_gives_a_model_without_accuracy(run_cli, tmp_path, assert_cli_error):
    write_photos(tmp_path / "few", count=1)
    for _ in range(2):
        assert "there is no accuracy" in run_cli("fit few --output-dir run")
    assert manipt.evaluate("run", "photos").accuracy == 100
    assert_cli_error(
        lambda: run_cli("predict run photos --reject-unknown"), "two or more training images"
    )


def test_mislabelled_training_image_is_reported(run_cli, tmp_path):
    write_photos(tmp_path / "split/train", count=12)
    write_photos(tmp_path / "split/test", count=2, start_index=50)
    (tmp_path / "split/train/0007/3.png").rename(tmp_path / "split/train/SKU-1043/odd.png")
    line = "train/SKU-1043/odd.png: SKU-1043, looks like 0007"
    assert line in run_cli("fit split --output-dir run")
    assert line in run_cli("evaluate run photos")
    assert len(parse_csv((tmp_path / "run/suspects.csv").read_text())) == 1


def test_refit_encodes_only_new_images_and_preserves_user_files(
    run_cli, tmp_path, assert_cli_error, monkeypatch
):
    run_cli("fit photos --output-dir run --epochs 1 --shots 2")
    run_cli("fit photos --output-dir run --overwrite")
    (tmp_path / "run/notes.csv").write_text("user")
    write_photos(tmp_path / "more", [*CLASS_CODES, "new"], count=3, start_index=100)
    shutil.copytree(tmp_path / "more", tmp_path / "photos", dirs_exist_ok=True)
    encoded, decoded, stem, decode = [], [], VisionTransformer.stem, signatures.decode_image
    monkeypatch.setattr(
        VisionTransformer, "stem", lambda t, x: encoded.append(len(x)) or stem(t, x)
    )
    monkeypatch.setattr(signatures, "decode_image", lambda b: decoded.append(b) or decode(b))
    monkeypatch.setattr("manipt.inference.scoring.NEAR_TIE", 0)

    assert_cli_error(lambda: run_cli("fit photos --output-dir run"), "--overwrite")
    run_cli("fit photos --output-dir run --overwrite")
    assert (sum(encoded), len(decoded)) == (12, 12)
    assert "new" in manipt.load("run").classnames
    assert (tmp_path / "run/notes.csv").read_text() == "user"
    assert read_yaml(tmp_path / "run/config.yaml")["OUTPUT_DIR"] == "run"
    assert "already finished" in run_cli("fit photos --output-dir run")


def test_failed_overwrite_preserves_the_old_run(run_cli, tmp_path, monkeypatch, assert_cli_error):
    run_cli("fit photos --output-dir run")
    before = snapshot_directory(tmp_path / "run")

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(execute, "write_json", raise_disk_full)
    assert_cli_error(
        lambda: run_cli("fit photos --output-dir run --shots 2 --overwrite"), "free disk space"
    )
    assert snapshot_directory(tmp_path / "run") == before
