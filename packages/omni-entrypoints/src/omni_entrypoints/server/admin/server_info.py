"""`GET /server_info`: the settings that trainers read, under the names of vLLM's configuration."""

from omni_core.sampling import MAX_LOGPROBS
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.settings import Settings


def vllm_config(engine: Engine, settings: Settings) -> Json:
    """They are stage 0's. One call reaches every replica and rank, so the server counts as one worker."""
    options = engine.orchestrator.options
    first = options[engine.pipeline.numbered[0].name]
    adapted = next((one for one in options.values() if one.enable_lora), None)
    return {
        "model_config": {
            "model": settings.model,
            "served_model_name": settings.names[0],
            "dtype": f"torch.{first.dtype}",
            "quantization": first.quantization,
            "max_model_len": first.max_model_len,
            "max_logprobs": MAX_LOGPROBS,
            "logprobs_mode": engine.options.logprobs_mode or "raw_logprobs",
            "return_sampling_mask": False,
        },
        "parallel_config": {"data_parallel_size": 1, "world_size": 1},
        "scheduler_config": {"max_num_seqs": first.max_num_seqs},
        "lora_config": adapted and {"max_loras": adapted.max_loras, "max_lora_rank": adapted.max_lora_rank},
        "weight_transfer_config": settings.weight_transfer,
    }
