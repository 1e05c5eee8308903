"""Piper: small voices for the CPU, each a model of its own. The model's name lists them, with commas."""

from pathlib import Path

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.pipeline import Family, Files, Pipeline, deferred
from omni_models.onnx_speech import check_start, speech_pipeline
from omni_models.piper.voices import DEFAULT_VOICE, fetch_voice, is_voice, read_voice

__all__ = ["family"]

NAME = "Piper"


class Piper(Family):
    def claims(self, model: str) -> bool:
        return any(map(is_voice, _listed(model)))

    def fetch(self, model: str, deployment: Deployment) -> Files:
        check_start(NAME, deployment)
        paths = [fetch_voice(voice, deployment.revision) for voice in _listed(model)]
        if len({Path(path).stem.casefold() for path in paths}) < len(paths):
            raise ConfigError(f"Two of the voices in {model!r} have the same name. Give each name once.")
        return {f"voice {number}": path for number, path in enumerate(paths)}

    def fetch_configs(self, model: str, deployment: Deployment) -> Files:
        check_start(NAME, deployment, weights=False)
        return {}

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        voices = [read_voice(path) for name, path in files.items() if name.startswith("voice ")]
        return speech_pipeline(NAME, voices, deferred("omni_models.piper.speaker:build", voices))


def _listed(model: str) -> list[str]:
    if model == "piper":
        return [DEFAULT_VOICE]
    is_one_file = model.lower().endswith(".onnx") and Path(model).expanduser().is_file()
    return [model] if is_one_file else [voice.strip() for voice in model.split(",")]


family = Piper()
