"""Matches a trainer's named tensors to a model's stored ones, and checks them."""

import re
from collections.abc import Iterator

import torch

from omni_core.errors import InvalidRequestError
from omni_core.weights.loader import LoadedModel

__all__ = ["check_tensor", "check_values", "stored_name", "stored_views"]

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
"""In memory, Transformers stacks the experts, and puts each one's gate above its up projection."""
_CHUNK = 1 << 24


def stored_name(part: LoadedModel, name: str) -> str:
    """The checkpoint's name for a tensor, or for the first of those it is fused from."""
    if name not in part.views and (fused := _FUSED.fullmatch(name)):
        return f"{fused[1]}.0.{fused[2].removesuffix('_up')}_proj.weight"
    return part.checkpoint.tied.get(name, name)


def stored_views(part: LoadedModel, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """A checked tensor as views under the checkpoint's names."""
    if name not in part.views and (fused := _FUSED.fullmatch(name)):
        kinds = fused[2].split("_")
        for number, expert in enumerate(tensor):
            for kind, view in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{fused[1]}.{number}.{kind}_proj.weight", view
    else:
        yield stored_name(part, name), tensor


def check_tensor(part: LoadedModel, name: str, tensor: torch.Tensor) -> None:
    view = part.views[stored_name(part, name)]
    shape = list(view.shape)
    if name not in part.views and (fused := _FUSED.fullmatch(name)):
        experts = 0
        while f"{fused[1]}.{experts}.down_proj.weight" in part.views:
            experts += 1
        shape = [experts, shape[0] * len(fused[2].split("_")), shape[1]]
    if list(tensor.shape) != shape:
        raise InvalidRequestError(f"{name} is {list(tensor.shape)}, but the model's is {shape}.")
    check_values(name, tensor, view.dtype)


def check_values(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.layout != torch.strided or tensor.is_floating_point() != dtype.is_floating_point:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise InvalidRequestError(f"{name} is {kind}, but the model's is a dense {dtype}. Convert it.")
    if tensor.is_meta or not tensor.is_floating_point() or not tensor.numel():
        return
    rows = torch.atleast_1d(tensor)
    for chunk in rows.split(max(1, _CHUNK // rows[0].numel())):
        # Both ends are NaN if any value is. Nothing reduces one-byte floats.
        ends = torch.stack(torch.aminmax(chunk if chunk.itemsize > 1 else chunk.float()))
        if not ends.cpu().to(dtype).double().isfinite().all():
            raise InvalidRequestError(f"{name} holds values that are not finite as {dtype}.")
