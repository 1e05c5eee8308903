"""Qwen2.5-Omni's talker. A row sums a code, a text id and the thinker's state, at the thinker's width."""

from functools import partial

import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.qwen2_5_omni import voices
from omni_models.qwen2_5_omni.config import SAMPLE_RATE, SpeechConfig, TalkerConfig
from omni_models.qwen2_5_omni.handler import TalkerHandler
from omni_models.qwen_thinker.model import load_text_table


class Backbone(decoder.Decoder):
    def __init__(self, config: TalkerConfig) -> None:
        super().__init__(config, qkv_bias=True, axes="blocks")
        self.embed_tokens = nn.Embedding(config.vocab_size, config.embedding_size)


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
        self.thinker_to_talker_proj = nn.Linear(talker.embedding_size, talker.hidden_size)
        self.model = Backbone(talker)
        self.codec_head = nn.Linear(talker.hidden_size, talker.vocab_size, bias=False)
        self.register_buffer("banned", torch.empty(talker.vocab_size, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        """Of the ids past the DiT's table, only those that end the speech may be sampled."""
        ids = torch.arange(len(self.banned))
        self.banned.copy_((ids >= self.codebook_size) & ~torch.isin(ids, torch.tensor(self.stop_ids)))

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """At the thinker's width."""
        codes, text = ids.clamp(min=0).unbind(1)
        return self.model.embed_tokens(codes) * (ids[:, :1] >= 0) + self.text_table(text) * (ids[:, 1:] >= 0)

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(self.thinker_to_talker_proj(x), layout, cache)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        return draw(self.codec_head(hidden), 0)[:, None]


def load_talker(config: SpeechConfig, context: StageContext) -> Talker:
    checkpoint = Checkpoint(
        config.folder, "talker.", section=("talker_config",), schema=TalkerConfig, fixed=(voices.FILE,)
    )
    talker = load_model(lambda: Talker(config), checkpoint, context)
    talker.text_table = load_text_table(
        config.folder, config.text_vocab_size, talker.shape.embedding_width, context
    )
    return talker


def build(config: SpeechConfig, context: StageContext) -> AutoregressiveRunner:
    load = partial(load_talker, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config.talker))
