"""Chooses the kernels for a product with adapters. A small step is bound by their number: it has one more
than without adapters, or none before a norm. A large step, and quantized weights, have two more."""

from typing import TypeGuard

import torch
from torch import nn

from omni_core.kernels.lora import residual_triton as residual
from omni_core.kernels.lora.expand_triton import each_row, times_matrix
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.lora.shrink_triton import shrink
from omni_core.kernels.matmul import linear_triton as base
from omni_core.kernels.matmul.linear import VECTOR_ROWS, Normed
from omni_core.kernels.matmul.weight import Weight
from omni_core.kernels.tiling_triton import on_tensor_cores

MOST_FUSED_ROWS = 128


def _by_row(weight: Weight, x: torch.Tensor, gated: bool = False) -> TypeGuard[torch.Tensor]:
    is_small = len(x) <= VECTOR_ROWS and x.shape[1] << gated <= base.MOST_VECTOR_WEIGHTS
    return is_small and isinstance(weight, torch.Tensor)


def _is_fused(weight: Weight, x: torch.Tensor) -> TypeGuard[torch.Tensor]:
    """Float16 weights have float32 adapters, which cannot share their steps on tensor cores."""
    is_dense = isinstance(weight, torch.Tensor) and x.dtype == weight.dtype != torch.float16
    return is_dense and len(x) <= MOST_FUSED_ROWS and (x.is_cpu or on_tensor_cores(x))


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
    if _by_row(weight, x, gated):
        each_row(x, shrunk, weight, lora, out, bias)
    elif _is_fused(weight, x):
        times_matrix(x, shrunk, weight, lora, out, bias)
    else:
        times_matrix(x, shrunk, None, lora, out, before=base.project(x, weight, bias))
    return out


def add_adapted(
    total: torch.Tensor, x: torch.Tensor, weight: Weight, lora: LowRank, norm: nn.RMSNorm | None = None
) -> Normed:
    if norm and len(x) > VECTOR_ROWS and _is_fused(weight, x) and residual.takes(lora):
        return Normed(residual.add_and_normalize(total, x, weight, lora, norm), None)
    _, shrunk = shrink(x, lora)
    if _by_row(weight, x):
        each_row(x, shrunk, weight, lora, total, adds=True)
    elif _is_fused(weight, x):
        times_matrix(x, shrunk, weight, lora, total, before=total)
    else:
        times_matrix(x, shrunk, None, lora, total, before=total)
        return base.add_projected(total, x, weight, None, norm)
    return Normed(total, norm)
