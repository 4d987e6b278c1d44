"""RandAugment (Cubuk et al., 2020) with Dassl's operations and ranges, which CoPrompt trains with.

torchvision's implementation differs: it has neither Invert nor Cutout.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import ImageDraw, ImageEnhance, ImageOps
from PIL.Image import Image, Transform


def _randomize_sign(amount: float) -> float:
    return amount if torch.rand(()) < 0.5 else -amount


def _apply_affine(image: Image, matrix_index: int, amount: float) -> Image:
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    matrix[matrix_index] = _randomize_sign(amount)
    return image.transform(image.size, Transform.AFFINE, matrix)


def _apply_cutout(image: Image, side_length: float) -> Image:
    left, top = (int(max(0, torch.rand(()).item() * size - side_length / 2)) for size in image.size)
    image = image.copy()
    ImageDraw.Draw(image).rectangle(
        (left, top, left + side_length, top + side_length), (125, 123, 114)
    )
    return image


def _brighten(image: Image, amount: float) -> Image:
    return image.point(lambda value: min(255, int(value + amount)))


# Each operation takes an image and a strength from 0 to 1.
OPERATIONS: list[Callable[[Image, float], Image]] = [
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageOps.invert(image),
    lambda image, strength: image.rotate(_randomize_sign(30 * strength)),
    lambda image, strength: ImageOps.posterize(image, int(4 + 4 * strength)),
    lambda image, strength: ImageOps.solarize(image, math.ceil(256 * strength)),
    lambda image, strength: ImageOps.solarize(_brighten(image, 110 * strength), 128),
    lambda image, strength: ImageEnhance.Color(image).enhance(0.1 + 1.8 * strength),
    lambda image, strength: ImageEnhance.Contrast(image).enhance(0.1 + 1.8 * strength),
    lambda image, strength: ImageEnhance.Brightness(image).enhance(0.1 + 1.8 * strength),
    lambda image, strength: ImageEnhance.Sharpness(image).enhance(0.1 + 1.8 * strength),
    lambda image, strength: _apply_affine(image, 1, 0.3 * strength),  # shear
    lambda image, strength: _apply_affine(image, 3, 0.3 * strength),
    lambda image, strength: _apply_cutout(image, 40 * strength),
    lambda image, strength: _apply_affine(image, 2, 100 * strength),  # shift
    lambda image, strength: _apply_affine(image, 5, 100 * strength),
]


@dataclass(frozen=True)
class RandAugment:
    """A transform that applies randomly selected operations to a PIL image.

    Attributes:
        count: The number of operations per image.
        magnitude: The strength of each operation, from 0 to 30.
    """

    count: int
    magnitude: int

    def __call__(self, image: Image) -> Image:
        for index in torch.randint(len(OPERATIONS), (self.count,)).tolist():
            image = OPERATIONS[index](image, self.magnitude / 30)
        return image
