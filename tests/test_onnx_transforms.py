"""Graphs with int8 weights or with the preprocessing, in onnxruntime."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import manipt
from manipt.data.transforms import EvalTransform

from .support import create_onnx_session

ir = pytest.importorskip("onnx_ir")
transforms = pytest.importorskip("manipt.workflows.onnx_transforms")


def create_model(body, weights=None):
    header = (
        '<ir_version: 10, opset_import: ["" : 20]> graph (float[?,?,?,?] x) => (float[?,?,?,?] y)'
    )
    return ir.from_onnx_text(f"{header} {{ {body} }}", weights)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest"])
@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
def test_preprocessing_equals_pillow_for_any_size(interpolation, resize_mode):
    model, transform = (
        create_model("y = Identity(x)"),
        EvalTransform(32, interpolation, resize_mode),
    )
    transforms.prepend_preprocessing(model.graph, transform, [0] * 3, [1 / 255] * 3)
    session = create_onnx_session(ir.to_proto(model).SerializeToString())
    for size in [(32, 32), (1, 1), (7, 13), (33, 32), (32, 35), (301, 117), (41, 1001)]:
        images = np.random.default_rng(0).integers(0, 256, (2, *size, 3), dtype=np.uint8)
        (actual,) = session.run(None, {"image": images})
        expected = np.stack([transform(Image.fromarray(image)) for image in images])
        assert actual.shape == expected.shape
        errors = np.abs(actual - expected)
        # Where two pixels are equally near, rounding errors decide.
        assert np.mean(errors > 1.01) <= (0.07 if interpolation == "nearest" else 0.001), size


def test_int8_quarters_only_the_encoder_weights():
    generator = np.random.default_rng(0)
    weight, head = (generator.normal(size=s).astype("float32") for s in [(256, 512), (512, 2)])
    tensors = [ir.tensor(weight, name="weight"), ir.tensor(head, name="head")]
    model = create_model("h = MatMul(x, weight)\n y = MatMul(h, head)", tensors)
    original_size = ir.to_proto(model).ByteSize()
    transforms.quantize_weights(model.graph, [(512, 256)])
    content = ir.to_proto(model).SerializeToString()

    assert len(content) < 0.27 * original_size
    assert np.array_equal(model.graph.initializers["head"].const_value.numpy(), head)
    (actual,) = create_onnx_session(content).run(None, {"x": np.eye(256, dtype="f")[None, None]})
    assert np.linalg.norm(actual - weight @ head) < 0.01 * np.linalg.norm(weight @ head)


def test_command_reports_the_agreement_of_a_graph_for_plain_pixels(run_cli, assert_cli_error):
    run_cli("fit photos --output-dir run")
    output = run_cli("export run --onnx model.onnx --int8 --preprocess")
    assert re.search(r"agrees with the model on (\d+) of \1 images \(100\.0%\)", output)
    image = Image.open("photos/0007/1.png").resize((300, 170))
    (logits,) = create_onnx_session("model.onnx").run(None, {"image": np.asarray(image)[None]})
    assert logits.argmax() == manipt.load("run").logits(image).argmax()
    assert b".int8" in Path("model.onnx").read_bytes()

    Path("photos").rename("moved")
    assert_cli_error(lambda: run_cli("export run --onnx other.onnx --int8"), "add --images")
    assert_cli_error(lambda: run_cli("export run --output-dir model --int8"), "only to --onnx")
    assert not Path("other.onnx").exists()
