"""Runs one of a script's prompts on a model that makes images or video."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import msgspec
import numpy as np
from PIL import Image

from omni_core import InvalidRequestError, SamplingParams
from omni_core.pipeline import ONLY_DRAWS
from omni_core.request import Diffusion, Lora, Modality, Request, Video, refuse_changes
from omni_entrypoints.api.diffusion_names import OmniDiffusionSamplingParams
from omni_entrypoints.api.prompts import Prompt, mapping, media_items
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.images.mask import Mask
from omni_entrypoints.images.request import joined, require_imaging, to_request
from omni_entrypoints.images.result import Result
from omni_entrypoints.inputs.media import image
from omni_entrypoints.inputs.media.sources import load
from omni_entrypoints.inputs.validate import typed
from omni_entrypoints.outputs import CompletionOutput, OmniRequestOutput
from omni_entrypoints.threads import PER_BYTE, offload

PROMPT_KEYS = ("prompt", "negative_prompt", "modalities", "multi_modal_data", "multi_modal_uuids")
MEDIA_KEYS = ("image", "video", "mask_image")
LORA = ("lora_request", "lora_scale")
NOT_PLAIN = (*LORA, "generator", "latents", "output_type", "return_trajectory_latents")
NEVER = ("return_trajectory_decoded",)
INHERITED = SamplingParams.__struct_fields__
PLAIN = [
    name
    for name in OmniDiffusionSamplingParams.__struct_fields__
    if name not in (*INHERITED, *NOT_PLAIN, *NEVER)
]
OutputType = Literal["pil", "np", "pt", "latent"]


async def generate(
    engine: Engine,
    prompt: Prompt,
    sampling: SamplingParams,
    request_id: str,
    modalities: Sequence[str] | None,
    priority: int,
    lora: Lora | None,
) -> OmniRequestOutput:
    require_imaging(engine.pipeline)
    params = OmniDiffusionSamplingParams.of(sampling)
    lora = await _lora(engine, params, lora)
    with engine.call(request_id, priority) as call:
        kind: OutputType = typed(params.output_type, OutputType, "output_type") or "pil"
        if isinstance(prompt, Mapping) and prompt.keys() & {"additional_information", "messages"}:
            raise InvalidRequestError(ONLY_DRAWS, "model")
        given = mapping({"prompt": prompt} if isinstance(prompt, str) else prompt, "the prompt", PROMPT_KEYS)
        await call.admitted()
        result = Result(call)
        if not call.aborted:
            request = await _to_request(engine, given, params)
            request.modalities = typed(given.get("modalities", modalities), list[Modality], "modalities")
            request.lora = lora
            await call.start(request, python_api=True)
        if call.stream:
            async for _ in result.steps():
                pass
        output = OmniRequestOutput(
            request_id=call.id,
            stage_id=0,
            final_output_type=engine.pipeline.numbered[-1].output or "image",
            outputs=[CompletionOutput(finish_reason="stop" if call.complete else "abort")],
            finished=True,
            prompt=given.get("prompt"),
            metrics=call.record(),
            stage_durations={name: end.seconds for name, end in call.totals.items()},
            weight_version=call.stream.weight_version if call.stream else None,
            first_weight_version=call.stream.first_weight_version if call.stream else None,
        )
    size = sum(one.pixels.nbytes for made in (result.images, result.videos) for one in made)
    await offload(size * PER_BYTE, _fill, output, result, kind)
    return output


async def _lora(engine: Engine, params: OmniDiffusionSamplingParams, beside: Lora | None) -> Lora | None:
    """The adapter, which scripts name in the parameters or their `extra_args`. It is taken out of those."""
    if not isinstance(params.extra_args, Mapping | None):
        raise InvalidRequestError("extra_args must be a dict.", "extra_args")
    extra = params.extra_args = dict(params.extra_args or {})
    request, scale = (extra.pop(name, getattr(params, name)) for name in LORA)
    if request is None and scale in (None, 1):
        return beside
    if beside:
        raise InvalidRequestError(
            "Give lora_request and lora_scale to generate or in its parameters, not both."
        )
    return await engine.lora(request, typed(scale, float, "lora_scale"))


async def _to_request(
    engine: Engine, given: Mapping[str, Any], params: OmniDiffusionSamplingParams
) -> Request:
    plain = OmniDiffusionSamplingParams()
    refuse_changes(params, plain, "seed", "extra_args", "output_kind", "max_tokens", *PLAIN, *NOT_PLAIN)
    extra = typed(params.extra_args, dict[str, Any], "extra_args")
    own = joined({name: getattr(params, name) for name in ("seed", *PLAIN)})
    values = joined(extra) | own | joined({name: given.get(name) for name in PROMPT_KEYS[:2]})
    media = mapping(given.get("multi_modal_data"), "multi_modal_data", MEDIA_KEYS)
    source = media.pop("mask_image", None)
    mask = None if source is None else Mask(source, "multi_modal_data.mask_image", by_alpha=False)
    frames = media.pop("video", None)
    request = await to_request(engine.pipeline, engine.media, values, media_items(media), mask)
    if frames is not None:
        request.videos.append(await load(frames, "multi_modal_data.video", None, _no_file, _all_frames))
    assert request.diffusion
    _add_tensors(request.diffusion, params)
    return request


def _all_frames(frames: Any) -> Video:
    """Not through the loader, which keeps only as much of a video as a language model sees."""
    return Video(np.stack([image.from_object(frame).pixels for frame in frames]))


def _no_file(file: object) -> NoReturn:
    raise ValueError("it must be the frames, as video_to_ndarrays(path) gives them")


def _add_tensors(diffusion: Diffusion, params: OmniDiffusionSamplingParams) -> None:
    import torch

    diffusion.output_type = "latent" if params.output_type == "latent" else "pixels"
    diffusion.return_trajectory_latents = bool(params.return_trajectory_latents)
    if params.latents is not None:
        if not isinstance(params.latents, torch.Tensor | np.ndarray):
            raise InvalidRequestError("latents must be a tensor or an array.", "latents")
        diffusion.latents = (
            torch.as_tensor(params.latents).detach().to("cpu", torch.float32, copy=True).numpy()
        )
    if (generator := params.generator) is not None:
        if isinstance(generator, list) and len(generator) == 1:
            [generator] = generator
        if not isinstance(generator, torch.Generator):
            raise InvalidRequestError(
                "generator must be one torch.Generator. For one each, send a request for each image.",
                "generator",
            )
        diffusion.seed, diffusion.generator_device = None, generator.device.type
        diffusion.generator_state = generator.get_state().numpy()


def _fill(output: OmniRequestOutput, result: Result, kind: OutputType) -> None:
    import torch

    def converted(pixels: np.ndarray) -> Any:
        """As diffusers has them: floats from 0 to 1, and a tensor's channels first."""
        if kind == "pil":
            return Image.fromarray(pixels)
        values = pixels / np.float32(255)
        return torch.from_numpy(values).permute(2, 0, 1) if kind == "pt" else values

    videos = [[*map(converted, video.pixels)] for video in result.videos]
    output.images = [converted(one.pixels) for one in result.images] or (
        videos[0] if len(videos) == 1 else videos
    )
    output.multimodal_output.update(
        {"seed": result.seed}, **({"fps": result.videos[0].fps} if videos else {})
    )
    output.latents, output.trajectory_latents, output.trajectory_timesteps = (
        None if array is None else torch.tensor(array) for array in msgspec.structs.astuple(result.latents)
    )
