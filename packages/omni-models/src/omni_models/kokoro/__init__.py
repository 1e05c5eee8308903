"""Kokoro 82M in ONNX: one model for the CPU, and a file of style vectors for each voice."""

from pathlib import Path

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.hub import fetch
from omni_core.pipeline import Family, Files, Pipeline, deferred
from omni_models.kokoro.voices import find_voices, read_voice
from omni_models.onnx_speech import check_start, speech_pipeline

__all__ = ["family"]

NAME = "Kokoro"
REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
NETWORK, TOKENIZER = "onnx/model.onnx", "tokenizer.json"


class Kokoro(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        check_start(NAME, deployment)
        model, small = REPOSITORY if model == "kokoro" else model, [TOKENIZER, "voices/*.bin"]
        find_voices(fetch(model, small, deployment.revision))  # Refuses it before the network is downloaded.
        folder = fetch(model, [*small, NETWORK], deployment.revision)
        for name in (NETWORK, TOKENIZER):
            if not Path(folder, name).is_file():
                raise ConfigError(f"{folder} has no {name}. Give a folder that is laid out as {REPOSITORY}.")
        files = {f"voice {path.stem}": str(path) for path in find_voices(folder)}
        return files | {"network": str(Path(folder, NETWORK)), "tokenizer": str(Path(folder, TOKENIZER))}

    def fetch_configs(self, model: str, deployment: Deployment) -> Files:
        check_start(NAME, deployment, weights=False)
        return {}

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        voices = [read_voice(path) for name, path in files.items() if name.startswith("voice ")]
        return speech_pipeline(NAME, voices, deferred("omni_models.kokoro.speaker:build", files, voices))


family = Kokoro()
