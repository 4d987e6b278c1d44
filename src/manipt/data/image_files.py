"""Finds and opens image files: benchmarks as CoOp does, users' photos as a viewer shows them."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from manipt.utils.errors import InvalidImageError, format_one_line, require_extra

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100  # resizing the short edge multiplies the long one
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".hif"),
)
# These are recognised under any suffix. TIFF is not, since camera raw files have its header.
WEB_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF")
SYSTEM_NAMES = {
    *("__macosx", "icon\r", "network trash folder", "temporary items"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "found.000"),
    *("lost+found", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"),
}
TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error),
    Image.DecompressionBombError,
)


def is_system_file(name: str) -> bool:
    """Return whether an operating system, a NAS or an archiver creates entries of this name."""
    return name.startswith(".") or name.casefold() in SYSTEM_NAMES


def list_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative POSIX path of each file at any depth, in order of name.

    Args:
        directory: The directory to search. System files are omitted, and links are followed.
        ancestors: Resolved directories that are not entered, which stops cycles of links.
    """
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    with os.scandir(directory) as entries:
        children = sorted((e.name, e.is_dir()) for e in entries if not is_system_file(e.name))
    for name, is_directory in children:
        if is_directory:
            paths = list_files(directory / name, ancestors | {resolved})
            yield from (f"{name}/{path}" for path in paths)
        else:
            yield name


def has_image_suffix(name: str) -> bool:
    """Return whether a file name ends in one of `IMAGE_SUFFIXES`, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image_file(directory: Path, path: str) -> bool:
    """Return whether `directory / path` has the suffix of an image, or a web format's header."""
    if has_image_suffix(path):
        return True
    file = directory / path
    with suppress(*DECODING_ERRORS):
        if file.is_file():
            Image.open(file, formats=WEB_FORMATS).close()
            return True
    return False


def find_images(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the image files among those of `list_files`."""
    paths = list_files(directory, ancestors)
    return (directory / path for path in paths if is_image_file(directory, path))


@contextmanager
def wrap_decode_errors(path: object) -> Iterator[None]:
    """Convert Pillow's errors into an InvalidImageError that names `path`."""
    try:
        yield
    except DECODING_ERRORS as error:
        cause = format_one_line(getattr(error, "strerror", None) or error)
        if isinstance(error, UnidentifiedImageError):
            cause = "not an image"
        raise InvalidImageError(
            f"cannot read the image {format_one_line(str(path))} ({cause}); replace it"
        ) from error


def open_rgb(path: Path) -> Image.Image:
    """Decode `path` with only an RGB conversion, which published accuracies depend on."""
    with wrap_decode_errors(path), Image.open(path) as image:
        return image.convert("RGB")


def open_photo(source: str | PathLike[str] | bytes | Image.Image) -> Image.Image:
    """Decode a path, file bytes or a PIL image, and apply `convert_to_display_rgb`."""
    if isinstance(source, Image.Image):
        with wrap_decode_errors(getattr(source, "filename", "") or "in memory"):
            return convert_to_display_rgb(source)
    if isinstance(source, bytes):
        with wrap_decode_errors(f"of {len(source):,} bytes"):
            return convert_to_display_rgb(decode_image(source))
    with wrap_decode_errors(source), Path(source).open("rb") as file:
        # A video that is named by mistake is not read into memory.
        _identify(file)
        file.seek(0)
        return convert_to_display_rgb(decode_image(file.read()))


def decode_image(content: bytes) -> Image.Image:
    """Decode the bytes of an image file, without applying its orientation or colour profile."""
    image = _identify(io.BytesIO(content))
    _check_size(image)
    try:
        image.load()
    except OSError:
        if content.startswith(JPEG_START) and (whole := _decode_with_end_marker(content)):
            return whole
        raise
    return image


def _identify(file: io.BufferedIOBase) -> Image.Image:
    """Reads only the header. The HEIF plug-in is imported for the first file that needs it."""
    try:
        return Image.open(file)  # type: ignore[arg-type]
    except UnidentifiedImageError:
        file.seek(8)
        if file.read(4) not in HEIF_BRANDS:
            raise
    with require_extra("heic"):
        from pillow_heif import register_heif_opener

    register_heif_opener()
    return Image.open(file)  # type: ignore[arg-type]


def _decode_with_end_marker(content: bytes) -> Image.Image | None:
    """A JPEG that lacks only its end marker, or None if pixels are missing too.

    The decoder makes up missing pixels from whatever follows the data. So all of them are present
    if the image is the same whichever bytes are put before the marker.
    """
    data = content.removesuffix(JPEG_END[:1])
    fillers = (b"", bytes(range(1, 255)), bytes(range(254, 0, -1)))
    with suppress(OSError):
        first, *others = (Image.open(io.BytesIO(data + filler + JPEG_END)) for filler in fillers)
        if all(other.tobytes() == first.tobytes() for other in others):
            return first
    return None


def _check_size(image: Image.Image) -> None:
    short, long = sorted(image.size)
    if not short:
        raise ValueError("it has no pixels")
    if short * long > MAX_PIXELS or long > MAX_ASPECT * short:
        raise ValueError(
            f"{long}x{short} is over {MAX_PIXELS // 10**6} megapixels or {MAX_ASPECT}:1"
        )


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 (upright) if the tag is absent or invalid."""
    with suppress(*DECODING_ERRORS):
        code = image.getexif().get(ExifTags.Base.Orientation)
        if code in TRANSPOSITIONS:
            return int(code)
    return 1


def convert_to_display_rgb(image: Image.Image) -> Image.Image:
    """Return the image as a viewer displays it: upright, in 8-bit sRGB, on a white background.

    Raises:
        ValueError: The image is over the size limit, or its pixels have no fixed range.
    """
    _check_size(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    image.load()
    levels = _get_level_range(image) if image.mode.startswith("I") else None
    transposition = TRANSPOSITIONS.get(get_orientation(image))
    profile = image.info.get("icc_profile")
    if transposition is not None:
        # `ImageOps.exif_transpose` serialises all tags again, and fails on one of a wrong type.
        image = image.transpose(transposition)
        image.info = {k: v for k, v in image.info.items() if k == "transparency"}
    if levels:
        image = _to_8_bits(image, *levels)
    if image.mode == "La":  # Pillow converts premultiplied grey to no other mode
        image = image.convert("LA")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    transform = _build_srgb_transform(profile, mode) if isinstance(profile, bytes) else None
    if transform:
        image = transform.apply(image if image.mode == mode else image.convert(mode))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for an sRGB profile, and for an invalid one, which viewers ignore too."""
    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            # Without its pixel cache, a transform can be shared between threads.
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None


def _get_level_range(image: Image.Image) -> tuple[int, int]:
    """The values that stand for black and for white in a grey image of more than 8 bits."""
    if image.mode == "I" and image.format not in ("PNG", "PPM"):  # these two have 16 bits
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 255:
            raise ValueError(
                "signed or 32-bit pixels have no fixed range; save it with 8 or 16 unsigned bits"
            )
        return 0, 255
    tiff = getattr(image, "tag_v2", {})
    largest = 2 ** tiff.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    white_is_zero = tiff.get(ExifTags.Base.PhotometricInterpretation) == 0
    return (largest, 0) if white_is_zero else (0, largest)


def _to_8_bits(image: Image.Image, black: int, white: int) -> Image.Image:
    values = np.asarray(image, np.float32)
    grey = ((values - black) * (255 / (white - black))).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
