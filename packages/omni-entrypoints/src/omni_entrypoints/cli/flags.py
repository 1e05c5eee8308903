"""The engine's keywords as flags, made from the structs that define them, and other shared flags."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperCommand

from omni_core import ConfigError, Deployment, StageOptions
from omni_entrypoints.config import keys
from omni_entrypoints.config.keys import HARMLESS, IGNORED, IGNORED_SWITCHES, KEYWORDS, FrontendOptions

HELP = {
    "listener": "The cascade's recogniser: a hub name or a folder, or none.",
    "thinker": "The cascade's language model: a hub name, a folder, a chat server's URL, or none.",
    "speaker": "The cascade's speech model: a hub name, a folder, kokoro, Piper voices with commas, or none.",
    "deploy_config": "A deployment file, in either of vLLM-Omni's YAML dialects. Flags win over it.",
    "stage_configs_path": "The same as --deploy-config.",
    "stage_overrides": 'JSON by stage name or number, such as \'{"thinker": {"model": "NAME"}}\'.',
    "device": "auto, cpu, gpu:N, or PyTorch's name for one, such as cuda:N.",
    "devices": "A GPU's number, as --device gpu:N; or one for each replica or rank, such as 0,1.",
    "env": "Variables for the workers, such as '{\"OMP_NUM_THREADS\": 4}'.",
    "num_replicas": "Copies of a stage, each in a worker of its own.",
    "node": "On Ray: a node's address, or a custom resource that it has.",
    "input_connector": "What brings a stage its chunks, in place of --connector.",
    "process": "Give every stage a worker of its own.",
    "dtype": "auto, float32, bfloat16 or float16.",
    "load_format": "auto, safetensors, or dummy for random weights.",
    "engine": "What runs the thinker: auto, native or vllm.",
    "tensor_parallel_size": "GPUs that the thinker is split over. Above 1 it needs vLLM.",
    "quantization": "fp8 or int4 for the thinker and the talker, or by stage: thinker=int4,talker=fp8.",
    "quantization_config": "The same as --quantization, in vLLM-Omni's JSON.",
    "kv_cache_dtype": "fp8 halves the KV caches. By stage: thinker=fp8.",
    "enable_lora": "Take LoRA adapters.",
    "lora_modules": "Adapters to load, each NAME=PATH or JSON with name, path, scale and stage.",
    "max_loras": "Adapters in one step. Any number may be loaded.",
    "lora_target_modules": "The layers that adapters may change, such as q_proj v_proj. Default: all.",
    "max_lora_rank": "The highest rank of an adapter.",
    "logprobs_mode": "raw_logprobs, or processed_logprobs: after temperature, penalties and filters.",
    "enforce_eager": "Capture no CUDA graphs.",
    "max_num_seqs": "Requests that a stage runs at once.",
    "max_model_len": "A stage's context, in tokens.",
    "max_num_batched_tokens": "Tokens in one step.",
    "kv_cache_memory_bytes": "The size of a stage's KV cache.",
    "enable_prefix_caching": "Reuse the KV cache of prompts that begin alike.",
    "enable_chunked_prefill": "Spread a long prompt over several steps.",
    "seed": "Seeds requests that bring no seed.",
    "codec_chunk_frames": "Frames in a chunk of audio.",
    "initial_codec_chunk_frames": "Frames in the first chunk.",
    "max_generated_image_size": "The most pixels in an image or a frame that is made.",
    "max_generated_frames": "The most frames in a video that is made.",
    "vae_use_tiling": "Decode images in tiles, which takes less memory.",
    "default_sampling_params": 'Defaults by stage, such as \'{"0": {"num_inference_steps": 9}}\'.',
    "lora_path": "One adapter to load, under the name of its file or folder.",
    "lora_scale": "That adapter's default scale.",
    "flow_shift": "A default for images and video: the shift of the noise schedule.",
    "boundary_ratio": "A default for video: where a model's second transformer takes over.",
    "revision": "The model's branch, tag or commit on the hub.",
    "tokenizer": "A hub name or folder to take the tokenizer from.",
    "remote_model": "The model to ask for, if the thinker is the URL of a server that has several.",
    "forced_aligner": "A Qwen3-ForcedAligner or Whisper model, which gives words their times.",
    "forced_aligner_device": "The aligner's device, as for --devices.",
    "gpu_memory_utilization": "The share of a GPU for all stages on it.",
    "cpu_memory_bytes": "The memory for all stages on the CPU.",
    "output_modalities": "text, audio or text,audio. With text, no speech stage is loaded.",
    "limit_mm_per_prompt": "The most media of each kind in a request, such as '{\"image\": 4}'.",
    "mm_processor_kwargs": "Defaults for each request, such as '{\"use_audio_in_video\": true}'.",
    "mm_processor_cache_gb": "The bound on each cache of media.",
    "distributed_executor_backend": "mp for workers on this machine, or ray.",
    "ray_address": "The Ray cluster to join.",
    "connector": "What carries chunks between workers: auto, shm, zmq, nccl or nixl.",
    "connector_options": 'JSON by connector, such as \'{"shm": {"pool_bytes": 268435456}}\'.',
    "enable_sleep_mode": "Allow sleep. A server then has the lifecycle and weight routes.",
    "max_num_requests": "Requests in the engine at once. A server answers more with 429.",
    "max_queue_wait": "Seconds that a request may wait for room. A server then answers 429.",
    "max_restarts": "Restarts of a worker in a row before it is given up.",
    "request_timeout": "Seconds before a request that is still running is aborted.",
    "shm_threshold_bytes": "The size from which a chunk goes through shared memory.",
    "tts_max_instructions_length": "The longest instructions, in characters.",
    "init_timeout": "Seconds for the whole start.",
    "stage_init_timeout": "Seconds for one stage's start.",
    "step_timeout": "Seconds before a silent worker is killed.",
    "stall_timeout": "Seconds before a request that is not read is aborted.",
    "async_chunk": "Deliver audio as it is made, or only whole.",
    "trust_remote_code": "Changes nothing: Omni runs no code from a checkpoint.",
    "custom_voice_dir": "The folder of saved voices.",
    "tts_batch_max_items": "The most items in one request to the batch route.",
    "trace": "A file to write a trace for Perfetto to.",
    "task_type": "CustomVoice, VoiceDesign or Base: another Qwen3-TTS checkpoint cannot start.",
    "chat_template": "A Jinja file, or its text, in place of the model's.",
    "default_chat_template_kwargs": "Defaults for each request, such as '{\"enable_thinking\": false}'.",
    "log_stats": "Log one line of JSON for each request.",
}
MODEL_HELP = "A hub name or a folder."
Voice = Annotated[str | None, typer.Option(help="One of the model's speakers.")]
Instructions = Annotated[str | None, typer.Option(help="How to speak, or the voice to design.")]
RefAudio = Annotated[str | None, typer.Option(metavar="FILE", help="A voice to clone, 1 to 30 s.")]
RefText = Annotated[str | None, typer.Option(help="The words spoken in --ref-audio.")]
NOT_FLAGS = ("model", "log_file")
LISTS = (
    "--api-key",
    "--served-model-name",
    "--allowed-media-domains",
    "--cudagraph-capture-sizes",
    "--lora-modules",
    "--lora-target-modules",
)


class EngineCommand(TyperCommand):
    """Reads a command line as vLLM does, and says why a flag of vLLM-Omni's is refused."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            # A list flag takes several values in a row, unless one of them might be the model.
            flag = words[-2].replace("_", "-") if len(words) > 1 else ""
            is_adapter = flag == "--lora-modules" and ("=" in word or word.startswith("{"))
            listing = is_adapter or (flag in LISTS and not args[0].startswith("-"))
            words += [words[-2], word] if listing and not word.startswith("-") else [word]
        try:
            return super().parse_args(ctx, words)
        except Exception as error:  # Typer does not export the class for an unknown flag.
            flag = getattr(error, "option_name", "")
            if reason := keys.refusal(flag.lstrip("-").replace("-", "_")):
                raise ConfigError(f"{flag} is refused. {reason}") from None
            raise


def _kinds() -> Iterator[tuple[str, type]]:
    texts = ("deploy_config", "stage_configs_path", "stage_overrides", "devices", "quantization_config")
    yield from dict.fromkeys((*keys.PARTS, *texts, "forced_aligner_device"), str).items()
    yield from (keys.REQUEST_DEFAULTS | keys.ONE_ADAPTER).items()
    for struct in (StageOptions, Deployment, FrontendOptions):
        described: Any = msgspec.inspect.type_info(struct)
        for field in described.fields:
            if field.name in KEYWORDS and field.name not in NOT_FLAGS:
                kind = type(getattr(field.type, "types", [field.type])[0])
                yield field.name, _SCALARS.get(kind, str)
    yield from dict.fromkeys(("lora_modules", "lora_target_modules"), list[str]).items()
    # Hidden, and there to get the message that the keyword gets.
    for name in (*IGNORED, *HARMLESS, "worker_backend", "hf_overrides"):
        yield name, bool if name in IGNORED_SWITCHES else type(HARMLESS.get(name, ""))


_SCALARS: dict[type, type] = {
    msgspec.inspect.BoolType: bool,
    msgspec.inspect.IntType: int,
    msgspec.inspect.FloatType: float,
}


def _parameter(name: str, kind: Any) -> inspect.Parameter:
    flag = name.replace("_", "-")
    names = [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"]
    if name == "tensor_parallel_size":
        names.append("-tp")
    option = typer.Option(*names, help=HELP.get(name), hidden=name not in KEYWORDS, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `keywords` parameter by a flag for each keyword that it does not
    declare itself. `keywords` then receives the flags that were given."""
    own = dict(inspect.signature(command).parameters)
    del own["keywords"]
    added = [_parameter(name, kind) for name, kind in dict(_kinds()).items() if name not in own]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {flag.name: value for flag in added if (value := values.pop(flag.name)) is not None}
        command(**values, keywords=given)

    parameters = [*own.values(), *added]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
