"""Where and within what limits a pipeline runs. Frontends translate their options into this."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

__all__ = ["ENGINE_KEYS", "IMAGE_KEYS", "PRECISION_KEYS", "Deployment", "StageOptions"]

Count = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
DeviceName = Annotated[str, msgspec.Meta(pattern=r"^(auto|cpu|(gpu|cuda|npu|xpu|musa|mps)(:\d{1,3})?)$")]
PRECISION_KEYS = ("quantization", "kv_cache_dtype")
"""The `StageOptions` that make the weights and the KV cache of a stage that draws tokens smaller."""
ENGINE_KEYS = ("engine", "tensor_parallel_size", *PRECISION_KEYS)
"""The `StageOptions` that choose between the native engine and vLLM."""
IMAGE_KEYS = ("max_generated_image_size", "max_generated_frames", "vae_use_tiling")
"""The `StageOptions` of a stage that makes images or video."""
AT_LOAD = ("fp8", "int4")
"""The values of `quantization` to which the native engine converts dense weights."""
STORED_METHODS = {
    "awq": "awq",
    "awq_marlin": "awq",
    "gptq": "gptq",
    "gptq_marlin": "gptq",
    "auto-round": "auto-round",
    "compressed-tensors": "compressed-tensors",
}
"""The values of `quantization` that only say what the checkpoint is, each with the `quant_method` meant."""
FP8_CACHES = ("fp8", "fp8_e4m3")
NATIVE_VALUES: dict[str, tuple[object, ...]] = {
    "tensor_parallel_size": (1,),
    "quantization": (None, *AT_LOAD, *STORED_METHODS),
    "kv_cache_dtype": ("auto", *FP8_CACHES),
}
"""What the native engine honours. Any other value is left to vLLM."""
ALIGNER = "aligner"
"""The name of a forced aligner's last stage. The names of its other stages begin with this and "_"."""


class StageOptions(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """One stage's settings. None leaves a value to the device, the model and the memory plan."""

    model: str | None = None
    """Another checkpoint for this stage, in a family whose parts can be swapped."""
    device: DeviceName = "auto"
    process: bool = False
    """Whether the stage gets a worker of its own. Otherwise a device's stages share one."""
    num_replicas: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    """The number of copies of the stage. Above 1, each gets a worker of its own."""
    replica_devices: tuple[DeviceName, ...] = ()
    """A device for each replica, in place of `device`."""
    rank_devices: tuple[DeviceName, ...] = ()
    """Each replica's tensor-parallel GPUs in turn. By default they count up from its device."""
    gpu_memory_utilization: Share | None = None
    """The share of its GPU that the stage may use, which bounds its KV cache."""
    env: dict[str, str] = {}
    """Environment variables for its worker, which only stages with the same ones then share."""
    node: str | None = None
    """On Ray: the address of the node to run on, or a custom resource that it has."""
    input_connector: str | None = None
    """The connector for chunks from another worker to this stage, in place of `Deployment.connector`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    engine: Literal["auto", "native", "vllm"] = "auto"
    """What runs a thinker. "auto" is vLLM only if the checkpoint or one of the next three needs it."""
    tensor_parallel_size: Count = 1
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    max_num_seqs: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=2)] | None = None
    max_num_batched_tokens: Count | None = None
    kv_cache_memory_bytes: Count | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    enable_lora: bool = False
    """Whether the stage takes LoRA adapters, if it is of a kind that can."""
    max_loras: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    """Adapters in one step. Any number may be loaded: they take turns."""
    max_lora_rank: Annotated[int, msgspec.Meta(ge=1, le=512)] = 16
    lora_target_modules: tuple[str, ...] | None = None
    """The last names of the layers that may have adapters, such as "q_proj". None is all linear layers."""
    seed: int | None = None
    """The seed from which requests without a seed get theirs."""
    default_sampling_params: dict[str, Any] = {}
    """Overrides of the model's own sampling defaults."""
    codec_chunk_frames: Annotated[int, msgspec.Meta(ge=1, le=128)] = 16
    initial_codec_chunk_frames: Annotated[int, msgspec.Meta(ge=0)] = 1
    decode_batch_max_size: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 0
    """Requests in one step of a vocoder. 0 leaves it to `max_num_seqs`."""
    silence_ban_frames: Annotated[int, msgspec.Meta(ge=0, le=4096)] | None = None
    """First frames of a voice cloned from its embedding alone, which may not be silence. 0 bans none."""
    max_generated_image_size: Count = 2048 * 2048
    """The most pixels in an image or a frame that a request may ask for."""
    max_generated_frames: Count = 241
    vae_use_tiling: bool = False
    """Whether images are encoded and decoded in overlapping tiles, which bounds the memory for that."""

    @property
    def vllm_settings(self) -> list[str]:
        """The names of the settings given that only vLLM honours."""
        return [key for key, native in NATIVE_VALUES.items() if getattr(self, key) not in native]

    @property
    def quantizes_to(self) -> str | None:
        """The format that dense weights are converted to as they load."""
        return self.quantization if self.quantization in AT_LOAD else None

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype in FP8_CACHES

    @property
    def lowers_precision(self) -> bool:
        return self.quantization is not None or self.kv_cache_dtype != "auto"

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or (self.engine == "auto" and bool(self.vllm_settings))


class Deployment(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """An engine's settings. Build it with `msgspec.convert` to have the ranges checked."""

    defaults: StageOptions = StageOptions()
    stages: dict[str, StageOptions] = {}
    """Whole settings, in place of `defaults`, by stage name or number."""
    revision: str | None = None
    tokenizer: str | None = None
    """A hub name or folder to take the tokenizer from."""
    remote_model: str | None = None
    """The model to ask for, of a thinker at a URL. None is the only one that its server lists."""
    forced_aligner: str | None = None
    """A hub name or folder of a model that finds when each word of a known text is spoken."""
    gpu_memory_utilization: Share | None = None
    """The share of each GPU that all stages on it may use together. None is 0.9, or more if they need it."""
    cpu_memory_bytes: Count | None = None
    """The memory that all stages on the CPU may use. None is three quarters of the machine's."""
    output_modalities: tuple[Literal["text", "audio", "image", "video"], ...] | None = None
    """What the engine must be able to make. Stages that only serve the others are not loaded."""
    speech_only: bool = False
    """Whether every request will be a text to read aloud. Stages that only answer need not be loaded."""
    limit_mm_per_prompt: dict[Literal["audio", "image", "video"], Annotated[int, msgspec.Meta(ge=0)]] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    """Defaults for each request's `mm_processor_kwargs`."""
    default_chat_template_kwargs: dict[str, Any] = {}
    """Defaults for each request's `chat_template_kwargs`."""
    mm_processor_cache_gb: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    """The bound on each cache of processed or encoded media."""
    distributed_executor_backend: Literal["mp", "ray"] = "mp"
    ray_address: str | None = None
    """The cluster to join. None is the one that this machine belongs to."""
    connector: str = "auto"
    """What carries chunks between workers. "auto" is shm on one machine and zmq between two."""
    connector_options: dict[str, dict[str, Any]] = {}
    """Options for each connector, by its name."""
    shm_threshold_bytes: Annotated[int, msgspec.Meta(ge=0)] = 65536
    tts_max_instructions_length: Count = 500
    enable_sleep_mode: bool = False
    """Whether memory is allocated so that it can be given back. It also opens a server's lifecycle routes."""
    max_num_requests: Count = 1024
    """Requests that the workers hold at once. More wait their turn, or get 429 from a server."""
    max_queue_wait: Annotated[float, msgspec.Meta(ge=0)] = 30
    """Seconds that a server's request may wait for room before it gets 429. A pause does not count."""
    max_restarts: Annotated[int, msgspec.Meta(ge=0)] = 5
    """How often a worker is restarted with no request finished in between, before it is given up."""
    init_timeout: Seconds = 600
    stage_init_timeout: Seconds = 300
    step_timeout: Seconds = 120
    """A worker that shows no sign of life for this long is killed."""
    stall_timeout: Seconds = 60
    """A request whose caller holds it up by reading nothing for this long is aborted."""
    request_timeout: Seconds = 3600
    """A request that the workers have held for this long is aborted."""

    def options(self, name: str, number: int | None = None) -> StageOptions:
        if name.startswith(f"{ALIGNER}_") and name not in self.stages:
            return replace(self.options(ALIGNER), gpu_memory_utilization=None)
        return self.stages.get(name) or self.stages.get(str(number)) or self.defaults

    def with_options(self, **changes: Any) -> "Deployment":
        """A copy with these `StageOptions` changed in every stage."""
        stages = {name: replace(options, **changes) for name, options in self.stages.items()}
        return replace(self, defaults=replace(self.defaults, **changes), stages=stages)
