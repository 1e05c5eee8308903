"""The products of `kernels.matmul.linear`, with adapters. A step without any runs those themselves."""

import torch
from torch import nn

from omni_core.kernels.dispatch import Kernel
from omni_core.kernels.lora.low_rank import LowRank, low_rank_product
from omni_core.kernels.matmul import linear as base
from omni_core.kernels.matmul.linear import Normed
from omni_core.kernels.matmul.weight import Weight


def project(
    x: torch.Tensor,
    weight: Weight,
    lora: LowRank | None,
    bias: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    if lora:
        return project_adapted(x, weight, lora, bias, norm, gated)
    return base.project(x, weight, bias, norm, gated)


def add_projected(
    total: torch.Tensor,
    x: torch.Tensor,
    weight: Weight,
    lora: LowRank | None,
    scale: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
) -> Normed:
    if lora:
        assert scale is None, "No model with layer scales takes adapters."
        return add_adapted(total, x, weight, lora, norm)
    return base.add_projected(total, x, weight, scale, norm)


def _add_adapters(out: torch.Tensor, x: torch.Tensor, lora: LowRank) -> torch.Tensor:
    repeat = len(x) // len(lora.rows.slots)
    slots, scales = lora.rows.slots.repeat_interleave(repeat), lora.rows.scales.repeat_interleave(repeat)
    for slot in set(slots.tolist()) - {-1}:
        [own] = (slots == slot).nonzero(as_tuple=True)
        added = low_rank_product(x[own], lora.down[slot], lora.up[slot], lora.widths) * scales[own, None]
        out.index_add_(0, own, added.to(out.dtype))
    return out


@Kernel
def project_adapted(
    x: torch.Tensor,
    weight: Weight,
    lora: LowRank,
    bias: torch.Tensor | None = None,
    norm: nn.RMSNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    x = base.normalize.plain(x, norm) if norm else x
    out = _add_adapters(base.linear(x, weight, bias), x, lora)
    return base.silu_gate.plain(out) if gated else out


@Kernel
def add_adapted(
    total: torch.Tensor, x: torch.Tensor, weight: Weight, lora: LowRank, norm: nn.RMSNorm | None = None
) -> Normed:
    return base.add_projected.plain(_add_adapters(total, x, lora), x, weight, None, norm)
