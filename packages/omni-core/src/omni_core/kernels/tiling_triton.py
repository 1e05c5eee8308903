"""How a matrix product is cut into programs. The kernels' choices were measured on an H100, and shrink to
what another card holds."""

import sys
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained


class Card(NamedTuple):
    shared_bytes: int
    """The shared memory that one program may have."""
    has_mma: bool
    """Whether Triton uses its tensor cores, which it does from Ampere on."""


def card(x: torch.Tensor) -> Card:
    """The card that `x` is on. Triton's interpreter, on a CPU, has no limit."""
    return Card(sys.maxsize, True) if x.is_cpu else _card(x.device.index)


@cache
def _card(device: int) -> Card:
    driver = triton.runtime.driver.active
    shared_bytes = driver.utils.get_device_properties(device)["max_shared_mem"]
    return Card(shared_bytes, driver.get_current_target().arch >= 80)


def on_tensor_cores(x: torch.Tensor) -> bool:
    """Whether `tl.dot` multiplies `x` on tensor cores. If not it computes in float32 registers, which hold
    only small tiles."""
    return x.dtype != torch.float32 and card(x).has_mma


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
        """The options of a chained launch, with no more stages than the card's shared memory holds."""
        stage = (self.m + weights * self.n) * self.k * x.element_size()
        stages = min(self.stages, card(x).shared_bytes // stage)
        return {"num_warps": self.warps, "num_stages": stages, **chained()}


@triton.jit
def below(i: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that the compiler can drop where the blocks fit."""
    return (i < LIMIT) | (LIMIT % BLOCK == 0)
