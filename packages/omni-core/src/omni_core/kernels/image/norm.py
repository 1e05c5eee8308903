"""A group norm and its activation. PyTorch's is slow for one image, and leaves the channels-last layout."""

import torch
from torch.nn import functional as F

from omni_core.kernels.dispatch import Kernel


@Kernel
def group_norm_silu(
    x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    """`x` is `[images, channels, height, width]`, best with its channels last in memory."""
    return F.silu(F.group_norm(x, groups, weight, bias, eps))
