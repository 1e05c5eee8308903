"""A mixture of SwiGLU experts, as grouped matrix products."""

import torch
from torch import nn
from torch.nn import functional as F

from omni_core.kernels.dispatch import Kernel
from omni_core.kernels.matmul.linear import Normed, linear, silu_gate
from omni_core.kernels.matmul.weight import Quantized, Weight


def grouped(x: torch.Tensor, stack: Weight, ends: torch.Tensor) -> torch.Tensor:
    """Each expert times its rows of `x`, which end at `ends`. Only experts that have rows are decoded."""
    if not isinstance(stack, Quantized):
        return F.grouped_mm(x, stack.to(x.dtype).mT, offs=ends)
    queues = x.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(rows, stack[expert]) for expert, rows in enumerate(queues) if len(rows)])


def choose(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, ...]:
    """Each token's weights `[tokens, top_k]`. Then, for those choices sorted by expert: their experts, their
    places among the flattened weights, and where each expert's end."""
    weights, experts = logits.float().softmax(-1).topk(top_k)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    experts, order = experts.flatten().sort()
    numbers = torch.arange(logits.shape[1], device=logits.device)
    return weights, experts, order, torch.searchsorted(experts, numbers, right=True, out_int32=True)


@Kernel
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
    """Add to `total` each token of `x` `[tokens, hidden]`, through the `top_k` experts its `logits` favour.

    `gate_up` is `[experts, 2 * width, hidden]` and `down` `[experts, hidden, width]`. With `normalize`
    the chosen experts' weights add up to 1. `shared` is one more expert's output, and the gate
    `[1, hidden]` whose sigmoid is its weight. `x` is read through `norm`, and may be `total` itself. All are
    contiguous. `x` and `total` may be float32 where the weights are float16.
    """
    x = Normed(x, norm).applied()
    weights, _, order, ends = choose(logits, top_k, normalize)
    inner = silu_gate.plain(grouped(x[order // top_k], gate_up, ends))
    outputs = grouped(inner, down, ends)[order.argsort()].unflatten(0, (-1, top_k))
    mixed = (outputs * weights[..., None].to(x.dtype)).sum(1)
    if shared:
        mixed.addcmul_(shared[0], linear(x, shared[1]).sigmoid())
    total += mixed
