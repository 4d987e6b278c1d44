"""Fits a kernel head to a method's scores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manipt.models import Images

from .anchors import anchors
from .base import Method, unit
from .head import Head, extract_head_features, fit_head, fit_one_class_head, get_block_sizes
from .tag_head import fit_tag_head

# Applies a function to the training images, batch by batch, and concatenates each of its results.
MapImages = Callable[[Callable[[Images], Sequence[Tensor]]], list[Tensor]]


@torch.no_grad()
def add_head(
    method: Method, map_images: MapImages, labels: Tensor, groups: Tensor | None = None
) -> Tensor:
    """Solve a kernel head and assign it to `method.head`.

    Args:
        method: The method whose scores the head corrects.
        map_images: Applies a function to all training images.
        labels: The class index of each training image, or a Boolean matrix [images, tags]. If all
            indices are 0, the method's second class stands for all other images.
        groups: An integer per image; images with the same one are left out together.

    Returns:
        The logits that each training image gets when its group is left out.
    """
    clip, names = method.clip, method.classes.names
    method.head = None
    class_features = method.eval().class_features()
    features, scores = map_images(lambda x: (extract_head_features(x), method(x, class_features)))
    cosines = scores / clip.scale
    is_tuned = bool(list(method.parameters()))
    if is_tuned:
        source = "descriptions" if method.classes.descriptions else "template"
        cosines = features[:, : clip.dim] @ unit(anchors(clip, method.classes, source)).cpu().T
    sizes = get_block_sizes(clip)
    if labels.ndim == 2:
        tensors, held_out = fit_tag_head(features, sizes, scores, clip.scale, labels, groups)
    elif labels.any():
        tensors, held_out = fit_head(features, sizes, scores, cosines, labels, is_tuned, groups)
    else:
        tensors, held_out = fit_one_class_head(features, sizes, groups), torch.zeros_like(scores)
    method.head = Head(tensors, names, names, clip.device)
    return held_out
