"""timm models as further encoders of the kernel head."""

import pickle
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models._hub import save_for_hf

import manipt
from manipt.cli import main
from manipt.method.head import extract_head_features, get_block_sizes
from manipt.models import Clip, Images, find_backbone
from manipt.utils.errors import ManiptError

from .support import write_photos


def write_encoder(directory, name="test_resnet", seed=0):
    torch.manual_seed(seed)
    model = timm.create_model(name).eval()
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.6, 0.5, 0.4)}
    save_for_hf(model, directory, safe_serialization=True)
    model.reset_classifier(0)
    return model


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_photos(tmp_path / "photos", count=3)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@torch.no_grad()
def test_features_equal_those_of_timm(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("manipt.models.extractors.MAX_UPSAMPLING", 100)
    reference = write_encoder(tmp_path, name)
    clip = Clip(find_backbone(str(tiny_model[0])).with_encoders([tmp_path]))
    pixels = torch.randint(256, (2, 3, clip.backbone.image_size, clip.backbone.image_size))
    resized = F.interpolate(pixels / 255, 160, mode="bilinear")
    mean, std = (torch.tensor(reference.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))

    features = extract_head_features(Images(clip.vision, clip.normalize(pixels)))
    *_, actual = features.split(list(get_block_sizes(clip).values()), 1)
    assert torch.allclose(actual, reference((resized - mean) / std), atol=1e-4)


def test_run_stores_and_exports_its_encoder(photos, tiny_model, tmp_path, monkeypatch):
    write_encoder(tmp_path / "encoder", "test_vit")
    options = {"backbone": tiny_model[0], "precision": "fp32"}
    monkeypatch.setattr("manipt.method.kernel_ridge.UNLISTED_BLOCK_WEIGHTS", [1.0])
    fitted = manipt.fit(photos, "run", encoders=["encoder"], **options)
    paths = sorted(photos.glob("*/*"))[:3]
    expected = fitted.logits(paths)
    assert fitted.method.head.tensors["shares"][3] > 0
    assert torch.allclose(manipt.load("run").logits(paths), expected, atol=1e-4)
    with pytest.raises(ManiptError, match=r"MODEL\.ENCODERS"):
        manipt.fit(photos, "run", **options)

    monkeypatch.setattr(Clip, "text", property(lambda _: pytest.fail("loaded the text encoder")))
    main(["export", "run", "--output-dir", "model"])
    assert str(tmp_path).encode() not in (tmp_path / "model/prompts.safetensors").read_bytes()
    shared = manipt.load("model", weights=tiny_model[0])
    assert torch.allclose(shared.logits(paths), expected, atol=1e-4)
    main(["export", "run", "--onnx", "model.onnx"])

    write_encoder(tmp_path / "encoder", "test_vit", seed=1)
    with pytest.raises(ManiptError, match="other weights"):
        manipt.load("run")
    shutil.rmtree(tmp_path / "encoder")
    with pytest.raises(ManiptError, match=r"has no config\.json"):
        manipt.load("run")

    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    pixels = fitted.method.clip.normalize(torch.stack(fitted.decode_images(paths)))
    (actual,) = session.run(["logits"], {"pixels": pixels.contiguous().numpy()})
    assert torch.allclose(torch.from_numpy(actual), expected, atol=1e-3)


def test_estimator_uses_its_encoder(photos, tiny_model, tmp_path):
    write_encoder(tmp_path / "encoder")
    paths = sorted(photos.glob("*/*"))
    labels = [path.parent.name for path in paths]
    estimator = manipt.FewShotClassifier(tiny_model[0], encoders=["encoder"]).fit(paths, labels)

    assert len(estimator.head_["sizes"]) == 4
    assert pickle.loads(pickle.dumps(estimator)).predict(paths).tolist() == labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": ["resnet18.a1_in1"]}, "did you mean 'resnet18.a1_in1k'"),
        ({"encoders": "resnet18"}, "must be a list"),
        ({"encoders": ["resnet18"] * 2}, "twice"),
        ({"encoders": ["resnet18"], "trainer": "LinearProbe"}, "only the kernel head"),
        ({"encoders": ["encoder"]}, "timm cannot load"),
    ],
)
def test_invalid_encoder_is_rejected(options, message, photos, tiny_model, tmp_path):
    write_encoder(tmp_path / "encoder")
    (tmp_path / "encoder/model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ManiptError, match=message):
        manipt.fit(photos, "run", backbone=tiny_model[0], **options)


def test_one_path_is_refused_as_the_list_of_encoders(photos, tmp_path):
    with pytest.raises(ManiptError, match="must be a list"):
        manipt.fit(photos, "run", encoders=tmp_path)
