"""Converts a classifier's inputs (paths, bytes, files, arrays and tensors) into PIL images."""

import os
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from manipt.utils.errors import ManiptError

from .image_files import find_images, open_photo, wrap_decode_errors

Buffer = bytes | bytearray | memoryview
ImageInput = str | PathLike[str] | Image.Image | Buffer | IO[bytes] | NDArray[Any] | Tensor
CHANNEL_COUNTS = (1, 3, 4)


def list_image_files(path: str | PathLike[str]) -> list[Path]:
    """Return the image files under `path` if it is a directory, or else `path` itself."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111, since pathlib's raises for "~1.jpg"
    return list(find_images(expanded)) if os.path.isdir(expanded) else [expanded]  # noqa: PTH112


def iterate_images(images: ImageInput | Iterable[ImageInput]) -> Iterator[ImageInput]:
    """Yield single images, without opening them.

    Args:
        images: An image, a directory, a 4-dimensional batch, or an iterable of these.

    Raises:
        ManiptError: A path is empty, or a directory contains no images.
    """
    is_single = isinstance(images, str | Buffer | np.ndarray | Tensor | Mapping)
    is_collection = isinstance(images, Iterable) and not is_single and not hasattr(images, "read")
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU":  # such as a column of paths
        is_collection = images.ndim == 1
    values: Any = images if is_collection else [images]
    for value in values:
        if isinstance(value, str | PathLike):
            if not os.fspath(value):
                raise ManiptError("the path of an image is empty; pass a file or a directory")
            files = list_image_files(value)
            if not files:
                raise ManiptError(f"there are no images in {value}")
            yield from files
        elif isinstance(value, np.ndarray | Tensor) and value.ndim == 4:
            yield from value
        else:
            yield value


def open_image_input(image_input: ImageInput) -> Image.Image:
    """Return `image_input` as an RGB image, with its orientation and colour profile applied.

    Raises:
        ManiptError: The input has an unsupported type, shape or range, or cannot be decoded.
    """
    if isinstance(image_input, str | PathLike | Image.Image):
        return open_photo(image_input)
    if isinstance(image_input, np.ndarray | Tensor):
        return open_photo(_convert_array(image_input))
    content: object = image_input
    if not isinstance(image_input, Buffer) and hasattr(image_input, "read"):
        with wrap_decode_errors(getattr(image_input, "name", "in a file object")):
            if hasattr(image_input, "seekable") and image_input.seekable():
                # As in Pillow, so that a buffer that was just written is read from its start.
                image_input.seek(0)
            content = image_input.read()
    if isinstance(content, Buffer):
        return open_photo(bytes(content))
    raise ManiptError(
        f"a {type(image_input).__name__} is not an image; give a path, a PIL image, an array, a "
        "tensor, bytes or a binary file"
    )


def _convert_array(array: NDArray[Any] | Tensor) -> Image.Image:
    """Convert to a PIL image. If the shape is ambiguous, a tensor is CHW and an array is HWC."""
    shape = tuple(array.shape)
    channels_first = len(shape) == 3 and shape[0] in CHANNEL_COUNTS
    channels_last = len(shape) == 3 and shape[-1] in CHANNEL_COUNTS
    if not (channels_first or channels_last or len(shape) == 2) or 0 in shape:
        raise ManiptError(
            f"an array of shape {shape} is not an image; give [height, width], with 1, 3 or 4 "
            "channels before or after them"
        )
    if isinstance(array, Tensor):
        values = (array.float() if array.is_floating_point() else array).numpy(force=True)
    else:
        values = array
        channels_first = channels_first and not channels_last
    pixels = _convert_to_uint8(np.moveaxis(values, 0, -1) if channels_first else values)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _convert_to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    type_code = values.dtype.kind
    if type_code == "u" and values.itemsize == 2:
        return (values / 257).round().astype(np.uint8)
    if type_code in "biuf" and values.min() >= -0.01:  # resizing may overshoot the range slightly
        if type_code in "bf" and values.max() <= 1.01:
            return (values.clip(0, 1) * 255.0).round().astype(np.uint8)
        if values.max() <= 255 and (type_code != "f" or (values == values.round()).all()):
            return values.astype(np.uint8)
    raise ManiptError(
        f"this {values.dtype} array has no known range; give integers from 0 to 255 or "
        "floats from 0 to 1, without normalising them"
    )
