"""Images are read as a viewer shows them, at no more than the size that a model can use."""

import asyncio
import io
import struct
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin, TiffImagePlugin

from omni_core import Deployment
from omni_core.deployment import StageOptions
from omni_core.request import Request, RgbImage
from omni_entrypoints.inputs.media import image, strips
from omni_entrypoints.inputs.media.loader import Item, Loader, PixelBudget
from testing.media.media_files import heic_bytes, image_bytes, noise

Y, X = np.mgrid[:100, :150]
SCENE = np.stack([X * 255 // 149, Y * 255 // 99, 40 + (X + Y) // 2], axis=-1).astype(np.uint8)
HEIC = heic_bytes(SCENE)


def read(data, useful_pixels=float("inf")):
    return image.decode(io.BytesIO(data), useful_pixels)


def assert_shows(picture, expected, error=3):
    assert (picture.full_size or picture.pixels.shape[:2]) == expected.shape[:2]
    scaled = Image.fromarray(expected).resize(picture.pixels.shape[1::-1])
    assert np.abs(picture.pixels.astype(int) - np.asarray(scaled)).mean() < error


@pytest.mark.parametrize("useful_pixels", [1e9, 3000])
@pytest.mark.parametrize("turns", range(4))
def test_a_heic_grid_is_joined_and_turned(turns, useful_pixels):
    file = HEIC.replace(b"irot\0", b"irot" + bytes([turns]))
    assert_shows(read(file, useful_pixels), np.rot90(SCENE, turns))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(HEIC.index(b"meta"), len(HEIC)), st.binary(min_size=1, max_size=4))
def test_a_damaged_heic_index_gives_an_image_or_a_refusal(at, junk):
    with suppress(ValueError):
        pixels = read(HEIC[:at] + junk + HEIC[at + len(junk) :], 10_000).pixels
        assert pixels.dtype == np.uint8 and 0 < pixels.size <= 3 * 20_000


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_every_orientation_is_upright_at_any_scale(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = image_bytes(SCENE, format, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
        np.testing.assert_array_equal(read(file).pixels, expected)
        assert_shows(small := read(file, 1000), expected)
        assert 700 < small.pixels.size / 3 <= 1000


def test_damaged_exif_is_ignored():
    assert_shows(read(image_bytes(SCENE, "WEBP", exif=b"Exif\0\0not a TIFF header")), SCENE)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_needs_no_end_marker(progressive):
    file = image_bytes(SCENE, "JPEG", progressive=progressive)
    np.testing.assert_array_equal(read(file[:-2]).pixels, read(file).pixels)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF"])
def test_a_cut_file_shows_its_top(format):
    file = image_bytes(noise(100, 150), format, interlace=False)
    np.testing.assert_array_equal(read(file[: len(file) // 2]).pixels[:24], read(file).pixels[:24])


def test_a_large_png_that_is_mostly_missing_is_refused():
    file = image_bytes(noise(100, 150))
    assert read(file[: len(file) // 2], 1000).pixels[:10].all()
    with pytest.raises(ValueError, match="most of the file is missing"):
        read(file[: len(file) // 10], 1000)


GRAY = SCENE[..., 0]


@pytest.mark.parametrize(
    "values",
    [
        np.float32(GRAY / 255),
        np.float32(GRAY),
        np.float32(GRAY * 4.0 - 500),
        np.int32(GRAY),
        np.int32(GRAY) * 257,
        np.int32(GRAY) * 4000,
        np.int32(GRAY) * 0x808080,
    ],
    ids=lambda values: f"{values.dtype} to {values.max()}",
)
def test_float_and_32_bit_tiffs_keep_their_shades(values):
    pixels = read(image_bytes(values, "TIFF")).pixels
    np.testing.assert_allclose(pixels, np.dstack([GRAY] * 3), atol=1)


def raw_tiff(values):
    height, width, channels = values.shape
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: width, 257: height, 258: (8 * values.itemsize,) * channels, 259: 1, 273: 0})
    tags.update({262: 2 if channels == 3 else 1, 277: channels, 278: height, 279: values.nbytes})
    tags[339] = (3 if values.dtype.kind == "f" else 1,) * channels
    return b"II*\0" + struct.pack("<I", 8) + tags.tobytes(8) + values.tobytes()


def test_float_colour_and_unsigned_tiffs_are_read_and_other_kinds_are_not_garbled():
    np.testing.assert_array_equal(read(raw_tiff(np.float32(SCENE / 255))).pixels, SCENE)
    np.testing.assert_array_equal(
        read(raw_tiff(np.uint32(GRAY[..., None]) * 0x01010101)).pixels[..., 1], GRAY
    )
    with pytest.raises(ValueError, match="unusual sample type"):
        read(raw_tiff(np.uint32(SCENE) * 0x01010101))


def test_gray_and_16_bit_arrays_are_read():
    for array in (GRAY[..., None], GRAY[None], np.uint16(GRAY) * 257):
        np.testing.assert_array_equal(image.from_object(array).pixels, np.dstack([GRAY] * 3))


@pytest.mark.parametrize("format", ["rgb24", "rgba", "ya8", "rgb48be", "rgba64be", "ya16be"])
def test_a_large_png_is_decoded_in_strips(format, monkeypatch):
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.options = 100, 150, format, {"pred": "mixed"}
    rgba = np.dstack([SCENE + noise(100, 150) % 2 * (SCENE < 255), np.uint8(Y * 2)])
    file = bytes(encoder.encode(av.VideoFrame.from_ndarray(rgba, format="rgba"))[0])
    whole = read(file).pixels
    monkeypatch.setattr(strips, "STRIP_PIXELS", 150 * 8)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert_shows(read(file, 50 * 75), whole, error=1)


def test_a_108_megapixel_jpeg_is_never_decoded_at_full_size(monkeypatch):
    small = image_bytes(Image.new("L", (16, 16), 128), "JPEG")
    at = small.index(b"\xff\xc0") + 5
    file = small[:at] + struct.pack(">HH", 9000, 12000) + small[at + 4 :]
    sizes, prepare = [], JpegImagePlugin.JpegImageFile.load_prepare
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load_prepare", lambda self: sizes.append(self.size) or prepare(self)
    )
    request = Request(sampling=[])
    asyncio.run(Loader(Deployment()).fill(request, [Item("image", file, "photo")]))
    assert sizes == [(3000, 2250)] and request.images[0].full_size == (9000, 12000)


def test_the_budget_follows_the_context_and_is_shared_among_large_images():
    budget = PixelBudget(Deployment(), {})
    small, large = (RgbImage(SCENE, size) for size in ((32, 32), (3024, 4032)))
    assert budget.for_image([]) == 8192 * 1024
    assert budget.for_image([small]) == 8191 * 1024
    assert budget.for_image([large] * 3) == 2048 * 1024
    longer = Deployment(defaults=StageOptions(max_model_len=32768))
    for budget in (PixelBudget(longer, {}), PixelBudget(Deployment(), {}, context=32768)):
        assert budget.for_image([large] * 3) == 8192 * 1024
