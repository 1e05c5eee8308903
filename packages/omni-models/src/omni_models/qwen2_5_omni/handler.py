"""Lays out the talker's prompt, feeds it the reply as the thinker writes it, and passes its codes on."""

import numpy as np

from omni_core.errors import StageError
from omni_core.runners.autoregressive.handler import Feed, FrameHandler, Rows
from omni_core.stage import Job
from omni_models.qwen2_5_omni.config import TalkerConfig
from omni_models.qwen2_5_omni.messages import TAIL_ROWS, TalkerInput
from omni_models.qwen_thinker.messages import Thought


class TalkerHandler(FrameHandler):
    may_stay_silent = True

    def __init__(self, config: TalkerConfig, job: Job) -> None:
        super().__init__(job)
        self._config = config
        self._input: TalkerInput = job.input
        self._reply: list[int] = []
        self._states: list[np.ndarray] = []
        """Of the prompt's rows, then of the reply's."""
        self._closed = False
        self.eos_ids = config.stop_ids
        # The reference's penalty counts the ids that it fills its prompt with.
        self.penalized_ids = (
            config.tts_codec_mask_token_id,
            config.tts_codec_pad_token_id,
            config.tts_codec_start_token_id,
        )

    def receive(self, payload: Thought) -> None:
        self._reply += payload.token_ids
        if payload.states is not None:
            self._states.extend(payload.states)
        self.job.consumed()
        if self.prompt is None and self._arrived > 0:
            self.prompt = self._lay_out()

    def close(self) -> None:
        self._closed = True
        if self._arrived < len(self._reply) and self._reply:
            rows = len(self._input.heard) + len(self._reply)
            raise StageError(f"the thinker sent {len(self._states)} states for {rows} rows")

    def feed(self, step: int) -> Feed | None:
        token = step + 1  # The first is in the prompt.
        if token < self._arrived:
            return Feed((self._reply[token],), self._states[len(self._input.heard) + token])
        if not self._closed:
            return None  # The end mark tells the model that the text is over, so a late token is waited for.
        config = self._config
        return Feed(
            (config.tts_text_end_token_id if token == len(self._reply) else config.tts_text_pad_token_id,)
        )

    @property
    def _arrived(self) -> int:
        """The reply's tokens that are here together with their states."""
        return min(len(self._reply), len(self._states) - len(self._input.heard))

    def _lay_out(self) -> Rows:
        heard, config = self._input.heard, self._config
        ids = np.full((len(heard) + TAIL_ROWS, 2), -1)
        ids[-2:, 0] = config.tts_codec_pad_token_id, config.tts_codec_start_token_id
        ids[:, 1] = [*heard, self._input.voice_token, self._reply[0]]
        states = dict(enumerate(self._states[: len(heard)])) | {len(ids) - 1: self._states[len(heard)]}
        return Rows(ids, states, positions=self._input.positions)
