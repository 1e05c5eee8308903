import torch
import triton
import triton.language as tl

from omni_core.kernels.layout import Streams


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
    start = (row * (tail + time) + tl.load(lengths + row) * rate) * channels
    kept = tl.load(joined + start + i, i < tail * channels)
    tl.store(tails + tl.load(slots + row) * tail * channels + i, kept, i < tail * channels)


def carry(
    x: torch.Tensor, snake: torch.Tensor | None, tails: torch.Tensor, streams: Streams, start: int = 0
) -> torch.Tensor:
    batch, time, channels = x.shape
    tail, rate = tails.shape[1], time // streams.frames
    out = x.new_empty(batch, tail + time, channels)
    _join[triton.cdiv(tail + time, 32), triton.cdiv(channels, 32), batch](
        *(x.contiguous(), snake, tails, streams.slots, streams.offsets, out),
        *(time, tail, rate, start, channels, 32, 32),
    )
    # A launch of its own: the first still reads the tails that this one overwrites.
    _save[triton.cdiv(tail * channels, 1024), batch](
        out, tails, streams.slots, streams.lengths, time, tail, rate, channels, 1024
    )
    return out


@triton.jit(do_not_specialize=["rows", "time", "reach", "first", "spacing", "taps", "biases"])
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
    channels: int,
    outputs: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Neighbouring programs share rows of `x`, so all but the first read them from the cache.
    across = tl.cdiv(outputs, N)
    m = tl.program_id(0) // across * M + tl.arange(0, M)
    n = tl.program_id(0) % across * N + tl.arange(0, N)
    starts = (m + m // time * reach + first).to(tl.int64)
    pieces = tl.cdiv(channels, K)
    total = tl.zeros([M, N], tl.float32)
    for step in range(taps * pieces):
        tap, k = step // pieces, step % pieces * K + tl.arange(0, K)
        a_at = x + (starts + tap * spacing)[:, None] * channels + k[None, :]
        b_at = weight + (tap * outputs + n)[None, :] * channels + k[:, None]
        a = tl.load(a_at, (m < rows)[:, None] & (k < channels)[None, :], 0.0)
        b = tl.load(b_at, (n < outputs)[None, :] & (k < channels)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    total += tl.load(bias + n % biases).to(tl.float32)[None, :]
    if snake is not None:
        total = _snake(total, snake, n, outputs)
    spots = m.to(tl.int64)[:, None] * outputs + n[None, :]
    inside = (m < rows)[:, None] & (n < outputs)[None, :]
    if residual is not None:
        total += tl.load(residual + spots, inside, 0.0).to(tl.float32)
    tl.store(out + spots, total, inside)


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
    if x.dtype == torch.float32:
        m, n, k, warps = 32, 32, 32, 4
    elif rows * outputs < 64 * 128 * 128:
        m, n, k, warps = 32, 32, 128, 4  # Too little work to fill the GPU with large tiles.
    else:
        m, n, k, warps = 128, 128 if outputs > 16 else 16, 32 if channels % 64 else 64, 8
    _convolve[(triton.cdiv(rows, m) * triton.cdiv(outputs, n),)](
        *(x.contiguous(), weight, bias, snake, residual, out, rows, time, reach, reach if spacing < 0 else 0),
        *(spacing, taps, len(bias), channels, outputs, m, n, k),
        num_warps=warps,
    )
    return out
