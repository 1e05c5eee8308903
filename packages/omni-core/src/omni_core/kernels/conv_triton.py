import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained, follow
from omni_core.kernels.layout import StreamBatch
from omni_core.kernels.tiling_triton import Tiling, on_tensor_cores


@triton.jit
def _snake(x: tl.tensor, snake: tl.tensor, channel: tl.tensor, channels: int) -> tl.tensor:
    frequency = tl.load(snake + channel, channel < channels, 0.0)
    amplitude = tl.load(snake + channels + channel, channel < channels, 0.0)
    # The square has period pi, and within it Taylor's series is exact to float32. `tl.sin` is several
    # times the work, and a tile of them takes the compiler many seconds.
    turns = x * frequency[None, :] * 0.3183098861837907
    r = (turns - tl.floor(turns + 0.5)) * 3.141592653589793
    s = r * r
    wave = r + r * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 - s * (1 / 39916800)))))
    return x + amplitude[None, :] * wave * wave


@triton.jit(do_not_specialize=["time", "tail", "rate", "start"])
def _join(
    x: tl.tensor,
    snake: tl.tensor,
    tails: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    time: int,
    tail: int,
    rate: int,
    start: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    c, row = channel[None, :], tl.program_id(2).to(tl.int64)
    inside = (t < tail + time) & (c < channels)
    follow()
    offset = tl.load(offsets + row)
    begun = (t >= tail) & (offset * rate + t - tail >= start)
    new = tl.load(x + (row * time + t - tail) * channels + c, inside & begun, 0.0)
    if snake is not None:
        new = _snake(new.to(tl.float32), snake, channel, channels).to(new.dtype)
    saved = inside & (t < tl.where(offset > 0, tail, 0))
    old = tl.load(tails + (tl.load(slots + row) * tail + t) * channels + c, saved, 0.0)
    tl.store(out + (row * (tail + time) + t) * channels + c, tl.where(t < tail, old, new), inside)


@triton.jit(do_not_specialize=["time", "tail", "rate"])
def _save(
    joined: tl.tensor,
    tails: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    time: int,
    tail: int,
    rate: int,
    channels: int,
    BLOCK: tl.constexpr,
) -> None:
    i, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    follow()
    start = (row * (tail + time) + tl.load(lengths + row) * rate) * channels
    kept = tl.load(joined + start + i, i < tail * channels)
    tl.store(tails + tl.load(slots + row) * tail * channels + i, kept, i < tail * channels)


def carry(
    x: torch.Tensor, snake: torch.Tensor | None, tails: torch.Tensor, streams: StreamBatch, start: int = 0
) -> torch.Tensor:
    batch, time, channels = x.shape
    tail, rate = tails.shape[1], time // streams.frames
    out = x.new_empty(batch, tail + time, channels)
    _join[triton.cdiv(tail + time, 32), triton.cdiv(channels, 32), batch](
        *(x.contiguous(), snake, tails, streams.slots, streams.offsets, out),
        *(time, tail, rate, start, channels, 32, 32),
        **chained(),
    )
    # A launch of its own: the first still reads the tails that this one overwrites.
    _save[triton.cdiv(tail * channels, 1024), batch](
        out, tails, streams.slots, streams.lengths, time, tail, rate, channels, 1024, **chained()
    )
    return out


@triton.jit
def _finish(
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    bias: tl.tensor,
    snake: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: int,
    biases: int,
    outputs: int,
) -> None:
    total += tl.load(bias + n % biases).to(tl.float32)[None, :]
    if snake is not None:
        total = _snake(total, snake, n, outputs)
    spots = m.to(tl.int64)[:, None] * outputs + n[None, :]
    inside = (m < rows)[:, None] & (n < outputs)[None, :]
    if residual is not None:
        total += tl.load(residual + spots, inside, 0.0).to(tl.float32)
    tl.store(out + spots, total, inside)


@triton.jit(do_not_specialize=["rows", "time", "reach", "first", "spacing", "taps"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    snake: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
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
) -> None:
    """`N` may be three times a power of two, as the vocoders' widths are. It is then two tiles."""
    WIDE: tl.constexpr = N // 3 * 2 if N % 3 == 0 else N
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
    _finish(total, m, n, bias, snake, residual, out, rows, biases, outputs)
    if WIDE < N:
        _finish(more, m, rest, bias, snake, residual, out, rows, biases, outputs)


def _tiling(rows: int, weight: torch.Tensor) -> Tiling:
    """The largest tiles that still give every multiprocessor a program."""
    taps, outputs, channels = weight.shape
    n, k = 96 if outputs % 128 and not outputs % 96 else 128, 32 if channels % 64 else 64
    if not on_tensor_cores(weight):
        return Tiling(32, 48 if n == 96 else 32, 32, stages=3)
    if outputs <= 16:
        return Tiling(128, 16, 32)
    if rows * outputs >= 90 * 128 * n:
        return Tiling(128, n, k, 8 if taps > 2 and k == 64 else 4, 3 if k == 64 else 4)
    if rows * outputs >= 100 * 64 * 64 and not outputs % 64:
        return Tiling(64, 64, k, stages=5)
    return Tiling(64, 32, 32 if channels % 128 else 128) if rows >= 64 else Tiling(16, 32, 256)


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    spacing: int,
    snake: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    taps, outputs, channels = weight.shape
    reach = (taps - 1) * abs(spacing)
    time = x.shape[1] - reach
    rows = len(x) * time
    out = x.new_empty(len(x), time, outputs)
    tiling = _tiling(rows, weight)
    _convolve[tiling.grid(rows, outputs)](
        *(x.contiguous(), weight, bias, snake, residual, out, rows, time, reach, reach if spacing < 0 else 0),
        *(spacing, taps, len(bias), outputs, channels, *tiling[:3], channels % tiling.k == 0),
        **tiling.options(x),
    )
    return out
