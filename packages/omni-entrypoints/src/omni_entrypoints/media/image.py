"""Files, PIL images and arrays to RGB `Picture`s. Errors are `ValueError`s that name no field."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from omni_core.request import Picture
from omni_entrypoints.audio.decode import as_array

MAX_PIXELS = 64_000_000
# Not all that Pillow reads: it hands some formats to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def decode(file: BinaryIO) -> Picture:
    """The first frame, upright."""
    try:
        return from_object(Image.open(file, formats=FORMATS))
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except ValueError:
        raise
    except Exception as error:  # Pillow's readers raise all kinds for a broken file.
        raise ValueError(f"it is a damaged image ({error})") from None


def from_object(image: Any) -> Picture:
    """A PIL image, or an array as `pixels` takes it."""
    if not isinstance(image, Image.Image):
        image = Image.fromarray(pixels(image))
    check_size(*image.size)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Picture(np.array(image.convert("RGB")))


def pixels(array: Any) -> np.ndarray:
    """uint8 from values of 0 to 255: `[height, width]`, or with 3 or 4 channels last or first."""
    values = as_array(array)
    if values.ndim == 3 and values.shape[2] not in (3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "uif" or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(f"it is {values.dtype} of shape {np.shape(array)}, not [height, width, 3] of uint8")
    check_size(values.shape[1], values.shape[0])
    if values.dtype == np.uint8:
        return values
    if not np.isfinite(values).all() or (values.dtype.kind == "f" and 0 < values.max() < 1.001):
        raise ValueError("its values must run from 0 to 255")
    return values.clip(0, 255).round().astype(np.uint8)


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width}x{height} pixels, and may have 1 to {MAX_PIXELS:,}")
