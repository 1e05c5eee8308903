"""Omni's frontends: `Omni`, `AsyncOmni`, the HTTP server and the `omni` command."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni_core import SamplingParams, WeightBucket
    from omni_core.sampling import RequestOutputKind, StructuredOutputsParams
    from omni_entrypoints.api.control import OmniACK
    from omni_entrypoints.api.diffusion_names import (
        DiffusionParallelConfig,
        OmniDiffusionSamplingParams,
        current_omni_platform,
        get_hf_file_to_dict,
        stable_lora_int_id,
    )
    from omni_entrypoints.api.media_files import (
        AudioResampler,
        convert_image_mode,
        load_audio,
        video_to_ndarrays,
    )
    from omni_entrypoints.api.prompt_types import OmniTextPrompt, OmniTokensPrompt, TextPrompt, TokensPrompt
    from omni_entrypoints.async_omni import AsyncOmni
    from omni_entrypoints.config.cli_args import (
        FlexibleArgumentParser,
        TrackingArgumentParser,
        nullify_stage_engine_defaults,
    )
    from omni_entrypoints.engine.loras import LoRARequest
    from omni_entrypoints.omni import Omni
    from omni_entrypoints.outputs import CompletionOutput, OmniRequestOutput
    from omni_entrypoints.transcription.output import TranscriptionOutput
    from omni_models.qwen3_tts.standalone import Qwen3TTSConfig, Qwen3TTSSpeakerEncoder, mel_filter_bank

__all__ = [
    "AsyncOmni",
    "AudioResampler",
    "CompletionOutput",
    "DiffusionParallelConfig",
    "FlexibleArgumentParser",
    "LoRARequest",
    "Omni",
    "OmniACK",
    "OmniDiffusionSamplingParams",
    "OmniRequestOutput",
    "OmniTextPrompt",
    "OmniTokensPrompt",
    "Qwen3TTSConfig",
    "Qwen3TTSSpeakerEncoder",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TrackingArgumentParser",
    "TranscriptionOutput",
    "WeightBucket",
    "convert_image_mode",
    "current_omni_platform",
    "get_hf_file_to_dict",
    "load_audio",
    "logger",
    "mel_filter_bank",
    "nullify_stage_engine_defaults",
    "stable_lora_int_id",
    "video_to_ndarrays",
]

logger = logging.getLogger("omni")

_EXPORTS = {
    "omni_core": ("SamplingParams", "WeightBucket"),
    "omni_core.sampling": ("RequestOutputKind", "StructuredOutputsParams"),
    "omni_models.qwen3_tts.standalone": ("Qwen3TTSConfig", "Qwen3TTSSpeakerEncoder", "mel_filter_bank"),
    ".config.cli_args": ("FlexibleArgumentParser", "TrackingArgumentParser", "nullify_stage_engine_defaults"),
    ".api.diffusion_names": (
        "DiffusionParallelConfig",
        "OmniDiffusionSamplingParams",
        "current_omni_platform",
        "get_hf_file_to_dict",
        "stable_lora_int_id",
    ),
    ".api.media_files": ("AudioResampler", "convert_image_mode", "load_audio", "video_to_ndarrays"),
    ".api.prompt_types": ("OmniTextPrompt", "OmniTokensPrompt", "TextPrompt", "TokensPrompt"),
    ".async_omni": ("AsyncOmni",),
    ".api.control": ("OmniACK",),
    ".engine.loras": ("LoRARequest",),
    ".omni": ("Omni",),
    ".outputs": ("CompletionOutput", "OmniRequestOutput"),
    ".transcription.output": ("TranscriptionOutput",),
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `omni --help` does not wait for the engine.
    if name == "__version__":
        return import_module("importlib.metadata").version("omni-entrypoints")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
