"""Stored text features, with which a fitted model needs no text encoder."""

import json

import pytest
import torch

import manipt
from manipt.cli import main
from manipt.models import Clip

from .support import write_photos


@pytest.mark.parametrize("source", ["template", "ensemble", "joined"])
def test_fitted_model_never_loads_the_text_encoder(source, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_photos(tmp_path / "photos", count=3)
    texts = {path.name: [f"{path.name} paint", "a colour"] for path in photos.iterdir()}
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    fitted = manipt.fit(
        photos,
        "run",
        backbone=tiny_model[0],
        precision="fp32",
        descriptions="texts.json" if source == "joined" else None,
        settings={"TRAINER.KERNEL_HEAD.TEXT": source},
    )
    monkeypatch.setattr(Clip, "text", property(lambda _: pytest.fail("loaded the text encoder")))
    main(["export", "run", "--output-dir", "model"])

    for directory in ("run", "model"):
        model = manipt.load(directory, weights=tiny_model[0])
        assert torch.equal(model.scorer.class_features, fitted.scorer.class_features)
        assert torch.allclose(model.logits(photos), fitted.logits(photos), atol=1e-4)
