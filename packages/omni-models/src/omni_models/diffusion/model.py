"""A loaded pipeline, as the diffusion runner's model."""

import logging
import random
import re
from collections.abc import Hashable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
import transformers

from omni_core.device.device import is_device_fault
from omni_core.errors import first_line
from omni_core.outputs import Progress
from omni_core.runners.diffusion import DiffusionRunner, Steps
from omni_core.stage import Job, StageContext
from omni_models.diffusion import fast
from omni_models.diffusion.adapters import Adapters, applied
from omni_models.diffusion.call import Call, generator
from omni_models.diffusion.index import parameters, quiet
from omni_models.diffusion.messages import Drawing
from omni_models.diffusion.signature import BATCHED, Signature
from omni_models.diffusion.weights import load_network

logger = logging.getLogger("omni")


class _ImagesOnly(transformers.Qwen2VLProcessor):  # type: ignore[misc]
    """Without the part for video, which needs torchvision, and which no pipeline uses."""

    def __init__(self, image_processor: Any, tokenizer: Any, **settings: Any) -> None:
        super().__init__(image_processor, tokenizer, **settings)


def build(signature: Signature, context: StageContext) -> DiffusionRunner:
    return DiffusionRunner(context, lambda: PipelineModel(signature, context))


class PipelineModel:
    @quiet()
    def __init__(self, signature: Signature, context: StageContext) -> None:
        self._signature, self._device, index = signature, context.device, signature.index
        self._seeds, self._stance = random.Random(context.options.seed), "force_eager"
        self._networks, parts, marks = {}, dict(index.settings), set[str]()
        for name, kind in index.parts.items():
            if name in index.networks:
                parts[name] = self._networks[name] = load_network(index.folder, name, kind, context)
                if self._device.is_ported:
                    fast.fuse_norms(parts[name])
            else:
                kind = _ImagesOnly if kind is transformers.Qwen2VLProcessor else kind
                parts[name] = part = kind.from_pretrained(index.folder / name, trust_remote_code=False)
                marks.update(getattr(getattr(part, "tokenizer", part), "added_tokens_encoder", ()))
        rests = (f"(?<={re.escape(mark[0])})(?={re.escape(mark[1:])})" for mark in marks if mark[0] in "<[")
        self._in_control_token = re.compile("|".join(rests) or "(?!)")
        if vae := parts.get("vae"):
            vae.use_slicing = True
            if context.options.vae_use_tiling:
                vae.enable_tiling()
        fast.skip_unread_layers(index.pipeline, parts.get("text_encoder"))
        self._pipelines = {kind.__name__: self._assemble(kind, parts) for kind in signature.classes}
        self.adapter_manager = Adapters(index, self._networks) if context.options.enable_lora else None

    def kind(self, job: Job) -> tuple[Hashable, int]:
        own: Drawing = job.input
        if own.seed is None and own.generator_state is None:
            own.seed = self._seeds.getrandbits(32)
        generator(own, self._device.torch)  # Refuses a wrong one before it joins a batch.
        self._fit_size(own)
        # A zero-width space keeps a caller's text from being read as a control token.
        own.texts = {name: self._in_control_token.sub("\u200b", text) for name, text in own.texts.items()}
        shapes = [getattr(one, "shape", None) for one in (*own.images, own.video, own.mask, own.latents)]
        work = (
            own.pipeline,
            own.arguments,
            own.asked,
            own.settings,
            [*own.texts],
            shapes,
            own.generator_device,
        )
        return (repr(work), own.batch_size), own.batch_size

    def run(self, jobs: Sequence[Job]) -> Steps:
        drawings, lora = [job.input for job in jobs], jobs[0].lora
        deltas = self.adapter_manager.on_device(lora) if lora and self.adapter_manager else []
        stance = (
            "force_eager" if deltas else self._stance
        )  # Compiled blocks would not see an adapter's hooks.
        with closing(
            Call(self._pipelines[drawings[0].pipeline], drawings, self._signature, self._device)
        ) as call:
            while True:
                with quiet(), applied(deltas), torch.compiler.set_stance(stance):
                    outcome = call.advance()
                if not isinstance(outcome, Progress):
                    return outcome
                yield outcome

    def warm_up(self) -> None:
        """Run the usual request. No later one waits for the compiler: what would need it runs eagerly."""
        if torch.get_num_threads() > 1:  # Now, since compiled code is kept for one count of threads.
            torch.set_num_threads(1)
        compiles = self._device.uses_graphs
        self._stance = "default"
        try:
            with fast.compiling(self._networks.values() if compiles else ()):
                self._try(1)
                if self._signature.index.pipeline.__name__ in BATCHED:
                    self._try(3, height=512, width=512)
        except Exception as error:
            if is_device_fault(error):
                raise
            logger.warning("A trial run failed, so the model may stay uncompiled. %s", first_line(error))
        self._stance = "eager_on_recompile" if compiles else "force_eager"

    def _fit_size(self, drawing: Drawing) -> None:
        """Run at the nearest size that the pipeline takes. Only a loaded one knows its grid."""
        pipeline, arguments = self._pipelines[drawing.pipeline], drawing.arguments
        side, frames = _grid(pipeline)
        for name in arguments.keys() & {"height", "width"}:
            arguments[name] = max(1, round(arguments[name] / side)) * side
        if "num_frames" in arguments:
            arguments["num_frames"] += (1 - arguments["num_frames"]) % frames
        # A class that only edits for another would take the size for new images.
        if drawing.pipeline != self._signature.index.pipeline.__name__:
            for name, value in zip(("height", "width"), drawing.images[0].shape, strict=False):
                if name in parameters(type(pipeline).__call__):
                    arguments.setdefault(name, max(side, value - value % side))

    def _try(self, count: int, **size: int) -> None:
        pipeline, own = (signature := self._signature).index.pipeline, signature.parameters
        wanted = signature.distilled | size | {"num_inference_steps": 2, "num_frames": 9}
        arguments = {name: value for name, value in wanted.items() if name in own}
        images = [np.full((512, 512, 3), 128, np.uint8)] * signature.imaging.min_images
        texts = [{"prompt": "a red fox " * (3 + n)} if "prompt" in own else {} for n in range(count)]
        drawings = [
            Drawing(pipeline=pipeline.__name__, arguments=arguments, texts=t, images=images) for t in texts
        ]
        list(self.run([Job(0, drawing) for drawing in drawings]))

    def _assemble(self, kind: Any, parts: dict[str, Any]) -> Any:
        # Nothing is offloaded, and finding that out walks every module several times in each call.
        fixed = {"_execution_device": self._device.torch, "maybe_free_model_hooks": lambda self: None}
        own = {name: part for name, part in parts.items() if name in parameters(kind.__init__)}
        pipeline = type(kind.__name__, (kind,), fixed)(**own)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def _grid(pipeline: Any) -> tuple[int, int]:
    """The steps in which a pipeline's sides and counts of frames go."""
    own = vars(pipeline)
    processor = own.get("video_processor") or own.get("image_processor")
    side = (
        getattr(processor, "config", {}).get("vae_scale_factor", 1)
        if hasattr(processor, "postprocess")
        else 1
    )
    if side in (own.get("vae_scale_factor"), own.get("vae_scale_factor_spatial")) and own.get("transformer"):
        side *= int(
            np.ravel(pipeline.transformer.config.get("patch_size") or 1)[-1]
        )  # It is not counted yet.
    return side, own.get("vae_scale_factor_temporal") or own.get("vae_temporal_compression_ratio") or 1
