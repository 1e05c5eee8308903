"""What a checkpoint can be asked: read from its pipeline's call, and from the little that no call says."""

import re
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

from omni_core.deployment import StageOptions
from omni_core.errors import ConfigError
from omni_core.pipeline import Imaging
from omni_core.request import Diffusion
from omni_models.diffusion.index import Index, library_class, parameters

BATCHED = {"Flux2KleinPipeline", "QwenImagePipeline", "StableDiffusionPipeline", "ZImagePipeline"}
"""Pipelines in which an image is tested not to depend on its batch. Others may pad prompts without a mask."""
MANY_IMAGES = re.compile("Flux2(Klein(KV)?)?Pipeline|QwenImageEditPlusPipeline")
"""Pipelines that take several images as references. To the others, several are a batch."""
NEEDS_IMAGE = re.compile("Img2Img|Inpaint|Edit|Pix2Pix|ImageToVideo|Fill|Upscale|Layered")
NEEDS_MASK = re.compile("Inpaint|Fill")
FOLLOWS_IMAGE = re.compile("Flux2|QwenImageEdit")
"""Pipelines whose default size has the shape of their image."""
MAX_IMAGES = 8
COUNTS = ("num_images_per_prompt", "num_videos_per_prompt")
RATES = ("fps", "frame_rate")
RESERVED = re.compile(r"return_dict|output_type|callback\w*|num_\w+_per_prompt|batch_size|\w+_embeds")


class Signature:
    def __init__(self, index: Index, options: StageOptions) -> None:
        self.index, name = index, index.pipeline.__name__
        self.parameters = own = parameters(index.pipeline.__call__)
        self.makes_video = "num_frames" in own or COUNTS[1] in own
        if not (
            own.keys() >= {"generator", "output_type"} and own.keys() & {"height", "num_frames", *COUNTS}
        ):
            raise ConfigError(f"{name} makes no images or video. Choose a pipeline that does.")
        scheduler = index.config("scheduler")
        shift = "flow_shift" if scheduler.get("use_flow_sigmas") else "shift"
        self.shift = shift if shift in scheduler and not scheduler.get("use_dynamic_shifting") else None
        """The scheduler's name for `flow_shift`, if that has an effect."""
        for key in own.keys() - self.takes(index.pipeline) - {"image", "video"}:
            if own[key].default is own[key].empty:
                raise ConfigError(f"{name} needs {key}, which no request can carry. Choose another pipeline.")
        self.editor = index.pipeline if "image" in own else self._sibling("Img2Img")
        self.inpainter = index.pipeline if "mask_image" in own else self._sibling("Inpaint")
        self.classes = {one for one in (index.pipeline, self.editor, self.inpainter) if one}
        self.distilled = _distilled(index)
        needs_image = "image" in own and (own["image"].default is not None or NEEDS_IMAGE.search(name))
        self.imaging = Imaging(
            parameters={key for one in self.classes for key in self.takes(one)},
            defaults=self._defaults() | self.distilled,
            min_images=int(bool(needs_image)),
            max_images=MAX_IMAGES if MANY_IMAGES.fullmatch(name) else int(bool(self.editor)),
            takes_video="video" in own,
            max_area=options.max_generated_image_size,
            max_frames=options.max_generated_frames,
        )

    def takes(self, pipeline: Any) -> set[str]:
        """The fields of `Diffusion` and the keys of `extra_args` that a class honours."""
        own = parameters(pipeline.__call__)
        holds = dict.fromkeys(own.keys() & Diffusion.__struct_fields__ | extra_types(pipeline).keys(), True)
        holds |= dict.fromkeys(("seed", "generator_device", "generator_state"), True)
        holds |= dict.fromkeys(("height", "width"), "height" in own or "image" in own)  # It can be resized.
        holds |= {
            "num_outputs_per_prompt": not own.keys().isdisjoint(COUNTS),
            "fps": self.makes_video,
            "seconds": "num_frames" in own,
            "return_trajectory_latents": "callback_on_step_end" in own,
            "latents": "latents" in own
            and "latents" in parameters(getattr(pipeline, "prepare_latents", object.__init__)),
            "flow_shift": bool(self.shift),
            "boundary_ratio": self.index.settings.get("boundary_ratio") is not None,
        }
        return {name for name in holds if holds[name]}

    def stretches(self, pipeline: Any) -> bool:
        """Whether a class would bring its image to a default size of another shape."""
        if pipeline is not self.index.pipeline or FOLLOWS_IMAGE.match(pipeline.__name__):
            return False
        # A video model whose call names no default may be made for one size alone.
        return "height" in (self.imaging.defaults if self.makes_video else self.parameters)

    def _defaults(self) -> dict[str, Any]:
        index, own = self.index, self.parameters
        found = {key: own[key].default for key in self.takes(index.pipeline) & own.keys()}
        found = {key: value for key, value in found.items() if isinstance(value, int | float)}
        if self.makes_video:
            is_16 = index.pipeline.__name__.startswith("Wan") and not index.settings.get("expand_timesteps")
            found["fps"] = next((found[key] for key in RATES if key in found), 16 if is_16 else 24)
        elif isinstance(side := index.config("unet").get("sample_size"), int):
            side <<= len(index.config("vae").get("block_out_channels", [0])) - 1
            found = {"height": side, "width": side} | found
        return found

    def _sibling(self, task: str) -> Any:
        """The library's class that edits with the same parts, if it has one."""
        name = self.index.pipeline.__name__.replace("Pipeline", f"{task}Pipeline")
        try:
            sibling = library_class("diffusers", name)
        except ConfigError:
            return None
        needed = {name for name, one in parameters(sibling.__init__).items() if one.default is one.empty}
        return sibling if needed <= self.index.parts.keys() | self.index.settings.keys() else None


@cache
def extra_types(pipeline: Any) -> dict[str, type]:
    """The call's other parameters that a request may set. No text but a prompt or a choice, since a pipeline
    may take one for a path or an address."""
    found = {}
    for name, one in parameters(pipeline.__call__).items():
        is_union = get_origin(one.annotation) in (Union, UnionType)
        kinds = [type(one.default), *(get_args(one.annotation) if is_union else [one.annotation])]
        allowed = (bool, float, int, *([str] if "prompt" in name or isinstance(one.default, str) else []))
        kind = next((kind for kind in allowed if kind in kinds), None)
        if kind and name not in Diffusion.__struct_fields__ and not RESERVED.fullmatch(name):
            found[name] = kind
    return found


def _distilled(index: Index) -> dict[str, Any]:
    """The settings that a distilled model was trained for. Its call's defaults are its teacher's."""
    name = index.pipeline.__name__
    if index.settings.get("is_distilled") and name.startswith("Flux2Klein"):
        return {"num_inference_steps": 4, "guidance_scale": 1.0}
    if name.startswith("ZImage") and index.config("scheduler").get("shift") == 3:  # Turbo.
        return {"num_inference_steps": 8, "guidance_scale": 0.0}
    if name == "FluxPipeline" and not index.config("transformer").get("guidance_embeds"):  # Schnell.
        return {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}
    if name.startswith("StableDiffusion") and re.search("sd(xl)?-turbo", str(index.folder), re.IGNORECASE):
        return {"num_inference_steps": 4, "guidance_scale": 0.0}
    return {}
