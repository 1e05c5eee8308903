from typing import Any  # noqa: F401 (Triton takes no annotation on a variable)

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional as F

from omni_core.kernels.chain_triton import chained, follow
from omni_core.kernels.matmul import linear as plain
from omni_core.kernels.matmul import quantized_matrix_triton as matrix
from omni_core.kernels.matmul import quantized_vector_triton as vector
from omni_core.kernels.matmul.weight import Quantized, Weight
from omni_core.kernels.tiling_triton import Tiling, below, card, on_tensor_cores

MOST_VECTOR_WEIGHTS = 1 << 15
"""The most weights of one output, which must fit a program's registers."""


@triton.jit
def _normalize(
    x: tl.tensor,
    parts: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    stride: int,
    eps: float,
    SIZE: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, K)
    gain = tl.load(norm + k, k < SIZE, 0.0)
    follow()
    a = tl.load(x + row * stride + k, k < SIZE, 0.0).to(tl.float32)
    if parts is not None:
        for part in tl.static_range(PARTS):
            a += tl.load(parts + (part * tl.num_programs(0) + row) * SIZE + k, k < SIZE, 0.0)
        tl.store(x + row * stride + k, a, k < SIZE)
    tl.store(out + row * SIZE + k, a * tl.rsqrt(tl.sum(a * a) / SIZE + eps) * gain.to(tl.float32), k < SIZE)


def normalize(x: torch.Tensor, norm: nn.RMSNorm, parts: torch.Tensor | None = None) -> torch.Tensor:
    """`parts` are first added to `x`, in place."""
    out, size, count = x.new_empty(x.shape), x.shape[1], 0 if parts is None else len(parts)
    _normalize[(len(x),)](
        x,
        parts,
        norm.weight,
        out,
        x.stride(0),
        norm.eps,
        size,
        triton.next_power_of_2(size),
        count,
        **chained(),
    )
    return out


@triton.jit
def _silu_gate(x: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow()
    gate = tl.load(x + 2 * token * width + i, i < width, 0.0).to(tl.float32)
    up = tl.load(x + (2 * token + 1) * width + i, i < width, 0.0).to(tl.float32)
    tl.store(out + token * width + i, gate * tl.sigmoid(gate) * up, i < width)


def silu_gate(x: torch.Tensor) -> torch.Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _silu_gate[tokens, triton.cdiv(width, 1024)](x, out, width, 1024, **chained())
    return out


@triton.jit
def _shrink(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, stride: int, size: int, BLOCK: tl.constexpr
) -> None:
    """Scale a row so that its largest value lies near the top of float16's range."""
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    follow()
    peaks = tl.full([BLOCK], 1e-20, tl.float32)
    for start in range(0, size, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + row * stride + start + k, start + k < size, 0.0)))
    scale = tl.max(peaks) / 2**15
    tl.store(scales + row, scale)
    for start in range(0, size, BLOCK):
        a = tl.load(x + row * stride + start + k, start + k < size, 0.0)
        tl.store(out + row * size + start + k, a / scale, start + k < size)


def _times_float16(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 rows of any size by float16 weights, on tensor cores. The product is the two results'."""
    rows, scales = x.new_empty(x.shape, dtype=weight.dtype), x.new_empty(len(x), 1)
    _shrink[(len(x),)](x, rows, scales, x.stride(0), x.shape[1], 2048, **chained())
    if x.is_cpu:  # Triton's interpreter. A CPU has no product of mixed dtypes.
        return F.linear(rows.float(), weight.float()), scales
    return torch.mm(rows, weight.T, out_dtype=x.dtype), scales


@triton.jit(do_not_specialize=["rows"])
def _times_vector(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: int,
    stride: int,
    eps: float,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` outputs of one row. All their weights are in registers by the time the row is known."""
    row, block = tl.program_id(0) % rows, tl.program_id(0) // rows
    n = block * N + tl.arange(0, N)
    wanted = below(n, OUTPUTS, N)
    firsts, seconds, gains = (), (), ()  # type: Any, Any, Any
    for start in tl.static_range(0, INPUTS, K):
        k = start + tl.arange(0, K)[None, :]
        at, inside = weight + n[:, None] * INPUTS + k, wanted[:, None] & below(k, INPUTS, K)
        firsts += (tl.load(at, inside, 0.0, eviction_policy="evict_first"),)
        if GATED:
            seconds += (tl.load(at + OUTPUTS * INPUTS, inside, 0.0, eviction_policy="evict_first"),)
        if norm is not None:
            gains += (tl.load(norm + k, below(k, INPUTS, K), 0.0),)
    offset = 0.0 if bias is None else tl.load(bias + n, wanted).to(tl.float32)
    factor = 1.0 if scale is None else tl.load(scale + n, wanted).to(tl.float32)
    follow()
    if ADDS:
        offset += tl.load(out + row * OUTPUTS + n, wanted).to(tl.float32)
    first, second, squares = (
        tl.zeros([N, K], tl.float32),
        tl.zeros([N, K], tl.float32),
        tl.zeros([1, K], tl.float32),
    )
    for piece in tl.static_range(len(firsts)):
        k = piece * K + tl.arange(0, K)[None, :]
        a = tl.load(x + row * stride + k, below(k, INPUTS, K), 0.0).to(tl.float32)
        if norm is not None:
            squares += a * a
            a *= gains[piece].to(tl.float32)
        first += a * firsts[piece].to(tl.float32)
        if GATED:
            second += a * seconds[piece].to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if GATED:
        gate, up = tl.split(tl.sum(tl.join(first, second), 1) * factor)
        total = gate * tl.sigmoid(gate) * up
    else:
        total = tl.sum(first, 1) * factor + offset
    tl.store(out + row * OUTPUTS + n, total, wanted)


@triton.jit(do_not_specialize=["rows"])
def _times_matrix(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    stride: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Each program on the second axis sums `SHARE` inputs, into a result of its own."""
    down, part = tl.cdiv(rows, M), tl.program_id(1)
    m, n = tl.program_id(0) % down * M + tl.arange(0, M), tl.program_id(0) // down * N + tl.arange(0, N)
    wanted = below(n, OUTPUTS, N)[None, :]
    total, up = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    follow()
    for start in range(0, SHARE, K):
        k = part * SHARE + start + tl.arange(0, K)
        held = below(k, INPUTS, K) if SHARE == INPUTS else below(k, INPUTS, SHARE)
        a = tl.load(x + m[:, None] * stride + k[None, :], (m < rows)[:, None] & held[None, :], 0.0)
        at, inside = weight + n[None, :] * INPUTS + k[:, None], held[:, None] & wanted
        total = tl.dot(a, tl.load(at, inside, 0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(a, tl.load(at + OUTPUTS * INPUTS, inside, 0.0), up, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n[None, :], wanted).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * up
    tl.store(out + (part * rows + m[:, None]) * OUTPUTS + n[None, :], total, (m < rows)[:, None] & wanted)


def vector_tiling(inputs: int, gated: bool) -> Tiling:
    """A thread takes 8 inputs at a time, and holds up to 128 weights if it can."""
    if 8192 < inputs <= 16384 and not gated:
        return Tiling(1, 2, 2048, 8, 1)
    warps = 2 if inputs << gated <= 1024 or (gated and inputs <= 4096) else 4
    n = next((n for n in (4, 2) if n * inputs << gated <= 128 * 32 * warps), 1)
    return Tiling(1, n, 8 * 32 * warps, warps, 1)


def _each_row(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
    scale: torch.Tensor | None = None,
    adds: bool = False,
) -> None:
    (rows, inputs), outputs = x.shape, out.shape[1]
    gated = len(weight) > outputs
    tiling = vector_tiling(inputs, gated)
    _times_vector[tiling.grid(rows, outputs)](
        *(x, weight, bias, norm and norm.weight, scale, out, rows, x.stride(0), norm.eps if norm else 0.0),
        *(inputs, outputs, gated, adds, tiling.n, tiling.k),
        num_warps=tiling.warps,
        **chained(),
    )


def _matrix_tiling(x: torch.Tensor, weight: torch.Tensor, gated: bool) -> Tiling | None:
    """The tiling, or None where cuBLAS is faster. cuBLAS also has tensor cores where Triton has none."""
    rows, outputs, is_narrow = len(x), len(weight) >> gated, x.shape[1] <= 1024
    if rows > (256 if is_narrow else 128) or outputs < 3072 or x.dtype != weight.dtype or not card(x).has_mma:
        return None
    if x.dtype == torch.float32:
        return Tiling(16, 32, 32)
    if rows <= 16:
        return Tiling(16, 64, 128) if gated else Tiling(16, 32, 128, stages=5)
    if rows <= 64 and not gated:
        return Tiling(64, 32, 256)
    if rows <= 64 and is_narrow:
        return Tiling(64, 32, 128)
    if rows <= 128 and not gated:
        return Tiling(64, 64, 128)
    return Tiling(64, 64, 64, stages=5) if rows <= (128 if is_narrow else 64) else Tiling(128, 64, 64, 8, 5)


def project(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    (rows, inputs), outputs = x.shape, len(weight) >> gated
    if isinstance(weight, Quantized):
        if weight.order is not None:
            x, norm = (normalize(x, norm) if norm else x).index_select(1, weight.order), None
        out = x.new_empty(rows, outputs)
        if vector.takes(rows, inputs):
            vector.each_row(x, weight, out, bias, norm)
        else:
            matrix.times_matrix(normalize(x, norm) if norm else x, weight, out, bias)
        return out
    if rows <= plain.VECTOR_ROWS and inputs << gated <= MOST_VECTOR_WEIGHTS:
        _each_row(x, weight, out := x.new_empty(rows, outputs), bias, norm)
        return out
    x = normalize(x, norm) if norm else x
    if tiling := _matrix_tiling(x, weight, gated):
        out = x.new_empty(rows, outputs)
        _times_matrix[tiling.grid(rows, outputs)](
            x,
            weight,
            bias,
            out,
            rows,
            x.stride(0),
            inputs,
            outputs,
            gated,
            *tiling[:3],
            inputs,
            **tiling.options(x, 1 + gated),
        )
        return out
    if x.dtype == weight.dtype:
        out = F.linear(x, weight, bias)
    else:
        out, scales = _times_float16(x, weight)
        out = out.mul_(scales) if bias is None else torch.addcmul(bias, out, scales)
    return silu_gate(out) if gated else out


def _splits_inputs(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a product has too few outputs to keep the card busy, and inputs enough to share out."""
    (rows, inputs), outputs = x.shape, len(weight)
    is_narrow = outputs <= 2048 and inputs >= (3 if rows <= 16 else 2) * outputs
    return 4 < rows <= 64 and is_narrow and x.dtype == weight.dtype and (x.is_cpu or on_tensor_cores(x))


def _partial_products(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Float32 `[parts, rows, outputs]`, which add up to the product."""
    (rows, inputs), outputs = x.shape, len(weight)
    tiling = Tiling(16, 64, 128) if rows <= 16 else Tiling(64, 32, 128, stages=6)
    [programs] = tiling.grid(rows, outputs)
    share = triton.cdiv(inputs, tiling.k * (8 if programs <= 16 else 4)) * tiling.k
    parts = x.new_empty(triton.cdiv(inputs, share), rows, outputs, dtype=torch.float32)
    _times_matrix[programs, len(parts)](
        x,
        weight,
        None,
        parts,
        rows,
        x.stride(0),
        inputs,
        outputs,
        False,
        *tiling[:3],
        share,
        **tiling.options(x),
    )
    return parts


def _add_quantized(
    total: torch.Tensor,
    x: torch.Tensor,
    weight: Quantized,
    scale: torch.Tensor | None,
    norm: nn.RMSNorm | None,
) -> plain.Normed:
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    if vector.takes(*x.shape):
        vector.each_row(x, weight, total, scale=scale, adds=True)
    elif norm and (count := matrix.parts_of(x, weight)) > 1:
        parts = total.new_empty(count, *total.shape, dtype=torch.float32)
        matrix.times_matrix(x, weight, parts, scale=scale)
        return plain.Normed(normalize(total, norm, parts), None)
    else:
        matrix.times_matrix(x, weight, total, scale=scale, adds=True)
    return plain.Normed(total, norm)


def add_projected(
    total: torch.Tensor,
    x: torch.Tensor,
    weight: Weight,
    scale: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
) -> plain.Normed:
    if isinstance(weight, Quantized):
        return _add_quantized(total, x, weight, scale, norm)
    if norm and scale is None and _splits_inputs(x, weight):
        # The norm needs a kernel of its own anyway, which can as well add up the parts.
        return plain.Normed(normalize(total, norm, _partial_products(x, weight)), None)
    if len(x) <= (4 if x.shape[1] <= 4096 else 2) and x.shape[1] <= MOST_VECTOR_WEIGHTS:
        _each_row(x, weight, total, scale=scale, adds=True)
    elif x.dtype != weight.dtype:
        out, scales = _times_float16(x, weight)
        total.addcmul_(out if scale is None else out.mul_(scale), scales)
    else:
        plain.add_projected.plain(total, x, weight, scale)
    return plain.Normed(total, norm)
