"""Lays out the talker's prompt, feeds it the reply as the thinker writes it, and passes its frames on."""

import numpy as np

from omni_core.errors import StageError
from omni_core.runners.autoregressive.handler import Feed, FrameHandler, Rows
from omni_core.stage import Job
from omni_models.qwen3_omni.config import SpeechConfig
from omni_models.qwen3_omni.messages import TalkerInput
from omni_models.qwen_thinker.messages import Thought


def lay_out(config: SpeechConfig, input: TalkerInput, states: list[np.ndarray], first: int) -> Rows:
    """`states` are those of the media rows, and `first` is the reply's first token."""
    talker = config.talker_config
    tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, input.speaker_id]
    text = [*input.heard, *input.role, *[config.tts_pad_token_id] * len(tags), config.tts_bos_token_id, first]
    codes = [*tags, talker.codec_pad_id, talker.codec_bos_id]
    ids = np.full((len(text), talker.num_code_groups + 1), -1)
    ids[-len(codes) :, 0], ids[:, -1] = codes, text
    media = [row for row, id in enumerate(input.heard) if id < 0]
    if len(media) != len(states):
        raise StageError(f"the thinker sent {len(states)} states for {len(media)} media rows")
    return Rows(ids, dict(zip(media, states, strict=True)), positions=input.positions)


class TalkerHandler(FrameHandler):
    may_stay_silent = True

    def __init__(self, config: SpeechConfig, job: Job) -> None:
        super().__init__(job)
        self._config = config
        self._reply: list[int] = list(job.input.opening)
        self._states: list[np.ndarray] = []
        self._media_rows = job.input.heard.count(-1)
        self._closed = False
        self.eos_ids = (config.talker_config.codec_eos_token_id,)
        self.residual_filter = job.input.residual_filter

    def receive(self, payload: Thought) -> None:
        self._reply += payload.token_ids
        if payload.states is not None:
            self._states.extend(payload.states)
        self.job.consumed()
        if len(self._states) >= self._media_rows:
            self._begin()

    def close(self) -> None:
        self._closed = True
        self._begin()
        self._reply.append(self._config.tts_eos_token_id)

    def feed(self, step: int) -> Feed | None:
        if step + 1 < len(self._reply):
            return Feed((self._reply[step + 1],))
        # Padding tells the model that the text is over, so a token that is only late is waited for.
        return Feed((self._config.tts_pad_token_id,)) if self._closed else None

    def _begin(self) -> None:
        if self.prompt is None and self._reply:
            self.prompt = lay_out(self._config, self.job.input, self._states, self._reply[0])
