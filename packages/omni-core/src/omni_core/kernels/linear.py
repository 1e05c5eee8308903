"""A decoder's matrix products, for `x` of `[tokens, inputs]` and `weight` of `[outputs, inputs]`.

PyTorch gives a CPU's float32 products to MKL, which takes up to twice as long as oneDNN on an AMD processor.
"""

import torch
from torch.nn import functional as F

HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
SMALLEST_WEIGHT = 1 << 18
"""In elements. Below it, calling oneDNN costs more than it saves."""


def _suits_onednn(weight: torch.Tensor) -> bool:
    return HAS_BOTH and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if _suits_onednn(weight):
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


def add_linear(total: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    """`total += linear(x, weight)`, which a GPU does in one kernel."""
    if _suits_onednn(weight):
        total += linear(x, weight)
    else:
        total.addmm_(x, weight.T)
