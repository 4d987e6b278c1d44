"""AugMix (Hendrycks et al., ICLR 2020) at severity 1, with which TPT augments its test views."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image, Transform, composite, fromarray
from torch import Tensor

CHAIN_COUNT = 3
MAX_CHAIN_LENGTH = 3


def shear(image: Image, slope: float, is_vertical: bool, origin: float = 0) -> Image:
    """Shear a square image. Blending two nearest-neighbour shears is a fast bilinear one.

    Args:
        image: The input.
        slope: The shift of a row, per pixel of its distance from `origin`.
        is_vertical: Whether columns shift instead of rows.
        origin: The coordinate of the row that does not move.
    """

    def sample(offset: float) -> Image:
        shift = offset - slope * origin
        matrix = (1, 0, 0, slope, 1, shift) if is_vertical else (1, slope, shift, 0, 1, 0)
        return image.transform(image.size, Transform.AFFINE, matrix)

    fractions = slope * (np.arange(image.height) + 0.5 - origin) % 1
    weights = (255 * fractions).astype(np.uint8)[:, None].repeat(image.width, 1)
    return composite(sample(0.5), sample(-0.5), fromarray(weights.T if is_vertical else weights))


def rotate(image: Image, degrees: int) -> Image:
    """Rotate `image` by two shears, which are accurate to 0.1 pixels for up to 2 `degrees`."""
    if not degrees:
        return image
    slope, centre = math.radians(degrees), image.height / 2
    return shear(shear(image, -slope, False, centre), slope, True, centre)


def _translate(image: Image, x: float, y: float) -> Image:
    """Shift by whole pixels, for which a crop equals the affine transform and is faster."""
    left, top = int(x * image.width), int(y * image.height)
    return image.crop((left, top, left + image.width, top + image.height))


# Each operation takes an image and a signed level, whose magnitude is between 0.01 and 0.1.
OPERATIONS: list[Callable[[Image, float], Image]] = [
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageOps.posterize(image, 4),
    lambda image, level: rotate(image, int(30 * level)),
    lambda image, level: ImageOps.solarize(image, 256 - int(256 * abs(level))),
    lambda image, level: shear(image, 0.3 * level, is_vertical=False),
    lambda image, level: shear(image, 0.3 * level, is_vertical=True),
    lambda image, level: _translate(image, level / 3, 0),
    lambda image, level: _translate(image, 0, level / 3),
]


def _apply_random_chain(image: Image) -> Image:
    length = int(torch.randint(1, MAX_CHAIN_LENGTH + 1, ()))
    for choice, magnitude, sign in torch.rand(length, 3).tolist():
        level = math.copysign(0.01 + 0.09 * magnitude, sign - 0.5)
        image = OPERATIONS[int(choice * len(OPERATIONS))](image, level)
    return image


@dataclass(frozen=True)
class AugMix:
    """A transform from a PIL image to the bytes of its mixture with three augmented copies."""

    def __call__(self, image: Image) -> Tensor:
        image_weight, *cuts = torch.rand(CHAIN_COUNT).tolist()
        # The gaps between sorted uniform samples have a flat Dirichlet distribution.
        chain_weights = (1 - image_weight) * np.diff([0, *sorted(cuts), 1])
        pixels = np.float32(image_weight) * np.asarray(image)
        for weight in chain_weights:
            pixels += np.float32(weight) * np.asarray(_apply_random_chain(image))
        return torch.from_numpy(pixels.round().astype(np.uint8)).permute(2, 0, 1)
