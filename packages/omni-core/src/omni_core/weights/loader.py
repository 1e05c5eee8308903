"""The one loader. It copies a checkpoint into a model's existing tensors, so graphs stay valid.

A module may define two methods:

- `stored() -> dict[str, Tensor]`: views of its tensors under the names and in the shapes that
  checkpoints use. This is how fused and transposed weights load without a conversion. It speaks for
  the module's own tensors; children are asked in turn.
- `derive() -> None`: recompute, in place, whatever it computes from its weights.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from omni_core.errors import ConfigError
from omni_core.stage import StageContext
from omni_core.weights.checkpoint import Checkpoint, Shards

M = TypeVar("M", bound=nn.Module)


class LoadedModel:
    """One model of a stage: its tensors by their whole names in a checkpoint, and where they come from."""

    def __init__(self, checkpoint: Checkpoint, views: Mapping[str, torch.Tensor], is_dummy: bool) -> None:
        self.checkpoint, self.views = checkpoint, views
        self._has_experts = any(".experts." in name for name in views)
        self.key = str(Path(checkpoint.subfolder, checkpoint.prefix))
        folder = Path(checkpoint.folder, checkpoint.subfolder)
        try:
            self.shards = Shards(folder)
        except ConfigError:
            if not is_dummy:
                raise
            self.shards = Shards(folder, stamp="damaged")  # Random weights need no files.
        self.settings = checkpoint.settings(checkpoint.folder)
        self.is_dummy = is_dummy
        """Whether `shards` only say which names there are, and the values are random."""

    @property
    def can_read(self) -> bool:
        return self.is_dummy or self.shards.is_intact

    def put(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            self.views[name].copy_(tensor)

    def read(self, names: Collection[str]) -> None:
        if self.is_dummy:
            for name in names:
                values = _random_values(name, self.views[name])
                if self._has_experts:
                    _keep_tokens_apart(name, values)
                self.views[name].copy_(values)
        else:
            self.put(self.shards.read(names))

    def is_unused(self, name: str) -> bool:
        starts = tuple(self.checkpoint.prefix + start for start in self.checkpoint.unused)
        # Older versions of Transformers saved each layer's rotary frequencies, which the config determines.
        return name.startswith(starts) or name.endswith("rotary_emb.inv_freq")

    def check_shards(self, shards: Shards) -> None:
        """Refuse files that do not hold exactly this model's tensors."""
        where = f"{shards.folder} does not match the model's config.json"
        stacks = {n: parts for n, parts in shards.stacks.items() if self._has_experts and n not in self.views}
        names = dict.fromkeys(part for name in shards.files for part in stacks.get(name, [name])).keys()
        for name in names:
            is_stray = name.startswith(self.checkpoint.prefix) and name not in self.views
            if is_stray and not self.is_unused(name):
                raise ConfigError(f"{where}: the model has no tensor {name}.")
        for name, tensor in shards.read(self.views.keys() & names):
            if tensor.shape != self.views[name].shape:
                raise ConfigError(
                    f"{where}: {name} is {list(tensor.shape)}, not {list(self.views[name].shape)}."
                )
        if missing := self.views.keys() - names:
            raise ConfigError(f"{where}: {len(missing)} tensors are missing, first {min(missing)}.")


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
    memory = context.device.memory
    memory.sleep_mode = context.sleep_mode  # Weights are the first thing that a stage allocates.
    memory.materialize(model, dtype or context.device.dtype)
    with torch.no_grad():
        views = {checkpoint.prefix + name: view for name, view in stored_tensors(model).items()}
        part = LoadedModel(checkpoint, views, context.options.load_format == "dummy")
        if not part.is_dummy:
            if not part.shards.files:
                raise ConfigError(
                    f"{part.shards.folder} holds no model*.safetensors. Download the weights, or use "
                    "load_format='dummy' for random ones."
                )
            part.check_shards(part.shards)
        part.read(views)
        derive(model)
    memory.models.append((model, part))
    # Or a small lasting buffer could be cut from a large temporary's segment, and keep all of it.
    context.device.release_spare()
    return model


def derive(model: nn.Module) -> None:
    for module in model.modules():
        getattr(module, "derive", lambda: None)()


def _random_values(name: str, view: torch.Tensor) -> torch.Tensor:
    """Values that keep activations near unit size, the same in every process for one kind of device."""
    seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
    generator = torch.Generator(view.device).manual_seed(seed)
    noise = torch.randn(view.shape, generator=generator, device=view.device)
    if view.dim() == 3:
        # A vocoder's long chain of convolutions would end in clipped audio: pass no offset, and less gain.
        noise -= noise.mean(2, keepdim=True) * (view.shape[2] > 1)
        noise *= 0.76
    if view.dim() > 1:
        return noise.mul_(view[0].numel() ** -0.5)
    return noise.mul_(0.1).add_(int(name.endswith(("weight", "usage"))))


def _keep_tokens_apart(name: str, values: torch.Tensor) -> None:
    """Scale what adds to the residual stream down to the size of an embedding, so that experts are chosen
    evenly. At full size, biases and attention's averages add much the same vector to every token, each layer
    amplifies it, and all tokens go to a few experts. A step then reads too few weights to be worth timing."""
    if name.endswith("bias"):
        values.zero_()
    elif name.endswith("down_proj.weight"):
        values.mul_(len(values) ** -0.5)
    elif name.endswith("o_proj.weight"):
        values.mul_(0.15 * len(values) ** -0.5)
