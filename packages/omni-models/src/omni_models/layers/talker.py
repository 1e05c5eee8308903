"""The 12.5 Hz talkers' common part. A row is a frame's codes and one text id; a step gives a whole frame."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from omni_core.device.allocator import Memory
from omni_core.kernels.embedding import sum_rows
from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_models.layers.config import DecoderConfig, PredictorConfig
from omni_models.layers.decoder import Decoder, Linear
from omni_models.layers.predictor import CodePredictor

__all__ = ["CodecDecoder", "FrameTalker", "Projection"]


class Projection(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = Linear(inputs, inner), Linear(inner, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(F.silu(self.linear_fc1(x)))


class CodecDecoder(Decoder):
    def __init__(self, config: DecoderConfig, vocab: int, **options: Any) -> None:
        super().__init__(config, qk_norm=True, **options)
        self.codec_embedding = nn.Embedding(vocab, config.hidden_size)


class FrameTalker(AutoregressiveModel):
    banned: torch.Tensor

    def __init__(
        self, model: CodecDecoder, predictor: PredictorConfig, codebooks: int, codebook_size: int, end_id: int
    ) -> None:
        super().__init__()
        vocab, width = model.codec_embedding.weight.shape
        self.model, self.codebook_size, self.end_id = model, codebook_size, end_id
        self.code_limits = (vocab, *[predictor.vocab_size] * (codebooks - 1))
        self.codec_head = Linear(width, vocab, bias=False)
        self.code_predictor = CodePredictor(predictor, predictor.vocab_size, codebooks, width)
        self.register_buffer("banned", torch.empty(vocab, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        """Of the ids past the codebook, only the end token may be sampled."""
        ids = torch.arange(len(self.banned))
        self.banned.copy_((ids >= self.codebook_size) & (ids != self.end_id))

    def allocate(self, memory: Memory, max_batch: int) -> None:
        self.code_predictor.allocate(memory, max_batch)

    def embed_codes(self, codes: torch.Tensor) -> torch.Tensor:
        """The summed embeddings of `[tokens, codebooks]`, where -1 adds nothing."""
        first = sum_rows(self.model.codec_embedding.weight[None], codes[:, :1])
        return first + self.code_predictor.embed(codes[:, 1:])

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(x, layout, cache)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        first = draw(self.codec_head(hidden), 0)
        rest = self.code_predictor(hidden, self.model.codec_embedding(first), draw)
        return torch.stack([first, *rest], dim=1)
