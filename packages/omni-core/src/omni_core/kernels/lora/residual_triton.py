"""A small step's product with adapters, its residual sum and the norm after it, in the usual two kernels.

The A of all slots are further outputs of the product, which is split over its inputs. The norm's kernel adds
up the parts, and applies its row's B.
"""

import torch
import triton
import triton.language as tl
from torch import nn

from omni_core.kernels.chain_triton import chained, follow, let_next_start, wait_for_earlier
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.tiling_triton import Tiling, below

PROCESSORS = 132
"""An H100's. A product that has a few more programs takes as long as one with twice as many."""
MOST_LINES = 256
"""Of all slots' A together. Each row is multiplied by all of them."""
MOST_UP_WEIGHTS = 1 << 16
"""Of one B, which must fit a program's registers."""


@triton.jit(do_not_specialize=["rows"])
def _times_both(
    x: tl.tensor,
    weight: tl.tensor,
    down: tl.tensor,
    parts: tl.tensor,
    rows: int,
    stride: int,
    slot_stride: int,
    inputs: int,
    share: int,
    outputs: int,
    LINES: tl.constexpr,
    RANK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Each program on the second axis sums `share` inputs, into a part of its own."""
    tall, part = tl.cdiv(rows, M), tl.program_id(1)
    m, first = tl.program_id(0) % tall * M + tl.arange(0, M), tl.program_id(0) // tall * N
    n = first + tl.arange(0, N)
    held, wanted, j = (m < rows)[:, None], (n < outputs + LINES)[None, :], n - outputs
    in_down = (j // RANK).to(tl.int64) * slot_stride + j % RANK * inputs
    lines = tl.multiple_of(weight if first < outputs else down, 16)
    lines += tl.where(first < outputs, n.to(tl.int64) * inputs, in_down)[None, :]
    total = tl.zeros([M, N], tl.float32)
    follow()
    for start in range(0, share, K):
        k = part * share + start + tl.arange(0, K)
        a = tl.load(x + m[:, None] * stride + k[None, :], held & (k < inputs)[None, :], 0.0)
        total = tl.dot(a, tl.load(lines + k[:, None], (k < inputs)[:, None] & wanted, 0.0), total)
    tl.store(parts + (part * rows + m[:, None]) * (outputs + LINES) + n[None, :], total, held & wanted)


@triton.jit(do_not_specialize=["repeat"])
def _expand_and_normalize(
    total: tl.tensor,
    parts: tl.tensor,
    up: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    repeat: int,
    slot_stride: int,
    eps: float,
    SIZE: tl.constexpr,
    LINES: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    row, k, r = tl.program_id(0), tl.arange(0, K), tl.arange(0, RANK)[None, :]
    inside = below(k, SIZE, K)
    let_next_start()
    slot, scale = tl.load(slots + row // repeat), tl.load(scales + row // repeat)
    gain = tl.load(norm + k, inside, 0.0)
    up += slot.to(tl.int64) * slot_stride + k[:, None] * RANK + r
    lines = tl.load(up, (slot >= 0) & inside[:, None], 0.0).to(tl.float32) * scale
    wait_for_earlier()
    a, shrunk = tl.load(total + row * SIZE + k, inside, 0.0).to(tl.float32), tl.zeros([1, RANK], tl.float32)
    for part in tl.static_range(PARTS):
        own = parts + (part * tl.num_programs(0) + row) * (SIZE + LINES)
        a += tl.load(own + k, inside, 0.0)
        shrunk += tl.load(own + SIZE + slot * RANK + r, slot >= 0, 0.0)
    a += tl.sum(lines * shrunk, 1)
    tl.store(total + row * SIZE + k, a, inside)
    tl.store(out + row * SIZE + k, a * tl.rsqrt(tl.sum(a * a) / SIZE + eps) * gain.to(tl.float32), inside)


def takes(lora: LowRank) -> bool:
    slots, outputs, rank = lora.up.shape
    fits = triton.next_power_of_2(outputs) * rank <= MOST_UP_WEIGHTS
    return fits and slots * rank <= MOST_LINES and outputs % 64 == 0


def _tiling(rows: int, inputs: int, width: int) -> tuple[Tiling, int]:
    """The tiling, and how many programs should share a row's inputs."""
    if 16 < rows <= 64:  # One program for each processor, with much of its share in flight at once.
        tiling = Tiling(64, 32 if width <= 1024 + MOST_LINES else 64, 128, stages=6)
        return tiling, max(1, min(8, PROCESSORS // tiling.grid(rows, width)[0]))
    tiling = Tiling(16, 64, 128) if rows <= 16 else Tiling(64, 32, 128)
    [programs] = tiling.grid(rows, width)
    return tiling, max(1, min(8, (PROCESSORS if 3 * programs <= PROCESSORS else 2 * PROCESSORS) // programs))


def add_and_normalize(
    total: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, lora: LowRank, norm: nn.RMSNorm
) -> torch.Tensor:
    (rows, inputs), (count, outputs, rank), (slots, _, scales) = x.shape, lora.up.shape, lora.rows
    lines, slot_stride, size = count * rank, lora.up.stride(0), triton.next_power_of_2(outputs)
    tiling, wanted = _tiling(rows, inputs, outputs + lines)
    share = triton.cdiv(inputs, wanted * tiling.k) * tiling.k
    parts = x.new_empty(triton.cdiv(inputs, share), rows, outputs + lines, dtype=torch.float32)
    _times_both[*tiling.grid(rows, outputs + lines), len(parts)](
        *(x, weight, lora.down, parts, rows, x.stride(0), slot_stride, inputs, share, outputs, lines, rank),
        *tiling[:3],
        **tiling.options(x),
    )
    out = torch.empty_like(total)
    _expand_and_normalize[(rows,)](
        *(total, parts, lora.up, norm.weight, out, slots, scales, rows // len(slots), slot_stride, norm.eps),
        *(outputs, lines, rank, len(parts), size),
        num_warps=_warps(size * rank),
        **chained(),
    )
    return out


def _warps(weights: int) -> int:
    """A thread holds 64 of them if it can."""
    return max(4, min(16, weights // (64 * 32)))
