"""A pipeline's networks in the stage's memory. The libraries read the files, since they know their older
layouts. The tensors are copied from there, so that a sleep and an update work as in any stage."""

import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import accelerate
import diffusers
import torch
import transformers
from torch import nn

from omni_core.errors import ConfigError, first_line
from omni_core.hub import read_config
from omni_core.kernels.matmul.weight import Weight
from omni_core.stage import StageContext
from omni_core.weights.checkpoint import Checkpoint, Shards
from omni_core.weights.dummy import random_values
from omni_core.weights.loader import LoadedModel
from omni_models.diffusion.index import quiet, weight_files


class _Files:
    """`Shards` for one network's folder. Names begin with the part's, as in "transformer.proj_out.weight"."""

    packed: dict[str, Any] = {}

    def __init__(self, folder: Path, part: "_Network", stamp: str | None) -> None:
        self.folder, self._part = folder, part
        self.stamp = stamp or self._stamp()

    @cached_property
    def files(self) -> dict[str, Path]:
        return dict.fromkeys(self._part.views, self.folder) if weight_files(self.folder) else {}

    @property
    def is_intact(self) -> bool:
        return self._stamp() == self.stamp

    def check_whole(self) -> None:
        pass

    @quiet()
    def model(self) -> nn.Module:
        """The network on the CPU. Where the dtype is the files', its tensors are only mapped."""
        kind, (variant, _) = self._part.kind, weight_files(self.folder) or (None, [])
        for index in self.folder.glob("*.safetensors.index*.json"):
            if not all(
                str(file).endswith(".safetensors")
                for file in read_config(index, dict).get("weight_map", {}).values()
            ):
                raise ConfigError(f"{index} names pickled weights, which Omni does not read. Save it again.")
        dtype = {"torch_dtype" if issubclass(kind, diffusers.ModelMixin) else "dtype": self._part.dtype}
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        try:
            model, report = kind.from_pretrained(
                self.folder, use_safetensors=True, variant=variant, output_loading_info=True, **dtype
            )
        except Exception as error:  # The libraries and safetensors raise many types.
            raise ConfigError(
                f"{self.folder} cannot be read. Download or save it again. {first_line(error)}"
            ) from error
        if missing := report["missing_keys"]:
            raise ConfigError(
                f"{self.folder} lacks {len(missing)} tensors, first {min(missing)}. Save it again."
            )
        return model

    def read(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        tensors = self.model().state_dict(prefix=self._part.checkpoint.prefix) if names else {}
        for name in names:
            if name not in tensors or tensors[name].shape != self._part.views[name].shape:
                raise ConfigError(
                    f"{self.folder} does not match the model: {name} is missing or has another shape."
                )
            yield name, tensors[name]

    def _stamp(self) -> str:
        files = [(path.name, path.stat()) for path in (weight_files(self.folder) or (None, []))[1]]
        return hashlib.sha256(
            repr([(name, s.st_size, s.st_mtime_ns) for name, s in files]).encode()
        ).hexdigest()


class _Network(LoadedModel):
    unpacks = False

    def __init__(self, kind: Any, checkpoint: Checkpoint, context: StageContext) -> None:
        self.kind, self.dtype = kind, context.device.dtype
        super().__init__(checkpoint, context.options.load_format == "dummy")

    def index(self, root: str | Path, stamp: str | None = None) -> Shards:
        return cast(Shards, _Files(Path(root, self.checkpoint.subfolder), self, stamp))

    def check_shards(self, shards: Shards) -> None:
        """`_Files.read` checks them."""

    def is_unused(self, name: str) -> bool:
        return False

    def read(self, names: Collection[str]) -> None:
        if not self.is_dummy:
            return super().read(names)
        self.put((name, dummy_values(name, self.views[name])) for name in names)


def dummy_values(name: str, view: Weight) -> torch.Tensor:
    return random_values(name, view).add_(int(name.endswith(("gamma", "running_var"))))


def load_network(folder: Path, name: str, kind: Any, context: StageContext) -> nn.Module:
    tied: dict[str, str] = {}
    part = _Network(kind, Checkpoint(folder, f"{name}.", subfolder=name, tied=tied), context)
    model = _empty(kind, folder / name, part.dtype) if part.is_dummy else cast(_Files, part.shards).model()
    memory = context.device.memory
    memory.sleep_mode = context.sleep_mode
    names: dict[int, str] = {}
    for key, tensor in (stored := model.state_dict(prefix=f"{name}.", keep_vars=True)).items():
        if (first := names.setdefault(id(tensor), key)) != key:
            tied[key] = first
    placed: dict[int, Any] = {}
    for module in list(model.modules()):
        # cuDNN's fastest convolutions have the channels last, and pass that layout on.
        is_conv = context.device.is_ported and name == "vae" and type(module) is nn.Conv2d
        for key, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if id(old) not in placed:
                order = [0, 2, 3, 1] if is_conv and old.dim() == 4 else [*range(old.dim())]
                new = memory.empty(
                    "weights" if id(old) in names else "state", old.permute(order).shape, old.dtype
                )
                new = new.permute([order.index(axis) for axis in range(old.dim())])
                new = new if old.is_meta else new.copy_(old)
                placed[id(old)] = old, nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
            setattr(module, key, placed[id(old)][1])
    part.views = {key: placed[id(stored[key])][1] for key in names.values()}
    if part.is_dummy and memory.device.type != "meta":
        part.read(part.views)
    memory.models.append((model, part))
    context.device.release_spare()
    return model.eval()


def _empty(kind: Any, folder: Path, dtype: torch.dtype) -> nn.Module:
    """A network whose parameters have no storage, in the dtypes that `from_pretrained` would give them."""
    with accelerate.init_empty_weights(include_buffers=False):
        if issubclass(kind, diffusers.ModelMixin):
            model = kind.from_config(kind.load_config(folder))
        else:
            model = kind(kind.config_class.from_pretrained(folder))
    getattr(model, "tie_weights", lambda: None)()
    is_wide = issubclass(kind, diffusers.ModelMixin) or dtype == torch.float16
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or () if is_wide else ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and wide.isdisjoint(name.split(".")):
            tensor.data = tensor.data.to(dtype)
    return model
