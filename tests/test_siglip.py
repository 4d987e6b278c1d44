"""Prompts and edits in SigLIP's towers, against plain loops over open_clip's own layers."""

import shutil

import open_clip
import pytest
import timm
import torch

from manipt import ManiptError
from manipt.method import Classes, class_texts
from manipt.models import (
    Clip,
    Images,
    LoRA,
    TunedNorm,
    find_backbone,
    get_slot_token,
    siglip_text,
    text_tower,
)
from manipt.models.families import Family, detect_family, parse_siglip_vit

from .support import make_method, read_run_results
from .tiny_backbones import write_backbone


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip2")
    return directory, write_backbone(directory, "siglip2")[0]


@pytest.fixture
def siglip(model):
    return Clip(find_backbone(str(model[0])))


def create_pixels(count=2):
    return torch.randn(count, 3, 256, 256, generator=torch.Generator().manual_seed(0))


def encode_reference_text(tower, tokens, context, deep, prompt_indices=None):
    tokens = torch.tensor([*tokens, 1] + [0] * (63 - len(tokens)))
    slots = (tokens < 0).nonzero()[:, 0]
    x = tower.token_embedding(tokens.clamp(min=0)).index_copy(0, slots, context[-1 - tokens[slots]])
    x = x + tower.positional_embedding
    for layer, block in enumerate(tower.transformer.resblocks):
        if 0 < layer <= len(deep):
            x = x.index_copy(
                0,
                (slots if prompt_indices is None else prompt_indices)[: deep.shape[1]],
                deep[layer - 1],
            )
        x = block(x[None])[0]
    return tower.text_projection(tower.ln_final(x[-1]))


def encode_reference_image(trunk, images, prompts):
    x = trunk.patch_embed(images) + trunk.pos_embed
    patches = x.shape[1]
    for layer, block in enumerate(trunk.blocks):
        if layer < len(prompts):
            x = torch.cat([x[:, :patches], prompts[layer].expand(len(x), -1, -1)], 1)
        x = block(x)
    return trunk.attn_pool(trunk.norm(x[:, :patches]))


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    direction = torch.randn_like(actual)
    for tensor in inputs:
        tensor.grad = None
    actual.backward(direction)
    expected = torch.autograd.grad(expected, inputs, direction)
    for tensor, gradient in zip(inputs, expected, strict=True):
        torch.testing.assert_close(tensor.grad, gradient, atol=1e-4 * gradient.abs().max(), rtol=0)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize(
    ("texts", "prompt_indices"),
    [
        (
            [
                [get_slot_token(0), get_slot_token(1), 5],
                [get_slot_token(0), get_slot_token(1), 6, 7],
                [get_slot_token(0), get_slot_token(1), 8],
            ],
            None,
        ),
        (
            [
                [5, get_slot_token(0), get_slot_token(1), get_slot_token(2)],
                [get_slot_token(3), 6, 7, get_slot_token(2)],
                [get_slot_token(1), get_slot_token(0)],
            ],
            None,
        ),
        (
            [[get_slot_token(0), 4, 5], [get_slot_token(1), 4, 6, 7], [get_slot_token(2), 4, 8]],
            torch.arange(2),
        ),
    ],
    ids=["leading", "scattered", "over_shared_words"],
)
def test_text_prompts(model, siglip, monkeypatch, texts, prompt_indices, recomputed):
    if recomputed:
        monkeypatch.setattr(siglip_text, "MAX_PACK_TOKENS", 128)
        monkeypatch.setattr(text_tower, "MAX_PACK_TOKENS", 128)
        monkeypatch.setattr(text_tower, "CHECKPOINT_THRESHOLD_TOKENS", 0)
    contexts, deep = (torch.randn(2, rows, 32, requires_grad=True) for rows in (4, 2))
    actual = siglip.text(siglip.text.prepare(texts), contexts, deep)
    expected = [
        encode_reference_text(model[1].text, text, c, deep, prompt_indices)
        for c in contexts
        for text in texts
    ]
    assert_same_with_gradients(actual, torch.stack(expected).view(2, 3, -1), [contexts, deep])
    with pytest.raises(ManiptError, match="3 vectors does not fit"):
        siglip.text(siglip.text.prepare(texts), contexts, torch.zeros(1, 3, 32))


def test_inner_text_tokens(model, siglip):
    tokens = siglip.text.tokens(siglip.text.prepare([[5], [6, 7]]), layer=1)
    ids = torch.tensor([[5, 1] + [0] * 62])
    expected = model[1].text.forward_intermediates(ids)["text_intermediates"][1]
    torch.testing.assert_close(tokens[0], torch.cat([expected[0, :2], torch.zeros(1, 32)]))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_visual_prompts(model, siglip, depth):
    prompts = torch.randn(depth, 2, 48, requires_grad=True)
    expected = encode_reference_image(model[1].visual.trunk, create_pixels(), prompts)
    assert_same_with_gradients(
        Images(siglip.vision, create_pixels()).prompted(prompts), expected, [prompts]
    )
    with torch.no_grad():  # A single image takes one masked pass for both features.
        both = torch.cat(
            Images(siglip.vision, create_pixels()[:1]).encode_frozen_and_prompted(prompts)
        )
    expected = torch.cat([model[1].encode_image(create_pixels()[:1]), expected[:1]])
    torch.testing.assert_close(both, expected, atol=2e-5, rtol=1e-5)


def test_context_initialized_from_words_equals_the_sentence(siglip):
    method = make_method(siglip, "CoOp", CTX_INIT="a photo of a")
    expected = siglip.frozen_text(method.classes.format_sentences("a photo of a {}."))
    torch.testing.assert_close(method.class_features(), expected)
    words = siglip.text.embed(siglip.text.tokenize_continuation("photo"))
    front = siglip.text(class_texts(siglip, Classes(["red"]), 1, position="front"), words)
    torch.testing.assert_close(front, siglip.frozen_text(["red photo"]))


def test_edits_start_as_the_frozen_model_and_all_get_gradients(siglip):
    layers = siglip.text.layers() | siglip.vision.layers()
    edits = {
        name: TunedNorm(layer) if isinstance(layer, torch.nn.LayerNorm) else LoRA(layer, 2)
        for name, layer in layers.items()
    }
    images, texts = Images(siglip.vision, create_pixels()), siglip.text.prepare_sentences(["red"])
    features = torch.cat([images.prompted(edits=edits), siglip.text(texts, edits=edits)])
    torch.testing.assert_close(features, torch.cat([images.frozen, siglip.frozen_text(["red"])]))
    features.square().sum().backward()
    assert all(p.grad is not None for edit in edits.values() for p in edit.parameters())


def test_options_that_need_a_class_token_raise(siglip):
    with pytest.raises(ManiptError, match="no class token"):
        Images(siglip.vision, create_pixels()).encode(extra=torch.zeros(2, 48))
    with pytest.raises(ManiptError, match="takes only context"):
        siglip.text(siglip.text.prepare([[5]]), inserted=torch.zeros(1, 2, 32))
    with pytest.raises(ManiptError, match="Method needs a class token"):
        siglip.backbone.validate_method_support("Method", text=True, vision=True, class_token=True)


def test_bf16_model_encodes_texts_in_fp32_at_inference(siglip):
    bf16_clip = Clip(siglip.backbone, dtype=torch.bfloat16)
    assert torch.equal(bf16_clip.frozen_text(["a red photo"]), siglip.frozen_text(["a red photo"]))
    rounded, exact = (Images(clip.vision, create_pixels()).frozen for clip in (bf16_clip, siglip))
    assert not torch.equal(rounded, exact)
    assert torch.cosine_similarity(rounded, exact).min() > 0.999


@pytest.mark.parametrize("trainer", ["CoOp", "ManiPT", "PromptSRC"])
def test_methods_train_and_transfer_to_new_classes(model, train, evaluate, trainer):
    flags = ["--backbone", model[0]]
    run = train(trainer, flags=flags, settings={"OPTIM.MAX_EPOCH": 1})
    assert len(read_run_results(evaluate(run, trainer, flags=flags))["per_class"]) == 3


def test_corrupt_or_missing_tokenizer_raises(model, tmp_path):
    directory = shutil.copytree(model[0], tmp_path / "model")
    (directory / "tokenizer.json").write_text("{")
    with pytest.raises(ManiptError, match=r"tokenizer\.json is not a tokenizer"):
        Clip(find_backbone(str(directory))).frozen_text(["red"])
    (directory / "tokenizer.json").unlink()
    with pytest.raises(ManiptError, match="no tokenizer for"):
        Clip(find_backbone(str(directory))).frozen_text(["red"])


def test_fixed_resolution_siglip_configs_match_timm():
    configs = {name: open_clip.get_model_config(name) for name in open_clip.list_models()}
    detected_names = {
        name for name, config in configs.items() if detect_family(config) is Family.SIGLIP
    }
    assert detected_names == {name for name in configs if "SigLIP" in name and "naflex" not in name}
    towers = {
        configs[name]["vision_cfg"]["timm_model_name"]: configs[name] for name in detected_names
    }
    for name, config in towers.items():
        with torch.device("meta"):
            trunk = timm.create_model(name, weight_init="skip")
        vit, block = parse_siglip_vit(config["vision_cfg"]), trunk.blocks[0]
        tanh = "tanh" in repr(block.mlp.act).lower()
        sizes = trunk.patch_embed.patch_size[0], trunk.embed_dim, len(trunk.blocks)
        assert (*sizes, block.attn.num_heads) == vit[:4]
        assert block.mlp.fc1.out_features == int(vit.embed_dim * vit.mlp_ratio)
        assert tanh == (vit.act_layer == "gelu_tanh")
        assert trunk.pos_embed.shape[1] == (config["vision_cfg"]["image_size"] // sizes[0]) ** 2
