"""Class names and file names in `Classifier` and `manipt predict`."""

import sys

import pytest

import manipt
from manipt.cli import main

from .support import TINY_CLASS_NAMES, write_image
from .tiny_backbones import write_backbone


def test_predict_names_the_classes_that_are_new_to_the_head(train, root, capsys):
    run, image = train("CoOp", settings={"MODEL.KERNEL_HEAD": True}), root / "eurosat/2750/c0/8.jpg"
    capsys.readouterr()
    main(["predict", str(run), str(image), "--classes", "0 red", "Dark Green"])
    output = capsys.readouterr()
    assert output.err.startswith("warning: 1 of the 2 classes are new to the run")
    assert ": '0 red'. It was trained on 'red'" in output.err
    assert len(output.out.splitlines()) == 1
    with pytest.warns(manipt.ManiptWarning, match="'cyan'"):
        manipt.load(run, ["red", "cyan"])
    main(["predict", str(run), str(image), "--classes", *TINY_CLASS_NAMES[:2]])
    assert not capsys.readouterr().err


def test_names_with_the_same_tokens_are_rejected(tiny_model, train):
    names = ["R&D", "R&amp;D"]  # CLIP's tokenizer unescapes HTML.
    with pytest.raises(manipt.ManiptError, match="same tokens"):
        manipt.zero_shot(names, tiny_model[0])
    with pytest.raises(manipt.ManiptError, match="same tokens"):
        manipt.load(train("CoOp"), names)
    assert manipt.zero_shot(["C++", "C#"], tiny_model[0]).classnames == ["C++", "C#"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such file names")
def test_control_characters_in_file_names_are_escaped(tiny_model, tmp_path, capsys):
    for name in ("a\nb.jpg", "\x1b[31mc.jpg"):
        write_image(tmp_path / "new" / name, 0)
    (tmp_path / "new/\x1b[2Jbroken.jpg").write_text("not an image")
    arguments = ["predict", "--zero-shot", str(tmp_path / "new"), "--backbone", str(tiny_model[0])]
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "--classes", "red", "green"])
    output = capsys.readouterr()
    assert len(output.out.splitlines()) == 2
    assert r"a\nb.jpg" in output.out
    assert r"\x1b[2Jbroken.jpg" in output.err
    assert "\x1b" not in output.out + output.err + exit_info.value.code


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such file names")
def test_fit_and_evaluate_escape_control_characters(tiny_model, tmp_path, capsys):
    for label, name in enumerate(("\x1b[31mred", "green")):
        for index in range(5):
            write_image(tmp_path / "photos" / name / f"{index}.png", label, index)
    write_image(tmp_path / "photos/green/a\nb\x1b[2J.png", 0, 0)  # a duplicate of a red image
    write_image(tmp_path / "new/green/a\nb\x1b[2J.png", 0, 9)  # a mistake
    run = str(tmp_path / "run")
    arguments = [
        "fit",
        str(tmp_path / "photos"),
        "--output-dir",
        run,
        "--backbone",
        str(tiny_model[0]),
    ]
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    main([*arguments, "--skip-invalid"])
    main(["evaluate", run, str(tmp_path / "new")])
    output = "".join(capsys.readouterr()) + exit_info.value.code
    assert output.count(r"a\nb\x1b[2J.png") == 3
    assert "\x1b" not in output


def test_siglip_rejects_names_that_differ_only_in_punctuation(tmp_path):
    write_backbone(tmp_path, "siglip2")
    with pytest.raises(manipt.ManiptError, match=r"'C\+\+' and 'C#' have the same tokens"):
        manipt.zero_shot(["C++", "C#"], tmp_path)
