"""Streaming convolutions over `[batch, time, channels]`, as matrix products.

`snake` is float32 `[2, channels]`: the frequency and the amplitude of `x + a * sin(f * x) ** 2`.
"""

import torch

from omni_core.kernels.dispatch import Kernel
from omni_core.kernels.layout import StreamBatch


def _snake(x: torch.Tensor, snake: torch.Tensor | None) -> torch.Tensor:
    return x if snake is None else (x + snake[1] * (x * snake[0]).sin().square()).to(x.dtype)


@Kernel
def carry(
    x: torch.Tensor, snake: torch.Tensor | None, tails: torch.Tensor, streams: StreamBatch, start: int = 0
) -> torch.Tensor:
    """Put each request's saved tail before its activated chunk, and save the new tail.

    `tails` is `[slots, tail, channels]`, and the result `[batch, tail + time, channels]`. A stream's
    steps before number `start` count as zero.
    """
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
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    spacing: int,
    snake: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    """`snake(x * weight + bias) + residual`, without padding.

    `weight` is `[taps, outputs, channels]`, and `bias` repeats to fill the outputs. Taps lie `spacing`
    apart: oldest first, or newest first if it is negative.
    """
    taps, outputs, _ = weight.shape
    reach = (taps - 1) * abs(spacing)
    time = x.shape[1] - reach
    out = bias.float().repeat(outputs // len(bias))
    for tap in range(taps):
        start = tap * spacing + (reach if spacing < 0 else 0)
        out = out + x[:, start : start + time].float().contiguous() @ weight[tap].float().T
    out = _snake(out.to(x.dtype), snake)
    return out if residual is None else out + residual
