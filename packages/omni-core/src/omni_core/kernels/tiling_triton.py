"""How a matrix product is cut into programs. The kernels' choices were measured on an H100."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained


class Tiling(NamedTuple):
    """A program's rows, outputs, and inputs at a time."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 4

    def grid(self, rows: int, outputs: int) -> tuple[int]:
        return (triton.cdiv(rows, self.m) * triton.cdiv(outputs, self.n),)

    def options(self, x: torch.Tensor, weights: int = 1) -> dict[str, Any]:
        """For a chained launch, with no more stages than the card's shared memory holds."""
        stage = (self.m + weights * self.n) * self.k * x.element_size()
        stages = self.stages if x.is_cpu else min(self.stages, _shared_bytes(x.device.index) // stage)
        return {"num_warps": self.warps, "num_stages": stages, **chained()}


@triton.jit
def below(i: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that the compiler can drop where the blocks fit."""
    return (i < LIMIT) | (LIMIT % BLOCK == 0)


@cache
def _shared_bytes(device: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]
