"""What Piper and Kokoro share: ONNX on the CPU, which reads espeak-ng's phonemes a sentence at a time."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.pipeline import Pipeline, StageSpec, deferred
from omni_models.onnx_speech.messages import SAMPLE_RATE, Passage, Voice
from omni_models.processing.validate import NO_MEDIA, refuse_media_options

STAGE = "speaker"
REFUSALS = NO_MEDIA | {
    "audio": "This model does not listen. Use it as the speaker of the model 'cascade' to give it ears.",
    "messages": "This model does not chat. Give it the text to read aloud.",
    "prompt_token_ids": "This model takes text, not prompt_token_ids.",
}


def check_start(name: str, deployment: Deployment, weights: bool = True) -> None:
    """Refuse, before any download, what the family called `name` cannot start with."""
    refuse_media_options(deployment)
    if find_spec("piper") is None:
        raise ConfigError(
            f"{name} speaks with piper-tts, which is GPL-3 and so not installed unasked. In Omni's source "
            "folder, run: pip install ./packages/omni-connectors ./packages/omni-core "
            '"./packages/omni-models[piper]"'
        )
    if deployment.tokenizer:
        raise ConfigError(f"{name} reads phonemes, and takes no tokenizer. Leave it out.", "tokenizer")
    if weights and deployment.options(STAGE, 0).load_format == "dummy":
        raise ConfigError(f"{name} has no load_format='dummy'. Set it for other stages alone.", "load_format")


def speech_pipeline(name: str, voices: Sequence[Voice], build: Callable[..., Any]) -> Pipeline:
    """The first of `voices` is the default. `omni plan` fetches none."""
    build = build if voices else deferred("omni_models.onnx_speech.stage:build_without_voices")
    return Pipeline(
        stages=(StageSpec(name=STAGE, build=build, input=Passage, output="audio", cpu_only=True),),
        processor=deferred("omni_models.onnx_speech.processor:PassageProcessor", name, voices),
        sample_rate=SAMPLE_RATE,
        voices=tuple(voice.name for voice in voices),
        voice_languages={voice.name: voice.languages for voice in voices},
        accepts={"speech", "prompt", "voice"},
        refusals=REFUSALS,
    )
