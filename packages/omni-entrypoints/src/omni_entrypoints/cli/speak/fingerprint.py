"""Identifies the weights, settings and saved voice that speak a batch's line, without loading the model."""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from omni_core import ConfigError, StageOptions
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_entrypoints.voices.store import Store
from omni_models.processing.voices import ALIASES

MODEL_FILES = ("*.safetensors", "*.onnx", "*config.json", "tokenizer.json", "vocab.json", "merges.txt")
AUDIBLE_OPTIONS = ("dtype", "load_format", "quantization", "default_sampling_params", "silence_ban_frames")
"""The stage options that change the audio. Placement and limits do not."""


class Fingerprints:
    """Hashes of the model and its voices. They go by file content, so a copied model still matches."""

    def __init__(
        self, engine_spec: EngineSpec, voice_folder: str | None, checksum: Callable[[Path], str]
    ) -> None:
        paths = {path for part in engine_spec.files.values() for path in _model_files(Path(part))}
        try:
            files = sorted(_hub_checksum(path) or checksum(path) for path in paths)
        except OSError as error:
            raise ConfigError(f"Cannot read the model's file {error.filename!r}: {error.strerror}.") from None
        changed = [
            (stage, key, getattr(options, key))
            for stage, options in engine_spec.deployment.stages.items()
            for key in AUDIBLE_OPTIONS
            if getattr(options, key) != getattr(StageOptions(), key)
        ]
        self._model = files, changed
        self._store = Store(voice_folder) if engine_spec.pipeline.task_type == "Base" else None
        self._known: dict[str | None, str] = {}

    def of(self, voice: str | None) -> str:
        """The digest for a line in this voice. None stands for a line that brings a voice of its own."""
        if voice not in self._known:
            encoded = msgspec.json.encode([self._model, self._saved_voice(voice)], order="sorted")
            self._known[voice] = hashlib.sha256(encoded).hexdigest()
        return self._known[voice]

    def _saved_voice(self, name: str | None) -> tuple[str, str | None] | None:
        """A saved voice's sample checksum and transcript. OpenAI's names fall back on "default"."""
        if name is None or self._store is None:
            return None
        if self._store.stamp(name) and (found := self._store.read(name)):
            return found[0].sha256, found[0].ref_text
        return self._saved_voice("default") if name.lower() in ALIASES else None


def _model_files(part: Path) -> Iterator[Path]:
    if part.is_file():  # A Piper voice, with its config beside it.
        yield from filter(Path.exists, (part, Path(f"{part}.json")))
    # A part such as the codec may have a folder of its own. A trainer's earlier checkpoints are not loaded.
    folders = (folder for folder in part.glob("[!.]*/") if not folder.name.startswith("checkpoint-"))
    for folder in (part, *folders):
        for pattern in MODEL_FILES:
            yield from filter(Path.is_file, folder.glob(pattern))


def _hub_checksum(path: Path) -> str | None:
    """A file's SHA-256 from its blob name in the hub's cache, which saves reading gigabytes."""
    blob = path.resolve()
    return blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) else None
