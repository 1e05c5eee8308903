"""Finds a Piper voice's files, and reads its config."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from omni_core.errors import ConfigError
from omni_core.hub import fetch, read_config
from omni_models.onnx_speech.messages import Voice

REPOSITORY = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"

_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")


class _Language(msgspec.Struct):
    name_english: str = ""
    code: str = ""
    family: str = ""


class _Espeak(msgspec.Struct):
    voice: str = ""


class _VoiceConfig(msgspec.Struct):
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)
    language: _Language = msgspec.field(default_factory=_Language)
    # Piper's other phonemizers need further packages, and one downloads a model when first used.
    phoneme_type: Literal["espeak", "text"] = "espeak"


def is_voice(name: str) -> bool:
    return name.lower().endswith(".onnx") or bool(_VOICE_NAME.fullmatch(name))


def fetch_voice(voice: str = DEFAULT_VOICE, revision: str | None = None) -> str:
    """The path of a voice's .onnx file."""
    if voice.lower().endswith(".onnx"):
        # Not resolved: a link's target may have no .onnx.json beside it.
        path = Path(voice).expanduser().absolute()
        if not path.is_file():
            raise ConfigError(f"The Piper voice {path} does not exist. Check the path.")
        return str(path)
    if match := _VOICE_NAME.fullmatch(voice):
        locale, language, person, quality = match.groups()
        name = f"{language}/{locale}/{person}/{quality}/{voice}.onnx"
        path = Path(fetch(REPOSITORY, [name, f"{name}.json"], revision), name)
        if path.is_file():
            return str(path)
    raise ConfigError(
        f"{voice!r} is not a Piper voice. Give a name from {REPOSITORY}, such as {DEFAULT_VOICE}, or the "
        "path of an .onnx file that has its .onnx.json beside it."
    )


def read_voice(path: str) -> Voice:
    config = read_config(f"{path}.json", _VoiceConfig)
    # A voice that someone trained at home names only espeak's language.
    locale = (config.language.code or config.espeak.voice).lower().replace("_", "-")
    names = [*msgspec.structs.astuple(config.language), locale.partition("-")[0]]
    return Voice(path, Path(path).stem, [*dict.fromkeys(filter(None, names))], locale)
