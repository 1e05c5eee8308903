"""A pipeline's own call, taken a step at a time: it runs in a greenlet, which its step callback leaves."""

import copy
import inspect
import logging
import random
import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import diffusers
import greenlet
import numpy as np
import PIL.Image
import torch
import transformers

from omni_core.device.device import is_device_fault
from omni_core.errors import InvalidRequestError, StageError, first_line
from omni_core.outputs import Chunk, Frames, Image, Latents, Progress
from omni_core.runners.diffusion import DiffusionRunner, Results, Steps
from omni_core.stage import Job, StageContext
from omni_models.diffusion import fast
from omni_models.diffusion.adapters import Adapters, applied
from omni_models.diffusion.calls import BATCHED, Calls
from omni_models.diffusion.index import parameters
from omni_models.diffusion.messages import Drawing
from omni_models.diffusion.weights import load_network

logger = logging.getLogger("omni")


class _ImagesOnly(transformers.Qwen2VLProcessor):  # type: ignore[misc]
    """Without the part for video, which needs torchvision, and which no pipeline uses."""

    def __init__(self, image_processor: Any, tokenizer: Any, **settings: Any) -> None:
        super().__init__(image_processor, tokenizer, **settings)


_WITHOUT_VIDEO = {transformers.Qwen2VLProcessor: _ImagesOnly}


def build(calls: Calls, context: StageContext) -> DiffusionRunner:
    return DiffusionRunner(context, lambda: PipelineModel(calls, context))


class PipelineModel:
    def __init__(self, calls: Calls, context: StageContext) -> None:
        self._calls, self._device, index = calls, context.device, calls.index
        self._seeds = random.Random(context.options.seed)
        self._networks = {
            name: load_network(index.folder, name, index.parts[name], context) for name in index.networks
        }
        others = {
            name: _WITHOUT_VIDEO.get(kind, kind).from_pretrained(index.folder / name, trust_remote_code=False)
            for name, kind in index.parts.items()
            if name not in self._networks
        }
        parts = index.settings | self._networks | others
        self._pipelines = {
            kind.__name__: self._assemble(kind, parts)
            for kind in (index.pipeline, calls.editor, calls.inpainter)
            if kind
        }
        tokenizers = [getattr(part, "tokenizer", part) for part in others.values()]
        marks = {
            mark for one in tokenizers for mark in getattr(one, "added_tokens_encoder", ()) if mark[0] in "<["
        }
        self._control_tokens = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        if vae := self._networks.get("vae"):
            vars(vae)["use_slicing"] = True
            if context.options.vae_use_tiling:
                vae.enable_tiling()  # type: ignore[operator]
        fast.skip_unread_layers(index.pipeline, self._networks.get("text_encoder"))
        for network in self._networks.values() if self._device.is_ported else ():
            fast.fuse_norms(network)
        self.adapter_manager = Adapters(index, self._networks) if context.options.enable_lora else None
        self._stance = "force_eager"

    def kind(self, job: Job) -> tuple[Hashable, int]:
        drawing: Drawing = job.input
        if drawing.seed is None and drawing.generator_state is None:
            drawing.seed = self._seeds.getrandbits(32)
        self._generator(drawing)  # Refuses a wrong one before it joins a batch.
        pictures = [*drawing.images, drawing.video, drawing.mask, drawing.latents]
        work = (
            drawing.pipeline,
            drawing.arguments,
            drawing.settings,
            [*drawing.texts],
            [*map(np.shape, pictures)],
        )
        return repr((work, drawing.generator_device, drawing.batch_size)), drawing.batch_size

    def warm_up(self) -> None:
        """Run the usual request. No later one waits for the compiler: what would need it runs eagerly."""
        if torch.get_num_threads() > 1:  # Now, since compiled code is kept for one count of threads.
            torch.set_num_threads(1)
        name, own = self._calls.index.pipeline.__name__, parameters(self._calls.index.pipeline.__call__)
        arguments = self._calls.distilled | {"num_inference_steps": 2, "num_frames": 9}
        images = [np.full((512, 512, 3), 128, np.uint8)] * self._calls.imaging.min_images
        batches = [({}, 1), *([({"height": 512, "width": 512}, 3)] if name in BATCHED else [])]
        self._stance = "default" if self._device.uses_graphs else "force_eager"
        try:
            with fast.compiling(self._networks.values() if self._device.uses_graphs else ()):
                for size, count in batches:
                    given = {key: value for key, value in (arguments | size).items() if key in own}
                    texts = [
                        {"prompt": "a red fox " * (3 + n)} if "prompt" in own else {} for n in range(count)
                    ]
                    drawings = [
                        Drawing(pipeline=name, arguments=given, texts=one, images=images, seed=0)
                        for one in texts
                    ]
                    list(self.run([Job(0, drawing) for drawing in drawings]))
        except Exception as error:
            if is_device_fault(error):
                raise
            logger.warning(
                "A trial run failed, so parts of the model may stay uncompiled. %s", first_line(error)
            )
        self._stance = "eager_on_recompile" if self._device.uses_graphs else "force_eager"

    def run(self, jobs: Sequence[Job]) -> Steps:
        drawings: list[Drawing] = [job.input for job in jobs]
        first, lora = drawings[0], jobs[0].lora
        pipeline, trajectory, done = self._pipeline(first), [], 0
        deltas = self.adapter_manager.on_device(lora) if lora and self.adapter_manager else []

        def after_step(_: int, timestep: Any, latents: torch.Tensor) -> None:
            if first.wants_trajectory:
                trajectory.append((float(timestep), latents.to("cpu", torch.float32, copy=True).numpy()))
            call.parent.switch()  # type: ignore[union-attr]

        arguments = self._arguments(pipeline, drawings, after_step)
        call = greenlet.greenlet(lambda: pipeline(**arguments))
        try:
            while True:
                # Compiled blocks would not see an adapter's hooks.
                with applied(deltas), torch.compiler.set_stance("force_eager" if deltas else self._stance):
                    output = call.switch()
                if call.dead:
                    return self._results(drawings, output[0], trajectory)
                done += 1
                steps = getattr(pipeline, "_num_timesteps", None) or len(pipeline.scheduler.timesteps)
                yield Progress(done, max(done, steps))
        except ValueError as error:
            if done:
                raise
            raise InvalidRequestError(f"{first.pipeline} refused the request: {error!s:.300}") from None
        finally:
            call.throw()  # Unwinds a call that has not ended, which frees its tensors.

    def _assemble(self, kind: Any, parts: dict[str, Any]) -> Any:
        # Nothing is offloaded, and finding that out walks every module several times in each call.
        fixed = {"_execution_device": self._device.torch, "maybe_free_model_hooks": lambda self: None}
        own = parameters(kind.__init__)
        pipeline = type(kind.__name__, (kind,), fixed)(
            **{name: part for name, part in parts.items() if name in own}
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _pipeline(self, drawing: Drawing) -> Any:
        """A copy that shares the networks, and has its own schedulers and state."""
        pipeline = copy.copy(self._pipelines[drawing.pipeline])
        for name, part in vars(pipeline).items():
            if isinstance(part, diffusers.SchedulerMixin):
                shift = drawing.settings.get("flow_shift") if name == "scheduler" else None
                changes = {self._calls.shift: shift}
                vars(pipeline)[name] = (
                    part.from_config({**part.config, **changes, "_use_default_values": []})
                    if shift
                    else copy.deepcopy(part)
                )
        if drawing.latents is not None:
            pipeline.prepare_latents = partial(_checked_latents, pipeline.prepare_latents)
        if "boundary_ratio" in drawing.settings:
            pipeline.register_to_config(boundary_ratio=drawing.settings["boundary_ratio"])
        return pipeline

    def _generator(self, drawing: Drawing) -> torch.Generator:
        asked, own = drawing.generator_device, self._device.torch
        if asked and asked.partition(":")[0] not in ("cpu", own.type):
            raise InvalidRequestError(
                f"The model runs on {own.type}. Leave generator_device out, or give 'cpu'.",
                "generator_device",
            )
        generator = torch.Generator("cpu" if asked == "cpu" else own)
        if drawing.generator_state is None:
            return generator.manual_seed(drawing.seed or 0)
        try:
            return generator.set_state(torch.tensor(drawing.generator_state))
        except RuntimeError as error:
            raise InvalidRequestError(
                f"generator_state is not that of a generator on {generator.device.type}.", "generator_state"
            ) from error

    def _arguments(
        self, pipeline: Any, drawings: list[Drawing], after_step: Callable[..., None]
    ) -> dict[str, Any]:
        first, own = drawings[0], parameters(type(pipeline).__call__)
        # A zero-width space keeps a caller's text from being read as a control token.
        rows: dict[str, list[Any]] = {
            name: [
                self._control_tokens.sub(lambda mark: f"{mark[0][0]}\u200b{mark[0][1:]}", one.texts[name])
                for one in drawings
            ]
            for name in first.texts
        }
        rows["generator"] = [*map(self._generator, drawings)]
        arguments = first.arguments | {name: row if len(row) > 1 else row[0] for name, row in rows.items()}
        # Not every pipeline gives tensors, and some give them in another range.
        arguments["output_type"] = (
            "latent" if first.wants_latents else "pt" if first.pipeline in BATCHED else "np"
        )
        if images := [*map(PIL.Image.fromarray, first.images)]:
            arguments["image"] = images if len(images) > 1 else images[0]
        if first.mask is not None:
            arguments["mask_image"] = PIL.Image.fromarray(first.mask)
        if first.video is not None:
            arguments["video"] = [*map(PIL.Image.fromarray, first.video)]
        if first.latents is not None:
            arguments["latents"] = torch.tensor(first.latents).to(self._device.torch, self._device.dtype)
        if "callback_on_step_end" in own:
            arguments["callback_on_step_end"] = lambda _, step, t, got: (
                after_step(step, t, got["latents"]) or {}
            )
        elif "callback" in own:
            arguments |= {"callback": after_step} | ({"callback_steps": 1} if "callback_steps" in own else {})
        return arguments

    def _results(
        self, drawings: list[Drawing], output: Any, trajectory: list[tuple[float, np.ndarray]]
    ) -> Results:
        first, latents = drawings[0], Latents()
        if trajectory:
            timesteps, steps = zip(*trajectory, strict=True)
            latents.timesteps, latents.trajectory = np.array(timesteps, np.float32), np.stack(steps)
        if first.wants_latents:
            latents.final = output.float().cpu().numpy()
            return lambda: [[latents]]
        is_tensor, makes_video = isinstance(output, torch.Tensor), self._calls.makes_video
        values = output.movedim(-3, -1) if is_tensor else torch.from_numpy(np.asarray(output))
        values = values.reshape(len(drawings), -1, *values.shape[-3 - makes_video :]).float()
        made = values.flatten(1).sum(1).isfinite(), values.mul_(255).round_().to(torch.uint8).contiguous()
        finite, pixels = (self._device.download(one).tensor if is_tensor else one for one in made)

        def chunks(drawing: Drawing, own: np.ndarray) -> list[Chunk]:
            pictures = (
                Frames(one, drawing.fps, drawing.seed) if makes_video else Image(one, drawing.seed)
                for one in own
            )
            return [*([latents] if trajectory else []), *pictures]

        fault = "its pixels are not finite. Lower the guidance, or start with another dtype"
        return lambda: [
            chunks(one, own) if ok else StageError(fault)
            for one, own, ok in zip(drawings, pixels.numpy(), finite, strict=True)
        ]


def _checked_latents(prepare: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Pipelines trust a caller's latents. With another shape, some index out of bounds on the device."""
    arguments = inspect.signature(prepare).bind(*given, **named).arguments
    drawn, own = prepare(**arguments | {"latents": None, "generator": None}), prepare(**arguments)
    for one, other in zip(
        *(part if isinstance(part, tuple) else [part] for part in (drawn, own)), strict=True
    ):
        is_tensor = isinstance(one, torch.Tensor)
        if is_tensor and not (one.shape == other.shape if one.is_floating_point() else one.equal(other)):
            raise ValueError("latents do not have the shape for this size and count.")
    return own
