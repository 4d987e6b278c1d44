"""Fast prompt tuning for CLIP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .utils.errors import (
    InvalidImageError,
    ManiptError,
    ManiptWarning,
    ModelDownloadError,
    RunLockedError,
    RunMismatchError,
)

if TYPE_CHECKING:
    from .inference.classifier import Classifier, Prediction, load, zero_shot
    from .inference.estimator import FewShotClassifier
    from .workflows.benchmark import train
    from .workflows.evaluate import evaluate
    from .workflows.evaluation import Evaluation
    from .workflows.fit import FittedClassifier, fit
    from .workflows.report.rows import read_report

__all__ = [
    "Classifier",
    "Evaluation",
    "FewShotClassifier",
    "FittedClassifier",
    "InvalidImageError",
    "ManiptError",
    "ManiptWarning",
    "ModelDownloadError",
    "Prediction",
    "RunLockedError",
    "RunMismatchError",
    "evaluate",
    "fit",
    "load",
    "read_report",
    "train",
    "zero_shot",
]
_MODULES = {
    **dict.fromkeys(("Classifier", "Prediction", "load", "zero_shot"), ".inference.classifier"),
    "train": ".workflows.benchmark",
    "read_report": ".workflows.report.rows",
    "evaluate": ".workflows.evaluate",
    "Evaluation": ".workflows.evaluation",
    **dict.fromkeys(("FittedClassifier", "fit"), ".workflows.fit"),
    "FewShotClassifier": ".inference.estimator",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `manipt --help` does not import torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'manipt' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
