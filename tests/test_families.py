"""Tests of the SigLIP and generic families against open_clip, from loading to export."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata

import open_clip
import pytest
import torch
from PIL import Image
from torchvision.transforms import Compose, InterpolationMode, Resize

import manipt
from manipt import ManiptError
from manipt.cli import main
from manipt.models import Backbone, Clip, Images, find_backbone
from manipt.models import clip as clip_module
from manipt.models.families import Family

from .image_trees import write_tree
from .real_weights import load_open_clip_model
from .support import TINY_CLASS_NAMES, create_onnx_session
from .tiny_backbones import ARCHITECTURES, write_backbone


@pytest.fixture(scope="module")
def get_backbone(tmp_path_factory):
    """Map an architecture's name to its directory, open_clip's model and its preprocessing."""

    @cache
    def build(architecture):
        directory = tmp_path_factory.mktemp(architecture)
        return directory, *write_backbone(directory, architecture)

    return build


@pytest.fixture
def photos(tmp_path):
    write_tree(tmp_path / "photos", {"red": 4, "green": 4})
    return sorted(path for path in (tmp_path / "photos").glob("*/*"))


def copy_with_text_config(directory, target, overrides):
    """Copy a model's `directory` to `target`, with `overrides` in its `text_cfg`."""
    file = shutil.copytree(directory, target) / "open_clip_config.json"
    config = json.loads(file.read_text())
    config["model_cfg"]["text_cfg"] |= overrides
    file.write_text(json.dumps(config))
    return str(target)


def compute_reference_logits(model, preprocess, tokenizer, files, names):
    pixels = torch.stack([preprocess(Image.open(file)) for file in files])
    tokens = tokenizer([f"a photo of a {name.replace('_', ' ')}." for name in names])
    with torch.no_grad():
        images = model.encode_image(pixels, normalize=True)
        cosines = images @ model.encode_text(tokens, normalize=True).T
        bias = getattr(model, "logit_bias", None)
        return model.logit_scale.exp() * cosines + (0 if bias is None else bias)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_zero_shot_logits_match_open_clip(get_backbone, photos, architecture):
    directory, model, preprocess = get_backbone(architecture)
    tokenizer = open_clip.get_tokenizer(f"local-dir:{directory}")
    state = torch.get_rng_state()
    classifier = manipt.zero_shot(TINY_CLASS_NAMES, directory, precision="fp32")
    assert torch.equal(state, torch.get_rng_state())
    assert (classifier.method.clip.backbone.family is Family.SIGLIP) == ("siglip" in architecture)
    backbone = find_backbone(str(directory))
    if backbone.resize_mode == "shortest":  # `zero_shot` resizes the whole image instead.
        interpolation = InterpolationMode(backbone.interpolation)
        preprocess = Compose([Resize([backbone.image_size] * 2, interpolation), preprocess])
    expected = compute_reference_logits(model, preprocess, tokenizer, photos, TINY_CLASS_NAMES)
    torch.testing.assert_close(classifier.logits(photos), expected, atol=1e-4, rtol=0)
    with pytest.raises(ManiptError, match="tokens and this backbone takes"):
        classifier.method.clip.frozen_text(["a " * 80])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_head_fits_and_reloads(get_backbone, photos, tmp_path, architecture):
    fitted = manipt.fit(
        tmp_path / "photos", tmp_path / "run", backbone=get_backbone(architecture)[0]
    )
    assert [prediction.label for (prediction,) in fitted.predict(photos)] == [
        p.parent.name for p in photos
    ]
    loaded = manipt.load(tmp_path / "run")
    torch.testing.assert_close(loaded.logits(photos), fitted.logits(photos))
    assert (loaded.method.clip.vision.inner_sizes == (48, 48)) == (architecture == "no_maps")


@pytest.mark.parametrize(
    ("architecture", "trainer"),
    [
        ("convnext", "KernelHead"),
        ("naflex", "LinearProbe"),
        ("siglip2", "MaPLe"),
        ("siglip", "CoCoOp"),
    ],
)
def test_the_exported_graph_gives_the_same_logits(
    get_backbone, train, photos, tmp_path, architecture, trainer
):
    run = train(
        trainer,
        flags=["--backbone", get_backbone(architecture)[0]],
        settings={"OPTIM.MAX_EPOCH": 1},
    )
    main(["export", str(run), "--onnx", str(tmp_path / "model.onnx")])
    model = manipt.load(run, precision="fp32")
    pixels = model.method.clip.normalize(torch.stack(model.decode_images(photos[2:5])))
    session = create_onnx_session(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"pixels": pixels.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model.logits(photos[2:5]), atol=2e-3, rtol=0)


def test_a_linear_probe_trains_evaluates_and_predicts(get_backbone, photos, tmp_path, capsys):
    source, run = str(tmp_path / "photos"), str(tmp_path / "run")
    flags = ["--trainer", "LinearProbe", "--backbone", str(get_backbone("bert")[0])]
    main(["fit", source, "--output-dir", run, *flags])
    capsys.readouterr()
    main(["evaluate", run, source])
    assert "100.0" in capsys.readouterr().out
    main(["predict", run, str(photos[0])])
    assert "green" in capsys.readouterr().out.replace(str(photos[0]), "")


@pytest.mark.parametrize("trainer", ["CoOp", "ManiPT"])
def test_prompt_methods_raise_before_the_download(train, assert_cli_error, monkeypatch, trainer):
    monkeypatch.setattr(Backbone, "fetch", lambda self: pytest.fail("it fetched the weights"))
    flags = ["--backbone", "convnext_base"]
    assert_cli_error(
        lambda: train(trainer, flags=flags), trainer, "only frozen features", "KernelHead"
    )


def test_generic_encoders_reject_prompts_and_edits(get_backbone):
    clip = Clip(find_backbone(str(get_backbone("eva")[0])))
    images, vectors = Images(clip.vision, torch.zeros(2, 3, 56, 56)), torch.zeros(1, 2, 48)
    for call in (
        lambda: images.prompted(vectors),
        lambda: images.encode(extra=vectors[0]),
        lambda: clip.vision.layers("q"),
        lambda: clip.text.prepare([[1]]),
        lambda: clip.text(clip.text.prepare_sentences(["red"]), vectors[0]),
    ):
        with pytest.raises(ManiptError, match="only frozen features"):
            call()


def test_mismatched_weights_and_unknown_options_raise(get_backbone, tmp_path):
    directory, other = (
        get_backbone("eva")[0],
        get_backbone("coca")[0] / "open_clip_model.safetensors",
    )
    with pytest.raises(ManiptError, match="does not hold open_clip weights"):
        Clip(find_backbone(str(directory), str(other)))
    with pytest.raises(ManiptError, match=r"open_clip cannot build.*novelty"):
        Clip(find_backbone(copy_with_text_config(directory, tmp_path / "newer", {"novelty": 1})))


@pytest.mark.parametrize("component", ["tokenizer", "model", "kernel"])
def test_remote_code_is_never_executed(get_backbone, tmp_path, monkeypatch, component):
    """Not even for a user who would agree when transformers asks."""
    monkeypatch.setattr("builtins.input", lambda _: "y")
    directory, marker = tmp_path / "model", tmp_path / "ran"
    overrides = {
        "tokenizer": {"tokenizer_kwargs": {"trust_remote_code": True}},
        "model": {"hf_model_name": str(directory)},
        "kernel": {"hf_model_config": {"_attn_implementation": str(directory)}},
    }
    copy_with_text_config(get_backbone("bert")[0], directory, overrides[component])
    (directory / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    if component == "tokenizer":
        (directory / "tokenizer.json").unlink()
        config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
    else:
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
        (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ManiptError, match=r"no tokenizer|runs none from the hub"):
        Clip(find_backbone(str(directory))).frozen_text(["red"])
    assert not marker.exists()


def test_missing_library_is_reported_before_the_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ManiptError, match=r"transformers is not installed.*\[hf\]"):
        find_backbone("xlm-roberta-base-ViT-B-32")


@pytest.mark.parametrize("architecture", ["siglip2", "bert"])
def test_cached_texts_depend_on_the_tokenizer(get_backbone, tmp_path, architecture):
    directory = shutil.copytree(get_backbone(architecture)[0], tmp_path / "model")
    before = Clip(find_backbone(str(directory))).frozen_text(["red", "blue"])
    text = (directory / "tokenizer.json").read_text()
    swapped = text.replace('"red"', '"?"').replace('"blue"', '"red"').replace('"?"', '"blue"')
    (directory / "tokenizer.json").write_text(swapped)
    after = Clip(find_backbone(str(directory))).frozen_text(["red", "blue"])
    assert not torch.allclose(after, before)
    torch.testing.assert_close(after, before.flip(0))


@pytest.mark.parametrize("library", ["timm", "open_clip_torch", "transformers"])
def test_cached_features_depend_on_the_libraries(get_backbone, tmp_path, monkeypatch, library):
    backbone, version = find_backbone(str(get_backbone("eva")[0])), metadata.version
    before = Clip(backbone)
    before.frozen_text(["red"])
    monkeypatch.setattr(metadata, "version", lambda x: "0" if x == library else version(x))
    uncached = clip_module._get_library_version.__wrapped__
    monkeypatch.setattr(clip_module, "_get_library_version", uncached)
    after = Clip(backbone)
    after.frozen_text(["red"])
    assert len(list((tmp_path / "cache/features").iterdir())) == 2
    # Image features do not depend on transformers.
    assert (after.cache.scope == before.cache.scope) == (library == "transformers")


def test_siglip_imports_no_unused_library(get_backbone, photos):
    directory = str(get_backbone("siglip2")[0])
    code = (
        "import sys, manipt; "
        f"manipt.zero_shot(['a', 'b'], {directory!r}).logits({str(photos[0])!r})"
        "\nprint(*{'open_clip', 'timm', 'torchvision', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.real_weights
@pytest.mark.usefixtures("forked_python")
def test_siglip_2_tokens_are_equal_across_tokenizers_versions(tmp_path):
    """`transformers` pins an older tokenizers, so the latest is installed separately."""
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path, "tokenizers>=1"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--no-compile"], check=True)
    code = (
        "import sys; assert 'tokenizers' not in sys.modules\n"
        "from manipt.models import find_backbone, siglip_tokenizer\n"
        "t = siglip_tokenizer.SiglipTokenizer(find_backbone('hf-hub:timm/ViT-B-16-SigLIP2'))\n"
        r"tokens = t.encode('A Caf\xe9, by the \u732b. ' * 40)"
        "\nprint(t.special_tokens, t.pad_token_id, tokens, ascii(t.decode(tokens)))"
    )
    pinned, newest = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | path, text=True)
        for path in ({}, {"PYTHONPATH": str(tmp_path)})
    )
    assert newest == pinned
    assert newest.startswith("([], [1]) 0 [")


@pytest.mark.real_weights
def test_siglip_2_logits_match_open_clip(photos):
    name = "hf-hub:timm/ViT-B-16-SigLIP2"
    actual = manipt.zero_shot(TINY_CLASS_NAMES, name, precision="fp32").logits(photos[3:5])
    model, preprocess = load_open_clip_model(name)
    # Given the repository's name, transformers would also ask the hub for a config.json.
    tokenizer = open_clip.get_tokenizer(f"local-dir:{find_backbone(name).fetch().parent}")
    expected = compute_reference_logits(model, preprocess, tokenizer, photos[3:5], TINY_CLASS_NAMES)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
