"""The base classes of methods that learn from the images that they are tested on."""

from typing import NamedTuple

from torch import Tensor

from manipt.models import Images
from manipt.utils.errors import ManiptError

from .base import Method


class Transductive(Method):
    """A method that scores a whole test set jointly.

    List it before another method in the base classes, to let it follow that method's training.
    """

    def transduce(self, features: Tensor, logits: Tensor, class_features: Tensor) -> Tensor:
        """Compute the final logits of a whole split, whatever the batch size and the cache.

        Args:
            features: The result of `image_features` for all images, in a seeded random order.
            logits: The result of `forward` for them.
            class_features: The result of `class_features`.

        Returns:
            Logits of shape [images, classes].
        """
        raise NotImplementedError


class Views(NamedTuple):
    """The views of one test image.

    Attributes:
        size: Their number. The first is the centre crop, and the others are random crops, of
            which half are flipped on average.
        augmix: Whether AugMix follows each random crop.
    """

    size: int
    augmix: bool = False


class Adaptive(Method):
    """A method that adapts to each test image, from augmented views of that image alone.

    The views and torch's CPU generator depend only on SEED and the image's index. The method's
    tensors are restored after each image.
    """

    def select_views(self) -> Views:
        """Return the number and the augmentation of the views that `adapt` receives."""
        raise NotImplementedError

    def adapt(self, views: Images, class_features: Tensor) -> Tensor:
        """Adapt to one image, with gradients enabled, and score it.

        Args:
            views: A batch with one row for each view of the image.
            class_features: The result of `class_features` before any adaptation.

        Returns:
            The image's logits, of shape [classes].
        """
        raise NotImplementedError


def uses_test_images(method_class: type[Method]) -> bool:
    """Return whether the final logits of `method_class` need more than its `forward`."""
    return issubclass(method_class, Transductive | Adaptive)


def require_inductive(method_class: type[Method], purpose: str) -> None:
    """Check that `forward` gives the final logits of a method.

    Args:
        method_class: The method's class.
        purpose: What needs them, as in "be a teacher".

    Raises:
        ManiptError: If the method is transductive or adapts at test time.
    """
    if uses_test_images(method_class):
        raise ManiptError(
            f"{method_class.__name__} learns from the images that it is tested on, so it cannot "
            f"{purpose}; test it with `manipt train` or its scripts, which write predictions.csv"
        )
