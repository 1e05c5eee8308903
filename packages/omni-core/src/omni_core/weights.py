"""The one loader. It copies a checkpoint into a model's existing tensors, so graphs stay valid.

A module may define two methods:

- `stored() -> dict[str, Tensor]`: views of its tensors under the names and in the shapes that
  checkpoints use. This is how fused and transposed weights load without a conversion. It speaks for
  the module's own tensors; children are asked in turn.
- `derive() -> None`: recompute, in place, whatever it computes from its weights.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from omni_core.errors import ConfigError
from omni_core.stage import StageContext

__all__ = ["Checkpoint", "load_model", "stored_tensors"]

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors under `prefix` in a folder's safetensors files."""

    folder: str | Path
    prefix: str = ""
    unused: tuple[str, ...] = ()
    """Beginnings of names (after `prefix`) that the model has no use for. Any other stray is an error."""


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every tensor the model reads from a checkpoint, as a writable view in the checkpoint's shape."""
    views: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules():
        if stored := getattr(module, "stored", None):
            own = stored()
        else:
            buffers = module.named_buffers(recurse=False)
            own = dict(module.named_parameters(recurse=False))
            own |= {name: b for name, b in buffers if name not in module._non_persistent_buffers_set}
        views |= {f"{path}.{name}" if path else name: view for name, view in own.items()}
    return views


def load_model(
    build: Callable[[], M], checkpoint: Checkpoint, context: StageContext, dtype: torch.dtype | None = None
) -> M:
    """Build a model without storage, allocate it on the stage's device and fill it."""
    with torch.device("meta"):
        model = build().eval()
    context.device.memory.materialize(model, dtype or context.device.dtype)
    with torch.no_grad():
        views = stored_tensors(model)
        if context.options.load_format == "dummy":
            for name, view in views.items():
                _randomize(checkpoint.prefix + name, view)
        else:
            _copy(checkpoint, views)
        for module in model.modules():
            getattr(module, "derive", lambda: None)()
    return model


def _read(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    files = sorted(Path(checkpoint.folder).glob("model*.safetensors"))
    if not files:
        raise ConfigError(
            f"{checkpoint.folder} holds no model*.safetensors. Download the weights, or use "
            "load_format='dummy' for random ones."
        )
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    if key.startswith(checkpoint.prefix):
                        yield key.removeprefix(checkpoint.prefix), file.get_tensor(key)
        except SafetensorError as error:
            raise ConfigError(f"{path} is damaged ({error}). Download it again.") from error


def _copy(checkpoint: Checkpoint, views: dict[str, torch.Tensor]) -> None:
    missing = set(views)
    where = f"{checkpoint.folder} does not match its config.json"
    for name, tensor in _read(checkpoint):
        if name not in views:
            if name.startswith(checkpoint.unused):
                continue
            raise ConfigError(f"{where}: the model has no tensor {checkpoint.prefix}{name}.")
        if tensor.shape != views[name].shape:
            raise ConfigError(
                f"{where}: {checkpoint.prefix}{name} is {list(tensor.shape)}, not {list(views[name].shape)}."
            )
        views[name].copy_(tensor)
        missing.discard(name)
    if missing:
        raise ConfigError(
            f"{where}: {len(missing)} tensors are missing, first {checkpoint.prefix}{min(missing)}."
        )


def _randomize(name: str, view: torch.Tensor) -> None:
    """Values that keep activations near unit size, the same in every process for one kind of device."""
    seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
    generator = torch.Generator(view.device).manual_seed(seed)
    noise = torch.randn(view.shape, generator=generator, device=view.device)
    if view.dim() == 3:
        # A vocoder's long chain of convolutions would end in clipped sound: pass no offset, and less gain.
        noise -= noise.mean(2, keepdim=True) * (view.shape[2] > 1)
        noise *= 0.76
    if view.dim() > 1:
        view.copy_(noise.mul_(view[0].numel() ** -0.5))
    elif name.endswith(("weight", "usage")):
        view.copy_(noise.mul_(0.1).add_(1))
    else:
        view.copy_(noise.mul_(0.1))
