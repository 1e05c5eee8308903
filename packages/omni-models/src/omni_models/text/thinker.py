"""The thinker stage, for any pipeline that has one: its files and its description."""

from pathlib import Path

from omni_core.deployment import ENGINE_KEYS, Deployment
from omni_core.hub import fetch
from omni_core.pipeline import Files, StageSpec, deferred
from omni_core.sampling import SamplingParams
from omni_models import vllm_shim
from omni_models.text.config import Config, read, read_model
from omni_models.text.messages import ThinkerInput

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def fetch_thinker(model: str, deployment: Deployment) -> Files:
    on_vllm = vllm_shim.selected(deployment.options("thinker", 0))
    patterns = ["config.json", "generation_config.json", *([] if deployment.tokenizer else TOKENIZER_FILES)]
    folder = fetch(model, patterns, deployment.revision)
    read_model(folder, on_vllm)  # Refuses a model before its weights are downloaded.
    tokenizer = fetch(deployment.tokenizer, TOKENIZER_FILES) if deployment.tokenizer else folder
    if not Path(tokenizer, "tokenizer.json").exists():
        revision = None if deployment.tokenizer else deployment.revision
        fetch(deployment.tokenizer or model, ["vocab.json", "merges.txt"], revision)
    if deployment.options("thinker", 0).load_format != "dummy":
        folder = fetch(model, [*patterns, "model*.safetensors"], deployment.revision)
    return {"thinker": folder, "tokenizer": tokenizer}


def read_thinker(files: Files, deployment: Deployment) -> Config:
    return read(files["thinker"], files["tokenizer"], deployment.options("thinker", 0).uses_vllm)


def thinker_spec(config: Config, sampling: SamplingParams) -> StageSpec:
    return StageSpec(
        name="thinker",
        build=deferred("omni_models.text.model:build", config),
        input=ThinkerInput,
        output="text",
        sampling=sampling,
        options=ENGINE_KEYS,
    )
