"""Tests of the optimized encoders against the plain reference implementation."""

from functools import cache

import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manipt.models import Clip, Images, find_backbone, get_slot_token, packing, text_tower
from manipt.training.gradient import accumulate_gradient

from . import reference
from .real_weights import load_open_clip_model
from .support import (
    TINY_CLASS_NAMES,
    TINY_LAYER_COUNT,
    TRAINERS,
    make_classes,
    make_method,
    write_tiny_clip,
)

VARIANTS = [
    *((trainer, {}) for trainer in TRAINERS),
    *(("ZeroshotCLIP", {"TEXT": source}) for source in ("descriptions", "photo", "joined")),
    *(
        ("CoOp", {"CTX_INIT": "", "N_CTX": 5, "CSC": csc, "CLASS_TOKEN_POSITION": position})
        for csc in (False, True)
        for position in ("end", "middle", "front")
    ),
    ("KgCoOp", {"CLASS_TOKEN_POSITION": "middle", "CTX_INIT": "an image showing"}),
    ("SparseKgCoOp", {"KEEP": 0.25}),
    ("IVLP", {"PROMPT_DEPTH_TEXT": 1, "PROMPT_DEPTH_VISION": 1}),
    ("IVLP", {"PROMPT_DEPTH_VISION": 0}),
    ("MaPLe", {"PROMPT_DEPTH": TINY_LAYER_COUNT}),
    ("CoPrompt", {"DISTILL": "mse"}),
    ("ManiPT", {"FUSION_TEXT": "gate", "FUSION_VISION": "gate"}),
    ("ManiPT", {"FUSION_TEXT": "none", "CONSISTENCY_VISION": False}),
    ("ManiPT", {"FUSION_VISION": "none", "CONSISTENCY_TEXT": False}),
    ("ManiPT", {"ANCHOR": "ensemble", "FROZEN_TEXT": "template", "TARGET": "prompt"}),
    ("ManiPT", {"FROZEN_TEXT": "photo", "CLASS_TEXT": "template"}),
    ("ManiPT", {"DISTANCE": "l1", "INIT": "kaiming_uniform"}),
    ("ManiPT", {"DISTANCE": "l2", "N_CTX": 2}),
    ("ManiPT", {"PROMPT_DEPTH_TEXT": 0, "PROMPT_DEPTH_VISION": 2}),
    ("ManiPT", {"PROMPT_DEPTH_TEXT": 2, "PROMPT_DEPTH_VISION": 0}),
    ("ManiPTPlus", {"LORA_RANK": 0}),
    ("ManiPTPlus", {"PROMPT_DEPTH_VISION": 0}),
    (
        "TAC",
        {
            "ANCHOR": "descriptions",
            "PROMPT_DEPTH_TEXT": TINY_LAYER_COUNT,
            "PROMPT_DEPTH_VISION": TINY_LAYER_COUNT,
        },
    ),
    ("TAC", {"ANCHOR": "template", "PROMPT_DEPTH_TEXT": 1, "PROMPT_DEPTH_VISION": 1}),
    ("MMRL", {"REP_DEPTH": 1}),
    ("MMRL", {"REP_DEPTH": TINY_LAYER_COUNT, "N_REP_TOKENS": 1}),
    ("CLIPLoRA", {"ENCODER": "text", "MATRICES": ["v", "out"]}),
    ("CLIPLoRA", {"ENCODER": "vision", "RANK": 4}),
]


def assert_equal(actual, expected, tolerance=1e-5):
    """Compare relative to the largest entry, since fp32 cannot hold a logit of 30 to 1e-6."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def assert_matches_reference(method, model, images=3, micro_batch=2, loss_tolerance=1e-5):
    """Compare logits, loss and gradients. `loss_tolerance` applies to the last two."""
    torch.manual_seed(0)
    for module in method.modules():  # The references have no dropout.
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    with torch.no_grad():  # At the initial values, some terms have no gradient
        for parameter in method.parameters():
            parameter += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
    reference_method, vision = reference.reference_for(method, model), method.clip.vision
    pixels, labels = torch.randn(images, 3, 224, 224), torch.arange(images) % len(method.classes)

    with torch.no_grad():
        features = method.image_features(Images(vision, pixels))
        assert_equal(method.image_features(Images(vision, pixels[:1])), features[:1])
        assert_equal(
            method(Images(vision, pixels), method.class_features()),
            reference_method.logits(pixels.to(reference_method.scale)),
        )
    if not list(method.parameters()):
        return
    micro_batches = zip(pixels.split(micro_batch), labels.split(micro_batch), strict=True)
    loss = accumulate_gradient(method, [(Images(vision, x), y) for x, y in micro_batches], images)
    reference_method.sample_fraction = getattr(method, "sample_fraction", None)
    reference_method.stage = getattr(method, "stage", None)
    expected = reference_method.loss(pixels.to(reference_method.scale), labels)
    expected.backward()
    assert_equal(loss, expected, loss_tolerance)
    # Once 2SFS has a classifier, the text tower does not affect the trained classes.
    unused = () if reference_method.stage else "norms.text/"
    for name, parameter in method.named_parameters():
        if parameter.requires_grad and not name.startswith(unused):
            assert parameter.grad.abs().max() > 0
            assert_equal(parameter.grad, reference_method.p[name].grad, loss_tolerance)


@pytest.mark.parametrize(("trainer", "overrides"), VARIANTS, ids=str)
def test_logits_loss_and_gradients_equal_the_reference(clip, tiny_model, trainer, overrides):
    assert_matches_reference(
        make_method(clip, trainer, make_classes(TINY_CLASS_NAMES), **overrides), tiny_model[1]
    )


@pytest.mark.parametrize("trainer", ["ManiPT", "CoCoOp", "MaPLe", "CoPrompt", "MMRL", "TAP"])
def test_many_packs_with_recomputation_equal_the_reference(clip, tiny_model, trainer, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PACK_TOKENS", 64)
    monkeypatch.setattr(text_tower, "MAX_PACK_TOKENS", 64)
    monkeypatch.setattr(text_tower, "CHECKPOINT_THRESHOLD_TOKENS", 64)
    method = make_method(
        clip, trainer, make_classes([f"{n} {i}" for n in TINY_CLASS_NAMES for i in range(6)])
    )
    assert len(method.texts) > 2
    assert_matches_reference(method, tiny_model[1])


@pytest.mark.parametrize(
    ("architecture", "trainer"), [("resnet", "KgCoOp"), ("plain_gelu", "ManiPT")]
)
def test_other_architectures_equal_the_reference(tmp_path, architecture, trainer):
    model = write_tiny_clip(
        tmp_path / architecture,
        resnet=architecture == "resnet",
        quick_gelu=architecture == "resnet",
    )
    assert_matches_reference(
        make_method(Clip(find_backbone(str(tmp_path / architecture))), trainer), model
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    names=st.lists(st.lists(st.integers(300, 303), max_size=50), min_size=1, max_size=12),
    count=st.integers(1, 16),
    depth=st.integers(1, TINY_LAYER_COUNT),
)
def test_packing_holds_for_any_lengths_and_depth(clip, tiny_model, names, count, depth):
    model, prompts = tiny_model[1], torch.randn(depth, count, 32, generator=torch.Generator())
    packed = clip.text.prepare([[*map(get_slot_token, range(count)), *name] for name in names])
    rows = [[49406, *[1] * count, *name, 49407] for name in names]
    tokens = torch.tensor([row + [0] * (77 - len(row)) for row in rows])
    embedded = model.token_embedding(tokens)
    embedded[:, 1 : 1 + count] = prompts[0]
    expected = reference.encode_text(model, embedded, tokens, prompts[1:])
    assert_equal(clip.text(packed, prompts[0], prompts[1:]), expected)


def test_packing_computes_the_context_once_and_no_padding_to_77(clip):
    method = make_method(
        clip, "ManiPT", make_classes([f"dog {letter}" for letter in "abcdefgh" * 8])
    )
    (pack,) = method.texts
    assert pack.prefix_length == 1 + 16 + 1
    assert len(pack.tokens) <= pack.prefix_length + 64 * 4


@pytest.fixture(scope="module")
def pretrained_models(request):
    """Our towers, open_clip's model, and a cached replacement of `ReferenceMethod.frozen`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANIPT_CACHE_GB", "0")
        clip = Clip(find_backbone(request.param))
    model, _ = load_open_clip_model(f"{request.param.replace('/', '-')}-quickgelu", "openai")
    # In fp64, since two fp32 results that are each within 1e-5 of the truth can differ by more.
    model = model.double()

    @cache
    def encode_texts(texts):
        """Under the causal mask, the padding after the longest text affects no feature."""
        tokens = open_clip.tokenize(list(texts))
        length = tokens.argmax(1).max() + 1
        x = model.token_embedding(tokens[:, :length]) + model.positional_embedding[:length]
        x = model.ln_final(model.transformer(x, attn_mask=model.attn_mask[:length, :length]))
        return x[torch.arange(len(x)), tokens.argmax(1)] @ model.text_projection

    texts = "a dog.", "a photo of a cat."
    assert_equal(encode_texts(texts), model.encode_text(open_clip.tokenize(list(texts))), 1e-12)
    return clip, model, lambda self, texts: encode_texts(tuple(texts))


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("pretrained_models", "trainer"),
    # An image costs a quarter as much with ViT-B/32.
    [("ViT-B/16", "ManiPT"), *(("ViT-B/32", trainer) for trainer in TRAINERS)],
    indirect=["pretrained_models"],
)
def test_real_weights_equal_the_reference(pretrained_models, trainer, monkeypatch):
    clip, model, encode_frozen = pretrained_models
    monkeypatch.setattr(reference.ReferenceMethod, "frozen", encode_frozen)
    method = make_method(clip, trainer, make_classes(["forest", "sea_or lake"]))
    # The loss is a difference of logits near 25, so it is small but has their rounding. That is
    # about 1.5e-5 after 12 layers, and differs from one processor to the next.
    assert_matches_reference(method, model, images=1, loss_tolerance=1e-4)
