"""Qwen3-Omni's talker: a sparse decoder that reads the thinker's tokens, and its states at media."""

from functools import partial

import numpy as np
import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.handler import Feed, FrameHandler, Rows
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.layers.moe import sparse
from omni_models.layers.talker import CodecDecoder, FrameTalker, Projection
from omni_models.qwen3_omni.config import DEFAULT_CONTEXT, SAMPLE_RATE, SpeechConfig, TalkerConfig
from omni_models.qwen3_omni.messages import TalkerInput
from omni_models.qwen_thinker.messages import ThinkerChunk
from omni_models.qwen_thinker.model import load_text_table
from omni_models.qwen_thinker.states import state_encodings


class Talker(FrameTalker):
    """A row without a text id stands for media, and brings the thinker's state as its embedding."""

    text_table: nn.Embedding

    def __init__(self, config: SpeechConfig) -> None:
        talker, vocoder = config.talker_config, config.code2wav_config
        text = talker.text_config
        super().__init__(
            CodecDecoder(text, text.vocab_size, axes="interleaved", mlp=sparse(text)),
            talker.code_predictor_config,
            talker.num_code_groups,
            vocoder.codebook_size,
            talker.codec_eos_token_id,
        )
        self.shape = decoder.shape(
            text,
            vocab=text.vocab_size,
            id_limits=(*self.code_limits, config.text_vocab_size),
            codebooks=talker.num_code_groups,
            embedding_width=talker.thinker_hidden_size,
            rotary_axes=3,
            default_max_model_len=DEFAULT_CONTEXT,
            seconds_per_step=vocoder.samples_per_frame / SAMPLE_RATE,
        )
        widths = talker.thinker_hidden_size, text.intermediate_size, text.hidden_size
        self.text_projection, self.hidden_projection = Projection(*widths), Projection(*widths)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.embed_codes(ids[:, :-1]) + self.text_projection(self.text_table.weight[ids[:, -1]])

    def step(
        self, ids: torch.Tensor, embeddings: torch.Tensor, layout: Layout, cache: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.where(ids[:, -1:] < 0, self.hidden_projection(embeddings), self.embed(ids))
        hidden = self(x, layout, cache)
        return hidden, hidden


def lay_out(config: SpeechConfig, input: TalkerInput, heard: ThinkerChunk, first: int) -> Rows:
    """The talker's prompt. `heard` has the media rows' states, and `first` is the reply's first token."""
    talker = config.talker_config
    tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, input.speaker_id]
    padding = [config.tts_pad_token_id] * len(tags)
    text = [*input.prompt_ids, *input.role, *padding, config.tts_bos_token_id, first]
    codes = [*tags, talker.codec_pad_id, talker.codec_bos_id]
    ids = np.full((len(text), talker.num_code_groups + 1), -1)
    ids[-len(codes) :, 0], ids[:, -1] = codes, text
    encodings = state_encodings(heard, np.flatnonzero(ids[:, -1] < 0))
    return Rows(ids, encodings=encodings, positions=input.positions)


class TalkerHandler(FrameHandler):
    """Lays out the prompt, and feeds the talker the reply as the thinker writes it."""

    may_stay_silent = True

    def __init__(self, config: SpeechConfig, job: Job) -> None:
        super().__init__(job)
        self._config = config
        self._reply: list[int] = list(job.input.opening)
        self._heard = ThinkerChunk([])
        """The chunk that has the prompt's states."""
        self._awaits_states = -1 in job.input.prompt_ids
        self._closed = False
        self.eos_ids = (config.talker_config.codec_eos_token_id,)
        self.residual_filter = job.input.residual_filter

    def receive(self, payload: ThinkerChunk) -> None:
        self._reply += payload.token_ids
        if payload.states is not None:
            self._heard = payload
            self._awaits_states = len(payload.states) < self.job.input.prompt_ids.count(-1)
        self.job.consumed()
        if not self._awaits_states:
            self._begin()

    def close(self) -> None:
        self._closed = True
        if self.job.prefill_only and not self._awaits_states:
            self._reply.append(self._config.tts_pad_token_id)  # Any token: only the rows before it are kept.
        self._begin()
        self._reply.append(self._config.tts_eos_token_id)

    def feed(self, step: int) -> Feed | None:
        if step + 1 < len(self._reply):
            return Feed((self._reply[step + 1],))
        # Padding tells the model that the text is over, so a token that is only late is waited for.
        return Feed((self._config.tts_pad_token_id,)) if self._closed else None

    def _begin(self) -> None:
        if self.prompt is None and self._reply:
            self.prompt = lay_out(self._config, self.job.input, self._heard, self._reply[0])


def load_talker(folder: str, config: SpeechConfig, context: StageContext) -> Talker:
    checkpoint = Checkpoint(folder, "talker.", section=("talker_config",), schema=TalkerConfig)
    talker = load_model(lambda: Talker(config), checkpoint, context)
    talker.text_table = load_text_table(folder, config.text_vocab_size, talker.shape.embedding_width, context)
    return talker


def build(folder: str, config: SpeechConfig, context: StageContext) -> AutoregressiveRunner:
    load = partial(load_talker, folder, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config))
