"""Kokoro, one sentence at a time."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np
from piper.phonemize_espeak import EspeakPhonemizer

from omni_core.hub import read_config
from omni_core.pipeline import Files
from omni_core.runners.oneshot import OneShotRunner
from omni_core.stage import StageContext
from omni_models.kokoro.voices import STYLE_WIDTH
from omni_models.onnx_speech.messages import SAMPLE_RATE, Voice
from omni_models.onnx_speech.phonemes import passes, to_phonemes
from omni_models.onnx_speech.stage import Line, SentenceModel, open_session

PAD = 0
ESPEAK_VOICES = {"en-gb": "en", "fr-fr": "fr"}
"""espeak-ng's names for the locales that it knows by another."""
ENGLISH = {"ʲ": "j", "r": "ɹ", "x": "k", "ɬ": "l"}
"""Sounds that espeak-ng gives to foreign words, and that the English voices have not learnt."""
_FOREIGN = re.compile("|".join(ENGLISH))
QUIET, MARGIN = 0.01, SAMPLE_RATE // 20
"""Kokoro puts 0.3 s or more of silence around a sentence. Of what is under this share of the peak, this many
samples are kept."""


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int]


class _Tokenizer(msgspec.Struct):
    """tokenizer.json, which was written for JavaScript: the tokenizers library cannot read it."""

    model: _Vocabulary


class Speaker(SentenceModel):
    def __init__(self, files: Files, voices: Sequence[Voice], context: StageContext) -> None:
        super().__init__(voices)
        self._styles = [np.fromfile(voice.path, "<f4").reshape(-1, STYLE_WIDTH) for voice in voices]
        self._session, self._espeak = open_session(files["network"], context), EspeakPhonemizer()
        self._ids = read_config(files["tokenizer"], _Tokenizer).model.vocab
        self.run(Line("a", 0))  # A model that cannot speak fails the start, not a request.

    def speak(self, text: str, voice: int) -> np.ndarray:
        locale = self.voices[voice].locale
        phonemize = partial(self._espeak.phonemize, ESPEAK_VOICES.get(locale, locale))
        parts = [self._pass("".join(part), voice) for part in passes(to_phonemes(text, phonemize))]
        return np.concatenate([np.zeros(0, np.float32), *parts])

    def _pass(self, phonemes: str, voice: int) -> np.ndarray:
        if self.voices[voice].is_english:
            phonemes = _FOREIGN.sub(lambda found: ENGLISH[found[0]], phonemes)
        # Of the composed letters, the vocabulary has only this one.
        phonemes = phonemes.replace(unicodedata.normalize("NFD", "ç"), "ç")
        if not (ids := [self._ids[symbol] for symbol in phonemes.strip() if symbol in self._ids]):
            return np.zeros(0, np.float32)
        style = self._styles[voice][: len(ids) + 1][-1]
        inputs = {
            "input_ids": np.array([[PAD, *ids, PAD]]),
            "style": style[None],
            "speed": np.ones(1, np.float32),
        }
        audio = self._session.run(None, inputs)[0].ravel()
        [loud] = (np.abs(audio) >= QUIET * np.abs(audio).max()).nonzero()
        return audio[max(loud[0] - MARGIN, 0) : loud[-1] + MARGIN]


def build(files: Files, voices: Sequence[Voice], context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, partial(Speaker, files, voices, context))
