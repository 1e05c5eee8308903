"""Files, PIL images and arrays to `RgbImage`s, as a viewer shows them. An image with more pixels than the
model can use is scaled down while it is decoded. Errors are `ValueError`s that name no field."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from omni_core.request import RgbImage
from omni_entrypoints.inputs.media import color, heif, png, strips
from omni_entrypoints.inputs.media.audio import as_array
from omni_entrypoints.inputs.media.container import open_container

MAX_PIXELS = 64_000_000
MAX_PHOTO_PIXELS = 256_000_000
"""The pixel limit for JPEG and HEIC, which are never held at full size, and for in-memory images."""
# Not all that Pillow reads: it hands some formats to other programs.
FORMATS = ("PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
TIFF_STARTS = (b"II*\0", b"MM\0*")
TIFF_FLOAT = 3
LEAST_ROWS = 1 / 4
"""The fraction of a truncated file's rows that must be present."""
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

Size = tuple[int, int]
"""Height and width."""


def decode(file: BinaryIO, useful_pixels: float = math.inf) -> RgbImage:
    """The first frame, upright. `useful_pixels` is the most that the model will see of it."""
    prefix = file.read(64)
    file.seek(0)
    try:
        if prefix.startswith(JPEG_START):
            return _jpeg(file, useful_pixels)
        if heif.is_heic(prefix):
            return _heic(file, useful_pixels)
        return _other(file, useful_pixels)
    except UnidentifiedImageError:
        if prefix.startswith(TIFF_STARTS):
            return _float_tiff(file, useful_pixels)
        raise ValueError(
            f"it is not an image in one of the formats JPEG, HEIC, {', '.join(FORMATS)}"
        ) from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # The readers raise all kinds for a broken file.
        if type(error) is ValueError:
            raise
        raise ValueError(f"it is a damaged image ({error})") from None


def from_object(image: Any, useful_pixels: float = math.inf) -> RgbImage:
    """Convert a PIL image, or an array that `pixels` accepts."""
    if isinstance(image, Image.Image):
        check_size(*image.size, MAX_PHOTO_PIXELS)
        return _loaded(image, useful_pixels)
    values = pixels(image)
    height, width = values.shape[:2]
    rows = strips.strip_height(width)
    parts = (color.to_rgb(Image.fromarray(values[top : top + rows])) for top in range(0, height, rows))
    return _assembled(parts, (height, width), (height, width), useful_pixels)


def pixels(array: Any) -> np.ndarray:
    """uint8 from values of 0 to 255: `[height, width]`, or with 1, 3 or 4 channels last or first."""
    values = as_array(array)
    if values.ndim == 3 and values.shape[2] not in (3, 4):
        is_gray = values.shape[2] == 1 and values.shape[0] not in (3, 4)
        values = values if is_gray else values.transpose(1, 2, 0)
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if values.dtype.kind not in "uif" or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(f"it is {values.dtype} of shape {np.shape(array)}, not [height, width, 3] of uint8")
    check_size(values.shape[1], values.shape[0], MAX_PHOTO_PIXELS)
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16 and values.max() > 255:
        return (values >> 8).astype(np.uint8)
    if not np.isfinite(values).all() or (values.dtype.kind == "f" and 0 < values.max() < 1.001):
        raise ValueError("its values must run from 0 to 255")
    return values.clip(0, 255).round().astype(np.uint8)


def check_size(width: int, height: int, limit: int) -> None:
    if not 0 < width * height <= limit:
        raise ValueError(f"it has {width}x{height} pixels, and may have 1 to {limit:,}")


def _jpeg(file: BinaryIO, useful_pixels: float) -> RgbImage:
    # With an end marker, libjpeg finishes a cut file in grey. `Image.open` would apply Pillow's own limit.
    image = JpegImagePlugin.JpegImageFile(BytesIO(file.read() + JPEG_END))
    # libjpeg holds all coefficients of a progressive file.
    check_size(*image.size, MAX_PHOTO_PIXELS // (2 if image.info.get("progressive") else 1))
    full_size = image.height, image.width
    height, width = _kept_size(full_size, useful_pixels)
    if (height, width) != full_size:
        # libjpeg scales by 2, 4 or 8 for free. Slightly too few pixels are better than four times too many.
        image.draft(None, (math.ceil(0.85 * width), math.ceil(0.85 * height)))
    return _loaded(image, useful_pixels, full_size)


def _heic(file: BinaryIO, useful_pixels: float) -> RgbImage:
    photo = heif.Heic(file.read())
    check_size(photo.coded_width, photo.coded_height, MAX_PHOTO_PIXELS)
    parts = (color.to_rgb(part) for row in photo.strips() for part in strips.cut(row))
    size = photo.height, photo.width
    stored = _assembled(parts, size, size, useful_pixels)
    return _turned(stored, photo.upright(stored.pixels), photo.is_sideways)


def _other(file: BinaryIO, useful_pixels: float) -> RgbImage:
    image = Image.open(file, formats=FORMATS)
    check_size(*image.size, MAX_PIXELS)
    size = image.height, image.width
    if image.format == "PNG" and _kept_size(size, useful_pixels) != size and png.can_stream(file):
        parts = map(color.to_rgb, _enough(png.strips(file, image), image.height))
        return _upright(_assembled(parts, size, size, useful_pixels), image)
    try:
        image.load()
    except OSError as error:
        if "truncated" not in str(error):
            raise
        image.tile = []  # What was decoded stays, and the rest is zeros.
        _, top, _, bottom = image.getbbox() or (0, 0, 0, 0)
        _check_rows(bottom - top, image.height)
    return _loaded(image, useful_pixels)


def _float_tiff(file: BinaryIO, useful_pixels: float) -> RgbImage:
    """Decode a 32-bit float colour TIFF, which Pillow cannot. FFmpeg garbles other wide samples."""
    import av

    with suppress(av.FFmpegError, IndexError, StopIteration), open_container(file) as container:
        frame = next(container.decode(video=0))
        file.seek(0)
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        is_float = set(tags.get(TiffImagePlugin.SAMPLEFORMAT, ())) == {TIFF_FLOAT}
        if is_float and (layout := re.fullmatch("(rgba?)f32(le|be)", frame.format.name)):
            channels, order = len(layout[1]), "<" if layout[2] == "le" else ">"
            rows = np.frombuffer(bytes(frame.planes[0]), f"{order}f4").reshape(frame.height, -1)
            values = rows[:, : frame.width * channels].reshape(frame.height, frame.width, channels)
            black, white = color.value_range(values)
            return from_object(
                np.stack([color.to_8_bits(row, black, white) for row in values]), useful_pixels
            )
    raise ValueError("it is a TIFF that is damaged or has an unusual sample type; send it as PNG")


def _enough(parts: Iterable[Image.Image], height: int) -> Iterator[Image.Image]:
    rows = 0
    for part in parts:
        rows += part.height
        yield part
    _check_rows(rows, height)


def _check_rows(rows: int, height: int) -> None:
    if rows < LEAST_ROWS * height:
        raise ValueError("it is a damaged image (most of the file is missing)")


def _loaded(image: Image.Image, useful_pixels: float, full_size: Size | None = None) -> RgbImage:
    image.load()  # Before the size and the orientation are read: loading a TIFF turns it upright.
    stored = image.height, image.width
    parts = map(color.rgb_converter(image), strips.cut(image))
    return _upright(_assembled(parts, stored, full_size or stored, useful_pixels), image)


def _assembled(parts: Iterable[Image.Image], stored: Size, full_size: Size, useful_pixels: float) -> RgbImage:
    """Assemble RGB strips of the size `stored` into an image that stands for one of `full_size`."""
    kept = min(stored, _kept_size(full_size, useful_pixels))
    return RgbImage(strips.assemble(parts, stored[0], *kept), None if kept == full_size else full_size)


def _kept_size(size: Size, useful_pixels: float) -> Size:
    # The model's own resizing follows, and a small step before it would cost more than it saves.
    return size if math.prod(size) <= 2 * useful_pixels else strips.within(*size, useful_pixels)


def _upright(rgb: RgbImage, source: Image.Image) -> RgbImage:
    try:
        # Not the PNG reader's own method, which decodes the whole image first.
        orientation = Image.Image.getexif(source).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError, struct.error):
        orientation = None  # Viewers ignore damaged metadata.
    values = rgb.pixels.swapaxes(0, 1) if orientation in SIDEWAYS else rgb.pixels
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return _turned(rgb, values, orientation in SIDEWAYS)


def _turned(rgb: RgbImage, values: np.ndarray, is_sideways: bool) -> RgbImage:
    size = rgb.full_size
    return RgbImage(np.ascontiguousarray(values), (size[1], size[0]) if size and is_sideways else size)
