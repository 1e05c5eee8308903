"""Streaming convolutions over `[batch, time, channels]`, as matrix products.

`snake` is float32 `[2, channels]`: the frequency and the amplitude of `x + a * sin(f * x) ** 2`.
"""

from typing import NamedTuple

import torch

from omni_core.kernels.dispatch import Kernel
from omni_core.kernels.layout import StreamBatch


class Taps(NamedTuple):
    """A convolution's `weight` `[taps, outputs, channels]`, and a `bias` that repeats to fill the outputs.
    Taps lie `spacing` apart: oldest first, or newest first if it is negative."""

    weight: torch.Tensor
    bias: torch.Tensor
    spacing: int = 1


class Carry(NamedTuple):
    """What a causal convolution needs of its input: the activation `snake`, and each request's saved tail
    from `tails` `[slots, tail, channels]`. A stream's steps before number `start` count as zero."""

    snake: torch.Tensor | None
    tails: torch.Tensor
    streams: StreamBatch
    start: int = 0


def _snake(x: torch.Tensor, snake: torch.Tensor | None) -> torch.Tensor:
    return x if snake is None else (x + snake[1] * (x * snake[0]).sin().square()).to(x.dtype)


@Kernel
def carry(x: torch.Tensor, reader: Carry) -> torch.Tensor:
    """Put each request's saved tail before its activated chunk, as `[batch, tail + time, channels]`, and
    save the new tail."""
    snake, tails, streams, start = reader
    rate = x.shape[1] // streams.frames
    if start:
        early = streams.offsets[:, None] * rate + torch.arange(x.shape[1], device=x.device) < start
        x = x.masked_fill(early[..., None], 0)
    old = tails[streams.slots].masked_fill_((streams.offsets == 0)[:, None, None], 0)
    joined = torch.cat([old, _snake(x, snake)], dim=1)
    ends = streams.lengths * rate
    steps = ends[:, None] + torch.arange(tails.shape[1], device=x.device)
    tails[streams.slots] = joined[torch.arange(len(x), device=x.device)[:, None], steps]
    return joined


@Kernel
def convolve(
    x: torch.Tensor, conv: Taps, snake: torch.Tensor | None = None, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """`snake(x * weight + bias) + residual`, without padding."""
    weight, bias, spacing = conv
    taps, outputs, _ = weight.shape
    reach = (taps - 1) * abs(spacing)
    time = x.shape[1] - reach
    out = bias.float().repeat(outputs // len(bias))
    for tap in range(taps):
        start = tap * spacing + (reach if spacing < 0 else 0)
        out = out + x[:, start : start + time].float().contiguous() @ weight[tap].float().T
    out = _snake(out.to(x.dtype), snake)
    return out if residual is None else out + residual


@Kernel
def convolve_and_carry(x: torch.Tensor, conv: Taps, reader: Carry) -> tuple[torch.Tensor, torch.Tensor]:
    """`convolve`'s result with a channel for each bias, and that result carried for its `reader`."""
    out = convolve.plain(x, conv).view(len(x), -1, len(conv.bias))
    return out, carry.plain(out, reader)


@Kernel
def residual_unit(
    x: torch.Tensor, carried: torch.Tensor, first: Taps, snake: torch.Tensor, second: Taps, reader: Carry
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x + second(snake(first(carried)))`, and that result carried for its `reader`. `second` has one tap."""
    out = convolve.plain(convolve.plain(carried, first, snake), second, residual=x)
    return out, carry.plain(out, reader)
