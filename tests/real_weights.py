"""Builds open_clip's pretrained models, as references."""

from unittest.mock import patch

import open_clip
import torch


def load_open_clip_model(name, pretrained=None):
    """Return the frozen model and its preprocessing.

    The random initialisation is skipped: it takes longer than loading the weights that replace it.
    """

    def fill_with_zeros(tensor, *arguments, **options):
        return tensor.zero_()

    with patch.multiple(torch.Tensor, normal_=fill_with_zeros, uniform_=fill_with_zeros):
        model, preprocess = open_clip.create_model_from_pretrained(name, pretrained)
    return model.eval().requires_grad_(False), preprocess
