"""Masks, in OpenAI's convention or in that of diffusers, as an image that is white where to repaint."""

from functools import partial
from typing import Any, BinaryIO, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from omni_core.request import RgbImage
from omni_entrypoints.inputs.media import image
from omni_entrypoints.inputs.media.loader import IMAGE_PIXELS
from omni_entrypoints.inputs.media.sources import Access, load


class Mask(NamedTuple):
    source: Any
    field: str
    by_alpha: bool
    """Whether what is transparent is repainted, if anything is. Otherwise what is white is."""


async def load_mask(mask: Mask, access: Access | None) -> RgbImage:
    from_file, from_object = (partial(read, by_alpha=mask.by_alpha) for read in (_decode, _from_object))
    return await load(mask.source, mask.field, access, from_file, from_object)


def _decode(file: BinaryIO, by_alpha: bool) -> RgbImage:
    try:
        opened = Image.open(file, formats=image.FORMATS)
    except (UnidentifiedImageError, Image.DecompressionBombError):
        opened = None  # `image.decode` reads it, or says why not.
    if opened and opened.has_transparency_data:
        image.check_size(*opened.size, image.MAX_PIXELS)
        try:
            return _from_object(opened, by_alpha)
        except (SyntaxError, OSError) as error:
            raise ValueError(f"it is a damaged image ({error})") from None
    file.seek(0)
    return image.decode(file, IMAGE_PIXELS)


def _from_object(source: Any, by_alpha: bool) -> RgbImage:
    if isinstance(source, Image.Image) and source.has_transparency_data:
        upright = ImageOps.exif_transpose(source).convert("RGBA")
        alpha = upright.getchannel("A")
        if by_alpha and alpha.getextrema()[0] != 255:
            source = ImageOps.invert(alpha)
        else:  # On black: strokes on an empty layer would vanish on the white that pictures are laid on.
            source = Image.composite(upright.convert("L"), Image.new("L", alpha.size), alpha)
    return image.from_object(source, IMAGE_PIXELS)
