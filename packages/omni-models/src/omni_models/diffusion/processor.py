"""Chooses the class for a request's task, and checks the request against the limits before any work."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image

from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Processor, StageSpec
from omni_core.request import Leg, Plan, Request, refuse_changes
from omni_models.diffusion.index import parameters
from omni_models.diffusion.messages import Drawing
from omni_models.diffusion.signature import BATCHED, COUNTS, NEEDS_MASK, RATES, Signature, extra_types
from omni_models.diffusion.values import MIN_SIDE, Values

SIDES = ("height", "width")
GRID = 32
"""Sides that are chosen here are multiples of this, as nearly all pipelines need."""
USUAL_SIDE = 1024
"""What a side counts as, where only the loaded pipeline knows its default."""
BATCH_AREA = 1024 * 1024
"""The pixels in a batch. Larger images fill a GPU alone."""


class DiffusionProcessor(Processor):
    def __init__(self, signature: Signature, stage: StageSpec) -> None:
        self._signature, self._stage = signature, stage
        self._limits, self._values = signature.imaging, Values(signature)

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        assert request.diffusion
        if request.modalities not in (None, [self._stage.output]):
            raise InvalidRequestError(f"This model's only output is {self._stage.output!r}.", "modalities")
        refuse_changes(request.sampling[0], self._stage.sampling, "seed", "extra_args", "output_kind")
        mask, usual = request.diffusion.mask_image, dict(self._limits.defaults)
        pipeline = self._pipeline(request, mask is not None)
        own = parameters(pipeline.__call__)
        given = self._values.given(request.diffusion, request.sampling[0], pipeline)
        steps = (usual | given).get("num_inference_steps", self._limits.max_steps)
        if "strength" in own and "unet" in self._signature.index.parts:
            _check_strength(given.get("strength", own["strength"].default), steps)
        noise = ("latents", "seed", "generator_device", "generator_state")
        drawing = Drawing(
            pipeline=pipeline.__name__,
            arguments={},
            texts={name: given.pop(name) for name in ("prompt", "negative_prompt") if name in given},
            settings={name: given.pop(name) for name in ("flow_shift", "boundary_ratio") if name in given},
            fps=next((given[name] for name in RATES if name in given), usual.get("fps", 0)),
            wants_latents=given.pop("output_type", None) == "latent",
            wants_trajectory=given.pop("return_trajectory_latents", False),
            **{name: given.pop(name, None) for name in noise},
        )
        if drawing.generator_state is not None:
            drawing.seed = None
        if "seconds" in given:
            given.setdefault("num_frames", max(1, round(given["seconds"] * drawing.fps)))
        inputs = [*(image.pixels for image in request.images), *(video.frames for video in request.videos)]
        shape = inputs[0].shape[-3:-1] if inputs else None
        if shape and len(sides := given.keys() & SIDES) == 1:
            scale = given[side := sides.pop()] / max(1, shape[SIDES.index(side)])
            given = self._scaled(shape, scale, 1) | given
        drawing.asked = {name: given[name] for name in (*SIDES, "num_frames") if name in given}
        area = math.prod((usual | given).get(side, USUAL_SIDE) for side in SIDES)
        if request.images:
            # A pipeline without a size keeps its image's.
            size = None if "height" in own or "height" not in given else (given["height"], given["width"])
            most = max(area, USUAL_SIDE**2) if self._signature.makes_video else math.inf
            drawing.images = [self._fitted(image.pixels, "image", size, most) for image in request.images]
            shape = drawing.images[0].shape[:2]
            drawing.mask = self._fitted(mask.pixels, "mask_image", shape) if mask else None
        if shape and "height" not in given:
            if self._signature.stretches(pipeline):
                given |= self._scaled(shape, math.sqrt(area / max(1, math.prod(shape))), GRID)
            elif request.images:
                area = math.prod(shape)
        frames = max([(usual | given).get("num_frames", 1), *(len(one.frames) for one in request.videos)])
        count = given.get("num_outputs_per_prompt", 1)
        # A step's latents have about the bytes of the pixels.
        copies = count * steps if drawing.wants_trajectory else count
        self._check_limits(area, frames, copies, "seconds" if "seconds" in given else "num_frames")
        for video in request.videos:
            drawing.video = np.stack([self._fitted(frame, "video") for frame in video.frames])
        given |= dict.fromkeys(COUNTS, count)
        for name in RATES if self._signature.makes_video else ():
            given[name] = extra_types(pipeline).get(name, round)(drawing.fps)
        drawing.arguments = {
            name: one for name, one in (self._signature.distilled | given).items() if name in own
        }
        is_plain = not (drawing.images or drawing.wants_latents or drawing.wants_trajectory or count > 1)
        if pipeline.__name__ in BATCHED and is_plain and drawing.latents is None:
            drawing.batch_size = max(1, BATCH_AREA // area)
        return Plan(legs=[Leg(self._stage.name, drawing, output=True)])

    def _pipeline(self, request: Request, has_mask: bool) -> Any:
        signature, limits, count = self._signature, self._limits, len(request.images)
        if has_mask and not signature.inpainter:
            raise InvalidRequestError("This model takes no mask. Leave it out.", "mask_image")
        if count and not has_mask and NEEDS_MASK.search(signature.index.pipeline.__name__):
            raise InvalidRequestError("This model only repaints. Give a mask with the image.", "mask_image")
        least, most = (1, 1) if has_mask else (limits.min_images, limits.max_images)
        if not least <= count <= most:
            wanted = f"{least} to {most}" if least < most else most or "no"
            noun = "image" if wanted == 1 else "images"
            raise InvalidRequestError(f"This request takes {wanted} input {noun}; got {count}.", "image")
        if len(request.videos) > limits.takes_video:
            raise InvalidRequestError(
                f"This model takes {'one' if limits.takes_video else 'no'} video.", "video"
            )
        if not request.videos and "VideoToVideo" in signature.index.pipeline.__name__:
            raise InvalidRequestError("This model changes a video. Give one in multi_modal_data.", "video")
        return signature.inpainter if has_mask else signature.editor if count else signature.index.pipeline

    def _check_limits(self, area: int, frames: int, copies: int, length: str) -> None:
        limits, pixels = self._limits, area * frames * copies
        if area > limits.max_area:
            message = f"An image would have {area} pixels, and may have {limits.max_area}"
            raise InvalidRequestError(f"{message} (max_generated_image_size). Ask for less.", "size")
        if frames > limits.max_frames:
            message = f"The video would have {frames} frames, and may have {limits.max_frames}"
            raise InvalidRequestError(f"{message} (max_generated_frames). Ask for less.", length)
        if pixels > limits.max_pixels:
            message = f"All outputs together would have {pixels} pixels, and may have {limits.max_pixels}"
            raise InvalidRequestError(f"{message}. Ask for less.", "size")

    def _scaled(self, shape: tuple[int, ...], scale: float, step: int) -> dict[str, int]:
        """A picture's height and width times `scale`, in multiples of `step` and within a side's range."""
        sides = (max(1, round(side * scale / step)) * step for side in shape)
        return dict(
            zip(SIDES, (min(max(one, MIN_SIDE), self._values.max_side) for one in sides), strict=True)
        )

    def _fitted(
        self, pixels: np.ndarray, name: str, size: tuple[int, ...] | None = None, most: float = math.inf
    ) -> np.ndarray:
        """A picture at `size`, or else scaled down to the limits and to `most` pixels."""
        old = pixels.shape[:2]
        area, side = max(1, old[0] * old[1]), max(1, *old)
        scale = min(1, math.sqrt(min(most, self._limits.max_area) / area), self._values.max_side / side)
        height, width = size or (int(old[0] * scale), int(old[1] * scale))
        if min(height, width) < MIN_SIDE:
            raise InvalidRequestError(f"The {name} is {old[1]} x {old[0]}: too small or too narrow.", name)
        if (height, width) == old:
            return pixels
        return np.asarray(PIL.Image.fromarray(pixels).resize((width, height), PIL.Image.Resampling.LANCZOS))


def _check_strength(strength: object, steps: int) -> None:
    """Pipelines with a UNet round their count of steps down, and fail with none."""
    if isinstance(strength, float) and strength * steps < 1:
        message = f"strength {strength:g} leaves none of the {steps} steps. Raise it, or num_inference_steps."
        raise InvalidRequestError(message, "strength")
