"""An adapter's product is two: `shrink` by its A, and an expansion by its B.

The expansion is a few more steps of the matrix's own product. The B of all slots, one below the other, are
more inputs, at which a row has its shrunk values under its own slot and zeros under the others. So a small
step has one more kernel for each matrix, or none where that kernel takes the place of the norm's.

Sizes are no constants here, so that a model's many matrices share few compiled kernels.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import nn

from omni_core.kernels.chain_triton import follow
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.lora.shrink_triton import shrink
from omni_core.kernels.matmul import linear_triton as base
from omni_core.kernels.matmul.linear import Normed
from omni_core.kernels.matmul.weight import Weight
from omni_core.kernels.tiling_triton import Tiling, card, on_tensor_cores

MOST_FUSED_ROWS = 128
"""More rows, and quantized weights, have their usual product first, and then a kernel that expands."""


@triton.jit
def _load_up(
    up: tl.tensor,
    slot: tl.tensor,
    j: tl.tensor,
    n: tl.tensor,
    wanted: tl.tensor,
    slot_stride: int,
    width: int,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Lines `j` of all slots' B, or zeros for a slot that no row has."""
    used = tl.max((slot[None, :] == j[:, None] // RANK).to(tl.int32), 1) > 0
    lines = up + (j // RANK).to(tl.int64) * slot_stride + j % RANK * width
    return tl.load(lines[:, None] + n[None, :], used[:, None] & wanted, 0.0)


@triton.jit
def _expand(
    total: tl.tensor, shrunk: tl.tensor, lines: tl.tensor, slot: tl.tensor, j: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    own = tl.where(slot[:, None] == j[None, :] // RANK, shrunk, 0.0).to(lines.dtype)
    return tl.dot(own, lines, total, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "repeat"])
def _times_adapted(
    x: tl.tensor,
    shrunk: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    before: tl.tensor,
    up: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: int,
    repeat: int,
    stride: int,
    slot_stride: int,
    shrunk_stride: int,
    inputs: int,
    share: int,
    outputs: int,
    second: int,
    third: int,
    RANK: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    J: tl.constexpr,
) -> None:
    """`before + x @ weight.T + bias`, of those that are given, and the expansion. The fused layers' outputs
    begin at 0, `second` and `third`, and no tile has two layers'. Each program on the second axis sums
    `share` inputs, and its turns of `J` lines of B, into a result of its own."""
    down, split = tl.cdiv(rows, M), tl.program_id(1)
    m, block = tl.program_id(0) % down * M + tl.arange(0, M), tl.program_id(0) // down
    firsts, seconds = tl.cdiv(second, N), tl.cdiv(third - second, N)
    part = (block >= firsts).to(tl.int32) + (block >= firsts + seconds).to(tl.int32)
    n = tl.where(part == 0, 0, tl.where(part == 1, second - firsts * N, third - (firsts + seconds) * N))
    n += block * N + tl.arange(0, N)
    wanted = (n < tl.where(part == 0, second, tl.where(part == 1, third, outputs)))[None, :]
    held, width = (m < rows)[:, None], 2 * outputs if GATED else outputs
    slot, j = tl.load(slots + m // repeat, m < rows, -1), split * J + tl.arange(0, J)
    lines = _load_up(up, slot, j, n, wanted, slot_stride, width, RANK)
    if GATED:
        up_lines = _load_up(up + outputs, slot, j, n, wanted, slot_stride, width, RANK)
    last = (tl.max(slot) + 1) * RANK
    shrunk += m[:, None] * shrunk_stride + part * RANK
    total, ups = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    follow()
    values = tl.load(shrunk + j[None, :] % RANK, held)  # Asked for now, and needed after the loop.
    if GATED:
        up_values = tl.load(shrunk + RANK + j[None, :] % RANK, held)
    if weight is not None:
        for start in range(0, share, K):
            k = split * share + start + tl.arange(0, K)
            a = tl.load(x + m[:, None] * stride + k[None, :], held & (k < inputs)[None, :], 0.0)
            at, inside = weight + n[None, :] * inputs + k[:, None], (k < inputs)[:, None] & wanted
            total = tl.dot(a, tl.load(at, inside, 0.0), total)
            if GATED:
                ups = tl.dot(a, tl.load(at + outputs * inputs, inside, 0.0), ups)
    total = _expand(total, values, lines, slot, j, RANK)
    if GATED:
        ups = _expand(ups, up_values, up_lines, slot, j, RANK)
    turn = tl.num_programs(1) * J
    for first in tl.range(split * J + turn, last, turn, num_stages=1):
        if tl.max(((slot * RANK < first + J) & (slot * RANK + RANK > first)).to(tl.int32)) > 0:
            i = tl.multiple_of(first, J) + tl.arange(0, J)
            more = _load_up(up, slot, i, n, wanted, slot_stride, width, RANK)
            total = _expand(total, tl.load(shrunk + i[None, :] % RANK, held), more, slot, i, RANK)
            if GATED:
                more = _load_up(up + outputs, slot, i, n, wanted, slot_stride, width, RANK)
                ups = _expand(ups, tl.load(shrunk + RANK + i[None, :] % RANK, held), more, slot, i, RANK)
    if bias is not None:
        total += tl.load(bias + n[None, :], wanted).to(tl.float32)
    if before is not None:
        cells = before + m[:, None].to(tl.int64) * width + n[None, :]
        total += tl.load(cells, held & wanted).to(tl.float32)
        if GATED:
            ups += tl.load(cells + outputs, held & wanted).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * ups
    tl.store(out + (split * rows + m[:, None]).to(tl.int64) * outputs + n[None, :], total, held & wanted)


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    lora: LowRank,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    tiling: Tiling,
    bias: torch.Tensor | None = None,
    before: torch.Tensor | None = None,
) -> None:
    """`out` is `[rows, outputs]`, or `[splits, rows, outputs]` for results that add up to the product."""
    (rows, inputs), outputs, rank = x.shape, out.shape[-1], lora.up.shape[1]
    gated, splits = lora.up.shape[2] > outputs, len(out) if out.dim() == 3 else 1
    widths = lora.widths[:1] if gated else lora.widths
    second, third, *_ = *accumulate(widths), outputs
    lines = max(16, (128 if on_tensor_cores(shrunk) else 32) // triton.next_power_of_2(splits))
    blocks, share = sum(triton.cdiv(one, tiling.n) for one in widths), triton.cdiv(inputs, splits * tiling.k)
    spare = card(x).shared_bytes - (tiling.m + tiling.n) * lines * shrunk.element_size() * (1 + gated)
    stage = (tiling.m + (1 + gated) * tiling.n) * tiling.k * x.element_size()
    _times_adapted[triton.cdiv(rows, tiling.m) * blocks, splits](
        *(x, shrunk, weight, bias, before, lora.up, lora.rows.slots, out, rows, rows // len(lora.rows.slots)),
        *(x.stride(0), lora.up.stride(0), shrunk.stride(0), inputs, share * tiling.k, outputs, second, third),
        *(rank, gated, *tiling[:3], lines),
        **tiling._replace(stages=max(1, min(tiling.stages, spare // stage))).options(x, 1 + gated),
    )


def _is_fused(x: torch.Tensor, weight: Weight) -> bool:
    is_dense = isinstance(weight, torch.Tensor) and x.dtype == weight.dtype != torch.float16
    return is_dense and len(x) <= MOST_FUSED_ROWS and (x.is_cpu or on_tensor_cores(x))


def _fused_tiling(x: torch.Tensor, gated: bool) -> Tiling:
    """As for a product without adapters."""
    rows, is_narrow = len(x), x.shape[1] <= 1024
    if rows <= 16:
        return Tiling(16, 64, 128) if gated else Tiling(16, 32, 128, stages=5)
    if gated:
        return Tiling(64, 32, 128) if rows <= 64 and is_narrow else Tiling(64, 64, 64, stages=5)
    return Tiling(64, 32, 256) if rows <= 64 else Tiling(64, 64, 128)


def _expansion_tiling(shrunk: torch.Tensor) -> Tiling:
    return Tiling(64, 64, 16) if len(shrunk) > 16 and on_tensor_cores(shrunk) else Tiling(16, 32, 16)


def project_adapted(
    x: torch.Tensor,
    weight: Weight,
    lora: LowRank,
    bias: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    x, shrunk = shrink(x, lora, norm)
    out = x.new_empty(len(x), len(weight) >> gated)
    if isinstance(weight, torch.Tensor) and _is_fused(x, weight):
        _launch(x, weight, lora, shrunk, out, _fused_tiling(x, gated), bias)
    else:
        _launch(x, None, lora, shrunk, out, _expansion_tiling(shrunk), before=base.project(x, weight, bias))
    return out


def add_adapted(
    total: torch.Tensor, x: torch.Tensor, weight: Weight, lora: LowRank, norm: nn.RMSNorm | None = None
) -> Normed:
    _, shrunk = shrink(x, lora)
    if not (isinstance(weight, torch.Tensor) and _is_fused(x, weight)):
        _launch(x, None, lora, shrunk, total, _expansion_tiling(shrunk), before=total)
        return base.add_projected(total, x, weight, None, norm)
    tiling = Tiling(16, 64, 128) if len(x) <= 16 else Tiling(64, 32, 128)
    [programs] = tiling.grid(len(x), len(weight))
    if norm is None or programs > 128:
        _launch(x, weight, lora, shrunk, total, _fused_tiling(x, False), before=total)
        return Normed(total, norm)
    # Too few outputs to keep the card busy. The norm's kernel adds up the parts.
    parts = total.new_empty(8 if programs <= 16 else 4, *total.shape, dtype=torch.float32)
    _launch(x, weight, lora, shrunk, parts, tiling)
    return Normed(base.normalize(total, norm, parts), None)
