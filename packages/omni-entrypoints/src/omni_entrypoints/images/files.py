"""Encodes images and videos as files, on threads."""

from fractions import Fraction
from io import BytesIO
from typing import Literal

import numpy as np
import PIL.Image

from omni_core.outputs import Frames, Image
from omni_entrypoints.images.png import png_file
from omni_entrypoints.inputs.media.color import to_rgb
from omni_entrypoints.threads import PER_BYTE, offload

ImageFormat = Literal["png", "jpeg", "webp"]
BT709 = 1
"""The colours that players assume for large videos, as ITU-T H.273 numbers them."""


async def image_file(image: Image, format: ImageFormat = "png", quality: int = 100) -> bytes:
    """`quality` is from 0 to 100, and does not apply to PNG."""
    if format == "png":
        return await png_file(image.pixels)
    return await offload(image.pixels.nbytes * PER_BYTE, _encode_image, image.pixels, format, quality)


async def video_file(video: Frames) -> bytes:
    """H.264 in MP4."""
    return await offload(video.pixels.nbytes * PER_BYTE, _encode_video, video.pixels, video.fps)


def size_of(pixels: np.ndarray) -> str:
    """The WIDTHxHEIGHT of `[..., height, width, channels]`."""
    return f"{pixels.shape[-2]}x{pixels.shape[-3]}"


def _encode_image(pixels: np.ndarray, format: ImageFormat, quality: int) -> bytes:
    image, file = PIL.Image.fromarray(pixels), BytesIO()
    (to_rgb(image) if format == "jpeg" else image).save(file, format, quality=quality)
    return file.getvalue()


def _encode_video(frames: np.ndarray, fps: float) -> bytes:
    import av
    from av.video.reformatter import VideoReformatter

    # Not PyAV's shared one. That keeps its threads, and a frontend that is forked later hangs on them.
    converter = VideoReformatter()

    _, height, width, _ = frames.shape
    to_even = ((0, height % 2), (0, width % 2), (0, 0))  # Colour is stored for 2 x 2 pixels.
    with av.open(file := BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "18"})
        stream.height, stream.width, stream.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        stream.colorspace = stream.color_primaries = stream.color_trc = BT709
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, to_even, "edge"), "rgb24")
            container.mux(
                stream.encode(converter.reformat(frame, format="yuv420p", dst_colorspace=BT709, threads=1))
            )
        container.mux(stream.encode())
    return file.getvalue()
