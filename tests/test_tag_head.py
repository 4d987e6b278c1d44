"""Several tags per image, and one class, from the solver to the commands."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import manipt
from manipt.inference.tag_metrics import score_tags
from manipt.method.head import Head
from manipt.method.tag_head import fit_tag_head
from manipt.models.precision import CPU

from .support import create_onnx_session, parse_csv, read_run_results, write_photos

TAGS = ["blue", "green", "red"]


def write_tagged_images(directory, repeat_count, seed):
    """Write noisy images in which each tag is a bright channel, and return paths and 0/1 rows."""
    directory.mkdir()
    generator = np.random.default_rng(seed)
    rows = np.array(list(product([0, 1], repeat=3)) * repeat_count)
    lines = ["path,tags"]
    for index, row in enumerate(rows):
        pixels = 170 * row[::-1] + generator.integers(0, 80, (16, 16, 3))
        Image.fromarray(pixels.astype("uint8")).save(directory / f"{index:02}.png")
        lines.append(f"{index:02}.png,{';'.join(np.compress(row, TAGS)) or 'none'}")
    (directory / "tags.csv").write_text("\n".join(lines))
    return sorted(directory.glob("*.png")), rows


def test_probabilities_are_calibrated_and_rare_tags_stay_finite():
    generator = torch.Generator().manual_seed(0)
    has_tag = torch.rand(900, 5, generator=generator) < torch.tensor([0.5, 0.2, 0.1, 0, 1])
    features = has_tag.float() @ torch.randn(5, 24, generator=generator)
    features += 1.5 * torch.randn(900, 24, generator=generator)
    scores = 20 + torch.randn(900, 5, generator=generator) + has_tag
    has_tag[0, 3] = True
    sizes, names = {"final": 8, "mean": 16}, list("abcde")
    tensors, _ = fit_tag_head(features[:200], sizes, scores[:200], 100, has_tag[:200])
    logits = Head(tensors, names, names, CPU)(features[200:], scores[200:])
    probabilities, expected = logits.sigmoid(), has_tag[200:].float()
    torch.testing.assert_close(probabilities.mean(0), expected.mean(0), atol=0.05, rtol=0)
    assert ((probabilities >= tensors["tag_thresholds"]) == expected).float().mean(0).min() > 0.85
    subset = Head(tensors, names, ["c", "a"], CPU)(features[200:], scores[200:, [2, 0]])
    torch.testing.assert_close(subset, logits[:, [2, 0]], atol=1e-3, rtol=0)


def test_metrics_of_tags():
    logits = torch.tensor([[3.0, -1], [2, 1], [1, -2]])
    labels, thresholds = torch.tensor([0, 2, 1]), torch.tensor([0.8, 0.2])
    predictions, results, names = score_tags(logits, thresholds, "ab", labels, ["a; b", "a", "b"])
    assert [names[label] for label in predictions.labels] == ["a; b", "a; b", "none"]
    assert results["mean_average_precision"] == pytest.approx(100 * ((1 + 2 / 3) / 2 + 1) / 2)
    assert (results["correct"], results["macro_f1"]) == (1, pytest.approx(75))


def test_commands_take_tags(run_cli, tmp_path, assert_cli_error):
    write_tagged_images(tmp_path / "tagged", 6, seed=0)
    paths, rows = write_tagged_images(tmp_path / "new", 2, seed=1)
    command = "fit tagged/tags.csv --output-dir run --precision fp32"
    assert_cli_error(lambda: run_cli(f"{command} --shots 2"), "--shots does not apply")
    assert_cli_error(lambda: run_cli(f"{command} --epochs 1"), "several tags per image")
    assert "Mean average precision on" in run_cli(command)
    assert read_run_results(Path("run"))["mean_average_precision"] > 95
    assert "Weakest tags" in run_cli(command)

    predicted = parse_csv(run_cli("predict run new --format csv"))
    for path, row in zip(paths, rows, strict=True):
        labels = [p["label"] for p in predicted if p["path"].endswith(path.name)]
        assert sorted(labels) == (np.compress(row, TAGS).tolist() or ["none"])
    results = json.loads(run_cli("evaluate run new/tags.csv --format json --no-find-groups"))
    assert (results["mean_average_precision"], results["correct"]) == (100, 16)
    assert_cli_error(lambda: run_cli("predict run new --reject-unknown"), "not apply to tags")
    assert_cli_error(lambda: run_cli("predict run new --classes red cat"), "scores only")
    assert_cli_error(lambda: run_cli("evaluate run photos"), "must be a table")

    run_cli("export run --onnx model.onnx")
    session, model = create_onnx_session("model.onnx"), manipt.load("run")
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["tag_thresholds"])
    pixels = model.method.clip.normalize(torch.stack(model.decode_images(paths)))
    probabilities = torch.tensor(session.run(None, {"pixels": pixels.numpy()})[0]).sigmoid()
    torch.testing.assert_close(probabilities, model.predict_proba(paths), atol=1e-3, rtol=0)
    assert ((probabilities.numpy() >= thresholds) == rows).all()


def test_estimator_takes_a_matrix(tiny_model, tmp_path):
    paths, rows = write_tagged_images(tmp_path / "tagged", 5, seed=0)
    model = manipt.FewShotClassifier(str(tiny_model[0]), classnames=TAGS)
    assert model.fit(paths[:32], rows[:32]).score(paths[32:], rows[32:]) == 1
    assert (model.predict_proba(paths[-1]) > model.tag_thresholds_).all()
    for lists in ([["red"], ["red", "blue"]], [["red", "green"], ["red", "blue"]]):
        with pytest.raises(ValueError, match="MultiLabelBinarizer"):
            model.fit(paths[:2], lists)
    is_known = rows.sum(1) == 1
    model.fit(np.array(paths)[is_known], rows[is_known].argmax(1))
    assert model.find_unknown(paths[:8]).tolist() == (~is_known[:8]).tolist()


def test_one_directory_gives_a_model_that_flags_other_images(run_cli, tmp_path, assert_cli_error):
    write_photos(tmp_path / "parts", ["good"], count=30)
    write_photos(tmp_path / "new", ["good", "dent", "rust"], count=10, start_index=100)
    assert "There is one class, good" in run_cli("fit parts/good --output-dir run")
    labels = [row["label"] for row in parse_csv(run_cli("predict run new --format csv"))]
    assert labels[:10] + labels[20:] == ["unknown"] * 20
    assert labels[10:20].count("good") >= 8
    evaluation = manipt.evaluate("run", "new", find_groups=False)
    assert evaluation.results["auroc"] == 100
    assert evaluation.results["correct"] == 20 + labels.count("good")
    good_results = manipt.evaluate("run", "new/good", find_groups=False).results
    assert (good_results["correct"], good_results["total"]) == (labels.count("good"), 10)
    write_photos(tmp_path / "renamed", ["ok"], count=2, start_index=200)
    assert_cli_error(lambda: run_cli("evaluate run renamed"), "but not the run's class good")
    assert_cli_error(lambda: run_cli("fit parts/good --output-dir few --shots 3"), "not 3")
    assert not Path("few").exists()
    assert_cli_error(lambda: run_cli("evaluate run photos"), "but not the run's class good")
    assert_cli_error(lambda: run_cli("fit parts --output-dir other --epochs 1"), "only the class")
