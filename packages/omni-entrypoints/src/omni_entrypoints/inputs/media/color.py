"""Converts decoded images and frames of any colour format to the 8-bit RGB that a viewer shows."""

from collections.abc import Callable, Iterable
from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageCms

from omni_entrypoints.inputs.media import strips

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

PQ, HLG = 16, 18
"""The HDR transfer functions, as ITU-T H.273 numbers them."""
BT2020 = 9
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
REFERENCE_WHITE_NITS = 203
KNEE = 0.5
"""HDR light up to this fraction of reference white is kept. What is brighter is compressed."""
WHITE_LEVELS = (1, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1)
"""The values that stand for white in float and 32-bit images. Nothing in the file says which applies."""
OVERSHOOT = 1.1
"""Tolerance on a white level, because filters leave values slightly outside the range."""
TIFF_SAMPLE_FORMAT, UNSIGNED = 339, 1

Converter = Callable[[Image.Image], Image.Image]


def rgb_converter(image: Image.Image) -> Converter:
    """A function that converts any strip of `image` to RGB."""
    if image.mode in ("I", "F"):
        return _wide_gray_converter(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            inks = ImageCms.ImageCmsProfile(BytesIO(profile))
            return ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
        except (OSError, ImageCms.PyCMSError):
            pass  # Viewers ignore a damaged profile.
    return to_rgb


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to RGB. Transparency becomes white."""
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _wide_gray_converter(image: Image.Image) -> Converter:
    # Pillow reads unsigned 32-bit samples as signed.
    tags = getattr(image, "tag_v2", None)
    unsigned = tags is not None and tags.get(TIFF_SAMPLE_FORMAT, (UNSIGNED,))[0] == UNSIGNED

    def values(strip: Image.Image) -> np.ndarray:
        array = np.asarray(strip)
        return array.view(np.uint32) if unsigned else array

    black, white = value_range(map(values, strips.cut(image)))
    return lambda strip: Image.fromarray(to_8_bits(values(strip), black, white)).convert("RGB")


def value_range(parts: Iterable[np.ndarray]) -> tuple[float, float]:
    """The values that are shown as black and as white in a float or 32-bit image."""
    black = top = 0.0
    for part in parts:
        finite = part[np.isfinite(part)]
        black, top = min(black, float(finite.min(initial=0))), max(top, float(finite.max(initial=0)))
    white = next((level for level in WHITE_LEVELS if level * OVERSHOOT >= top), top)
    has_own_range = black < -white * (OVERSHOOT - 1) or 0 < top < white / 16  # Measurements, say.
    return (black, top) if has_own_range else (0, white)


def to_8_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = np.nan_to_num(values.astype(np.float64), nan=black).clip(black, white) - black
    return (levels * (255 / (white - black))).round().astype(np.uint8)


def frame_to_rgb(frame: "VideoFrame", height: int, width: int, scaler: "VideoReformatter") -> np.ndarray:
    """A frame as uint8 `[height, width, 3]`. Transparency becomes white, and HDR is tone-mapped."""
    if frame.color_trc in (PQ, HLG):
        codes: np.ndarray = scaler.reformat(frame, width, height, "rgb48le").to_ndarray()
        light = _light(frame.color_trc)[codes]
        if frame.color_primaries == BT2020:
            light = np.einsum("hwc,oc->hwo", light, BT2020_TO_BT709, optimize=True)
        light = light.clip(0, None)
        highlights = (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)) + KNEE
        return (np.where(light > KNEE, highlights, light) ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        rgba = scaler.reformat(frame, width, height, "rgba").to_ndarray()
        return np.asarray(to_rgb(Image.fromarray(rgba)))
    return scaler.reformat(frame, width, height, "rgb24").to_ndarray()


@cache
def _light(transfer: int) -> np.ndarray:
    """For each 16-bit code, its light as a multiple of reference white. The curves are ITU-R BT.2100's."""
    code = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = code ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    else:
        bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(code <= 0.5, code**2 / 3, bright) ** 1.2
    return (nits / REFERENCE_WHITE_NITS).astype(np.float32)
