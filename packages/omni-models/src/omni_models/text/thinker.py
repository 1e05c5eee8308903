"""The thinker stage, for any pipeline that has one: its files and its description."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from omni_core.deployment import ENGINE_KEYS, Deployment
from omni_core.hub import fetch
from omni_core.pipeline import Files, StageSpec
from omni_core.sampling import SamplingParams
from omni_models import vllm_shim
from omni_models.text.config import Config, read, read_model
from omni_models.text.messages import ThinkerInput

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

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
        build=partial(_build, config),
        input=ThinkerInput,
        output="text",
        sampling=sampling,
        options=ENGINE_KEYS,
    )


def _build(config: Config, context: "StageContext") -> "Stage":
    # Imported late: the front needs no model code.
    from omni_core.runners.autoregressive.runner import AutoregressiveRunner
    from omni_models.text.model import SECONDS_PER_TOKEN, load_language_model
    from omni_models.text.script import ThinkerScript
    from omni_models.text.vocabulary import Vocabulary

    script = partial(ThinkerScript, Vocabulary(config.tokenizer_folder), config.eos_ids)
    if context.options.uses_vllm:
        thinker = vllm_shim.Thinker(folder=config.folder, seconds_per_token=SECONDS_PER_TOKEN)
        return vllm_shim.build(context, thinker, script)
    return AutoregressiveRunner(context, partial(load_language_model, config, context), script)
