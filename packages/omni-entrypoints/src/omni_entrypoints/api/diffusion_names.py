"""vLLM-Omni's parameters for images and video, and the other names that its scripts for those import."""

import copy
import json
import os
import zlib
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import msgspec

from omni_core import SamplingParams


class OmniDiffusionSamplingParams(SamplingParams, kw_only=True):
    """None leaves a choice to the model. Of the fields of `SamplingParams`, it reads `seed`, and
    `extra_args` for the pipeline's other parameters."""

    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    num_outputs_per_prompt: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    sigmas: list[float] | None = None
    max_sequence_length: int | None = None
    generator_device: str | None = None

    # For the few pipelines that have them.
    boundary_ratio: float | None = None
    eta: float | None = None
    frame_rate: float | None = None
    guidance_rescale: float | None = None
    layers: int | None = None
    quality: str | None = None
    resolution: int | None = None

    generator: Any = None
    """A `torch.Generator`, in place of `seed`. Each prompt starts from its state, which is not advanced."""
    latents: Any = None
    """The noise to start from: a tensor in the shape that the pipeline takes."""
    lora_request: Any = None
    """A `LoRARequest`, or a loaded adapter's name."""
    lora_scale: float | None = None
    output_type: str | None = None
    """"pil", "np", "pt" or "latent"."""
    return_trajectory_latents: bool = False
    return_trajectory_decoded: bool = False

    @classmethod
    def of(cls, sampling: SamplingParams) -> Self:
        return cls(**msgspec.structs.asdict(sampling))

    def checked(self) -> Self:
        """A copy, with a generator of its own. The values are checked with each prompt."""
        return msgspec.structs.replace(self, generator=copy.deepcopy(self.generator))


def DiffusionParallelConfig(**degrees: int | bool | str | None) -> dict[str, Any]:
    """The value of the keyword `parallel_config`. Its entries count as keywords."""
    return degrees


def stable_lora_int_id(lora_path: str) -> int:
    """An id for a `LoRARequest` that is the same in every process."""
    return zlib.crc32(os.fsencode(lora_path)) + 1


def get_hf_file_to_dict(file_name: str, model: str, revision: str | None = None) -> Any:
    """A JSON file of a folder or of a model on the hub, or None if there is none."""
    try:
        is_local = os.path.isdir(model)
        path = (
            Path(model, file_name)
            if is_local
            else huggingface_hub.hf_hub_download(model, file_name, revision=revision)
        )
        return json.loads(Path(path).read_bytes())
    except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
        return None


class _Platform:
    @property
    def device_type(self) -> str:
        """PyTorch's name for this machine's accelerator, or "cpu"."""
        import torch

        device = torch.accelerator.current_accelerator(check_available=True)
        return device.type if device else "cpu"

    def is_npu(self) -> bool:
        return self.device_type == "npu"

    def pre_register_and_update(self, parser: object = None) -> None:
        """In vLLM, a platform may add flags of its own here. Omni has none."""


current_omni_platform = _Platform()
