"""The activation before a causal convolution, and the tail that it carries from chunk to chunk."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda.libdevice import fast_sinf
from triton.language.target_info import cuda_capability_geq

from omni_core.kernels.chain_triton import chained, follow
from omni_core.kernels.conv import Carry


@triton.jit
def snake_of(x: tl.tensor, frequency: tl.tensor, amplitude: tl.tensor) -> tl.tensor:
    # The hardware's sine is off by about as much as the rounding of its argument. `tl.sin` is many times
    # the work, and a tile of them takes the compiler seconds.
    wave = fast_sinf(x * frequency) if cuda_capability_geq(7) else tl.sin(x * frequency)
    return x + amplitude * wave * wave


@triton.jit
def activated(x: tl.tensor, snake: tl.tensor, channel: tl.tensor, channels: int) -> tl.tensor:
    """`snake_of` a tile whose columns are `channel`."""
    frequency = tl.load(snake + channel, channel < channels, 0.0)
    amplitude = tl.load(snake + channels + channel, channel < channels, 0.0)
    return snake_of(x, frequency[None, :], amplitude[None, :])


@triton.jit(do_not_specialize=["time", "tail", "rate", "start"])
def _activate_chunk(
    x: tl.tensor,
    snake: tl.tensor,
    offsets: tl.tensor,
    carried: tl.tensor,
    time: int,
    tail: int,
    rate: int,
    start: int,
    channels: int,
    TILE: tl.constexpr,
) -> None:
    t = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    c, row = channel[None, :], tl.program_id(2).to(tl.int64)
    inside = (t < time) & (c < channels)
    follow()
    new = tl.load(
        x + (row * time + t) * channels + c, inside & (tl.load(offsets + row) * rate + t >= start), 0.0
    )
    if snake is not None:
        new = activated(new.to(tl.float32), snake, channel, channels)
    tl.store(carried + (row * (tail + time) + tail + t) * channels + c, new, inside)


@triton.jit(do_not_specialize=["time", "tail", "rate"])
def _swap_tails(
    carried: tl.tensor,
    tails: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    time: int,
    tail: int,
    rate: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t, c = tl.arange(0, ROWS)[:, None], (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row, inside = tl.program_id(1).to(tl.int64), (t < tail) & (c < channels)
    follow()
    saved = tails + (tl.load(slots + row) * tail + t) * channels + c
    front = carried + (row * (tail + time) + t) * channels + c
    has_past, end = tl.load(offsets + row) > 0, tl.load(lengths + row) * rate
    old = tl.load(saved, inside & has_past, 0.0)
    # A chunk that is shorter than the tail leaves some of the old one in the new.
    kept = tl.load(saved + end * channels, inside & has_past & (end + t < tail), 0.0)
    new = tl.load(front + end * channels, inside & (end + t >= tail), 0.0)
    new = tl.where(end + t < tail, kept, new)
    tl.debug_barrier()
    tl.store(front, old, inside)
    tl.store(saved, new, inside)


def swap_tails(carried: torch.Tensor, reader: Carry) -> torch.Tensor:
    """Fill the room before each chunk of `carried` with the saved tail, and save the new one."""
    _, tails, (slots, offsets, lengths, frames), _ = reader
    tail, channels = tails.shape[1:]
    time = carried.shape[1] - tail
    _swap_tails[triton.cdiv(channels, 32), len(carried)](
        *(carried, tails, slots, offsets, lengths, time, tail, time // frames, channels),
        *(max(64, triton.next_power_of_2(tail)), 32),
        **chained(),
    )
    return carried


def carry(x: torch.Tensor, reader: Carry) -> torch.Tensor:
    (batch, time, channels), (snake, tails, streams, start) = x.shape, reader
    tail = tails.shape[1]
    carried = x.new_empty(batch, tail + time, channels)
    _activate_chunk[triton.cdiv(time, 32), triton.cdiv(channels, 32), batch](
        *(
            x.contiguous(),
            snake,
            streams.offsets,
            carried,
            time,
            tail,
            time // streams.frames,
            start,
            channels,
            32,
        ),
        **chained(),
    )
    return swap_tails(carried, reader)
