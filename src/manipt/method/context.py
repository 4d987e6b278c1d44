"""Initialisation of learned context vectors, and the token sequences that contain them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from manipt.config import CfgNode
from manipt.models import Clip, Texts, get_slot_token
from manipt.utils.errors import ManiptError

from .base import Classes


def normal(*shape: int) -> Tensor:
    """Return a tensor of `shape`, sampled from a normal distribution with deviation 0.02."""
    return 0.02 * torch.randn(shape)


def initialize_context(clip: Clip, words: str, count: int) -> tuple[Tensor, list[int]]:
    """Initialise context vectors from the token embeddings of a text.

    Args:
        clip: The frozen backbone.
        words: The value of CTX_INIT. If it is empty, the vectors are random.
        count: The number of context vectors.

    Returns:
        The vectors [count, width], and the ids of the remaining tokens of `words`.

    Raises:
        ManiptError: If `words` has fewer than `count` tokens, but at least one.
    """
    tokens = clip.text.tokenize(words.replace("_", " "))
    if not tokens:
        return normal(count, clip.text.width), []
    if len(tokens) < count:
        raise ManiptError(
            f"CTX_INIT {words!r} has {len(tokens)} tokens for {count} context vectors; "
            'add words, or set it to "" for random initialisation'
        )
    return clip.text.embed(tokens[:count]), tokens[count:]


def class_texts(
    clip: Clip,
    classes: Classes,
    count: int,
    fixed: Sequence[int] = (),
    position: str = "end",
    class_specific: bool = False,
    template: str = "{}.",
) -> Texts:
    """Build each class's token sequence, with slots for the context vectors.

    Args:
        clip: The frozen backbone.
        classes: The classes.
        count: The number of slots per class.
        fixed: Token ids between the slots and the template.
        position: The class name's position among the slots: "end", "middle" or "front". The last
            two require a `template` that starts with the name.
        class_specific: Whether each class has separate slots.
        template: The text around the class name.

    Returns:
        The input of `clip.text`.
    """
    texts = []
    is_first_word = position == "front" and not fixed
    tokenize = clip.text.tokenize if is_first_word else clip.text.tokenize_continuation
    sentences = classes.format_sentences(template)
    for label, words in enumerate(classes.display_names):
        first_slot = label * count if class_specific else 0
        context = [get_slot_token(first_slot + i) for i in range(count)]
        suffix = [*fixed, *tokenize(sentences[label])]
        name_length = len(tokenize(words))
        name_index = {"front": 0, "middle": count // 2, "end": count}[position]
        before, after = context[:name_index], context[name_index:]
        texts.append([*before, *suffix[:name_length], *after, *suffix[name_length:]])
    return clip.text.prepare(texts)


def build_template_texts(clip: Clip, classes: Classes) -> Texts:
    """Return the input of `clip.text` for the templated names of `classes`, without slots."""
    return clip.text.prepare_sentences(classes.format_sentences(classes.template))


def create_deep_text_prompts(
    clip: Clip, classes: Classes, words: str, count: int, depth: int
) -> tuple[nn.Parameter, Texts]:
    """Create text prompts for the first `depth` layers.

    Args:
        clip: The frozen backbone.
        classes: The classes.
        words: The value of CTX_INIT, which initialises the first layer. The others are random.
        count: The number of prompt tokens per layer.
        depth: The number of prompted layers.

    Returns:
        The prompts [depth, count, width], and the matching input of `clip.text`.
    """
    context, fixed = initialize_context(clip, words, count)
    prompts = torch.cat([context[None], normal(depth - 1, *context.shape)])
    return nn.Parameter(prompts), class_texts(clip, classes, count, fixed)


def resolve_depth(settings: CfgNode, key: str, layers: int) -> int:
    """Read the number of prompted layers from a setting.

    Args:
        settings: The method's settings.
        key: The name of the setting.
        layers: The number of layers in the encoder.

    Returns:
        The setting's value, or `layers` if it is -1.

    Raises:
        ManiptError: If the value exceeds `layers`.
    """
    depth = settings[key]
    if depth > layers:
        raise ManiptError(f"{key} is {depth}, but that tower has {layers} layers; lower it")
    return layers if depth == -1 else depth
