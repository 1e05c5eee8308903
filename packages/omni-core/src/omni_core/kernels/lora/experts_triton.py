"""The experts' own products run as ever, but ungated. Then each pair of a token and an expert adds its
adapter's product: pairs that share both a slot and an expert are too few for tensor cores."""

import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained, follow
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.matmul.experts_triton import FEW_TOKENS, add_pairs, times_experts
from omni_core.kernels.matmul.linear_triton import silu_gate
from omni_core.kernels.matmul.routing_triton import Routes, route
from omni_core.kernels.matmul.weight import Quantized, Weight
from omni_core.kernels.tiling_triton import below


@triton.jit
def _adapt_pair(
    x: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    slot_stride: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Add to one part of one pair's outputs, for 16 ranks at a time."""
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, scale = tl.load(slots + pair // TOP_K).to(tl.int64), tl.load(scales + pair // TOP_K)
    follow()
    if slot < 0:
        return
    expert, scale = tl.load(choices + pair).to(tl.int64), scale * tl.load(shares + pair)
    down += slot * slot_stride + (expert * PARTS + part) * (RANK * INPUTS)
    up += slot * slot_stride + (expert * PARTS + part) * (WIDTH * RANK)
    out += (pair * PARTS + part) * WIDTH
    for first in range(0, RANK, 16):
        r, sums = first + tl.arange(0, 16), tl.zeros([16, K], tl.float32)
        for start in tl.static_range(0, INPUTS, K):
            k = start + tl.arange(0, K)[None, :]
            a = tl.load(x + pair * INPUTS + k, below(k, INPUTS, K), 0.0).to(tl.float32)
            sums += a * tl.load(down + r[:, None] * INPUTS + k, below(k, INPUTS, K), 0.0).to(tl.float32)
        shrunk = tl.sum(sums, 1)[None, :] * scale
        for start in tl.static_range(0, WIDTH, K):
            n = start + tl.arange(0, K)
            wanted = below(n, WIDTH, K)
            lines = tl.load(up + n[:, None] * RANK + r[None, :], wanted[:, None], 0.0).to(tl.float32)
            tl.store(out + n, tl.load(out + n, wanted).to(tl.float32) + tl.sum(lines * shrunk, 1), wanted)
        tl.debug_barrier()  # Other threads may read these outputs in the next turn.


def _times(
    x: torch.Tensor, stack: Weight, lora: LowRank | None, routes: Routes, choices: torch.Tensor, top_k: int
) -> torch.Tensor:
    """`x` has a row for each pair, and `choices` each pair's expert."""
    out = times_experts(x, stack, routes, top_k, gated=False)
    if lora:
        _, _, parts, rank, inputs = lora.down.shape
        _adapt_pair[len(x), parts](
            *(x, lora.down, lora.up, out, choices, routes.shares, lora.rows.expert_slots, lora.rows.scales),
            *(lora.down.stride(0), inputs, lora.widths[0], parts, rank, top_k, 512),
            **chained(),
        )
    return out


def add_adapted_experts(
    total: torch.Tensor,
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    top_k: int,
    normalize: bool,
    loras: tuple[LowRank | None, LowRank | None],
) -> None:
    routes = by_pair = route(x, logits, top_k, normalize, False, None, None)
    if len(x) > FEW_TOKENS or isinstance(gate_up, Quantized) or isinstance(down, Quantized):
        routes = route(x, logits, top_k, normalize, True, None, None)
    unweighted = routes._replace(shares=torch.ones_like(routes.shares))
    rows = x[:, None].expand(-1, top_k, -1).flatten(0, 1).contiguous()
    inner = silu_gate(_times(rows, gate_up, loras[0], unweighted, by_pair.choices, top_k))
    add_pairs(total, _times(inner, down, loras[1], routes, by_pair.choices, top_k), top_k)
