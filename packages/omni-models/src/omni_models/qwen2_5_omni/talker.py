"""Qwen2.5-Omni's talker. A row sums a code, a text id and the thinker's state, at the thinker's width."""

from functools import partial

import numpy as np
import torch
from torch import nn

from omni_core.errors import StageError
from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.handler import Encoding, Feed, FrameHandler, Rows
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.qwen2_5_omni.config import SAMPLE_RATE, VOICES_FILE, SpeechConfig, TalkerConfig
from omni_models.qwen2_5_omni.messages import TAIL_ROWS, TalkerInput
from omni_models.qwen_thinker.messages import ThinkerChunk
from omni_models.qwen_thinker.model import load_text_table
from omni_models.qwen_thinker.states import state_encodings


class Talker(AutoregressiveModel):
    banned: torch.Tensor
    text_table: nn.Embedding

    def __init__(self, config: SpeechConfig) -> None:
        super().__init__()
        talker = config.talker
        self.codebook_size, self.stop_ids = config.token2wav.dit_config.codebook_size, talker.stop_ids
        self.shape = decoder.shape(
            talker,
            vocab=talker.vocab_size,
            id_limits=(talker.vocab_size, config.text_vocab_size),
            embedding_width=talker.embedding_size,
            rotary_axes=3,
            seconds_per_step=config.token2wav.samples_per_code / SAMPLE_RATE,
        )
        self.thinker_to_talker_proj = decoder.DenseLinear(talker.embedding_size, talker.hidden_size)
        self.model = decoder.TokenDecoder(
            talker, talker.vocab_size, talker.embedding_size, qkv_bias=True, axes="blocks"
        )
        self.codec_head = decoder.Head(talker.hidden_size, talker.vocab_size)
        self.register_buffer("banned", torch.empty(talker.vocab_size, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        """Of the ids past the DiT's table, only those that end the speech may be sampled."""
        ids = torch.arange(len(self.banned))
        self.banned.copy_((ids >= self.codebook_size) & ~torch.isin(ids, torch.tensor(self.stop_ids)))

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """The summed code and text embeddings, at the thinker's width."""
        codes, text = ids.clamp(min=0).unbind(1)
        return self.model.embed_tokens(codes) * (ids[:, :1] >= 0) + self.text_table(text) * (ids[:, 1:] >= 0)

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(self.thinker_to_talker_proj(x), layout, cache)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        return draw(self.codec_head(hidden), 0)[:, None]


class TalkerHandler(FrameHandler):
    """Lays out the prompt, and feeds the talker the reply as the thinker writes it."""

    may_stay_silent = True

    def __init__(self, config: TalkerConfig, job: Job) -> None:
        super().__init__(job)
        self._config = config
        self._input: TalkerInput = job.input
        self._reply: list[int] = []
        self._states: list[np.ndarray] = []
        """The thinker's hidden states for the prompt's rows, then for the reply's."""
        self._encodings: list[Encoding] = []
        self._closed = False
        self.eos_ids = config.stop_ids
        # The reference's penalty counts the ids that it fills its prompt with.
        self.penalized_ids = (
            config.tts_codec_mask_token_id,
            config.tts_codec_pad_token_id,
            config.tts_codec_start_token_id,
        )

    def receive(self, payload: ThinkerChunk) -> None:
        self._reply += payload.token_ids
        if payload.states is not None:
            if not self._states:
                self._encodings = state_encodings(payload, np.arange(len(self._input.prompt_ids)))
            self._states.extend(payload.states)
        self.job.consumed()
        if self.prompt is None and self._arrived > 0:
            self.prompt = self._lay_out()

    def close(self) -> None:
        self._closed = True
        if self.job.prefill_only and self._states:
            prompt = self._input.prompt_ids
            ids = np.column_stack([np.full(len(prompt), -1), prompt])
            places = None if self._input.positions is None else self._input.positions[: len(prompt)]
            self.prompt = Rows(ids, encodings=self._encodings, positions=places)
        if self._arrived < len(self._reply) and self._reply:
            rows = len(self._input.prompt_ids) + len(self._reply)
            raise StageError(f"the thinker sent {len(self._states)} states for {rows} rows")

    def feed(self, step: int) -> Feed | None:
        token = step + 1  # The first is in the prompt.
        if token < self._arrived:
            return Feed((self._reply[token],), self._states[len(self._input.prompt_ids) + token])
        if not self._closed:
            return None  # The end mark tells the model that the text is over, so a late token is waited for.
        config = self._config
        return Feed(
            (config.tts_text_end_token_id if token == len(self._reply) else config.tts_text_pad_token_id,)
        )

    @property
    def _arrived(self) -> int:
        """The reply's tokens that are here together with their states."""
        return min(len(self._reply), len(self._states) - len(self._input.prompt_ids))

    def _lay_out(self) -> Rows:
        prompt, config = self._input.prompt_ids, self._config
        ids = np.full((len(prompt) + TAIL_ROWS, 2), -1)
        ids[-2:, 0] = config.tts_codec_pad_token_id, config.tts_codec_start_token_id
        ids[:, 1] = [*prompt, self._input.voice_token, self._reply[0]]
        first = {len(ids) - 1: self._states[len(prompt)]}
        return Rows(ids, first, self._encodings, positions=self._input.positions)


def load_talker(config: SpeechConfig, context: StageContext) -> Talker:
    checkpoint = Checkpoint(
        config.folder, "talker.", section=("talker_config",), schema=TalkerConfig, fixed=(VOICES_FILE,)
    )
    talker = load_model(lambda: Talker(config), checkpoint, context)
    talker.text_table = load_text_table(
        config.folder, config.text_vocab_size, talker.shape.embedding_width, context
    )
    return talker


def build(config: SpeechConfig, context: StageContext) -> AutoregressiveRunner:
    load = partial(load_talker, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config.talker))
