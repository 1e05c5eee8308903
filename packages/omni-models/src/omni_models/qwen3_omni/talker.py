"""Qwen3-Omni's talker: a sparse decoder that reads the thinker's tokens, and its states at media."""

from functools import partial

import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.layers.moe import sparse
from omni_models.layers.talker import CodecDecoder, FrameTalker, Projection
from omni_models.qwen3_omni.config import SAMPLE_RATE, SpeechConfig, TalkerConfig
from omni_models.qwen3_omni.handler import TalkerHandler
from omni_models.qwen_thinker.model import load_text_table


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


def load_talker(folder: str, config: SpeechConfig, context: StageContext) -> Talker:
    checkpoint = Checkpoint(folder, "talker.", section=("talker_config",), schema=TalkerConfig)
    talker = load_model(lambda: Talker(config), checkpoint, context)
    talker.text_table = load_text_table(folder, config.text_vocab_size, talker.shape.embedding_width, context)
    return talker


def build(folder: str, config: SpeechConfig, context: StageContext) -> AutoregressiveRunner:
    load = partial(load_talker, folder, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config))
