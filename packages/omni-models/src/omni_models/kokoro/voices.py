"""Kokoro's voices. The first letter of a voice's name says its language."""

from pathlib import Path

from omni_core.errors import ConfigError
from omni_models.onnx_speech.messages import Voice

DEFAULT_VOICE = "af_heart"
STYLE_WIDTH = 256
"""A voice's file has a float32 row of this width for each length of a sentence in phonemes."""
LANGUAGES = {
    "a": ("en-us", ["English", "en_US", "en"]),
    "b": ("en-gb", ["English", "en_GB", "en"]),
    "e": ("es", ["Spanish", "es"]),
    "f": ("fr-fr", ["French", "fr_FR", "fr"]),
    "h": ("hi", ["Hindi", "hi"]),
    "i": ("it", ["Italian", "it"]),
    "p": ("pt-br", ["Portuguese", "pt_BR", "pt"]),
}
"""The locale and the language's names. Japanese and Chinese need other phonemes than espeak-ng's."""


def find_voices(folder: str) -> list[Path]:
    """The files in the folder's `voices/` that can be used, the default first."""
    paths = [path for path in Path(folder).glob("voices/*.bin") if path.name[0] in LANGUAGES]
    if not paths:
        raise ConfigError(
            f"{folder} has no Kokoro voice, such as voices/{DEFAULT_VOICE}.bin. Give a folder that has "
            "config.json, tokenizer.json, onnx/model.onnx and the voices' files in voices/."
        )
    for path in paths:
        if not (size := path.stat().st_size) or size % (4 * STYLE_WIDTH):
            raise ConfigError(f"{path} is not float32 rows of {STYLE_WIDTH}. Download it again.")
    return sorted(paths, key=lambda path: (path.stem != DEFAULT_VOICE, path.stem))


def read_voice(path: str) -> Voice:
    name = Path(path).stem
    locale, names = LANGUAGES[name[0]]
    return Voice(path, name, names, locale)
