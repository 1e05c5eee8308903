"""The first half of an adapter's product: each row times its own A, and its scale.

The result is `[rows, parts, slots * rank]`, with zeros under every slot but the row's own.
"""

from typing import Any  # noqa: F401 (Triton takes no annotation on a variable)

import torch
import triton
import triton.language as tl
from torch import nn

from omni_core.kernels.chain_triton import chained, follow, let_next_start, wait_for_earlier
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.matmul.linear_triton import MOST_VECTOR_WEIGHTS, normalize
from omni_core.kernels.tiling_triton import Tiling, below, on_tensor_cores

MOST_SEPARATE = 2048
"""Up to this many rows times the rank, each row reads its own A. More share it, on tensor cores."""


@triton.jit(do_not_specialize=["repeat"])
def _shrink_row(
    x: tl.tensor,
    down: tl.tensor,
    norm: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    repeat: int,
    stride: int,
    slot_stride: int,
    eps: float,
    INPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    RANK: tl.constexpr,
    S: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` ranks of one part of one row. Their weights are in registers by the time the row is known. With
    `norm`, the row's first program also writes the normed row."""
    block, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    r, s = block * N + tl.arange(0, N), tl.arange(0, S)[:, None]
    let_next_start()
    slot, factor = tl.load(slots + row // repeat), tl.load(scales + row // repeat)
    lines = down + slot.to(tl.int64) * slot_stride + (part * RANK + r[:, None]) * INPUTS
    weights, gains, pieces = (), (), ()  # type: Any, Any, Any
    for start in tl.static_range(0, INPUTS, K):
        k = start + tl.arange(0, K)[None, :]
        weights += (tl.load(lines + k, (slot >= 0) & below(k, INPUTS, K), 0.0),)
        if norm is not None:
            gains += (tl.load(norm + k, below(k, INPUTS, K), 0.0),)
    cells = out + ((row * tl.num_programs(1) + part) * SLOTS + s) * RANK + r[None, :]
    wait_for_earlier()
    total, squares = tl.zeros([N, K], tl.float32), tl.zeros([1, K], tl.float32)
    for piece in tl.static_range(len(weights)):
        k = piece * K + tl.arange(0, K)[None, :]
        a = tl.load(x + row * stride + k, below(k, INPUTS, K), 0.0).to(tl.float32)
        if norm is not None:
            squares += a * a
            a *= gains[piece].to(tl.float32)
            pieces += (a,)
        total += a * weights[piece].to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        factor *= inverse
        for piece in tl.static_range(len(pieces)):
            k = piece * K + tl.arange(0, K)[None, :]
            writes = (block + part == 0) & below(k, INPUTS, K)
            tl.store(normed + row * INPUTS + k, pieces[piece] * inverse, writes)
    tl.store(cells, tl.where(s == slot, tl.sum(total, 1)[None, :] * factor, 0.0), below(s, SLOTS, S))


@triton.jit(do_not_specialize=["rows", "repeat"])
def _shrink_tile(
    x: tl.tensor,
    down: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    rows: int,
    repeat: int,
    stride: int,
    slot_stride: int,
    inputs: int,
    RANK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` results of `M` rows under one slot. A prompt's rows have one adapter, so most find none."""
    n, slot = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(2)
    m = tl.program_id(1) * M + tl.arange(0, M)
    own = tl.load(slots + m // repeat, m < rows, -1) == slot
    factors = tl.load(scales + m // repeat, own, 0.0)
    lines = down + slot.to(tl.int64) * slot_stride + n[None, :] * inputs
    total = tl.zeros([M, N], tl.float32)
    follow()
    for start in range(0, inputs * tl.max(own.to(tl.int32)), K):
        k = start + tl.arange(0, K)
        a = tl.load(x + m[:, None] * stride + k[None, :], own[:, None] & (k < inputs)[None, :], 0.0)
        weights = tl.load(lines + k[:, None], (k < inputs)[:, None], 0.0)
        total = tl.dot(a.to(weights.dtype), weights, total, input_precision="ieee")
    part = m[:, None].to(tl.int64) * (tl.num_programs(0) * N // RANK) + n[None, :] // RANK
    cells = out + (part * tl.num_programs(2) + slot) * RANK + n[None, :] % RANK
    tl.store(cells, total * factors[:, None], (m < rows)[:, None])


def _row_tiling(rows: int, inputs: int) -> Tiling:
    """A thread takes 8 inputs at a time, and holds up to 64 weights if it can, or 32 in a large batch."""
    warps = 4 if inputs <= 8192 else 8
    most = (64 if rows <= 16 else 32) * 32 * warps
    return Tiling(1, next((n for n in (8, 4, 2) if n * inputs <= most), 1), 8 * 32 * warps, warps)


def shrink(
    x: torch.Tensor, lora: LowRank, norm: nn.RMSNorm | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` through `norm`, and the result for that."""
    (rows, inputs), (slots, parts, rank, _) = x.shape, lora.down.shape
    out, (own, _, scales) = lora.down.new_empty(rows, parts, slots * rank), lora.rows
    repeat, slot_stride = rows // len(own), lora.down.stride(0)
    if rows * rank <= MOST_SEPARATE and inputs <= MOST_VECTOR_WEIGHTS:
        normed, tiling = x.new_empty(x.shape) if norm else None, _row_tiling(rows, inputs)
        _shrink_row[rank // tiling.n, parts, rows](
            *(x, lora.down, norm and norm.weight, normed, out, own, scales, repeat, x.stride(0), slot_stride),
            *(norm.eps if norm else 0.0, inputs, slots, rank, triton.next_power_of_2(slots), *tiling[1:3]),
            num_warps=tiling.warps,
            **chained(),
        )
        return x if normed is None else normed, out
    x = normalize(x, norm) if norm else x
    tiling = Tiling(16, 16, 256 if on_tensor_cores(out) else 32)
    _shrink_tile[parts * rank // tiling.n, triton.cdiv(rows, tiling.m), slots](
        *(x, lora.down, out, own, scales, rows, repeat, x.stride(0), slot_stride, inputs, rank, *tiling[:3]),
        **tiling.options(out),
    )
    return x, out
