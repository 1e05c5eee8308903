"""A pair is a token and one of its choices. A few tokens' pairs each read their expert as a product with a
vector; more are queued by expert, so that each expert is read once."""

import torch
import triton
import triton.language as tl
from torch import nn

from omni_core.kernels.chain_triton import chained, follow
from omni_core.kernels.matmul.quantized_matrix_triton import times_queues
from omni_core.kernels.matmul.quantized_vector_triton import MOST_INPUTS, each_row
from omni_core.kernels.matmul.routing_triton import Routes, route
from omni_core.kernels.matmul.weight import Quantized, Weight
from omni_core.kernels.tiling_triton import Tiling, below, on_tensor_cores

FEW_TOKENS = 4


@triton.jit
def _project_pair(
    x: tl.tensor,
    matrices: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` outputs of one pair."""
    n, pair = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1)
    wanted, row = below(n, OUTPUTS, N), x + (pair // TOP_K if GATED else pair) * INPUTS
    follow()
    expert = tl.load(choices + pair).to(tl.int64)
    rows = matrices + expert * ((2 if GATED else 1) * OUTPUTS * INPUTS) + n[:, None] * INPUTS
    first, second = tl.zeros([N, K], tl.float32), tl.zeros([N, K], tl.float32)
    for start in tl.static_range(0, INPUTS, K):
        k = start + tl.arange(0, K)[None, :]
        inside = wanted[:, None] & below(k, INPUTS, K)
        a = tl.load(row + k + 0 * n[:, None], inside, 0.0).to(tl.float32)  # In the weights' own layout.
        first += a * tl.load(rows + k, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        if GATED:
            at = rows + OUTPUTS * INPUTS + k
            second += a * tl.load(at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.sum(tl.join(first, second), 1))
        total = gate * tl.sigmoid(gate) * up
    else:
        total = tl.sum(first, 1) * tl.load(weights + pair)
    tl.store(out + pair * OUTPUTS + n, total, wanted)


@triton.jit
def _add_product(a: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Float32 rows meet float16 weights on tensor cores, in three passes: one would truncate the rows."""
    if a.dtype == weights.dtype:
        total = tl.dot(a, weights, total, input_precision="ieee")
    else:
        total = tl.dot(a, weights.to(tl.float32), total, input_precision="tf32x3")
    return total


@triton.jit(do_not_specialize=["tokens"])
def _project_queue(
    x: tl.tensor,
    matrices: tl.tensor,
    weights: tl.tensor,
    queues: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`N` outputs of all pairs of one expert. An expert that nobody chose is never read."""
    n, expert = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1)
    follow()
    count = tl.load(counts + expert)
    columns = matrices + expert.to(tl.int64) * ((2 if GATED else 1) * OUTPUTS * INPUTS) + n[None, :] * INPUTS
    for first in range(0, count, M):
        m = first + tl.arange(0, M)
        pairs = tl.load(queues + expert * tokens + m, m < count, 0)
        rows = x + (pairs // TOP_K if GATED else pairs)[:, None] * INPUTS
        total, up = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
        for start in range(0, INPUTS, K):
            k = start + tl.arange(0, K)
            a = tl.load(rows + k[None, :], (m < count)[:, None] & below(k, INPUTS, K)[None, :], 0.0)
            inside = below(k, INPUTS, K)[:, None] & below(n, OUTPUTS, N)[None, :]
            total = _add_product(a, tl.load(columns + k[:, None], inside, 0.0), total)
            if GATED:
                up = _add_product(a, tl.load(columns + OUTPUTS * INPUTS + k[:, None], inside, 0.0), up)
        if GATED:
            total *= tl.sigmoid(total) * up
        else:
            total *= tl.load(weights + pairs)[:, None]
        tl.store(
            out + pairs[:, None] * OUTPUTS + n[None, :], total, (m < count)[:, None] & (n < OUTPUTS)[None, :]
        )


@triton.jit
def _add_pairs(
    total: tl.tensor,
    pairs: tl.tensor,
    shared: tl.tensor,
    shared_shares: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    wanted = below(n, HIDDEN, N)
    follow()
    mixed = tl.load(total + token * HIDDEN + n, wanted).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        mixed += tl.load(pairs + (token * TOP_K + choice) * HIDDEN + n, wanted).to(tl.float32)
    if shared is not None:
        mixed += tl.load(shared_shares + token) * tl.load(shared + token * HIDDEN + n, wanted).to(tl.float32)
    tl.store(total + token * HIDDEN + n, mixed, wanted)


def _tiling(x: torch.Tensor, tokens: int, is_few: bool, gated: bool) -> Tiling:
    if is_few:
        return Tiling(1, 2, 512, 2) if gated else Tiling(1, 8, 128, 4)
    if not on_tensor_cores(x):
        return Tiling(16, 32, 32)
    if tokens > 512:  # Tall enough that an expert's weights pass only once.
        return Tiling(128, 128 if gated else 64, 64, 8)
    # An expert with more pairs than a tile has rows is read again, and all padding chooses the same ones.
    return Tiling(16, 32, 128) if tokens <= 64 else Tiling(64, 64, 64)


def times_experts(x: torch.Tensor, stack: Weight, routes: Routes, top_k: int, gated: bool) -> torch.Tensor:
    """A row for each pair. Gated, `x` has a row for each token. Otherwise it has one for each pair, and the
    results are multiplied by the pairs' shares."""
    (experts, lines, inputs), (_, shares, choices, counts, _) = stack.shape, routes
    pairs, outputs = len(shares), lines >> gated
    out, tiling = x.new_empty(pairs, outputs), _tiling(x, pairs // top_k, counts is None, gated)
    tensors, sizes = (x, stack, shares, choices, out), (inputs, outputs, top_k, gated)
    across = triton.cdiv(outputs, tiling.n)
    if isinstance(stack, Quantized):
        times_queues(x, stack, out, shares, choices, counts, top_k)
    elif counts is None:
        _project_pair[across, pairs](
            *tensors, *sizes, tiling.n, tiling.k, num_warps=tiling.warps, **chained()
        )
    else:
        _project_queue[across, experts](
            *tensors, counts, pairs // top_k, *sizes, *tiling[:3], **tiling.options(x, 1 + gated)
        )
    return out


def add_pairs(
    total: torch.Tensor,
    pairs: torch.Tensor,
    top_k: int,
    shared: torch.Tensor | None = None,
    shared_shares: torch.Tensor | None = None,
) -> None:
    tokens, hidden = total.shape
    grid = tokens, triton.cdiv(hidden, 512)
    _add_pairs[grid](total, pairs, shared, shared_shares, hidden, top_k, 512, **chained())


def add_experts(
    total: torch.Tensor,
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    top_k: int,
    normalize: bool,
    shared: tuple[torch.Tensor, torch.Tensor] | None = None,
    norm: nn.RMSNorm | None = None,
) -> None:
    tokens, (_, hidden, width) = len(x), down.shape
    pairs, is_few = tokens * top_k, tokens <= FEW_TOKENS
    if isinstance(gate_up, Quantized) or isinstance(down, Quantized):
        is_few &= type(gate_up) is type(down) and max(hidden, top_k * width) <= MOST_INPUTS
    extra, gate = shared or (None, None)
    x, weights, choices, _, gates = routes = route(x, logits, top_k, normalize, not is_few, gate, norm)
    if is_few and isinstance(gate_up, Quantized) and isinstance(down, Quantized):
        each_row(x, gate_up, inner := x.new_empty(pairs, width), choices=choices, shares=weights)
        each_row(inner.view(tokens, -1), down, total, adds=True, choices=choices, shared=(extra, gates))
        return
    inner = times_experts(x, gate_up, routes, top_k, gated=True)
    add_pairs(total, times_experts(inner, down, routes, top_k, gated=False), top_k, extra, gates)
