"""Logistic regression on frozen image features, with the search for C of CoOp's `lpclip`."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from manipt.config import CfgNode, Key
from manipt.method import Classes, Clip, LabelledFeatures, Probe, register

DEFAULT_C = 100.0  # without validation images: the C for features of unit length


@register
class LinearProbe(Probe):
    """An L2-regularised linear classifier on frozen image features."""

    section = "LINEAR_PROBE"
    replayable = True
    keys = {"SEARCH_STEPS": Key(8, low=1, training=True)}
    recipes = {"default": "vit_b16"}

    def __init__(self, clip: Clip, classes: Classes, settings: CfgNode) -> None:
        super().__init__(clip, classes, settings)
        self.weight = nn.Parameter(torch.zeros(len(classes), clip.dim))
        self.bias = nn.Parameter(torch.zeros(len(classes)))

    @classmethod
    def tied_to_classes(cls, settings: CfgNode) -> bool:
        """Return True, since the weight has one row per class."""
        return True

    def class_features(self) -> Tensor:
        """Return the weight matrix."""
        return self.weight

    def logits(self, image_features: Tensor, class_features: Tensor) -> Tensor:
        """Apply the linear layer to the unnormalised features."""
        return image_features @ class_features.T + self.bias

    @torch.no_grad()
    def fit(self, train: LabelledFeatures, val: LabelledFeatures) -> None:
        """Fit the regression on `train`, with the C that is most accurate on `val`."""
        from sklearn.exceptions import ConvergenceWarning  # imported lazily, as it takes a second
        from sklearn.linear_model import LogisticRegression

        @cache
        def fit_regression(log_c: float) -> Any:
            regression = LogisticRegression(alpha=1 / 10**log_c, max_iter=1000)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                return regression.fit(*map(Tensor.numpy, train))

        def compute_accuracy(log_c: float) -> float:
            return fit_regression(log_c).score(*map(Tensor.numpy, val))

        default_log_c = math.log10(DEFAULT_C / train.features.square().sum(1).mean().item())
        model = fit_regression(
            self._search_log_c(compute_accuracy) if len(val.labels) else default_log_c
        )
        # With two classes there is one row, the second class's logit against a first one of 0.
        row_count = len(model.coef_)
        self.weight[-row_count:] = torch.as_tensor(model.coef_)
        self.bias[-row_count:] = torch.as_tensor(model.intercept_)

    def _search_log_c(self, compute_accuracy: Callable[[float], float]) -> float:
        """Return the best log10(C), from a coarse grid followed by bisection."""
        best: float = max([6, 4, 2, 0, -2, -4, -6], key=compute_accuracy)
        low, high = best - 1, best + 1
        for _ in range(self.settings.SEARCH_STEPS):  # halve the interval towards its better end
            best, middle = max([low, high], key=compute_accuracy), (low + high) / 2
            low, high = sorted([best, middle])
        return best
