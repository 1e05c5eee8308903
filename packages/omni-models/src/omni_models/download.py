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
]
Stages = dict[str, int | None]
"""The names of those that will run, with their numbers."""


def fetch_checkpoint(
    model: str, deployment: Deployment, stages: Callable[[str], Stages], with_weights: Sequence[str] = ()
) -> Files:
    """The folders "model" and "tokenizer". `stages` reads the configs in a folder, and may refuse them
    before any weights are fetched. None are if every stage draws its own."""
    patterns = ["*config.json", *([] if deployment.tokenizer else TOKENIZER_FILES)]
    folder = fetch(model, patterns, deployment.revision)
    # A stage may still have two entries, by name and by number, and either may ask for the weights.
    settings = [*starmap(deployment.options, stages(folder).items()), *deployment.stages.values()]
    tokenizer = fetch(deployment.tokenizer, TOKENIZER_FILES) if deployment.tokenizer else folder
    if any(options.load_format != "dummy" for options in settings):
        folder = fetch(model, [*patterns, "*model*.safetensors*", *with_weights], deployment.revision)
    return {"model": folder, "tokenizer": tokenizer}
