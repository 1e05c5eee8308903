"""A request's parameters by name: those that the pipeline takes, with their types and ranges checked."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from omni_core.arrays import unpack_arrays
from omni_core.errors import InvalidRequestError, shown
from omni_core.request import Diffusion
from omni_core.sampling import SamplingParams
from omni_models.diffusion.signature import RATES, Signature, extra_types
from omni_models.processing.validate import check_unicode

MIN_SIDE = 16
MAX_CHARACTERS = 32_000
_UNSET = {"prompt": "", "output_type": "pixels", "return_trajectory_latents": False}
_DECIDES = {"seconds": "num_frames", "sigmas": "num_inference_steps"}
"""A request that gives one overrules the server's default for the other."""


class Values:
    def __init__(self, signature: Signature) -> None:
        self._signature, limits = signature, signature.imaging
        # Position tables end somewhere, and an index past one would end the CUDA context.
        self.max_side = min(2 * math.isqrt(limits.max_area), 8192)
        tokens = 1024 if signature.index.pipeline.__name__.startswith("QwenImage") else 512
        self._ranges: dict[str, tuple[type, float, float]] = {
            **dict.fromkeys(("height", "width"), (int, MIN_SIDE, self.max_side)),
            **dict.fromkeys(("guidance_scale", "guidance_scale_2", "true_cfg_scale"), (float, 0, 100)),
            **dict.fromkeys(("strength", "boundary_ratio"), (float, 0, 1)),
            **dict.fromkeys(("num_outputs_per_prompt", "layers"), (int, 1, limits.max_outputs)),
            **dict.fromkeys(RATES, (float, 1, 240)),
            "resolution": (int, MIN_SIDE, math.isqrt(limits.max_area)),
            **dict.fromkeys(("num_frames", "frames", "video_length"), (int, 1, limits.max_frames)),
            "seconds": (float, 0.01, 3600),
            "num_inference_steps": (int, 1, limits.max_steps),
            "max_sequence_length": (int, 1, max(tokens, limits.defaults.get("max_sequence_length", 0))),
            "flow_shift": (float, 0.01, 100),
            "seed": (int, -(2**63), 2**64 - 1),
        }

    def given(self, diffusion: Diffusion, sampling: SamplingParams, pipeline: Any) -> dict[str, Any]:
        """What the request sets, but for its mask. `sampling` fills what `diffusion` leaves out."""
        fields, takes = msgspec.structs.asdict(diffusion), self._signature.takes(pipeline)
        given: dict[str, Any] = {"seed": sampling.seed, "prompt": "" if "prompt" in takes else None}
        del fields["mask_image"]
        for layer in (sampling.extra_args or {}, fields.pop("extra_args"), fields):
            own = {name: one for name, one in layer.items() if not _is_unset(name, one, _UNSET)}
            given |= {_DECIDES[name]: None for name in own.keys() & _DECIDES.keys()} | own
        neutral = {name: 1 for name in ("num_frames", "num_outputs_per_prompt") if name not in takes}
        given = {name: one for name, one in given.items() if not _is_unset(name, one, neutral)}
        for name in given.keys() - (takes - {"mask_image"}):
            hint = (
                " It depends on an input image or a mask."
                if name in self._signature.imaging.parameters
                else ""
            )
            message = f"{pipeline.__name__} has no use for {name!s:.80}.{hint} Leave it out."
            raise InvalidRequestError(message, f"{name!s:.80}")
        given = {name: self._checked(name, value, pipeline) for name, value in given.items()}
        if (steps := len(given.get("sigmas", ()))) and given.setdefault(
            "num_inference_steps", steps
        ) != steps:
            raise InvalidRequestError("Give sigmas one for each step, or leave the steps out.", "sigmas")
        return given

    def _checked(self, name: str, value: Any, pipeline: Any) -> Any:
        limits = self._signature.imaging
        if name in ("latents", "generator_state"):
            dtype, size = ("float32", limits.max_pixels) if name == "latents" else ("uint8", 1 << 16)
            is_array = isinstance(value, np.ndarray) and value.dtype == dtype and value.nbytes <= size
            if not (is_array and np.isfinite(value).all()):
                raise InvalidRequestError(f"{name} must be finite {dtype}, of {size} bytes at most.", name)
            return value
        if isinstance(value, str):
            check_unicode(value, name)
            if len(value) > MAX_CHARACTERS:
                raise InvalidRequestError(f"{name} may have {MAX_CHARACTERS} characters. Shorten it.", name)
        kind = extra_types(pipeline).get(name) or Diffusion.__annotations__.get(name)
        kind, least, most = self._ranges.get(name) or (
            kind,
            -4096,
            limits.max_steps if "steps" in name else 4096,
        )
        if name == "sigmas":
            sigma = Annotated[float, Meta(ge=0, le=1e4)]
            kind = Annotated[list[sigma], Meta(min_length=1, max_length=limits.max_steps)]
        try:
            value = msgspec.convert(unpack_arrays(value), kind)
        except (ValueError, RuntimeError) as error:
            raise InvalidRequestError(f"Bad {name}: {error!s:.200}.", name) from None
        if kind in (int, float) and not least <= value <= most:
            raise InvalidRequestError(f"{name} must be from {least} to {most}; got {shown(value)}.", name)
        return value


def _is_unset(name: str, value: object, neutral: dict[str, Any]) -> bool:
    return value is None or (isinstance(value, str | int) and value == neutral.get(name))
