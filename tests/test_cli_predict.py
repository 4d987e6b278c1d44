"""`manipt predict` with `--reject-unknown` and `--zero-shot`."""

import json

import pytest
import torch
from PIL import Image

import manipt

from .support import CLASS_CODES, TINY_CLASS_NAMES, create_onnx_session, parse_csv, write_photos


def test_out_of_distribution_images_are_unknown_also_in_onnx(run_cli, tmp_path, assert_cli_error):
    run_cli("fit photos --output-dir run --precision fp32")
    write_photos(tmp_path / "new", [*CLASS_CODES, "other"], count=10, start_index=100)
    predictions = parse_csv(run_cli("predict run --reject-unknown --format csv new"))
    unknown = [row["path"] for row in predictions if row["label"] == "unknown"]
    assert sum("other" in path for path in unknown) == 10
    assert len(unknown) <= 13
    assert_cli_error(lambda: run_cli("evaluate run new"), "other", "--reject-unknown")
    evaluation = manipt.evaluate("run", "new", reject_unknown=True)
    assert evaluation.results["correct"] == 50 - len(unknown)
    assert_cli_error(
        lambda: run_cli("predict run new --reject-unknown --classes 0007 cat"), "trained on"
    )

    run_cli("export run --onnx model.onnx")
    session, model = create_onnx_session("model.onnx"), manipt.load("run")
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["unknown_below"])
    pixels = model.method.clip.normalize(
        torch.stack(model.decode_images(row["path"] for row in predictions))
    )
    (logits,) = session.run(None, {"pixels": pixels.numpy()})
    assert (logits.max(1) < threshold).tolist() == [
        row["label"] == "unknown" for row in predictions
    ]


def test_zero_shot_needs_no_run(run_cli, train, tiny_model, root, assert_cli_error):
    image = root / "eurosat/2750/c0/8.jpg"
    model = manipt.zero_shot(
        TINY_CLASS_NAMES[:3], tiny_model[0], template="a centered satellite photo of {}."
    )
    square = Image.open(image).resize((20, 20))  # The benchmark run would crop any other shape.
    assert torch.allclose(model.logits(square), manipt.load(train("ZeroshotCLIP")).logits(square))
    (row,) = parse_csv(run_cli(f"predict --zero-shot {image} --format csv --classes red green"))
    expected = manipt.zero_shot(["red", "green"], tiny_model[0]).predict(image)[0][0]
    assert (row["label"], float(row["probability"])) == (
        expected.label,
        pytest.approx(expected.probability, abs=1e-5),
    )
    assert_cli_error(lambda: run_cli(f"predict --zero-shot {image}"), "needs --classes")
    assert_cli_error(
        lambda: run_cli(f"predict --zero-shot {image} --reject-unknown --classes a b"),
        "kernel head",
    )
