"""The gate of a SwiGLU layer."""

import torch
from torch.nn import functional as F

from omni_core.kernels.dispatch import Kernel


@Kernel
def silu_gate(x: torch.Tensor) -> torch.Tensor:
    """`[tokens, 2 * width]`, the gate's half first, to `[tokens, width]`."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up
