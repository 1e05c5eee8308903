"""Masks as people save them, and the files that are made of pixels."""

import asyncio
import io

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from PIL import Image

from omni_core import InvalidRequestError, outputs
from omni_entrypoints.images.files import image_file, video_file
from omni_entrypoints.images.mask import Mask, load_mask
from testing.media.media_files import image_bytes, noise

REPAINTED = np.zeros((16, 24), np.uint8)
REPAINTED[:8, :6] = 255
GREY = Image.fromarray(REPAINTED)
CUT_OUT = Image.fromarray(np.dstack([noise(16, 24), 255 - REPAINTED]))


def sideways(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image_bytes(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    ("source", "by_alpha"),
    [
        (image_bytes(CUT_OUT), True),
        (image_bytes(CUT_OUT, "WEBP", lossless=True), True),
        (image_bytes(CUT_OUT.convert("LA")), True),
        (image_bytes(GREY.convert("P"), transparency=255), True),
        (sideways(CUT_OUT), True),
        (sideways(GREY), True),
        (image_bytes(GREY.convert("RGBA")), True),
        (image_bytes(GREY.convert("1")), False),
        (Image.fromarray(np.dstack([np.full((16, 24, 3), 255, np.uint8), REPAINTED])), False),
        (REPAINTED, False),
    ],
    ids=range(10),
)
def test_a_mask_is_white_where_to_repaint(source, by_alpha):
    mask = asyncio.run(load_mask(Mask(source, "mask", by_alpha), None))
    assert np.array_equal(mask.pixels, np.dstack([REPAINTED] * 3))


@pytest.mark.parametrize("data", [b"words", image_bytes(CUT_OUT)[:200]], ids=["text", "cut"])
def test_a_bad_mask_is_refused_by_name(data):
    with pytest.raises(InvalidRequestError, match=r"Cannot use mask: it is .* image"):
        asyncio.run(load_mask(Mask(data, "mask", True), None))


def test_transparency_is_kept_where_the_format_has_it():
    image = outputs.Image(np.asarray(CUT_OUT))
    png, jpeg = (Image.open(io.BytesIO(asyncio.run(image_file(image, kind)))) for kind in ("png", "jpeg"))
    assert np.array_equal(png, CUT_OUT) and np.asarray(jpeg)[:4, :2].min() > 200


@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
def test_a_video_keeps_its_colours_and_its_rate(size):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (3, *size, 3))
    with av.open(io.BytesIO(asyncio.run(video_file(outputs.Frames(frames, 29.97))))) as file:
        assert float(file.streams.video[0].average_rate) == pytest.approx(29.97)
        read = np.stack(
            [VideoReformatter().reformat(frame, format="rgb24").to_ndarray() for frame in file.decode()]
        )
    assert np.abs(read[:, : size[0], : size[1]].astype(int) - frames).max() <= 4
