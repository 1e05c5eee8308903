"""The matrices of a model that take adapters, and where each lies in a slot.

A module says which it has with `adaptable() -> dict[str, Adaptable]`. With `enable_lora`, the runner sets
each of those attributes to a `LowRank`, which the module passes to the products of `kernels.lora`.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import nn

from omni_core.weights.loader import LoadedModel

__all__ = ["Adaptable"]

ALIGNMENT = 64
"""Each tensor of a slot begins at a multiple of so many elements."""


class Adaptable(NamedTuple):
    inputs: int
    widths: dict[str, int]
    """The outputs of each layer that the matrix fuses, by its name below the module. "" is the module."""
    experts: int = 0
    """For a stack of experts, whose layers are then called `experts.NUMBER.NAME`."""


class Target(NamedTuple):
    module: nn.Module
    attribute: str
    path: str
    """The module's name in the checkpoint."""
    matrix: Adaptable
    rank: int
    offset: int = 0

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of a slot's `LowRank.down` and `LowRank.up`."""
        inputs, widths, experts = self.matrix
        stack = (experts,) if experts else ()
        return (*stack, len(widths), self.rank, inputs), (*stack, sum(widths.values()), self.rank)

    @property
    def size(self) -> int:
        return sum(map(_aligned, self.shapes))

    def views(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`down` and `up` within `[..., size]`."""
        down, up = self.shapes
        return (
            flat[..., : math.prod(down)].unflatten(-1, down),
            flat[..., _aligned(down) :][..., : math.prod(up)].unflatten(-1, up),
        )


def find_targets(
    model: nn.Module, loaded: Iterable[tuple[nn.Module, LoadedModel]], rank: int, only: Collection[str] | None
) -> list[Target]:
    """Those of `model`, under the names that it was `loaded` by. `only` has last parts of layers' names.
    Experts lie last in a slot, so that an adapter without any is one run of memory."""
    own, found = set(model.modules()), list[Target]()
    for root, part in loaded:
        for path, module in root.named_modules():
            if module in own and (adaptable := getattr(module, "adaptable", None)):
                name = (part.checkpoint.prefix + path).rstrip(".")
                found += [Target(module, key, name, matrix, rank) for key, matrix in adaptable().items()]
    if only is not None:
        found = [target for target in found if not _last_names(target).isdisjoint(only)]
    targets, offset = [], 0
    for target in sorted(found, key=lambda one: bool(one.matrix.experts)):
        targets.append(target._replace(offset=offset))
        offset += target.size
    return targets


def _last_names(target: Target) -> set[str]:
    own = [part for part in target.path.split(".") if not part.isdigit()][-1]
    return {name or own for name in target.matrix.widths}


def _aligned(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT
