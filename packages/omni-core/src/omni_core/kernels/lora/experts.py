"""`kernels.matmul.experts`, for a step with adapters on the experts."""

import torch

from omni_core.kernels.dispatch import Kernel
from omni_core.kernels.lora.low_rank import LowRank, low_rank_product
from omni_core.kernels.matmul.experts import choose, grouped
from omni_core.kernels.matmul.linear import silu_gate
from omni_core.kernels.matmul.weight import Weight


@Kernel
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
    """`add_experts` without a shared expert or a norm. `loras` are those of `gate_up` and of `down`."""
    weights, experts, order, ends = choose(logits, top_k, normalize)
    tokens = order // top_k

    def times(rows: torch.Tensor, stack: Weight, lora: LowRank | None) -> torch.Tensor:
        out = grouped(rows, stack, ends)
        if lora:
            slots, scales = lora.rows.expert_slots[tokens], lora.rows.scales[tokens, None]
            for slot, expert in set(zip(slots.tolist(), experts.tolist(), strict=True)):
                if slot >= 0:
                    [own] = ((slots == slot) & (experts == expert)).nonzero(as_tuple=True)
                    a, b = lora.down[slot, expert], lora.up[slot, expert]
                    added = low_rank_product(rows[own], a, b, lora.widths) * scales[own]
                    out.index_add_(0, own, added.to(out.dtype))
        return out

    inner = silu_gate.plain(times(x[tokens], gate_up, loras[0]))
    outputs = times(inner, down, loras[1])[order.argsort()].unflatten(0, (-1, top_k))
    total += (outputs * weights[..., None].to(x.dtype)).sum(1)
