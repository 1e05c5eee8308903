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
from omni_models.diffusion.signature import BATCHED, COUNTS, RATES, Signature, extra_types
from omni_models.diffusion.values import MIN_SIDE, Values

USUAL_SIDE = 1024
"""What a side counts as, where only the loaded pipeline knows its default."""
BATCH_AREA = 1024 * 1024
"""The pixels in a batch. Larger images fill a GPU alone."""


class DiffusionProcessor(Processor):
    def __init__(self, signature: Signature, stage: StageSpec) -> None:
        self._signature, self._stage, self._limits, self._values = (
            signature,
            stage,
            signature.imaging,
            Values(signature),
        )

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        assert request.diffusion
        if request.modalities not in (None, [self._stage.output]):
            raise InvalidRequestError(f"This model's only output is {self._stage.output!r}.", "modalities")
        refuse_changes(request.sampling[0], self._stage.sampling, "seed", "extra_args", "output_kind")
        mask, usual = request.diffusion.mask_image, dict(self._limits.defaults)
        pipeline = self._pipeline(request, mask is not None)
        own, given = (
            parameters(pipeline.__call__),
            self._values.given(request.diffusion, request.sampling[0], pipeline),
        )
        drawing = Drawing(
            pipeline=pipeline.__name__,
            arguments={},
            texts={name: given.pop(name) for name in ("prompt", "negative_prompt") if name in given},
            settings={name: given.pop(name) for name in ("flow_shift", "boundary_ratio") if name in given},
            fps=next((given[name] for name in RATES if name in given), usual.get("fps", 0)),
            wants_latents=given.pop("output_type", None) == "latent",
            wants_trajectory=given.pop("return_trajectory_latents", False),
            **{
                name: given.pop(name, None)
                for name in ("latents", "seed", "generator_device", "generator_state")
            },
        )
        if drawing.generator_state is not None:
            drawing.seed = None
        # A pipeline without a size keeps its image's.
        size = (None, None) if "height" in own else (given.get("height"), given.get("width"))
        drawing.images = [self._fitted(image.pixels, "image", *size) for image in request.images]
        height, width = (usual.get(side, USUAL_SIDE) for side in ("height", "width"))
        if drawing.images:
            height, width = drawing.images[0].shape[:2]
            drawing.mask = self._fitted(mask.pixels, "mask_image", height, width) if mask else None
        if "seconds" in given:
            given.setdefault("num_frames", max(1, round(given["seconds"] * drawing.fps)))
        drawing.asked = {name: given[name] for name in ("height", "width", "num_frames") if name in given}
        frames = max(
            [
                given.get("num_frames", usual.get("num_frames", 1)),
                *(len(one.frames) for one in request.videos),
            ]
        )
        area, count = (
            given.get("height", height) * given.get("width", width),
            given.get("num_outputs_per_prompt", 1),
        )
        # A step's latents have about the bytes of the pixels.
        copies = (
            (usual | given).get("num_inference_steps", self._limits.max_steps)
            if drawing.wants_trajectory
            else 1
        )
        self._check_limits(area, frames, count * copies, "seconds" if "seconds" in given else "num_frames")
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
        least, most = (1, 1) if has_mask else (limits.min_images, limits.max_images)
        if not least <= count <= most:
            wanted = f"{least} to {most}" if least < most else most or "no"
            raise InvalidRequestError(f"This request takes {wanted} input images; got {count}.", "image")
        if len(request.videos) > limits.takes_video:
            raise InvalidRequestError(
                f"This model takes {'one' if limits.takes_video else 'no'} video.", "video"
            )
        return signature.inpainter if has_mask else signature.editor if count else signature.index.pipeline

    def _check_limits(self, area: int, frames: int, copies: int, length: str) -> None:
        limits = self._limits
        for what, amount, most, param in [
            (
                "An image would have {} pixels, and may have {} (max_generated_image_size)",
                area,
                limits.max_area,
                "size",
            ),
            (
                "The video would have {} frames, and may have {} (max_generated_frames)",
                frames,
                limits.max_frames,
                length,
            ),
            (
                "All outputs together would have {} pixels, and may have {}",
                area * frames * copies,
                limits.max_pixels,
                "size",
            ),
        ]:
            if amount > most:
                raise InvalidRequestError(f"{what.format(amount, most)}. Ask for less.", param)

    def _fitted(
        self, pixels: np.ndarray, name: str, height: int | None = None, width: int | None = None
    ) -> np.ndarray:
        """A picture at the size given, and otherwise scaled down to the limits."""
        old = pixels.shape[:2]
        area, side = max(1, old[0] * old[1]), max(1, *old)
        scale = min(1, math.sqrt(self._limits.max_area / area), self._values.max_side / side)
        new = height or int(old[0] * scale), width or int(old[1] * scale)
        if min(new) < MIN_SIDE:
            raise InvalidRequestError(f"The {name} is {old[1]} x {old[0]}: too small or too narrow.", name)
        if new == old:
            return pixels
        return np.asarray(PIL.Image.fromarray(pixels).resize(new[::-1], PIL.Image.Resampling.LANCZOS))
