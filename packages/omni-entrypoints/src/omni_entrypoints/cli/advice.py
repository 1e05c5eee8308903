"""Turns an error into the message that a failed command prints, with a suggested fix."""

import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from omni_core import OmniError, StartupError
from omni_core.errors import FetchError
from omni_entrypoints.config.options import DEFAULT_MODEL

KNOWN_MODELS = (
    DEFAULT_MODEL,
    *(f"Qwen/Qwen3-TTS-12Hz-{size}-{task}" for size in ("0.6B", "1.7B") for task in ("CustomVoice", "Base")),
    "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign",
    *(f"Qwen/Qwen3-Omni-30B-A3B-{kind}" for kind in ("Instruct", "Thinking", "Captioner")),
    *(f"Qwen/Qwen2.5-Omni-{size}" for size in ("3B", "7B")),
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    *(f"openai/whisper-{size}" for size in ("tiny", "base", "small", "medium", "large-v3", "large-v3-turbo")),
)
LESS_MEMORY = (
    "Free some, lower --max-num-seqs, or take a smaller model. `omni plan` shows what each stage needs."
)
REMEDIES = {
    r"(?i)out of memory|MemoryError|can(no|')t allocate|bad_alloc": f"Memory ran out. {LESS_MEMORY}",
    r"killed by signal 9\b": f"The system does that when memory runs out. {LESS_MEMORY}",
    r"ModuleNotFoundError": "Install the package that has this module.",
}
"""Fixes by message pattern, for a worker that died at startup: only text reaches the frontend."""


def advise(error: OmniError) -> str:
    if isinstance(error, FetchError) and (nearest := _nearest(error.model)):
        return f"{error} Did you mean {nearest!r}?"
    if isinstance(error, StartupError):
        cause = str(error).partition("\n\nTraceback")[0]
        if "ConfigError: " in cause:
            return cause.replace("ConfigError: ", "", 1)
        for sign, remedy in REMEDIES.items():
            if re.search(sign, cause):
                return f"{cause.rstrip('. ')}. {remedy}"
    return str(error)  # A fault that nobody foresaw keeps its traceback, for the bug report.


def _nearest(model: str) -> str | None:
    if model in KNOWN_MODELS:
        return None
    if folder := _nearest_folder(Path(os.path.expanduser(model))):
        return str(folder)
    spellings = {form.lower(): name for name in KNOWN_MODELS for form in (name, name.rpartition("/")[2])}
    return next((spellings[form] for form in get_close_matches(model.lower(), spellings, 1, 0.8)), None)


def _nearest_folder(path: Path) -> Path | None:
    """The existing model folder closest to `path`. The typo may be in any component."""
    found = Path()
    with suppress(OSError, ValueError):
        for part in path.parts:
            if not (found / part).is_dir():
                [part] = get_close_matches(part, [one.name for one in found.glob("*/")], 1, 0.7)
            found /= part
        if (found / "config.json").is_file():
            return found
    return None
