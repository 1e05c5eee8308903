import torch
import triton
import triton.language as tl

from omni_core.kernels.conv_triton import _snake
from omni_core.kernels.diffusion import TAPS, Blocks


@triton.jit
def _modulate(
    x: tl.tensor,
    branch: tl.tensor,
    table: tl.tensor,
    calls: tl.tensor,
    out: tl.tensor,
    frames: int,
    width: int,
    WIDTH: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside, spots = i < width, row * width + i
    own = table + tl.load(calls + row // frames) * 3 * width + i
    total = tl.load(x + spots, inside, 0.0)
    total += tl.load(own, inside, 0.0) * tl.load(branch + spots, inside, 0.0).to(tl.float32)
    tl.store(x + spots, total, inside)
    centred = tl.where(inside, total - tl.sum(total, 0) / width, 0.0)
    normed = centred / tl.sqrt(tl.sum(centred * centred, 0) / width + 1e-6)
    scale, shift = tl.load(own + width, inside, 0.0), tl.load(own + 2 * width, inside, 0.0)
    tl.store(out + spots, normed * (1 + scale) + shift, inside)


def modulate(
    x: torch.Tensor, branch: torch.Tensor, table: torch.Tensor, calls: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    count, frames, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    _modulate[(count * frames,)](x, branch, table, calls, out, frames, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _rotate(own: tl.tensor, other: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor) -> tl.tensor:
    paired = tl.load(other, inside, 0.0).to(tl.float32) * tl.load(sin, inside, 0.0)
    return (own.to(tl.float32) * tl.load(cos, inside, 0.0) + paired).to(own.dtype)


@triton.jit(do_not_specialize=["first"])
def _attend(
    qkv: tl.tensor,
    neighbours: tl.tensor,
    lengths: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    frames: int,
    width: int,
    size: int,
    scale: float,
    first: int,
    SEEN: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i, j, d = tl.arange(0, QUERIES), tl.arange(0, KEYS), tl.arange(0, SIZE)[None, :]
    seen = tl.load(neighbours + 3 * block + first + j // frames, j < SEEN * frames, -1)
    visible = j % frames < tl.load(lengths + seen, seen >= 0, 0)
    q_rows, k_rows = (block * frames + i)[:, None], (seen * frames + j % frames)[:, None]
    q_inside, k_inside = (i < frames)[:, None] & (d < size), visible[:, None] & (d < size)
    q_at, k_at = qkv + q_rows * 3 * width + head * size, qkv + (k_rows * 3 + 1) * width + head * size
    q, k = tl.load(q_at + d, q_inside, 0.0), tl.load(k_at + d, k_inside, 0.0)
    if head == 0:
        q = _rotate(q, q_at + (d ^ 1), cos + q_rows * size + d, sin + q_rows * size + d, q_inside)
        k = _rotate(k, k_at + (d ^ 1), cos + k_rows * size + d, sin + k_rows * size + d, k_inside)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    scores = tl.where(visible[None, :], tl.where(scores == float("-inf"), float("nan"), scores), -1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    v = tl.load(k_at + width + d, k_inside, 0.0)
    mixed = tl.dot(weights.to(v.dtype), v, input_precision="ieee") / tl.sum(weights, 1)[:, None]
    tl.store(out + q_rows * width + head * size + d, mixed, q_inside)


def attend(qkv: torch.Tensor, blocks: Blocks, behind: bool, ahead: bool) -> torch.Tensor:
    count, frames, _, heads, size = qkv.shape
    out, seen = qkv.new_empty(count, frames, heads * size), 1 + behind + ahead
    _attend[count, heads](
        *(qkv, blocks.neighbours, blocks.lengths, *blocks.rotation, out),
        *(frames, heads * size, size, size**-0.5, 1 - behind, seen),
        *(max(16, triton.next_power_of_2(n)) for n in (frames, seen * frames, size)),
    )
    return out


@triton.jit(do_not_specialize=["time"])
def _raise(
    x: tl.tensor,
    snake: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    fine: tl.tensor,
    time: int,
    channels: int,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m, c = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    wanted = (c < channels)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for n in tl.static_range(HALF):
        tap = 2 * n + 1 - m % 2
        step = tl.minimum(tl.maximum(m + HALF - 1 - tap, 0), 2 * time - 2)
        rows = x + (tl.load(sources + step) // 2 * channels)[:, None]
        total += 2 * tl.load(taps + tap)[:, None] * tl.load(rows + c[None, :], wanted, 0.0).to(tl.float32)
    spots = m.to(tl.int64)[:, None] * channels + c[None, :]
    tl.store(fine + spots, _snake(total, snake, c, channels), (m < 2 * time)[:, None] & wanted)


@triton.jit(do_not_specialize=["time", "padding"])
def _lower(
    fine: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    time: int,
    padding: int,
    channels: int,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, c = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    m, wanted = 2 * (row - padding), (c < channels)[None, :]
    inside = tl.load(sources + m, (m >= 0) & (m < 2 * time), -1) == m
    total = tl.zeros([TILE, TILE], tl.float32)
    for tap in tl.static_range(2 * HALF):
        step = tl.minimum(tl.maximum(m + tap + 1 - HALF, 0), 2 * time - 1)
        rows = fine + (tl.load(sources + step) * channels)[:, None]
        total += tl.load(taps + tap) * tl.load(rows + c[None, :], wanted, 0.0)
    spots = row.to(tl.int64)[:, None] * channels + c[None, :]
    tl.store(out + spots, tl.where(inside[:, None], total, 0.0), (row < time + 2 * padding)[:, None] & wanted)


def activate(
    x: torch.Tensor, snake: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor, padding: int
) -> torch.Tensor:
    time, channels = x.shape
    fine = x.new_empty(2 * time, channels, dtype=torch.float32)
    out, across = x.new_empty(time + 2 * padding, channels), triton.cdiv(channels, 32)
    _raise[triton.cdiv(len(fine), 32), across](x, snake, taps, sources, fine, time, channels, TAPS // 2, 32)
    _lower[triton.cdiv(len(out), 32), across](
        fine, taps, sources, out, time, padding, channels, TAPS // 2, 32
    )
    return out
