"""Decoding of users' images: formats, bit depths, orientation and colour profiles."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from manipt import ManiptError
from manipt.data.image_files import open_photo, open_rgb

GREY_8_BIT = np.arange(24, dtype="uint8").reshape(4, 6) * 11
GREY_16_BIT = GREY_8_BIT.astype("uint16") * 257


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def test_heic_is_decoded_regardless_of_suffix(tmp_path):
    image = Image.new("RGB", (64, 32), (200, 30, 30))
    pillow_heif.from_pillow(image).save(tmp_path / "iphone.jpg")
    photo = open_photo(tmp_path / "iphone.jpg")
    assert photo.size == (64, 32)
    assert photo.getpixel((9, 9)) == pytest.approx((200, 30, 30), abs=4)
    with pytest.raises(ManiptError, match="cannot read the image"):
        open_photo((tmp_path / "iphone.jpg").read_bytes()[:-20])


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_accepted_only_if_no_pixels_are_missing(progressive):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), "uint8")
    content = encode_image(Image.fromarray(noise), "JPEG", progressive=progressive)
    for missing_byte_count in (1, 2):
        assert open_photo(content[:-missing_byte_count]).tobytes() == open_photo(content).tobytes()
    for missing_byte_count in (12, 100, len(content) // 2):
        with pytest.raises(ManiptError, match="truncated"):
            open_photo(content[:-missing_byte_count])


@pytest.mark.parametrize(
    ("values", "image_format"),
    [
        (GREY_8_BIT.astype("int32"), "TIFF"),
        *((GREY_16_BIT, image_format) for image_format in ("PNG", "PPM", "TIFF")),
        (GREY_16_BIT.astype(">u2"), "TIFF"),
    ],
)
def test_high_bit_depth_greyscale_is_converted_to_8_bits(values, image_format):
    assert (
        np.asarray(open_photo(encode_image(Image.fromarray(values), image_format)))[..., 0]
        == GREY_8_BIT
    ).all()


def test_transparent_16_bit_pixels_are_white():
    photo = open_photo(
        encode_image(Image.fromarray(GREY_16_BIT), "PNG", transparency=int(GREY_16_BIT[0, 1]))
    )
    assert np.asarray(photo)[0, :3, 0].tolist() == [0, 255, 22]


@pytest.mark.parametrize(
    "values", [GREY_8_BIT / np.float32(255), GREY_8_BIT * np.int32(9), GREY_8_BIT - np.int32(9)]
)
def test_pixels_without_a_fixed_range_are_rejected(values):
    with pytest.raises(ManiptError, match="no fixed range"):
        open_photo(encode_image(Image.fromarray(values), "TIFF"))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "La", "P", "PA", "RGBa", "RGBX", "YCbCr", "HSV"])
def test_every_mode_keeps_black_and_white(mode):
    image = Image.fromarray(np.array([[0, 255]], "uint8"))
    image = image.convert({"La": "LA", "RGBa": "RGBA", "HSV": "RGB"}.get(mode, "L")).convert(mode)
    assert np.asarray(open_photo(image)).tolist() == [[[0] * 3, [255] * 3]]


def test_orientation_is_applied_despite_a_tag_of_the_wrong_type():
    # Little-endian TIFF entries: Orientation 6 as a short, and XResolution "72" as text.
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    image = Image.fromarray(GREY_8_BIT)
    photo = open_photo(encode_image(image, "JPEG", exif=exif))
    expected = open_photo(encode_image(image, "JPEG")).transpose(Image.Transpose.ROTATE_270)
    assert photo.tobytes() == expected.tobytes() == open_photo(photo).tobytes()


@pytest.mark.parametrize("orientation", range(10))
def test_orientations_match_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(GREY_8_BIT), "PNG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    assert open_photo(content).tobytes() == expected.tobytes()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_icc_profile_is_applied_to_photos_but_not_to_benchmarks(tmp_path, mode):
    swapped = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    file = tmp_path / "photo.png"
    image = Image.new(mode, (4, 4), (200, 90, 30))
    for profile, expected in (
        (swapped, (30, 90, 200)),
        (SRGB, (200, 90, 30)),
        (b"?", (200, 90, 30)),
    ):
        image.save(file, icc_profile=profile)
        assert open_photo(open_photo(file)).getpixel((0, 0)) == pytest.approx(expected, abs=1)
        assert open_rgb(file).getpixel((0, 0)) == (200, 90, 30)
