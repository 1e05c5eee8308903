"""Matches a PEFT adapter's tensors with a model's matrices, and lays them out as in a slot."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from omni_core.adapters import AdapterFit
from omni_core.errors import InvalidRequestError
from omni_core.lora.peft import WRAPPER, Config, Pair, PeftAdapter
from omni_core.lora.targets import Target
from omni_core.weights.loader import LoadedModel

_STACK = re.compile(r"(.+\.experts)(\.base_layer)*")
"""A pair for all of a layer's experts, from `target_parameters`. A second one is under `base_layer`."""
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\.\w+)")


class Piece(NamedTuple):
    """One layer's factors, or those of a layer in each of some experts."""

    target: Target
    part: int
    experts: slice
    a: torch.Tensor
    """`[experts, rank, inputs]`"""
    b: torch.Tensor
    """`[experts, outputs, rank]`"""
    scaling: float
    name: str


class Fitter:
    def __init__(self, targets: Sequence[Target], parts: Sequence[LoadedModel], max_rank: int) -> None:
        self._parts, self._max_rank = parts, max_rank
        self._layers: dict[str, tuple[Target, int]] = {}
        self._stacks: dict[str, list[Target]] = {}
        for target in targets:
            path = f"{target.path}.experts" if target.matrix.experts else target.path
            for part, name in enumerate(target.matrix.widths):
                self._layers[f"{path}.{name}".rstrip(".")] = target, part
            if target.matrix.experts:
                self._stacks.setdefault(path, []).append(target)
        roots = {name.partition(".")[0] for name in self._layers}
        self._root = f"{roots.pop()}." if len(roots) == 1 else ""
        """What the names of an adapter lack if it was trained on this part of a model alone."""

    def fit(self, adapter: PeftAdapter) -> tuple[AdapterFit, list[Piece]]:
        """Pairs whose B is zero change nothing, so they have no pieces, and need no layer."""
        prefix = "" if any(layer.startswith(self._root) for layer in adapter.pairs) else self._root
        used, unused, pieces = list[str](), list[str](), list[Piece]()
        for layer, pair in adapter.pairs.items():
            own, is_zero = list(self._pieces(layer, prefix, pair, adapter.config)), not pair.b.any()
            used += pair.names if own else ()
            unused += () if own or is_zero else pair.names
            pieces += () if is_zero else own
        for name, tensor in adapter.others.items():
            (used if self._is_unchanged(name, prefix, tensor) else unused).append(name)
        return AdapterFit(used, unused), pieces

    def _pieces(self, layer: str, prefix: str, pair: Pair, config: Config) -> Iterator[Piece]:
        name, (stored, _), a, b = prefix + layer, *pair
        if (stack := _STACK.fullmatch(name)) and stack[1] in self._stacks:
            yield from self._stacked(stack[1].removeprefix(prefix), self._stacks[stack[1]], pair, config)
            return
        expert = _EXPERT.fullmatch(name)
        if not (found := self._layers.get(expert[1] + expert[3] if expert else name)):
            return
        (target, part), number = found, int(expert[2]) if expert else 0
        inputs, widths, experts = target.matrix
        outputs = [*widths.values()][part]
        if bool(expert) != bool(experts) or number >= max(experts, 1):
            return
        if a.dim() != 2 or a.shape[1] != inputs or b.shape != (outputs, len(a)):
            raise _misfit(pair, f"{inputs} inputs and {outputs} outputs")
        self._check_rank(stored, len(a))
        scaling = config.scaling(len(a), layer, f"{layer}.weight")
        yield Piece(target, part, slice(number, number + 1), a[None], b[None], scaling, stored)

    def _stacked(self, path: str, targets: Sequence[Target], pair: Pair, config: Config) -> Iterator[Piece]:
        """Only the shapes tell which of the layer's two stacks a pair is for. In A an expert's ranks are
        adjacent, and in B a rank's experts."""
        (stored, _), a, b = pair
        for target in targets if a.dim() == 2 else ():
            inputs, widths, experts = target.matrix
            if a.shape[1] == inputs and b.shape == (sum(widths.values()), len(a)) and not len(a) % experts:
                self._check_rank(stored, rank := len(a) // experts)
                scaling = config.scaling(rank, f"{path}.{'gate_up' if len(widths) > 1 else 'down'}_proj")
                lines = b.view(-1, rank, experts).permute(2, 0, 1).split([*widths.values()], 1)
                for part, own in enumerate(lines):
                    yield Piece(target, part, slice(None), a.view(experts, rank, -1), own, scaling, stored)
                return
        if len(targets) == 2:  # Otherwise it may be for the stack that `lora_target_modules` left out.
            inputs, widths, experts = targets[0].matrix
            raise _misfit(pair, f"{experts} experts between the widths {inputs} and {min(widths.values())}")

    def _check_rank(self, name: str, rank: int) -> None:
        if rank > self._max_rank:
            raise InvalidRequestError(
                f"{name} has rank {rank}, and max_lora_rank is {self._max_rank}. Start with a higher one."
            )

    def _is_unchanged(self, name: str, prefix: str, tensor: torch.Tensor) -> bool:
        """Whether it is the checkpoint's own. PEFT saves the embeddings beside an adapter on a head."""
        name = prefix + name.removeprefix(WRAPPER).replace(".base_layer.", ".")
        for part in self._parts:
            stored = part.checkpoint.tied.get(name, name)
            if stored in part.views and stored in part.shards.files and part.shards.is_intact:
                [(_, own)] = part.shards.read([stored])
                if isinstance(own, torch.Tensor) and own.shape == tensor.shape:
                    narrow = min(own.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
                    return torch.equal(own.to(narrow), tensor.to(narrow))
        return False


def _misfit(pair: Pair, layer: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{pair.names[0]} and its B are {list(pair.a.shape)} and {list(pair.b.shape)}, but the layer has "
        f"{layer}. Check which model it was trained on."
    )


def lay_out(pieces: Sequence[Piece], dtype: torch.dtype, pinned: bool) -> list[tuple[int, torch.Tensor]]:
    """Runs of a slot's memory, each with its offset. The rest of the slot is zeros."""
    targets = sorted({piece.target.offset: piece.target for piece in pieces}.items())
    ends = [0, *accumulate(target.size for _, target in targets)]
    flat = torch.zeros(ends[-1], dtype=dtype, pin_memory=pinned)
    views = {offset: target.views(flat[at:]) for (offset, target), at in zip(targets, ends, strict=False)}
    for target, part, experts, a, b, scaling, name in pieces:
        down, up = (view if target.matrix.experts else view[None] for view in views[target.offset])
        own_a = down[experts, part, : a.shape[1]].copy_(a)
        own_b = up.split([*target.matrix.widths.values()], 1)[part][experts, :, : a.shape[1]]
        if not (own_a.isfinite().all() and own_b.copy_(b.float() * scaling).isfinite().all()):
            raise InvalidRequestError(f"{name} or its B holds values that are not finite.")
    runs: list[list[int]] = []
    for (offset, target), at in zip(targets, ends, strict=False):
        if not runs or offset - runs[-1][0] != at - runs[-1][1]:
            runs.append([offset, at, at])
        runs[-1][2] += target.size
    return [(offset, flat[start:stop]) for offset, start, stop in runs]
