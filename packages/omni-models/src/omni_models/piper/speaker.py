"""Piper's voices, one sentence at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import soxr
from piper import PiperConfig, PiperVoice, SynthesisConfig

from omni_core.hub import read_config
from omni_core.runners.oneshot import OneShotRunner
from omni_core.stage import StageContext
from omni_models.onnx_speech.messages import SAMPLE_RATE, Voice
from omni_models.onnx_speech.phonemes import passes, to_phonemes
from omni_models.onnx_speech.stage import Line, SentenceModel, open_session

# The noise is drawn inside the ONNX graph, where no request can seed it. Without it, audio repeats.
SETTINGS = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)


class Speaker(SentenceModel):
    def __init__(self, voices: Sequence[Voice], context: StageContext) -> None:
        super().__init__(voices)
        self._models = []
        for number, voice in enumerate(voices):
            config = PiperConfig.from_dict(read_config(f"{voice.path}.json", dict))
            self._models.append(PiperVoice(open_session(voice.path, context), config))
            self.run(Line("a", number))  # A voice that cannot speak fails the start, not a request.

    def speak(self, text: str, voice: int) -> np.ndarray:
        model = self._models[voice]
        parts = [
            model.phoneme_ids_to_audio(model.phonemes_to_ids(phonemes), SETTINGS)
            for phonemes in passes(to_phonemes(text, model.phonemize))
        ]
        if not parts:
            return np.zeros(0, np.float32)
        return soxr.resample(np.concatenate(parts), model.config.sample_rate, SAMPLE_RATE)


def build(voices: Sequence[Voice], context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, partial(Speaker, voices, context))
