"""One call of a pipeline, taken a step at a time. It runs in a greenlet, which its progress bar leaves."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import diffusers
import greenlet
import numpy as np
import PIL.Image
import torch
from torch.nn import functional as F

from omni_core.device.device import Device
from omni_core.errors import InvalidRequestError, StageError
from omni_core.outputs import Chunk, Frames, Image, Latents, Progress
from omni_core.runners.diffusion import Results
from omni_models.diffusion.index import changes_networks
from omni_models.diffusion.messages import Drawing
from omni_models.diffusion.signature import BATCHED, Signature


class _Bar:
    """In place of tqdm. Not every pipeline has a step callback, but nearly all have a bar."""

    def __init__(
        self, pause: Callable[[int], None], iterable: Iterable[Any] | None = None, total: int = 0
    ) -> None:
        self._pause, self._items = pause, [*iterable] if iterable is not None else []
        self._left = total or len(self._items)

    def update(self, *_: object) -> None:
        self._left = max(self._left - 1, 0)
        self._pause(self._left)

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object, **__: object) -> None:
        pass

    close = set_description = __exit__


class Call:
    def __init__(self, shared: Any, drawings: list[Drawing], signature: Signature, device: Device) -> None:
        """It has a copy of the `shared` pipeline, with the same networks and its own schedulers."""
        self._drawings, self._device, self._makes_video = drawings, device, signature.makes_video
        self._done, self._trajectory = 0, list[tuple[float, np.ndarray]]()
        first, pipeline = drawings[0], copy.copy(shared)
        for name, part in vars(pipeline).items():
            if isinstance(part, diffusers.ConfigMixin) and not isinstance(part, torch.nn.Module):
                vars(pipeline)[name] = copy.deepcopy(part)
        if shift := first.settings.get("flow_shift"):
            pipeline.scheduler = pipeline.scheduler.from_config(
                pipeline.scheduler.config, **{str(signature.shift): shift}
            )
        if "boundary_ratio" in first.settings:
            pipeline.register_to_config(boundary_ratio=first.settings["boundary_ratio"])
        if first.latents is not None:
            pipeline.prepare_latents = partial(_checked_latents, shared.prepare_latents)
        if not changes_networks(type(shared).__base__):
            pipeline.progress_bar = partial(_Bar, lambda left: greenlet.getcurrent().parent.switch(left))
        self._greenlet = greenlet.greenlet(partial(pipeline, **self._arguments()))

    def advance(self) -> Progress | Results:
        try:
            got = self._greenlet.switch()
        except ValueError as error:
            if self._done:
                raise
            name = self._drawings[0].pipeline
            raise InvalidRequestError(f"{name} refused the request: {error!s:.300}") from None
        self._done += 1
        return self._results(got[0]) if self._greenlet.dead else Progress(self._done, self._done + got)

    def close(self) -> None:
        """Unwind a call that has not ended, which frees its tensors."""
        self._greenlet.throw()

    def _arguments(self) -> dict[str, Any]:
        first, device, trajectory = self._drawings[0], self._device, self._trajectory
        rows: dict[str, list[Any]] = {
            name: [one.texts[name] for one in self._drawings] for name in first.texts
        }
        rows["generator"] = [generator(one, device.torch) for one in self._drawings]
        if first.images:
            rows["image"] = [*map(PIL.Image.fromarray, first.images)]
        arguments = first.arguments | {name: row if len(row) > 1 else row[0] for name, row in rows.items()}
        # Not every pipeline gives tensors, and some give them in another range.
        pixels = "pt" if first.pipeline in BATCHED else "np"
        arguments["output_type"] = "latent" if first.wants_latents else pixels
        if first.mask is not None:
            arguments["mask_image"] = PIL.Image.fromarray(first.mask)
        if first.video is not None:
            arguments["video"] = [*map(PIL.Image.fromarray, first.video)]
        if first.latents is not None:
            arguments["latents"] = torch.tensor(first.latents).to(device.torch, device.dtype)

        def record(_: object, step: int, timestep: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
            trajectory.append(
                (float(timestep), tensors["latents"].to("cpu", torch.float32, copy=True).numpy())
            )
            return {}

        return arguments | ({"callback_on_step_end": record} if first.wants_trajectory else {})

    def _results(self, output: Any) -> Results:
        drawings, latents, makes_video = self._drawings, Latents(), self._makes_video
        if self._trajectory:
            timesteps, steps = zip(*self._trajectory, strict=True)
            latents.timesteps, latents.trajectory = np.array(timesteps, np.float32), np.stack(steps)
        if drawings[0].wants_latents:
            latents.final = output.float().cpu().numpy()
            return lambda: [[latents]]
        is_tensor = isinstance(output, torch.Tensor)
        values = output.movedim(-3, -1) if is_tensor else torch.from_numpy(np.asarray(output))
        values = values.reshape(len(drawings), -1, *values.shape[-3 - makes_video :]).float()
        values = _as_asked(values, drawings[0].asked)
        made = values.flatten(1).sum(1).isfinite(), values.mul_(255).round_().to(torch.uint8).contiguous()
        finite, pixels = (self._device.download(one).tensor if is_tensor else one for one in made)

        def chunks(one: Drawing, own: np.ndarray, is_finite: bool) -> list[Chunk] | Exception:
            if not is_finite:
                return StageError(
                    "its pixels are not finite. Lower the guidance, or start with another dtype"
                )
            pictures = (Frames(p, one.fps, one.seed) if makes_video else Image(p, one.seed) for p in own)
            return [*[latents] * one.wants_trajectory, *pictures]

        return lambda: [*map(chunks, drawings, pixels.numpy(), finite.tolist())]


def _as_asked(values: torch.Tensor, asked: dict[str, int]) -> torch.Tensor:
    """Trim and resize `[jobs, outputs, (frames,) height, width, channels]`, which lie from 0 to 1."""
    if "num_frames" in asked:
        values = values[:, :, : asked["num_frames"]]
    size = asked.get("height", values.shape[-3]), asked.get("width", values.shape[-2])
    if size == values.shape[-3:-1]:
        return values
    resized = F.interpolate(values.flatten(0, -4).movedim(-1, 1), size, mode="bicubic", antialias=True)
    return resized.clamp_(0, 1).movedim(1, -1).unflatten(0, values.shape[:-3])


def generator(drawing: Drawing, device: torch.device) -> torch.Generator:
    kind = (drawing.generator_device or device.type).partition(":")[0]
    if kind not in ("cpu", device.type):
        message = f"The model runs on {device.type}. Leave generator_device out, or give 'cpu'."
        raise InvalidRequestError(message, "generator_device")
    own = torch.Generator("cpu" if kind == "cpu" else device)
    if drawing.generator_state is None:
        return own.manual_seed(drawing.seed or 0)
    try:
        return own.set_state(torch.tensor(drawing.generator_state))
    except RuntimeError:
        raise InvalidRequestError(f"Give the state of a generator on {kind}.", "generator_state") from None


def _checked_latents(prepare: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Pipelines trust a caller's latents. With another shape, some index out of bounds on the device."""
    arguments = inspect.signature(prepare).bind(*given, **named).arguments
    drawn, own = prepare(**arguments | {"latents": None, "generator": None}), prepare(**arguments)
    for one, other in zip(drawn, own, strict=True) if isinstance(own, tuple) else [(drawn, own)]:
        is_tensor = isinstance(one, torch.Tensor)
        if is_tensor and not (one.shape == other.shape if one.is_floating_point() else one.equal(other)):
            raise ValueError("latents do not have the shape for this size and count.")
    return own
