"""Makes a `Request` of a caller's diffusion parameters, given by name, and of the media to edit."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from omni_core import InvalidRequestError
from omni_core.pipeline import Imaging, Pipeline
from omni_core.request import Diffusion, Modality, Request
from omni_entrypoints.images.mask import Mask, load_mask
from omni_entrypoints.inputs.media.loader import Item, Loader
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.inputs.validate import typed

NOT_BY_NAME = ("mask_image", "generator_state", "latents", "output_type", "return_trajectory_latents")
"""The fields of `Diffusion` that are or give arrays. No `extra_args` sets them."""
TYPES = {field.name: field.type for field in msgspec.structs.fields(Diffusion)}
OFF: dict[str, object] = {
    "cfg_schedule": "constant",
    "guidance_scale_2": 1,
    "layers": 4,
    "negative_prompt": "",
    "num_frames": 1,
    "resolution": 640,
    "timesteps_shift": 1,
    "true_cfg_scale": 1,
    "use_norm": False,
}
"""What vLLM-Omni's scripts send to every model for a parameter that is not in use. A model that lacks the
parameter takes this value."""
WHERE = {
    "image": "images: use /v1/images/generations, or a file such as out.png",
    "video": "video: use /v1/videos, or a file such as out.mp4",
}


def require_imaging(pipeline: Pipeline, wanted: Modality | None = None) -> Imaging:
    """Refuse a model that does not make `wanted`, which is "image" or "video". None stands for either."""
    made = pipeline.numbered[-1].output
    if pipeline.imaging is None:
        raise InvalidRequestError(
            "This model makes no images or video. That takes a diffusers pipeline.", "model"
        )
    if wanted not in (None, made):
        raise InvalidRequestError(f"This model makes {WHERE[str(made)]}.", "model")
    return pipeline.imaging


def read_size(size: str | None) -> dict[str, int]:
    """The `width` and `height` in a text such as 1024x768."""
    if size in (None, "auto"):
        return {}
    if not (found := re.fullmatch(r" *([0-9]{1,9}) *[x\u00d7] *([0-9]{1,9}) *", size or "", re.IGNORECASE)):
        raise InvalidRequestError(
            f"size must be auto, or WIDTHxHEIGHT such as 1024x768; got {size!r:.40}.", "size"
        )
    return {"width": int(found[1]), "height": int(found[2])}


def joined(*parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of all parts, without those that are None. Refuses two values for one."""
    values: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            if value is None:
                continue
            value = typed(value, TYPES.get(name, Any) if name not in NOT_BY_NAME else Any, name[:80])
            if values.setdefault(name, value) is not value and values[name] != value:
                raise InvalidRequestError(f"{name:.80} is given twice, and differently.", name[:80])
    return values


async def to_request(
    pipeline: Pipeline,
    media: Loader,
    given: Mapping[str, Any],
    items: Sequence[Item] = (),
    mask: Mask | None = None,
    access: Access | None = None,
) -> Request:
    """`given` is what `joined` gives."""
    diffusion = _to_diffusion(given, imaging := require_imaging(pipeline))
    if len(images := [item for item in items if item.kind == "image"]) > imaging.max_images:
        most = f"at most {imaging.max_images} at once" if imaging.max_images else "none: it does not edit"
        raise InvalidRequestError(
            f"Of images, {len(images)} were given and this model takes {most}.", "image"
        )
    request = Request(sampling=[spec.sampling for spec in pipeline.numbered], diffusion=diffusion)
    await media.fill(request, items, access)
    if mask:
        diffusion.mask_image = await load_mask(mask, access)
        _check_shapes(request, mask.field)
    return request


def _to_diffusion(values: Mapping[str, Any], imaging: Imaging) -> Diffusion:
    if "prompt" not in values:
        raise InvalidRequestError("prompt is missing: say in it what is to be made.", "prompt")
    for name in values.keys() & {*NOT_BY_NAME, "extra_args"}:
        raise InvalidRequestError(f"{name} cannot be set among the extra parameters.", name)
    # Guidance against a negative prompt does nothing without one.
    off = OFF if values.get("negative_prompt") else OFF | {"true_cfg_scale": values.get("true_cfg_scale")}
    kept = {name: one for name, one in values.items() if name in imaging.parameters or one != off.get(name)}
    fields = {name: kept.pop(name) for name in kept.keys() & TYPES.keys()}
    return Diffusion(**fields, extra_args=kept)


def _check_shapes(request: Request, field: str) -> None:
    """A pipeline would stretch the mask, and repaint the wrong place."""
    if request.images and request.diffusion and request.diffusion.mask_image:
        (height, width), (rows, columns) = (
            image.full_size or image.pixels.shape[:2]
            for image in (request.images[0], request.diffusion.mask_image)
        )
        if not math.isclose(width / height, columns / rows, rel_tol=0.05):
            raise InvalidRequestError(
                f"{field} is {columns}x{rows}, and the image is {width}x{height} when upright. "
                "Send a mask of the image's shape.",
                field,
            )
