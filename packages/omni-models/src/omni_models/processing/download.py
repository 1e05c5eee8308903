"""Fetches a Qwen checkpoint's files, the small ones first."""

from collections.abc import Callable, Sequence
from itertools import starmap

from omni_core.deployment import Deployment
from omni_core.hub import fetch
from omni_core.pipeline import Files

TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "processor_config.json",
    "preprocessor_config.json",
]
WEIGHT_FILES = "model*.safetensors*"
"""The weights and their index, but not those in a subfolder, where a trainer keeps earlier checkpoints."""
Stages = dict[str, int | None]
"""The names of the stages that will run, with their numbers."""


def fetch_checkpoint(
    model: str, deployment: Deployment, stages: Callable[[Files], Stages], with_weights: Sequence[str] = ()
) -> Files:
    """The folders "model" and "tokenizer". `stages` reads the configs in them, and may refuse them
    before any weights are fetched. None are if every stage has random weights."""
    patterns = ["*config.json", *([] if deployment.tokenizer else TOKENIZER_FILES)]
    folder = fetch(model, patterns, deployment.revision)
    tokenizer = fetch(deployment.tokenizer, TOKENIZER_FILES) if deployment.tokenizer else folder
    running = stages({"model": folder, "tokenizer": tokenizer})
    # A stage may still have two entries, by name and by number, and either may ask for the weights.
    settings = [*starmap(deployment.options, running.items()), *deployment.stages.values()]
    if any(options.load_format != "dummy" for options in settings):
        folder = fetch(model, [*patterns, WEIGHT_FILES, *with_weights], deployment.revision)
    return {"model": folder, "tokenizer": tokenizer}
