"""Class embeddings and merged checkpoints reproduce a run in open_clip."""

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from manipt import Classifier, ManiptError
from manipt.cli import main
from manipt.models import Clip, find_backbone
from manipt.workflows.export_weights import export_embeddings, export_open_clip

from .support import make_method, write_image
from .tiny_backbones import write_backbone


@pytest.fixture
def image(tmp_path):
    write_image(tmp_path / "photo.png", 2)
    return Image.open(tmp_path / "photo.png")


def create_perturbed_classifier(clip, trainer, **settings):
    method = make_method(clip, trainer, **settings).requires_grad_(False)
    for parameter in method.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    return Classifier(method)


def compute_probabilities(features, path):
    arrays = np.load(path)
    similarities = F.normalize(features) @ torch.from_numpy(arrays["embeddings"]).T
    return (float(arrays["logit_scale"]) * similarities).softmax(1)


@pytest.mark.parametrize(("trainer", "encoder"), [("CoOp", "frozen"), ("ManiPT", "tuned")])
def test_embeddings_reproduce_the_probabilities(clip, image, tmp_path, trainer, encoder):
    model, path = create_perturbed_classifier(clip, trainer), tmp_path / "classes.npz"
    export_embeddings(model, path)
    actual = compute_probabilities(model.embed(image), path)
    assert torch.allclose(actual, model.predict_proba(image), atol=1e-5)
    assert np.load(path)["classnames"].tolist() == model.classnames
    assert np.load(path)["image_encoder"] == encoder
    with pytest.raises(ManiptError, match="exists"):
        export_embeddings(model, path)


@pytest.mark.parametrize("is_siglip", [False, True])
@pytest.mark.parametrize("trainer", ["CLIPLoRA", "TwoStageFewShot"])
@torch.no_grad()
def test_merged_checkpoint_equals_the_method_in_open_clip(
    clip, image, tmp_path, trainer, is_siglip
):
    if is_siglip:
        (tmp_path / "siglip").mkdir()
        write_backbone(tmp_path / "siglip", "siglip2")
        clip = Clip(find_backbone(str(tmp_path / "siglip")))
    settings = {"MATRICES": "q,k,v,out"} if trainer == "CLIPLoRA" else {}
    model = create_perturbed_classifier(clip, trainer, **settings)
    export_open_clip(model, tmp_path / "merged")

    name = f"local-dir:{tmp_path / 'merged'}"
    merged, _, preprocess = open_clip.create_model_and_transforms(name)
    features = merged.eval().encode_image(preprocess(image)[None], normalize=True)
    assert torch.allclose(features, model.embed(image), atol=1e-4)
    actual = compute_probabilities(features, tmp_path / "merged/class_embeddings.npz")
    assert torch.allclose(actual, model.predict_proba(image), atol=1e-3)
    method = model.method
    tokens = open_clip.get_tokenizer(name)(method.classes.format_sentences(method.classes.template))
    expected = method.class_features() if trainer == "CLIPLoRA" else method.encode_text()
    assert torch.allclose(merged.encode_text(tokens), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("trainer", "export", "message"),
    [
        ("CoCoOp", export_embeddings, "not similarities to one embedding"),
        ("TipAdapter", export_embeddings, "not similarities to one embedding"),
        ("CoOp", export_open_clip, "tunes no weights"),
    ],
)
def test_inexact_export_is_refused(clip, tmp_path, trainer, export, message):
    with pytest.raises(ManiptError, match=message):
        export(create_perturbed_classifier(clip, trainer), tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_kernel_head_is_never_dropped_silently(train, tmp_path, capsys, assert_cli_error):
    run = train("CLIPLoRA", settings={"MODEL.KERNEL_HEAD": True, "OPTIM.MAX_EPOCH": 1})
    arguments = ["export", str(run), "--embeddings", str(tmp_path / "classes.npz")]
    assert_cli_error(lambda: main(arguments), "has a kernel head")
    arguments[2:] = "--open-clip", str(tmp_path / "merged")
    main(arguments)
    assert "not the classifier" in capsys.readouterr().err
    assert len(list((tmp_path / "merged").iterdir())) == 2
    assert_cli_error(lambda: main(arguments), "is not empty")
