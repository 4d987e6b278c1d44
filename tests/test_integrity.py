"""Tests of the guard that keeps the shared encoders frozen."""

import pytest

from manipt.method import (
    METHODS,
    register,
)

from .support import are_tensors_equal, load_prompt_tensors

CoOp = METHODS["CoOp"]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())


class UnfreezingMethod(CoOp):
    def __init__(self, clip, classes, settings):
        super().__init__(clip, classes, settings)
        self.norm = clip.vision.ln_pre.requires_grad_()


class DataWritingMethod(CoOp):
    def after_step(self, step_size):
        self.clip.vision.ln_post.weight.data += 1


class HookingMethod(CoOp):
    def image_features(self, images):
        with self.clip.vision.ln_post.register_forward_hook(lambda _, __, y: y + 1):
            return images.frozen


@pytest.mark.parametrize("method_class", [UnfreezingMethod, DataWritingMethod, HookingMethod])
def test_modifying_frozen_weights_raises_and_does_not_affect_other_runs(
    train, assert_cli_error, monkeypatch, method_class
):
    register(method_class)
    assert_cli_error(
        lambda: train(method_class.__name__, "bad"), "CLIP's own vision.ln_p", "no gradient"
    )
    after = train("CoOp", "after")
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    assert are_tensors_equal(
        load_prompt_tensors(after), load_prompt_tensors(train("CoOp", "clean"))
    )
