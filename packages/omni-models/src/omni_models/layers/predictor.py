"""The code predictor: a small decoder that completes a frame, one codebook after another."""

import torch
from torch import nn

from omni_core.device.allocator import Memory
from omni_core.device.budget import BLOCK_SIZE
from omni_core.kernels.embedding import sum_rows
from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.model import SampleFn
from omni_models.layers.config import DecoderConfig
from omni_models.layers.decoder import Decoder, Linear, parameter

__all__ = ["CodePredictor"]


class CodePredictor(nn.Module):
    overflows_float16 = True
    """With trained weights, its attention scores and gated activations overflow float16."""

    def __init__(self, config: DecoderConfig, vocab: int, codebooks: int, talker_width: int) -> None:
        super().__init__()
        self.config, self.codebooks = config, codebooks
        self.model = Decoder(config, qk_norm=True)
        self.tables = parameter(codebooks - 1, vocab, talker_width)
        self.lm_head = nn.ModuleList(Linear(config.hidden_size, vocab, bias=False) for _ in self.tables)
        projects = talker_width != config.hidden_size
        self.small_to_mtp_projection = Linear(talker_width, config.hidden_size) if projects else nn.Identity()
        self.inputs = parameter(codebooks - 2, vocab, config.hidden_size) if projects else None
        """`tables` projected to the predictor's width. The last codebook is never an input."""

    def stored(self) -> dict[str, torch.Tensor]:
        return {f"model.codec_embedding.{n}.weight": table for n, table in enumerate(self.tables)}

    def derive(self) -> None:
        if self.inputs is not None:
            for table, inputs in zip(self.tables, self.inputs, strict=False):
                inputs.copy_(self.small_to_mtp_projection(table))

    def allocate(self, memory: Memory, max_batch: int) -> None:
        """Each row of a batch owns its blocks for the length of a step, so every pass's layout is fixed."""
        config, width = self.config, -(-self.codebooks // BLOCK_SIZE)
        rows = max_batch * width * BLOCK_SIZE
        size = (config.num_hidden_layers, 2, rows, config.num_key_value_heads, config.head_size)
        self.cache = memory.zeros("state", size, self.tables.dtype)

        def keep(values: torch.Tensor) -> torch.Tensor:
            return memory.empty("state", values.shape, torch.int64).copy_(values)

        row = torch.arange(max_batch)
        table = keep(torch.arange(max_batch * width).view(max_batch, width))
        self.layouts = []
        for start, count in [(0, 2), *((position, 1) for position in range(2, self.codebooks))]:
            positions = (start + torch.arange(count)).repeat(max_batch)
            cache_rows = row.repeat_interleave(count) * width * BLOCK_SIZE + positions
            tiles = torch.stack(
                [row * count, torch.full_like(row, count), torch.full_like(row, start), row], 1
            )
            self.layouts.append(Layout(keep(positions), keep(cache_rows), keep(tiles), table, count))

    def embed(self, codes: torch.Tensor) -> torch.Tensor:
        """The summed embeddings of `[tokens, codebooks - 1]`, where -1 adds nothing."""
        return sum_rows(self.tables, codes)

    def forward(self, hidden: torch.Tensor, first: torch.Tensor, draw: SampleFn) -> list[torch.Tensor]:
        """Codes 1 and up, each `[batch]`, from the talker's state and its embedding of code 0."""
        batch, projection = len(hidden), self.small_to_mtp_projection
        x = projection(torch.stack([hidden, first], dim=1).flatten(0, 1).to(self.tables.dtype))
        codes: list[torch.Tensor] = []
        for book, (head, full) in enumerate(zip(self.lm_head, self.layouts, strict=True)):
            if codes and self.inputs is not None and not projection.lora:
                x = sum_rows(self.inputs[book - 1 : book], codes[-1][:, None])
            elif codes:
                x = projection(sum_rows(self.tables[book - 1 : book], codes[-1][:, None]))
            count = full.tile_tokens
            tokens = batch * count
            layout = Layout(
                full.positions[:tokens],
                full.cache_rows[:tokens],
                full.tiles[:batch],
                full.table,
                count,
                single=count == 1,
            )
            x, norm = self.model.run(x, layout, self.cache)
            codes.append(draw(head(x[count - 1 :: count], norm), book + 1))
        return codes
