import math
from typing import Any

import torch
import triton
import triton.language as tl

from omni_core.kernels.carry_triton import activated, carry, swap_tails
from omni_core.kernels.chain_triton import follow
from omni_core.kernels.conv import Carry, Taps
from omni_core.kernels.tiling_triton import Tiling, on_tensor_cores

__all__ = ["carry", "convolve", "convolve_and_carry", "residual_unit"]

WIDTHS = (16, 32, 48, 64, 96, 128, 192)
"""The numbers of outputs that one program can take."""


@triton.jit
def _biased(
    total: tl.tensor, n: tl.tensor, bias: tl.tensor, snake: tl.tensor, biases: int, outputs: int
) -> tl.tensor:
    total += tl.load(bias + n % biases).to(tl.float32)[None, :]
    if snake is not None:
        total = activated(total, snake, n, outputs)
    return total


@triton.jit
def _mixed(
    wide: tl.tensor,
    narrow: tl.tensor,
    inputs: tl.tensor,
    rest: tl.tensor,
    n: tl.tensor,
    mix: tl.tensor,
    mix_bias: tl.tensor,
    channels: int,
) -> tl.tensor:
    """Outputs `n` of a one-tap convolution over the channels `inputs` of `wide` and `rest` of `narrow`."""
    columns = mix + tl.minimum(n, channels - 1)[None, :] * channels
    weights = tl.load(columns + inputs[:, None], (inputs < channels)[:, None], 0.0)
    total = tl.dot(wide, weights, input_precision="ieee")
    if narrow is not None:
        weights = tl.load(columns + rest[:, None], (rest < channels)[:, None], 0.0)
        total = tl.dot(narrow, weights, total, input_precision="ieee")
    return total + tl.load(mix_bias + n, n < channels).to(tl.float32)[None, :]


@triton.jit
def _store(
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    carried: tl.tensor,
    next_snake: tl.tensor,
    offsets: tl.tensor,
    sizes: tl.tuple,
) -> None:
    rows, time, tail, rate, start, biases, outputs = sizes
    spots = m.to(tl.int64)[:, None] * outputs + n[None, :]
    inside = (m < rows)[:, None] & (n < outputs)[None, :]
    if residual is not None:
        total += tl.load(residual + spots, inside, 0.0).to(tl.float32)
    tl.store(out + spots, total, inside)
    if carried is not None:
        # A row of outputs is several steps where the biases repeat.
        request = (m // time).to(tl.int64)
        early = tl.maximum(start - tl.load(offsets + request, m < rows, 0) * rate, 0).to(tl.int32)
        begun = n[None, :] >= (early * biases - m % time * outputs)[:, None]
        total = tl.where(begun, activated(total, next_snake, n % biases, biases), 0.0)
        tl.store(carried + spots + ((request + 1) * tail * biases)[:, None], total, inside)


@triton.jit(do_not_specialize=["rows", "time", "reach", "first", "spacing", "taps", "tail", "rate", "start"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    snake: tl.tensor,
    mix: tl.tensor,
    mix_bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    carried: tl.tensor,
    next_snake: tl.tensor,
    offsets: tl.tensor,
    tail: int,
    rate: int,
    start: int,
    rows: int,
    time: int,
    reach: int,
    first: int,
    spacing: int,
    taps: int,
    biases: int,
    outputs: int,
    channels: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EVEN: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """`N` may be three times a power of two, as the vocoders' widths are. It is then two tiles. With `mix`,
    it covers all outputs, and the second convolution follows without a trip through memory."""
    WIDE: tl.constexpr = N // 3 * 2 if N % 3 == 0 else N
    FEW: tl.constexpr = WIDE // 2 if WIDE > 16 else WIDE
    if UNIT > 1:  # Triton finds only multiples of 16 by itself, and would load the others one by one.
        biases, outputs, channels = biases // UNIT * UNIT, outputs // UNIT * UNIT, channels // UNIT * UNIT
    # Neighbouring programs share rows of `x`, so all but the first read them from the cache.
    across = tl.cdiv(outputs, N)
    band, column = tl.program_id(0) // across, tl.program_id(0) % across * N
    m, n, rest = (
        band * M + tl.arange(0, M),
        column + tl.arange(0, WIDE),
        column + WIDE + tl.arange(0, WIDE // 2),
    )
    # Rows and columns past the end repeat the last, so that the loop needs no mask for them.
    row = tl.minimum(m, rows - 1)
    steps = x + (row + row // time * reach + first).to(tl.int64)[:, None] * channels
    columns = weight + tl.minimum(n, outputs - 1)[None, :] * channels
    others = weight + tl.minimum(rest, outputs - 1)[None, :] * channels
    total, more = tl.zeros([M, WIDE], tl.float32), tl.zeros([M, WIDE // 2], tl.float32)
    follow()
    tap, piece, pieces = 0, 0, tl.cdiv(channels, K)
    for _ in range(taps * pieces):
        k = piece * K + tl.arange(0, K)
        held, at = (k < channels) | EVEN, (tap * outputs * channels + k)[:, None]
        a = tl.load(steps + (tap * spacing * channels + k)[None, :], held[None, :], 0.0)
        total = tl.dot(a, tl.load(columns + at, held[:, None], 0.0), total, input_precision="ieee")
        if WIDE < N:
            more = tl.dot(a, tl.load(others + at, held[:, None], 0.0), more, input_precision="ieee")
        tap, piece = tl.where(piece + 1 < pieces, tap, tap + 1), tl.where(piece + 1 < pieces, piece + 1, 0)
    total = _biased(total, n, bias, snake, biases, outputs)
    if WIDE < N:
        more = _biased(more, rest, bias, snake, biases, outputs)
    sizes = rows, time, tail, rate, start, biases, outputs
    if mix is None:
        _store(total, m, n, residual, out, carried, next_snake, offsets, sizes)
        if WIDE < N:
            _store(more, m, rest, residual, out, carried, next_snake, offsets, sizes)
    else:
        wide = total.to(mix.dtype.element_ty)
        narrow = more.to(mix.dtype.element_ty) if WIDE < N else None
        for done in range(0, outputs, FEW):  # A few outputs at a time, to spare registers.
            few = done + tl.arange(0, FEW)
            mixed = _mixed(wide, narrow, n, rest, few, mix, mix_bias, outputs)
            _store(mixed, m, few, residual, out, carried, next_snake, offsets, sizes)


def _tiling(rows: int, weight: torch.Tensor) -> Tiling:
    """The largest tiles that still give every multiprocessor a program."""
    taps, outputs, channels = weight.shape
    n, k = 96 if outputs % 128 and not outputs % 96 else 128, 32 if channels % 64 else 64
    if not on_tensor_cores(weight):
        return Tiling(32, 48 if n == 96 else 32, 32, stages=3)
    if outputs <= 48:
        return Tiling(128, next(n for n in WIDTHS if n >= outputs), 32)
    if rows * outputs >= 90 * 128 * n:
        if taps == 1:
            return Tiling(64, n, k, stages=3)
        # Two programs on a multiprocessor hide each other's last steps. A long sum gains more from stages.
        return (
            Tiling(128, n, k, 8) if taps * channels > 4096 else Tiling(128, n, k, stages=3 if k == 64 else 4)
        )
    if rows * outputs >= 100 * 64 * 64 and not outputs % 64:
        return Tiling(64, 64, k, stages=5)
    return Tiling(64, 32, 32 if channels % 128 else 128) if rows >= 64 else Tiling(16, 32, 256)


def _unit_tiling(rows: int, weight: torch.Tensor) -> Tiling | None:
    """A tiling that gives one program all channels of its rows, or None where two kernels are faster."""
    channels = weight.shape[1]
    n = next((n for n in WIDTHS if n >= channels), None)
    if not on_tensor_cores(weight):
        return Tiling(32, n, 32, stages=3) if n and n <= 48 else None
    if n is None or rows < 64 * 128:
        return None
    return Tiling(128, n, 32, stages=3) if n <= 96 else Tiling(64, n, 64, stages=3)


def _launch(
    x: torch.Tensor,
    conv: Taps,
    snake: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    reader: Carry | None = None,
    second: Taps | None = None,
    tiling: Tiling | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and the same carried for its `reader` if there is one."""
    (weight, bias, spacing), (taps, outputs, channels) = conv, conv.weight.shape
    reach, biases = (taps - 1) * abs(spacing), len(bias)
    time = x.shape[1] - reach
    rows, out = len(x) * time, x.new_empty(len(x), time, outputs)
    carrying: tuple[Any, ...] = None, None, None, 0, 0, 0
    if reader:
        tail, steps = reader.tails.shape[1], time * outputs // biases
        carried, streams = x.new_empty(len(x), tail + steps, biases), reader.streams
        carrying = carried, reader.snake, streams.offsets, tail, steps // streams.frames, reader.start
    tiling, unit = tiling or _tiling(rows, weight), math.gcd(biases, channels, 16)
    _convolve[tiling.grid(rows, outputs)](
        *(
            x.contiguous(),
            weight,
            bias,
            snake,
            *(second[:2] if second else (None, None)),
            residual,
            out,
            *carrying,
        ),
        *(rows, time, reach, reach if spacing < 0 else 0, spacing, taps, biases, outputs, channels),
        *(*tiling[:3], channels % tiling.k == 0, unit % 16),
        **tiling.options(x),
    )
    return (out.view(len(x), -1, biases), swap_tails(carried, reader)) if reader else (out, out)


def convolve(
    x: torch.Tensor, conv: Taps, snake: torch.Tensor | None = None, residual: torch.Tensor | None = None
) -> torch.Tensor:
    return _launch(x, conv, snake, residual)[0]


def convolve_and_carry(x: torch.Tensor, conv: Taps, reader: Carry) -> tuple[torch.Tensor, torch.Tensor]:
    return _launch(x, conv, reader=reader)


def residual_unit(
    x: torch.Tensor, carried: torch.Tensor, first: Taps, snake: torch.Tensor, second: Taps, reader: Carry
) -> tuple[torch.Tensor, torch.Tensor]:
    if tiling := _unit_tiling(x[..., 0].numel(), first.weight):
        return _launch(carried, first, snake, x, reader, second, tiling)
    return _launch(convolve(carried, first, snake), second, residual=x, reader=reader)
