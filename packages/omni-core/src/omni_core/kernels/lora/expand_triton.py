"""The second half of an adapter's product, by its B, inside the matrix's own product.

On tensor cores it is one more step of that: the B of all slots, side by side, are further inputs, at which a
row has what `shrink` gave it. A kernel runs for microseconds, so each instruction outside its loop counts.
"""

import math
from typing import Any  # noqa: F401 (Triton takes no annotation on a variable)

import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained, let_next_start, wait_for_earlier
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.matmul.linear_triton import vector_tiling
from omni_core.kernels.tiling_triton import Tiling, below, card, on_tensor_cores


@triton.jit(do_not_specialize=["rows", "repeat"])
def _adapted_times_vector(
    x: tl.tensor,
    shrunk: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: int,
    repeat: int,
    stride: int,
    slot_stride: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    PARTS: tl.constexpr,
    LINES: tl.constexpr,
    RANK: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` outputs of one row. All their weights are in registers by the time the row is known."""
    row, n = tl.program_id(0) % rows, tl.program_id(0) // rows * N + tl.arange(0, N)
    wanted, r = below(n, OUTPUTS, N), tl.arange(0, RANK)[None, :]
    let_next_start()
    # A row without an adapter has zeros under every slot.
    slot = tl.maximum(tl.load(slots + row // repeat), 0)
    firsts, seconds = (), ()  # type: Any, Any
    for start in tl.static_range(0, INPUTS, K):
        k = start + tl.arange(0, K)[None, :]
        at, inside = weight + n[:, None] * INPUTS + k, wanted[:, None] & below(k, INPUTS, K)
        firsts += (tl.load(at, inside, 0.0, eviction_policy="evict_first"),)
        if GATED:
            seconds += (tl.load(at + OUTPUTS * INPUTS, inside, 0.0, eviction_policy="evict_first"),)
    up += slot.to(tl.int64) * slot_stride + n[:, None] * RANK + r
    lines = tl.load(up, wanted[:, None], 0.0).to(tl.float32)
    if GATED:
        up_lines = tl.load(up + OUTPUTS * RANK, wanted[:, None], 0.0).to(tl.float32)
    part = (n >= SECOND).to(tl.int32) + (n >= THIRD).to(tl.int32)
    shrunk += (row * PARTS + part[:, None]) * LINES + slot * RANK + r
    offset = 0.0 if bias is None else tl.load(bias + n, wanted).to(tl.float32)
    wait_for_earlier()
    values = tl.load(shrunk, wanted[:, None], 0.0)
    if GATED:
        up_values = tl.load(shrunk + LINES, wanted[:, None], 0.0)
    if ADDS:
        offset += tl.load(out + row * OUTPUTS + n, wanted).to(tl.float32)
    first, second = tl.zeros([N, K], tl.float32), tl.zeros([N, K], tl.float32)
    for piece in tl.static_range(len(firsts)):
        k = piece * K + tl.arange(0, K)[None, :]
        a = tl.load(x + row * stride + k, below(k, INPUTS, K), 0.0).to(tl.float32)
        first += a * firsts[piece].to(tl.float32)
        if GATED:
            second += a * seconds[piece].to(tl.float32)
    total = offset + tl.sum(lines * values.to(tl.float32), 1)
    if GATED:
        gate, ups = tl.split(tl.sum(tl.join(first, second), 1))
        total += gate
        total *= tl.sigmoid(total) * (ups + tl.sum(up_lines * up_values.to(tl.float32), 1))
    else:
        total += tl.sum(first, 1)
    tl.store(out + row * OUTPUTS + n, total, wanted)


@triton.jit
def _load_lines(
    up: tl.tensor,
    j: tl.tensor,
    wanted: tl.tensor,
    slot_stride: int,
    LINES: tl.constexpr,
    RANK: tl.constexpr,
    J: tl.constexpr,
) -> tl.tensor:
    """Columns `j` of all slots' B, for the outputs that `up` points at."""
    columns = (j // RANK).to(tl.int64) * slot_stride + j % RANK
    return tl.load(up + columns[:, None], below(j, LINES, J)[:, None] & wanted, 0.0)


@triton.jit
def _load_values(
    shrunk: tl.tensor, j: tl.tensor, held: tl.tensor, LINES: tl.constexpr, J: tl.constexpr
) -> tl.tensor:
    return tl.load(shrunk + j[None, :], held & below(j, LINES, J)[None, :], 0.0)


@triton.jit(do_not_specialize=["rows", "repeat"])
def _adapted_times_matrix(
    x: tl.tensor,
    shrunk: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    before: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: int,
    repeat: int,
    stride: int,
    slot_stride: int,
    shrunk_stride: int,
    inputs: int,
    outputs: int,
    second: int,
    third: int,
    LINES: tl.constexpr,
    RANK: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    J: tl.constexpr,
) -> None:
    """`before + x @ weight.T + bias`, of those that are given, and the adapters' part. Of all slots' `LINES`
    columns of B it takes `J` at a time, and the first of those before `x` is known."""
    down = tl.cdiv(rows, M)
    m, first = tl.program_id(0) % down * M + tl.arange(0, M), tl.program_id(0) // down * N
    n, j = first + tl.arange(0, N), tl.arange(0, J)
    held, wanted = (m < rows)[:, None], (n < outputs)[None, :]
    let_next_start()
    up += n[None, :] * RANK
    lines = _load_lines(up, j, wanted, slot_stride, LINES, RANK, J)
    if GATED:
        up_lines = _load_lines(up + outputs * RANK, j, wanted, slot_stride, LINES, RANK, J)
    if LINES > J:
        slot = tl.load(slots + m // repeat, m < rows, -1)
    part = (first >= second).to(tl.int32) + (first >= third).to(tl.int32)
    shrunk += m[:, None].to(tl.int64) * shrunk_stride + part * LINES
    total, ups = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    wait_for_earlier()
    values = _load_values(shrunk, j, held, LINES, J)
    if GATED:
        up_values = _load_values(shrunk + LINES, j, held, LINES, J)
    if weight is not None:
        for start in range(0, inputs, K):
            k = start + tl.arange(0, K)
            a = tl.load(x + m[:, None] * stride + k[None, :], held & (k < inputs)[None, :], 0.0)
            at, inside = weight + n[None, :] * inputs + k[:, None], (k < inputs)[:, None] & wanted
            total = tl.dot(a, tl.load(at, inside, 0.0), total)
            if GATED:
                ups = tl.dot(a, tl.load(at + outputs * inputs, inside, 0.0), ups)
    # Without the `where`, Triton would wait for the values before the loop, to put them in shared memory.
    total = tl.dot(tl.where(held, values, 0.0).to(lines.dtype), lines, total, input_precision="ieee")
    if GATED:
        ups = tl.dot(tl.where(held, up_values, 0.0).to(lines.dtype), up_lines, ups, input_precision="ieee")
    if LINES > J:
        for start in tl.range(J, (tl.max(slot) + 1) * RANK, J, num_stages=1):
            if tl.max(((slot * RANK < start + J) & (slot * RANK + RANK > start)).to(tl.int32)) > 0:
                i = tl.multiple_of(start, J) + j
                more = _load_lines(up, i, wanted, slot_stride, LINES, RANK, J)
                total = tl.dot(_load_values(shrunk, i, held, LINES, J), more, total, input_precision="ieee")
                if GATED:
                    more = _load_lines(up + outputs * RANK, i, wanted, slot_stride, LINES, RANK, J)
                    ups = tl.dot(
                        _load_values(shrunk + LINES, i, held, LINES, J), more, ups, input_precision="ieee"
                    )
    if bias is not None:
        total += tl.load(bias + n[None, :], wanted).to(tl.float32)
    if before is not None:
        cells = before + m[:, None].to(tl.int64) * (2 * outputs if GATED else outputs) + n[None, :]
        total += tl.load(cells, held & wanted).to(tl.float32)
        if GATED:
            ups += tl.load(cells + outputs, held & wanted).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * ups
    tl.store(out + m[:, None].to(tl.int64) * outputs + n[None, :], total, held & wanted)


def _starts(lora: LowRank) -> tuple[int, int]:
    """Where the second and the third fused layer's outputs begin."""
    return lora.widths[0], sum(lora.widths[:2])


def each_row(
    x: torch.Tensor,
    shrunk: torch.Tensor,
    weight: torch.Tensor,
    lora: LowRank,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    adds: bool = False,
) -> None:
    (rows, inputs), outputs, slots = x.shape, out.shape[1], lora.rows.slots
    tiling = vector_tiling(inputs, gated := len(weight) > outputs)
    _adapted_times_vector[tiling.grid(rows, outputs)](
        *(x, shrunk, weight, lora.up, bias, slots, out, rows, rows // len(slots), x.stride(0)),
        *(lora.up.stride(0), inputs, outputs, *_starts(lora), *shrunk.shape[1:], lora.rank, gated, adds),
        *tiling[1:3],
        num_warps=tiling.warps,
        **chained(),
    )


def _tiling(x: torch.Tensor, outputs: int, gated: bool) -> Tiling:
    """As for a product without adapters, but with short tiles where tall ones would leave the card idle."""
    rows, is_narrow = len(x), x.shape[1] <= 1024
    if rows <= 16:
        return Tiling(16, 32, 128, stages=4 if gated else 5)
    if gated:
        return Tiling(64, 32, 128) if rows <= 64 and is_narrow else Tiling(64, 64, 64, stages=5)
    if rows * outputs <= 64 * 2048:
        return Tiling(32, 32, 256) if rows * outputs > 64 * 1024 else Tiling(16, 32, 256)
    return Tiling(64, 32, 256) if rows <= 64 else Tiling(64, 64, 128)


def times_matrix(
    x: torch.Tensor,
    shrunk: torch.Tensor,
    weight: torch.Tensor | None,
    lora: LowRank,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    before: torch.Tensor | None = None,
) -> None:
    """Without `weight`, `before` has its product. The matrices' sizes are no constants of the kernel, so that
    a model needs few compiled."""
    (rows, inputs), outputs, slots = x.shape, out.shape[1], lora.rows.slots
    gated, lines, is_fast = sum(lora.widths) > outputs, shrunk.shape[2], on_tensor_cores(shrunk)
    if weight is not None:
        tiling = _tiling(x, outputs, gated)
    else:
        tiling = Tiling(64, 64, 16) if rows > 16 and is_fast else Tiling(16, 32, 16)
    if len(lora.widths) > 1 and not gated:  # No tile may have outputs of two layers.
        tiling = tiling._replace(n=math.gcd(tiling.n, *_starts(lora)))
    j = min(triton.next_power_of_2(lines), 128 if is_fast else 32)
    spare = card(x).shared_bytes - (1 + gated) * tiling.n * j * shrunk.element_size()
    while tiling.stages * (tiling.m + (1 + gated) * tiling.n) * tiling.k * x.element_size() > spare:
        tiling = tiling._replace(k=tiling.k // 2)
    _adapted_times_matrix[tiling.grid(rows, outputs)](
        *(x, shrunk, weight, lora.up, bias, before, slots, out, rows, rows // len(slots), x.stride(0)),
        *(lora.up.stride(0), shrunk.stride(0), inputs, outputs, *_starts(lora), lines, lora.rank, gated),
        *(*tiling[:3], j),
        **tiling.options(x, 1 + gated),
    )
