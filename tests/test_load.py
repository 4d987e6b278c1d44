"""`manipt.load`, and the inputs that its classifier accepts."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import manipt
from manipt.cli import main
from manipt.data.image_files import open_photo
from manipt.models import Clip

from .support import TINY_CLASS_NAMES, write_image, write_tiny_clip


def test_moved_run_predicts_without_data_or_side_effects(train, root, tmp_path, capsys):
    path = (root / "eurosat/2750/c0/8.jpg").rename(tmp_path / "photo.jpg")
    (root / "eurosat/2750/c0/8.jpg").write_bytes(path.read_bytes())
    run = train().rename(tmp_path / "moved")
    root.rename(tmp_path / "gone")
    capsys.readouterr()
    state = torch.get_rng_state()

    model = manipt.load(str(run))
    by_path, by_image = model.predict([path, Image.open(path)], top_k=5)

    assert dict(by_path) == pytest.approx(dict(by_image), abs=1e-6)  # rows may round differently
    assert sorted(label for label, _ in by_path) == sorted(TINY_CLASS_NAMES[:3])
    assert [p for _, p in by_path] == pytest.approx(
        model.logits(path).softmax(1)[0].sort().values.flip(0).tolist(), abs=1e-5
    )
    assert capsys.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(manipt.ManiptError, match="no description for 'violet'"):
        manipt.load(run, ["red", "violet"])
    with pytest.raises(manipt.ManiptError, match="cannot read the image"):
        model.logits([tmp_path / "absent.jpg"])


def test_every_input_type_gives_the_same_logits(train, tmp_path):
    path = tmp_path / "images/a.png"
    write_image(path, 0)
    model, array = manipt.load(train("CoOp")), np.array(Image.open(path))
    tensor, buffer = torch.tensor(array).permute(2, 0, 1), io.BytesIO()
    buffer.write(path.read_bytes())
    expected = model.logits(path)
    with path.open("rb") as file:
        inputs = [array, array / 255, array.astype("int64"), array.astype("uint16") * 257, tensor]
        inputs += [tensor / 255, path.read_bytes(), bytearray(path.read_bytes()), buffer, file]
        inputs += [str(path.parent), tensor[None], np.array([str(path)])]
        for image_input in inputs:
            assert torch.allclose(model.logits(image_input), expected, atol=1e-5)
        assert torch.allclose(model.logits(inputs[:-1]), expected.expand(12, -1), atol=1e-5)
    normalised, features = (tensor / 255 - 0.5) / 0.25, torch.zeros(512)
    for invalid_input in (
        None,
        3,
        {"a": 1},
        [[1]],
        b"x" * 9000,
        "x" * 9000,
        "",
        normalised,
        features,
    ):
        with pytest.raises(manipt.ManiptError) as caught:
            model.predict(invalid_input)
        assert len(str(caught.value)) < 400


def test_each_frame_of_an_animation_is_classified(train, tmp_path):
    frames = [Image.new("RGB", (9, 9), colour) for colour in ("red", "green", "blue")]
    frames[0].save(tmp_path / "a.gif", append_images=frames[1:], save_all=True)
    model = manipt.load(train("CoOp"))
    with Image.open(tmp_path / "a.gif") as animation:
        logits = model.logits(ImageSequence.Iterator(animation))
    assert torch.allclose(logits, model.logits(frames), atol=1e-5)


def test_weights_argument_locates_moved_weights(train, tiny_model, tmp_path):
    run = train("CoOp", flags=["--backbone", shutil.copytree(tiny_model[0], tmp_path / "old")])
    (tmp_path / "old").rename(tmp_path / "moved")
    assert manipt.load(run, weights=tmp_path / "moved").classnames == TINY_CLASS_NAMES[:3]


def test_the_same_weights_do_not_run_with_another_activation(
    train, evaluate, assert_cli_error, root, tmp_path
):
    directory = tmp_path / "clip"
    write_tiny_clip(directory)
    flags, image = ["--backbone", directory], root / "eurosat/2750/c0/8.jpg"
    run = train("CoOp", flags=flags)
    logits = manipt.load(run).logits(image)
    write_tiny_clip(directory, quick_gelu=False)
    assert torch.allclose(manipt.load(run).logits(image), logits, atol=1e-5)
    assert_cli_error(lambda: evaluate(run, "CoOp", flags=flags), '"quick_gelu": true')
    assert_cli_error(lambda: train("CoOp", flags=flags), "other activation")


def test_a_command_refuses_descriptions_that_it_would_ignore(train, root, assert_cli_error):
    arguments = ["predict", str(train("CoOp")), str(root), "--descriptions", "any.json"]
    assert_cli_error(lambda: main(arguments), "does not classify with descriptions")


def test_only_new_descriptions_are_encoded(train, monkeypatch):
    run, encoded, frozen_text = train(), [], Clip.frozen_text
    monkeypatch.setattr(Clip, "frozen_text", lambda c, t: encoded.extend(t) or frozen_text(c, t))
    saved = manipt.load(run).method.anchor
    manipt.load(run, ["red", "violet"], {"Violet": ["A purple thing."]})
    assert encoded == ["A purple thing."]
    (run / "prototypes.safetensors").unlink()
    assert torch.equal(manipt.load(run).method.anchor, saved)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("red", "list of"),
        (["red"], "100%"),
        (["red", "Red"], "twice"),
        (["a"] * 25_001, "limit of 25,000"),
    ],
    ids=["text", "one", "repeated", "too many"],
)
def test_bad_class_lists_are_refused(train, names, message):
    with pytest.raises(manipt.ManiptError, match=message):
        manipt.load(train("CoOp"), names)


@pytest.mark.parametrize("size", [(9000, 9000), (1, 101)])
def test_an_image_past_the_limits_is_refused_from_its_header(tmp_path, size):
    Image.new("1", size).save(path := tmp_path / "large.png")
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(manipt.ManiptError, match="80 megapixels or 100:1"):
        open_photo(path)


def test_photos_are_converted_to_upright_rgb(tmp_path):
    grey = np.arange(24, dtype="uint8").reshape(4, 6) * 10
    clean = Image.fromarray(grey).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    clean.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype("uint16") * 257).save(tmp_path / "deep.tiff")
    clean.convert("CMYK").save(tmp_path / "print.tiff")
    for name in ("turned.png", "deep.tiff", "print.tiff"):
        assert open_photo(tmp_path / name).tobytes() == clean.tobytes()
    assert open_photo(Image.new("RGBA", (1, 1))).getpixel((0, 0)) == (255, 255, 255)


def test_loading_and_predicting_work_under_inference_mode(train, root, monkeypatch):
    run, image = train(), root / "eurosat/2750/c0/8.jpg"
    expected = manipt.load(run).logits(image)
    monkeypatch.setattr("manipt.runs.build._models_in_use", {})
    with torch.inference_mode():
        assert torch.equal(manipt.load(run).logits(image), expected)
    assert train(directory="again").is_dir()
