"""Fetches a Qwen checkpoint's files, the small ones first."""

from collections.abc import Callable, Sequence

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


def fetch_checkpoint(
    model: str, deployment: Deployment, check: Callable[[str], object], with_weights: Sequence[str] = ()
) -> Files:
    """The folders "model" and "tokenizer". `check` may refuse the configs before any weights are fetched."""
    patterns = ["*config.json", *([] if deployment.tokenizer else TOKENIZER_FILES)]
    folder = fetch(model, patterns, deployment.revision)
    check(folder)
    tokenizer = fetch(deployment.tokenizer, TOKENIZER_FILES) if deployment.tokenizer else folder
    if any(options.load_format != "dummy" for options in (deployment.defaults, *deployment.stages.values())):
        folder = fetch(model, [*patterns, "*model*.safetensors*", *with_weights], deployment.revision)
    return {"model": folder, "tokenizer": tokenizer}
