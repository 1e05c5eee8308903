"""The stage: each sentence of a passage is one item of a `OneShotRunner`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from omni_core.outputs import Audio
from omni_core.runners.oneshot import Items, OneShotModel, OneShotRunner
from omni_core.stage import Job, StageContext
from omni_models.onnx_speech.messages import SAMPLE_RATE, Passage, Voice
from omni_models.processing.speech.plain import plain_text
from omni_models.processing.speech.sentences import PARAGRAPH_PAUSE, Splitter

PEAK = 0.9
SENTENCE_PAUSE = SAMPLE_RATE // 5
"""Samples of silence after a sentence."""


class Line(NamedTuple):
    """A sentence that has something to say, as plain text."""

    text: str
    voice: int
    after_pause: bool = False


class Lines(Items):
    def begin(self) -> Iterator[Line]:
        passage: Passage = self.job.input
        splitter, has_spoken = Splitter(), False
        for sentence in [*splitter.add(passage.text), *splitter.flush()]:
            if text := plain_text(sentence.text):
                yield Line(text, passage.voice, sentence.starts_paragraph and has_spoken)
                has_spoken = True


class SentenceModel(OneShotModel):
    def __init__(self, voices: Sequence[Voice]) -> None:
        self.voices = voices

    def speak(self, text: str, voice: int) -> np.ndarray:
        """The samples of a sentence's spoken form, at `SAMPLE_RATE` and any level. There may be none."""
        raise NotImplementedError

    def items(self, job: Job) -> Items:
        return Lines(job)

    def run(self, item: Line) -> np.ndarray:
        audio = self.speak(self.voices[item.voice].spoken_form(item.text), item.voice)
        if not len(audio):
            return audio
        pause = round(PARAGRAPH_PAUSE * SAMPLE_RATE) * item.after_pause
        return np.pad(audio * (PEAK / max(float(np.abs(audio).max()), 1e-2)), (pause, SENTENCE_PAUSE))

    def deliver(self, job: Job, result: np.ndarray) -> None:
        if len(result):
            job.output(Audio(result))
            job.made(len(result) / SAMPLE_RATE)


def build_without_voices(context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, lambda: SentenceModel([]))


def open_session(path: str, context: StageContext) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between sentences would take the cores from a thinker.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    context.device.memory.allocated["weights"] += Path(path).stat().st_size
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
