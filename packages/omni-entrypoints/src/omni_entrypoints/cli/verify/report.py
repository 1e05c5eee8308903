"""The Markdown that `omni verify` prints. It is for strangers, so it holds no path, address or secret."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata

from omni_core.device import accelerator
from omni_entrypoints.cli.settings import NESTED, changed
from omni_entrypoints.cli.verify.checks import Evidence, Result, failed, word_errors

PACKAGES = ("omni-entrypoints", "omni-models", "omni-core", "omni-connectors", "torch", "transformers")
OPTIONAL = ("triton", "vllm", "piper-tts")
PRIVATE = ("ray_address", "node", "chat_template", "custom_voice_dir", "trace")
FOLDERS = re.compile(r"(?<![\w/.])~?(/[^/\s'\"]+)+/")


def markdown(evidence: Evidence, results: Sequence[Result]) -> str:
    takes = [
        (
            take.text,
            take.error or take.heard or "(nothing)",
            "{} of {}".format(*word_errors(take)),
            f"{len(take.samples) / evidence.rate:.1f}" + ", cut off" * take.cut_off,
        )
        for take in evidence.single
    ]
    return "\n\n".join(
        [
            f"### omni verify {_public('model', evidence.model)}: {'FAIL' if failed(results) else 'PASS'}",
            _table(("Check", "Result", "Compared", "Found", "Limit"), results),
            _table(("Text", "Heard", "Word errors", "Seconds"), takes),
            _table(("Setup", ""), _setup(evidence)),
        ]
    )


def _setup(evidence: Evidence) -> list[tuple[str, str]]:
    wide = changed(evidence.deployment, NESTED, _public) + changed(evidence.options, NESTED, _public)
    rows = [
        ("Task", evidence.task),
        ("Listener", f"{_public('model', evidence.whisper)} on cpu in float32"),
        ("Listener for numbers", str(_public("model", evidence.wav2vec2))),
        ("Engine", ", ".join(wide) or "defaults"),
    ]
    for name, stage in evidence.stages.items():
        place = f"on {accelerator.description(stage.device)} in {stage.dtype}"
        rows.append((f"Stage {name}", ", ".join([place, *changed(stage, ("device", "dtype"), _public)])))
    installed = [name for name in OPTIONAL if any(metadata.distributions(name=name))]
    versions = [f"{name} {metadata.version(name)}" for name in (*PACKAGES, *installed)]
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return [*rows, ("Versions", ", ".join(versions)), ("System", system)]


def _public(key: str, value: object) -> object:
    if key in PRIVATE:
        return "(set)"
    if key in ("model", "tokenizer") and os.path.exists(path := os.path.expanduser(str(value))):
        return f".../{os.path.basename(os.path.abspath(path))}"
    return value


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    """A broken model writes anything, and an error may name a file."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return re.sub(r"[\\|<`]", r"\\\g<0>", FOLDERS.sub(".../", line)[:400])
