import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Put each (token, choice) pair in its expert's queue, in any order: the result is the same."""
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # Even a row of NaN must choose distinct experts, or a queue would overflow.
    x = tl.where(expert < EXPERTS, tl.where(tl.abs(x) < 1e30, x, 0.0), float("-inf"))
    ahead = (x[None, :] > x[:, None]) | ((x[None, :] == x[:, None]) & (expert[None, :] < expert[:, None]))
    rank = tl.sum(ahead.to(tl.int32), 1)
    chosen, share = rank < TOP_K, tl.exp(x - tl.max(x))
    share /= tl.sum(tl.where(chosen, share, 0.0) if NORMALIZE else share)
    tl.store(weights + token * TOP_K + rank, share, chosen)
    place = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(queues + expert * tokens + place, token * TOP_K + rank, chosen)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor,
    matrices: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    out: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Some columns of one expert, for all of its queue. An expert that nobody chose is never read."""
    n, expert = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1)
    count = tl.load(counts + expert)
    columns = matrices + expert.to(tl.int64) * ((2 if GATED else 1) * OUTPUTS * INPUTS) + n[None, :] * INPUTS
    for first in range(0, count, M):
        m = first + tl.arange(0, M)
        pairs = tl.load(queues + expert * tokens + m, m < count, 0)
        rows = x + (pairs // TOP_K if GATED else pairs)[:, None] * INPUTS
        total, up = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
        for start in range(0, INPUTS, K):
            k = start + tl.arange(0, K)
            a = tl.load(rows + k[None, :], (m < count)[:, None] & (k < INPUTS)[None, :], 0.0)
            inside = (k < INPUTS)[:, None] & (n < OUTPUTS)[None, :]
            total = tl.dot(a, tl.load(columns + k[:, None], inside, 0.0), total, input_precision="ieee")
            if GATED:
                b = tl.load(columns + OUTPUTS * INPUTS + k[:, None], inside, 0.0)
                up = tl.dot(a, b, up, input_precision="ieee")
        if GATED:
            total *= tl.sigmoid(total) * up
        else:
            total *= tl.load(weights + pairs)[:, None]
        tl.store(
            out + pairs[:, None] * OUTPUTS + n[None, :], total, (m < count)[:, None] & (n < OUTPUTS)[None, :]
        )


def mix_experts(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    top_k: int,
    normalize: bool,
) -> torch.Tensor:
    tokens, (experts, hidden, width) = len(x), down.shape
    weights = x.new_empty(tokens * top_k, dtype=torch.float32)
    counts = x.new_zeros(experts, dtype=torch.int32)
    queues = x.new_empty(experts, tokens, dtype=torch.int32)
    block = triton.next_power_of_2(experts)
    _route[(tokens,)](logits, weights, counts, queues, tokens, experts, top_k, normalize, block)
    if x.dtype == torch.float32:
        m, n, k = 16, 32, 32
    else:
        m, n, k = (16, 32, 128) if tokens <= 128 else (64, 64, 64)
    for matrices, inputs, outputs, gated in ((gate_up, hidden, width, True), (down, width, hidden, False)):
        out = x.new_empty(tokens * top_k, outputs)
        _project[triton.cdiv(outputs, n), experts](
            x,
            matrices,
            weights,
            counts,
            queues,
            out,
            tokens,
            inputs,
            outputs,
            top_k,
            gated,
            m,
            n,
            k,
            num_stages=4,
        )
        x = out
    return x.view(tokens, top_k, hidden).sum(1)
