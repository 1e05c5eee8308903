from typing import Any  # noqa: F401 (Triton takes no annotation on a variable)

import torch
import triton
import triton.language as tl

from omni_core.kernels.carry_triton import snake_of
from omni_core.kernels.chain_triton import chained, follow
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
    follow()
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
    _modulate[(count * frames,)](
        x, branch, table, calls, out, frames, width, triton.next_power_of_2(width), **chained()
    )
    return out


def project_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """cuBLAS applies the tanh form of GELU as it stores the product."""
    out = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)  # noqa: SLF001
    return out.unflatten(0, x.shape[:-1])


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
    follow()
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
        **chained(),
    )
    return out


@triton.jit(do_not_specialize=["time", "padding", "strip", "channels"])
def _activate(
    x: tl.tensor,
    snake: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    time: int,
    padding: int,
    strip: int,
    channels: int,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each thread walks a strip of one channel's steps, with both filters' memory in its registers.

    Input `u` completes the fine steps `2u - 5` and `2u - 4`, and with them output `u - 5`.
    """
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    c, first = i % channels, i // channels * strip - padding
    frequency, amplitude = tl.load(snake + c), tl.load(snake + channels + c)
    w, inputs, sums, insides = (), (), (), ()  # type: Any, Any, Any, Any
    for tap in tl.static_range(2 * HALF):
        w += (tl.load(taps + tap),)
    even = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(HALF):  # Newest first.
        inputs, sums, insides = inputs + (even,), sums + (even,), insides + (i < 0,)
    last = tl.minimum(first + strip, time + padding)
    follow()
    for start in range(1 - HALF, strip + HALF - 1, HALF):
        loaded = ()  # type: Any
        for n in tl.static_range(HALF):  # All loads before the first store, so that they wait together.
            u = first + start + n
            source = tl.load(sources + 2 * tl.minimum(tl.maximum(u, 0), time - 1)).to(tl.int32) // 2
            loaded += ((tl.load(x + source * channels + c), source == u),)
        for n in tl.static_range(HALF):
            inputs, insides = (loaded[n][0].to(tl.float32),) + inputs[:-1], (loaded[n][1],) + insides[:-1]
            up_odd, up_even = w[0] * inputs[0], w[1] * inputs[0]
            for j in tl.static_range(1, HALF):
                up_odd, up_even = up_odd + w[2 * j] * inputs[j], up_even + w[2 * j + 1] * inputs[j]
            # After a window its last fine step repeats, and before it its first.
            has_odd, has_even = insides[HALF // 2], insides[HALF // 2 - 1]
            odd = tl.where(has_odd, snake_of(2 * up_odd, frequency, amplitude), even)
            even = tl.where(has_even, snake_of(2 * up_even, frequency, amplitude), odd)
            updated, so_far = (), 0.0  # type: Any, Any
            for j in tl.static_range(HALF):
                total = w[2 * j] * odd + w[2 * j + 1] * even
                if j > 0:
                    total += sums[j - 1]
                if j < HALF // 2:
                    so_far += w[2 * j] + w[2 * j + 1]
                    total = tl.where(has_even & ~has_odd, so_far * even, total)
                updated += (total,)
            sums, t = updated, first + start + n + 1 - HALF
            value = tl.where(insides[HALF - 1], sums[HALF - 1], 0.0)
            tl.store(out + (t + padding) * channels + c, value, (t >= first) & (t < last))


def activate(
    x: torch.Tensor, snake: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor, padding: int
) -> torch.Tensor:
    (time, channels), half = x.shape, TAPS // 2
    out = x.new_empty(time + 2 * padding, channels)
    # A strip costs ten steps more than its length. Short ones keep a small step's threads many.
    strip = half * (3 if out.numel() < 1 << 21 else 7) - 2 * (half - 1)
    _activate[(triton.cdiv(triton.cdiv(len(out), strip) * channels, 128),)](
        x, snake, taps, sources, out, time, padding, strip, channels, half, 128, **chained()
    )
    return out
