"""Piper, one sentence at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soxr
import torch

from omni_core.hub import read_config
from omni_core.outputs import Audio
from omni_core.runners.oneshot import Items, OneShotModel
from omni_core.stage import Job, StageContext
from omni_models.cascade.messages import SAMPLE_RATE
from omni_models.cascade.parts import Voice
from omni_models.markdown import spoken
from omni_models.sentences import Splitter
from omni_models.text.messages import Words

PEAK = 0.9
PAUSE = SAMPLE_RATE // 5
"""Samples of silence after a sentence."""
MAX_PHONEMES = 500
"""In one pass, whose memory grows with the square. Digits and symbols have many phonemes each."""


class Sentences(Items):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._splitter = Splitter()

    def begin(self) -> Iterable[str]:
        return self.receive(self.job.input)

    def receive(self, payload: Words) -> Iterable[str]:
        return filter(None, map(spoken, self._splitter.add(payload.text)))

    def close(self) -> Iterable[str]:
        return filter(None, [spoken(self._splitter.flush())])


class Speaker(OneShotModel):
    def __init__(self, voice: Voice, context: StageContext) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        from piper import PiperConfig, PiperVoice, SynthesisConfig

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between sentences would take the cores from the thinker.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(voice.path, options, providers=["CPUExecutionProvider"])
        self._piper = PiperVoice(session, PiperConfig.from_dict(read_config(f"{voice.path}.json", dict)))
        # The noise is drawn inside the ONNX graph, where no request can seed it. Without it, sound repeats.
        self._settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
        context.device.memory.allocated["weights"] += Path(voice.path).stat().st_size
        self.run("a")  # A voice that cannot speak fails the start, not a request.

    def items(self, job: Job) -> Items:
        return Sentences(job)

    def run(self, item: str) -> np.ndarray:
        sounds = [np.zeros(0, np.float32)]
        for sentence in self._piper.phonemize(item):
            for phonemes in _passes(sentence):
                ids = self._piper.phonemes_to_ids(phonemes)
                sound = self._piper.phoneme_ids_to_audio(ids, self._settings)
                sound = soxr.resample(sound, self._piper.config.sample_rate, SAMPLE_RATE)
                sounds.append(np.pad(sound * (PEAK / max(float(np.abs(sound).max()), 1e-2)), (0, PAUSE)))
        return np.concatenate(sounds)

    def deliver(self, job: Job, result: np.ndarray) -> None:
        if len(result):
            job.output(Audio(result))
            job.made(len(result) / SAMPLE_RATE)


def _passes(phonemes: list[str]) -> Iterator[list[str]]:
    while len(phonemes) > MAX_PHONEMES:
        cut = next((i for i in range(MAX_PHONEMES, 0, -1) if phonemes[i - 1] == " "), MAX_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes
