"""The aligner's last stage. It is a prefill: the rows of the marks come back as states, which are classes."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import msgspec
import numpy as np
import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.outputs import Transcript, Word
from omni_core.runners.autoregressive.model import SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Job, StageContext
from omni_models.qwen3_asr.aligner.repair import repaired
from omni_models.qwen3_asr.config import Config
from omni_models.qwen3_asr.messages import AlignerInput
from omni_models.qwen3_asr.model import AudioDecoder, AudioHandler, load_decoder

BASE = 256
"""A class is stored as two digits of this base, each of which bfloat16 holds exactly."""
CONTEXT = 8192
"""The default `max_model_len`, for three minutes of fast speech."""
BATCH = 8
"""The default `max_num_seqs`. A step holds about as many prompts, and each leaves after it."""


class TimeClassifier(AudioDecoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert config.classifier
        classes = config.classifier.classes
        self.score = nn.Linear(config.text.hidden_size, classes, config.classifier.has_bias)
        self.shape = dataclasses.replace(
            self.shape, vocab=classes, state_width=2, default_max_model_len=CONTEXT
        )

    def heads(self, config: Config) -> Mapping[str, nn.Module]:
        return {config.layout.classifier: self.score}

    def step(
        self, ids: torch.Tensor, embeddings: torch.Tensor, layout: Layout, cache: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, _ = super().step(ids, embeddings, layout, cache)
        classes = self.score(hidden).argmax(1)
        return hidden, torch.stack([classes // BASE, classes % BASE], 1)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        """The sample is discarded. Drawing it fails a request whose logits are not finite."""
        return draw(self.score(hidden), 0)[:, None]


class TimesHandler(AudioHandler):
    def __init__(self, step_ms: float, job: Job) -> None:
        super().__init__(job)
        self._input: AlignerInput = job.input
        self.state_rows = frozenset(self._input.marks)
        self._step_ms = step_ms
        self._times: list[float] = []

    def states(self, states: np.ndarray) -> None:
        self._times += ((states[:, 0] * BASE + states[:, 1]) * self._step_ms).tolist()

    def emit(self, codes: np.ndarray, is_stop: bool) -> str:
        times, at, words = [time / 1000 for time in repaired(self._times)], 0, []
        for text, units in zip(self._input.words, self._input.units, strict=True):
            # A word of signs alone lies where the one before it ends.
            own = times[at : at + 2 * units] or times[at - 1 : at] or [0.0]
            words.append(Word(text, own[0], own[-1]))
            at += 2 * units
        self.job.output(Transcript(words=words))
        return ""


def build(config: Config, context: StageContext) -> AutoregressiveRunner:
    assert config.classifier
    batch = context.options.max_num_seqs or BATCH
    options = msgspec.structs.replace(context.options, max_num_seqs=batch, enable_lora=False)
    return AutoregressiveRunner(
        dataclasses.replace(context, options=options),
        partial(load_decoder, TimeClassifier, config, context),
        partial(TimesHandler, config.classifier.step_ms),
    )
