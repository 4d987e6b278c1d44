"""CoOp's image transforms, from a PIL image to bytes. CLIP normalises them on its device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from manipt.config import CfgNode
from manipt.utils.errors import ManiptError

from .randaugment import RandAugment

if TYPE_CHECKING:
    from manipt.models.backbone import Backbone

Transform = Callable[[Image], Tensor]


def validate_augmentation(cfg: CfgNode) -> None:
    """Raise a ManiptError unless INPUT.RRCROP_SCALE is an ordered pair."""
    scale = cfg.INPUT.RRCROP_SCALE
    if len(scale) != 2 or scale[0] > scale[1]:
        raise ManiptError(f"INPUT.RRCROP_SCALE must be (smallest, largest), not {scale}")


@dataclass(frozen=True)
class EvalTransform:
    """Resizes, then crops or pads to a square, with the same output bytes as open_clip."""

    size: int
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"

    def __call__(self, image: Image) -> Tensor:
        size, edges = self.size, image.size
        if self.resize_mode == "shortest":
            width, height = (int(size * edge / min(edges)) for edge in edges)
        elif self.resize_mode == "longest":
            width, height = (max(1, round(edge / (max(edges) / size))) for edge in edges)
        else:
            width = height = size
        image = image.resize((width, height), Resampling[self.interpolation.upper()])
        left, top = (
            round((edge - size) / 2) if edge >= size else -((size - edge) // 2)
            for edge in (width, height)
        )
        pixels = np.array(image.crop((left, top, left + size, top + size)))
        return torch.from_numpy(pixels).permute(2, 0, 1)


def create_eval_transform(backbone: Backbone, interpolation: str | None = None) -> EvalTransform:
    """Return the evaluation transform of a backbone.

    Args:
        backbone: Supplies the image size and the resize mode.
        interpolation: The name of a Pillow filter. The default is the backbone's.
    """
    interpolation = interpolation or backbone.interpolation
    return EvalTransform(backbone.image_size, interpolation, backbone.resize_mode)


def create_unaugmented_transform(size: int, cfg: CfgNode) -> Transform | None:
    """Return Dassl's `img0` transform (a resize to `size` x `size`), or None if it is disabled."""
    if not cfg.DATALOADER.RETURN_IMG0:
        return None
    return EvalTransform(size, cfg.INPUT.INTERPOLATION, "squash")


def create_train_transform(size: int, settings: CfgNode) -> Transform:
    """Return the training augmentation. Its order is independent of INPUT.TRANSFORMS.

    Args:
        size: The output's edge length in pixels.
        settings: `cfg.INPUT`.
    """
    from torchvision import transforms as T  # Inference is spared this import's second.

    mode = T.InterpolationMode(settings.INTERPOLATION)
    scale = tuple(settings.RRCROP_SCALE)
    steps: list[Any] = [
        T.RandomResizedCrop(size, scale, interpolation=mode)
        if "random_resized_crop" in settings.TRANSFORMS
        else T.Resize((size, size), mode)
    ]
    if "random_flip" in settings.TRANSFORMS:
        steps.append(T.RandomHorizontalFlip())
    if "randaugment" in settings.TRANSFORMS:
        steps.append(RandAugment(settings.RANDAUGMENT_N, settings.RANDAUGMENT_M))
    return T.Compose([*steps, T.PILToTensor()])
