"""Tests of extra tokens, inner layers and deep prompts against open_clip's blocks."""

import pytest
import torch
from torch import nn

from manipt import ManiptError
from manipt.method import (
    Images,
    class_texts,
)

from . import reference
from .support import TINY_LAYER_COUNT, make_classes
from .test_towers import assert_equal

PIXELS = torch.randn(2, 3, 224, 224, generator=torch.Generator())


SENTENCES = ["a red thing.", "a very pale blue thing."]


@pytest.mark.parametrize("depth", [0, 1, TINY_LAYER_COUNT])
@pytest.mark.parametrize("has_custom_mask", [False, True])
@pytest.mark.parametrize("layers", [[], [0, TINY_LAYER_COUNT - 1]])
def test_masked_tokens_and_inner_layers_equal_open_clips_blocks(
    clip, tiny_model, depth, has_custom_mask, layers
):
    visual, extra, prompts = tiny_model[1].visual, torch.randn(2, 48), torch.randn(depth, 3, 48)
    mask = torch.ones(22, 22, dtype=torch.bool)  # 17 of the image, 2 extra, 3 prompts
    mask[:17, 17:19] = False
    if has_custom_mask:
        mask[:19, :19] = (torch.rand(19, 19) < 0.5) | torch.eye(19, dtype=torch.bool)
    x = visual.conv1(PIXELS).flatten(2).mT
    x = torch.cat([visual.class_embedding.expand(2, 1, -1), x], 1) + visual.positional_embedding
    x = visual.ln_pre(torch.cat([x, *(t.expand(2, -1, -1) for t in (extra, *prompts[:1]))], 1))
    states, size = [], x.shape[1]
    for layer, block in enumerate(visual.transformer.resblocks):
        if 0 < layer < depth:
            x = torch.cat([x[:, :19], prompts[layer].expand(2, -1, -1)], 1)
        x = block(x, attn_mask=mask[:size, :size].float().log())
        states.append(x)
    expected = visual.ln_post(x) @ visual.proj

    custom_mask = mask[:19, :19] if has_custom_mask else None
    actual = Images(clip.vision, PIXELS).encode(
        prompts, extra=extra, mask=custom_mask, layers=layers
    )
    assert_equal(actual.features, expected[:, 0])
    assert_equal(actual.extra, expected[:, 17:19])
    for tokens, layer in zip(actual.tokens, layers, strict=True):
        assert_equal(tokens[:, :19], states[layer][:, :19])


def test_text_tokens_are_returned_after_any_layer(clip, tiny_model):
    model, ids = tiny_model[1], reference.open_clip.tokenize(SENTENCES)
    x = model.token_embedding(ids) + model.positional_embedding
    expected = model.transformer.resblocks[0](x, attn_mask=model.attn_mask) * (ids > 0)[..., None]
    actual = clip.text.tokens(clip.text.prepare(list(map(clip.text.tokenize, SENTENCES))), 0)
    assert_equal(actual, expected[:, : actual.shape[1]])
    assert actual.shape[1] == (ids > 0).sum(1).max()


@pytest.mark.parametrize(
    ("position", "specific"), [("end", True), ("front", False), ("middle", True)]
)
def test_deep_prompts_fill_slots_that_the_texts_do_not_share(clip, tiny_model, position, specific):
    model, classes, deep = tiny_model[1], make_classes(), torch.randn(TINY_LAYER_COUNT - 1, 4, 32)
    context = torch.randn(len(classes) if specific else 1, 4, 32)
    actual = clip.text(
        class_texts(clip, classes, 4, (), position, specific), context.flatten(0, 1), deep
    )
    for label, words in enumerate(classes.display_names):
        template = {"end": "X X X X {}.", "front": "{} X X X X.", "middle": "X X {} X X."}[position]
        ids = reference.open_clip.tokenize(template.format(words))
        slots, x = ids[0] == clip.text.tokenize("X")[0], model.token_embedding(ids)
        x[0, slots] = context[label * specific]
        x = x + model.positional_embedding
        for layer, block in enumerate(model.transformer.resblocks):
            if layer:
                x[0, slots] = deep[layer - 1]
            x = block(x, attn_mask=model.attn_mask)
        assert_equal(actual[label], model.ln_final(x)[0, ids.argmax()] @ model.text_projection)


def test_oversized_deep_prompt_and_unknown_edit_raise(clip):
    with pytest.raises(ManiptError, match="deep prompt of 9 vectors"):
        clip.text(class_texts(clip, make_classes(), 2), torch.randn(2, 32), torch.randn(1, 9, 32))
    with pytest.raises(ManiptError, match="did you mean 'vision/0/q'"):
        Images(clip.vision, PIXELS).prompted(edits={"vision/0/qq": nn.Identity()})
