"""Qwen3-TTS's talker. A row is a frame's codes and one text id; a step gives a whole frame."""

import torch
from torch import nn
from torch.nn import functional as F

from omni_core.kernels.layout import Layout
from omni_core.memory import Memory
from omni_core.runners.autoregressive.model import AutoregressiveModel, Draw
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.layers.predictor import CodePredictor
from omni_models.qwen3_tts.config import Config, TalkerConfig


class TextProjection(nn.Module):
    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Linear(text_width, text_width), nn.Linear(text_width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(F.silu(self.linear_fc1(x)))


class TalkerDecoder(decoder.Decoder):
    """The config declares three rotary axes, but they always hold the same position."""

    def __init__(self, config: TalkerConfig) -> None:
        super().__init__(config, qk_norm=True)
        self.codec_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.text_embedding = nn.Embedding(config.text_vocab_size, config.text_hidden_size)


class Talker(AutoregressiveModel):
    banned: torch.Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        talker = config.model.talker_config
        predictor, books = talker.code_predictor_config, talker.num_code_groups
        self.codebook_size, self.end_id = config.codec.decoder_config.codebook_size, talker.codec_eos_token_id
        self.shape = decoder.shape(
            talker,
            vocab=talker.vocab_size,
            id_limits=(talker.vocab_size, *[predictor.vocab_size] * (books - 1), talker.text_vocab_size),
            codebooks=books,
            seconds_per_step=config.seconds_per_frame,
        )
        self.model = TalkerDecoder(talker)
        self.text_projection = TextProjection(talker.text_hidden_size, talker.hidden_size)
        self.codec_head = nn.Linear(talker.hidden_size, talker.vocab_size, bias=False)
        self.code_predictor = CodePredictor(predictor, predictor.vocab_size, books, talker.hidden_size)
        self.register_buffer("banned", torch.empty(talker.vocab_size, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        """Of the ids past the codebook, only the end token may be sampled."""
        ids = torch.arange(len(self.banned))
        self.banned.copy_((ids >= self.codebook_size) & (ids != self.end_id))

    def allocate(self, memory: Memory, max_batch: int) -> None:
        self.code_predictor.allocate(memory, max_batch)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        first = self.model.codec_embedding.weight[ids[:, 0]] * (ids[:, :1] >= 0)
        text = self.text_projection(self.model.text_embedding.weight[ids[:, -1]])
        return first + self.code_predictor.embed(ids[:, 1:-1]) + text

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(x, layout, cache)

    def sample(self, hidden: torch.Tensor, draw: Draw) -> torch.Tensor:
        first = draw(self.codec_head(hidden).masked_fill(self.banned, float("-inf")), 0)
        rest = self.code_predictor(hidden, self.model.codec_embedding(first), draw)
        return torch.stack([first, *rest], dim=1)


def load_talker(config: Config, context: StageContext) -> Talker:
    return load_model(lambda: Talker(config), Checkpoint(config.folder, "talker."), context)
