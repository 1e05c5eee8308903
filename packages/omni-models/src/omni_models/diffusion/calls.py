"""What a checkpoint can be asked: read from its pipeline's call, and from the little that no call says."""

import re
from functools import cache
from typing import Any, get_args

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
MAX_IMAGES = 8
COUNTS = ("num_images_per_prompt", "num_videos_per_prompt")
RATES = ("fps", "frame_rate")
ALWAYS = (
    "num_outputs_per_prompt",
    "seed",
    "generator_device",
    "generator_state",
    "output_type",
    "extra_args",
)
"""The fields of `Diffusion` that every pipeline honours."""
RESERVED = re.compile(r"return_dict|output_type|callback\w*|num_\w+_per_prompt|batch_size")


class Calls:
    def __init__(self, index: Index, options: StageOptions) -> None:
        self.index, name = index, index.pipeline.__name__
        own = parameters(index.pipeline.__call__) if hasattr(index.pipeline, "components") else {}
        self.makes_video = "num_frames" in own or COUNTS[1] in own
        if not ({"generator", "output_type"} <= own.keys() and (self.makes_video or COUNTS[0] in own)):
            raise ConfigError(
                f"{name} makes no images or video from a prompt or an image. Choose one that does."
            )
        for part in index.networks:
            config = index.config(part)
            if config.get("quantization_config"):
                raise ConfigError(f"The model's {part} is quantized. Choose a checkpoint with dense weights.")
            if any("attn_implementation" in key and "/" in str(value) for key, value in config.items()):
                raise ConfigError(f"The config of the model's {part} names a kernel on the hub. Remove that.")
        self.editor = index.pipeline if "image" in own else self._sibling("Img2Img")
        self.inpainter = index.pipeline if "mask_image" in own else self._sibling("Inpaint")
        scheduler = index.config("scheduler")
        shifts = "flow_shift" if scheduler.get("use_flow_sigmas") else "shift"
        self.shift = shifts if shifts in scheduler and not scheduler.get("use_dynamic_shifting") else None
        """The scheduler's name for `flow_shift`, if that has an effect."""
        self.distilled = _distilled(index)
        defaults = {key: own[key].default for key in self.takes(index.pipeline) & own.keys()}
        defaults = {key: value for key, value in defaults.items() if isinstance(value, int | float)}
        if isinstance(side := index.config("unet").get("sample_size"), int) and not self.makes_video:
            side <<= len(index.config("vae").get("block_out_channels", "1")) - 1
            defaults = {"height": side, "width": side} | defaults
        if self.makes_video:
            is_16 = name.startswith("Wan") and not index.settings.get("expand_timesteps")
            defaults["fps"] = next((defaults[key] for key in RATES if key in defaults), 16 if is_16 else 24)
        needs_image = "image" in own and (own["image"].default is not None or NEEDS_IMAGE.search(name))
        self.imaging = Imaging(
            parameters={
                key for one in (index.pipeline, self.editor, self.inpainter) if one for key in self.takes(one)
            },
            defaults=defaults | self.distilled,
            min_images=int(bool(needs_image)),
            max_images=MAX_IMAGES if MANY_IMAGES.fullmatch(name) else int(bool(self.editor)),
            takes_video="video" in own,
            max_area=options.max_generated_image_size,
            max_frames=options.max_generated_frames,
        )

    def takes(self, pipeline: Any) -> set[str]:
        """The fields of `Diffusion` and the keys of `extra_args` that a class honours."""
        own = parameters(pipeline.__call__)
        names = {*ALWAYS, *(own.keys() & Diffusion.__struct_fields__), *extra_types(pipeline)}
        names |= {"height", "width"} if "image" in own else set()  # Its image can be resized.
        names |= {"fps", *(["seconds"] if "num_frames" in own else [])} if self.makes_video else set()
        names |= {"return_trajectory_latents"} if {"callback_on_step_end", "callback"} & own.keys() else set()
        if "latents" not in parameters(getattr(pipeline, "prepare_latents", lambda self: None)):
            names.discard("latents")  # Their shape could not be checked.
        names |= {"flow_shift"} if self.shift else set()
        return names | (
            {"boundary_ratio"} if self.index.settings.get("boundary_ratio") is not None else set()
        )

    def _sibling(self, task: str) -> Any:
        """The library's class that edits with the same parts, if it has one."""
        try:
            sibling = library_class(
                "diffusers", self.index.pipeline.__name__.replace("Pipeline", f"{task}Pipeline")
            )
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
        kinds = {type(one.default), one.annotation, *get_args(one.annotation)}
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
