"""No accuracy counts an image that the model was trained on."""

import shutil
from collections import Counter

import pytest
from PIL import Image

import manipt
from manipt import ManiptError
from manipt.cli import main
from manipt.data import image_set
from manipt.data.custom import signatures
from manipt.data.custom.images import read_images
from manipt.data.custom.sources import read_source
from manipt.runs.data import load_data
from manipt.runs.provenance import Provenance
from manipt.runs.settings import configure

from .image_trees import write_tree
from .support import TINY_CLASS_NAMES, read_run_results


def load_source_data(source, tiny, tmp_path):
    overrides = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "Own", "DATASET.ROOT": str(source)}
    overrides |= {"MODEL.BACKBONE.NAME": str(tiny[0]), "OUTPUT_DIR": str(tmp_path / "run")}
    return load_data(configure(overrides | {"DATASET.NUM_SHOTS": -1}), training=True)


def test_rare_classes_are_repeated_and_each_file_is_decoded_once(tiny_model, tmp_path, monkeypatch):
    counts = {"train/a": 1, "train/b": 12, "train/c": 5, "test/a": 1, "test/b": 3}
    decoded, decode = [], signatures.decode_image
    for module in (signatures, image_set):
        monkeypatch.setattr(
            module, "decode_image", lambda data: decoded.append(data) or decode(data)
        )
    data = load_source_data(write_tree(tmp_path / "photos", counts), tiny_model, tmp_path)
    assert Counter(data.get_images("train").labels.tolist()) == {0: 12, 1: 12, 2: 10}
    assert data.get_images("test").labels.tolist() == [0, 1, 1, 1]
    assert len(decoded) == len(set(decoded)) == 22


@pytest.fixture
def fit(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, output_directory, start=""):
        options = {"trainer": "CoOp", "backbone": str(tiny_model[0]), "epochs": 1, "shots": 4}
        return manipt.fit(
            source, output_directory, **options, settings={"MODEL.INIT_WEIGHTS": start}
        )

    return run


def count_scored_images(run, root, output_directory):
    flags = f"--model-dir {run} --config-file {run}/config.yaml --root {root}"
    main(["train", "--eval-only", *flags.split(), "--output-dir", str(output_directory)])
    return read_run_results(output_directory)["total"]


def test_an_evaluation_scores_all_that_was_not_trained_on(fit, tmp_path):
    photos = write_tree(tmp_path / "photos", {"a": 10, "b": 10})
    model = fit("photos", "run")
    shutil.copytree(photos, "moved")
    assert count_scored_images("run", "moved", tmp_path / "same") == model.held_out

    other = write_tree(tmp_path / "other", {"a": 6, "b": 1})
    assert count_scored_images("run", "other", tmp_path / "fresh") == 7
    for path in photos.glob("*/*.png"):
        Image.open(path).resize((52, 40)).save(other / path.parent.name / f"big{path.name}")
    shutil.rmtree(photos)
    assert count_scored_images("run", "other", tmp_path / "mixed") == 7 + 20 - 8


def test_training_images_of_ancestor_runs_are_not_scored(fit, tmp_path):
    counts = {"train/a": 2, "train/b": 2, "test/a": 2, "test/b": 2}
    first, second, third = (write_tree(tmp_path / name, counts) for name in "xyz")
    for earlier in (first, second):
        shutil.copy(earlier / "train/a/0.png", third / f"test/a/{earlier.name}.png")
    fit("x", "first")
    fit("y", "second", "first")
    shutil.rmtree("first")
    assert fit("z", "third", "second/prompts.safetensors").held_out == 4
    assert count_scored_images("third", "z", tmp_path / "again") == 4
    assert fit("z", "alone").held_out == 6

    shutil.copytree("y/train", "learned")
    with pytest.raises(ManiptError, match="trained on every image"):
        fit("learned", "fourth", "second")
    shutil.copy("second/prompts.safetensors", "lone.safetensors")
    with pytest.raises(ManiptError, match="give the whole directory"):
        fit("z", "fifth", "lone.safetensors")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_benchmarks_training_images_are_recognised_after_the_root_moved(
    train, root, tmp_path, has_manifest
):
    run = train("CoOp")
    if not has_manifest:
        (run / "manifest.json").unlink()
    images = root.rename(tmp_path / "moved") / "eurosat/2750"
    paths = [
        (f"c{label}/{index}.jpg", TINY_CLASS_NAMES[label])
        for label in range(3)
        for index in range(11)
    ]
    (images / "labels.csv").write_text("\n".join(["path,label", *map(",".join, paths)]))
    manifest = manipt.evaluate(run, images / "labels.csv").manifest
    trained = (run / "train_images.txt").read_text().split()
    assert {entry.path for entry in manifest.select("trained")} == set(trained)
    assert len(manifest.select("test")) == 33 - 12


def test_training_file_is_recognised_after_its_decoding_changed(tmp_path):
    images = read_images(read_source(write_tree(tmp_path, {"a": 1, "b": 1})))
    seen = images.signatures[:1].copy()
    seen["pixels"], seen["brightness"], seen["colour"] = b"0" * 64, 0, 0
    assert Provenance(seen).match(images) == {0: "trained"}


@pytest.mark.parametrize(("final_model", "validated_count"), [("best_val", 4), ("last_step", 0)])
def test_validation_images_that_selected_the_model_are_not_scored(
    tiny_model, tmp_path, final_model, validated_count
):
    counts = {f"{split}/{name}": 2 for split in ("train", "val", "test") for name in "ab"}
    photos = write_tree(tmp_path / "photos", counts)
    options = {"trainer": "CoOp", "backbone": str(tiny_model[0]), "epochs": 1, "find_groups": False}
    settings = {"TEST.FINAL_MODEL": final_model}
    manipt.fit(photos, tmp_path / "run", **options, settings=settings)
    manifest = manipt.evaluate(tmp_path / "run", photos, find_groups=False).manifest
    assert len(manifest.select("validated")) == validated_count
    assert len(manifest.select("test")) == 8 - validated_count

    settings["MODEL.INIT_WEIGHTS"] = str(tmp_path / "run")
    continued = manipt.fit(photos, tmp_path / "continued", **options, settings=settings)
    assert len(continued.manifest.select("val")) == 4


@pytest.mark.parametrize(
    ("trainer", "settings"), [("CoOp", {"TEST.FINAL_MODEL": "best_val"}), ("LinearProbe", {})]
)
def test_validation_images_of_a_benchmark_are_not_scored(train, root, trainer, settings):
    run = train(trainer, settings=settings)
    table = root / "eurosat/2750/labels.csv"
    rows = [f"c{c}/{i}.jpg,{TINY_CLASS_NAMES[c]}" for c in range(3) for i in range(6, 11)]
    table.write_text("\n".join(["path,label", *rows]))
    manifest = manipt.evaluate(run, table).manifest
    expected = {f"c{label}/{index}.jpg" for label in range(3) for index in (6, 7)}
    assert {entry.path for entry in manifest.select("validated")} == expected
    assert len(manifest.select("test")) == 9
