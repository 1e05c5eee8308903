"""Causal vocoder layers over `[batch, time, channels]` that carry their past from chunk to chunk."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from omni_core.device.allocator import Memory
from omni_core.device.budget import BLOCK_SIZE
from omni_core.kernels.conv import Carry, Taps, carry, convolve, convolve_and_carry, residual_unit
from omni_core.kernels.layout import Layout, StreamBatch
from omni_models.layers.config import DecoderConfig
from omni_models.layers.decoder import Decoder, parameter

__all__ = ["Conv", "ConvNeXt", "Snake", "Stateful", "Upsample", "UpsampleBlock", "WindowedDecoder"]


class Stateful(nn.Module):
    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        """Allocate the layer's own state, and return it with the slot as its first axis."""
        raise NotImplementedError


class Snake(nn.Module):
    """The Snake activation's weights. The convolution before or after applies `table`."""

    table: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha, self.beta = parameter(channels), parameter(channels)
        self.register_buffer("table", torch.empty(2, channels), persistent=False)

    def derive(self) -> None:
        self.table[0] = self.alpha.float().exp()
        self.table[1] = 1 / (self.beta.float().exp() + 1e-9)


class Conv(Stateful):
    """A causal convolution. Its input before step `start` counts as padding."""

    def __init__(self, channels: int, outputs: int, taps: int, spacing: int = 1, start: int = 0) -> None:
        super().__init__()
        self.spacing, self.tail, self.start = spacing, (taps - 1) * abs(spacing), start
        self.weight, self.bias = parameter(taps, outputs, channels), parameter(outputs)

    def stored(self) -> dict[str, torch.Tensor]:
        return {"conv.weight": self.weight.permute(1, 2, 0), "conv.bias": self.bias}

    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        self.tails = memory.zeros("state", (slots, self.tail, self.weight.shape[2]), self.weight.dtype)
        return [self.tails] if self.tail else []

    @property
    def taps(self) -> Taps:
        return Taps(self.weight, self.bias, self.spacing)

    def reads(self, streams: StreamBatch, snake: Snake | None = None) -> Carry:
        """How its input is to be prepared. The kernel that makes that input does it on the way out."""
        return Carry(snake.table if snake else None, self.tails, streams, self.start)

    def forward(self, x: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        x = convolve(carry(x, self.reads(streams)) if self.tail else x, self.taps)
        return x.view(len(x), -1, len(self.bias))


class Upsample(Conv):
    """A transposed convolution of `taps * rate` weights: each step in makes `rate` steps out."""

    def __init__(self, channels: int, outputs: int, taps: int, rate: int) -> None:
        super().__init__(channels, rate * outputs, taps, spacing=-1)
        self.bias = parameter(outputs)

    def stored(self) -> dict[str, torch.Tensor]:
        weight = self.weight.view(-1, len(self.bias), self.weight.shape[2])
        return {"conv.weight": weight.permute(2, 1, 0), "conv.bias": self.bias}


class ConvNeXt(Stateful):
    TAPS = 7

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias, self.gamma = (
            parameter(channels, self.TAPS),
            parameter(channels),
            parameter(channels),
        )
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)

    def stored(self) -> dict[str, torch.Tensor]:
        return {
            "dwconv.conv.weight": self.weight[:, None],
            "dwconv.conv.bias": self.bias,
            "gamma": self.gamma,
        }

    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        self.tails = memory.zeros("state", (slots, self.TAPS - 1, len(self.bias)), self.weight.dtype)
        return [self.tails]

    def forward(self, x: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        windows = carry(x, Carry(None, self.tails, streams)).float().unfold(1, self.TAPS, 1)
        mixed = ((windows * self.weight).sum(-1) + self.bias).to(x.dtype)
        return torch.addcmul(x, self.pwconv2(F.gelu(self.pwconv1(self.norm(mixed)))), self.gamma)


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int, start: int) -> None:
        super().__init__()
        self.act1, self.conv1 = Snake(channels), Conv(channels, channels, 7, dilation, start)
        self.act2, self.conv2 = Snake(channels), Conv(channels, channels, 1)

    def reads(self, streams: StreamBatch) -> Carry:
        return self.conv1.reads(streams, self.act1)

    def forward(
        self, x: torch.Tensor, carried: torch.Tensor, reader: Carry
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return residual_unit(x, carried, self.conv1.taps, self.act2.table, self.conv2.taps, reader)


class UpsampleBlock(nn.Module):
    def __init__(self, channels: int, rate: int, start: int) -> None:
        super().__init__()
        units = [ResidualUnit(channels // 2, dilation, start) for dilation in (1, 3, 9)]
        self.layers: list[Any] = [Snake(channels), Upsample(channels, channels // 2, 2, rate), *units]
        self.block = nn.ModuleList(self.layers)

    def reads(self, streams: StreamBatch) -> Carry:
        snake, upsample, *_ = self.layers
        return upsample.reads(streams, snake)

    def forward(self, carried: torch.Tensor, reader: Carry) -> torch.Tensor:
        """From an input that is carried as `reads` says, to an output that is carried for `reader`."""
        _, upsample, *units = self.layers
        first, *later = [*(unit.reads(reader.streams) for unit in units), reader]
        x, carried = convolve_and_carry(carried, upsample.taps, first)
        for unit, next_reader in zip(units, later, strict=True):
            x, carried = unit(x, carried, next_reader)
        return carried


class WindowedDecoder(Decoder, Stateful):
    """A decoder that sees `window` frames. Each slot's keys and values lie in a ring of blocks."""

    def __init__(self, config: DecoderConfig, window: int) -> None:
        super().__init__(config, layer_scale=True)
        self.config, self.window = config, window

    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        # Room for a whole chunk beside the window, so that not even padding overwrites a visible frame.
        width = -(-(self.window + max_frames) // BLOCK_SIZE)
        config, self.ring = self.config, width * BLOCK_SIZE
        size = (config.num_hidden_layers, 2, slots * self.ring, config.num_key_value_heads, config.head_size)
        self.cache = memory.zeros("state", size, self.norm.weight.dtype)
        self.table = memory.empty("state", (slots, width), torch.int64)
        self.table.copy_(torch.arange(slots * width).view(slots, width))
        return [self.cache.unflatten(2, (slots, self.ring)).movedim(2, 0)]

    def stream(self, x: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        slots, offsets, _, frames = streams
        positions = offsets[:, None] + torch.arange(frames, device=x.device)
        cache_rows = slots[:, None] * self.ring + positions % self.ring
        firsts = torch.arange(0, len(x) * frames, frames, device=x.device)
        tiles = torch.stack([firsts, torch.full_like(slots, frames), offsets, slots], dim=1)
        layout = Layout(positions.flatten(), cache_rows.flatten(), tiles, self.table, frames, self.window)
        return self(x.flatten(0, 1), layout, self.cache).view(x.shape)
