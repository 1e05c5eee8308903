"""LoRA adapters. The pipeline's class converts their layouts, and hooks apply one in its batch's turns."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from omni_core.adapters import Adapter, AdapterFit, AdapterUse
from omni_core.errors import InvalidRequestError, first_line
from omni_models.diffusion.index import Index

_FACTOR = re.compile(r"(.+?)[._]lora(?:_linear_layer)?[._](A|B|down|up)(?:\.default)?\.weight")
_RENAMES = (
    (r"\.processor\.", "."),
    (r"\.to_out$", ".to_out.0"),
    (r"\.to_(\w+)(\.0)?$", r".\1_proj"),
    (r"\.text_model", ""),
)
"""From older names of a layer to today's. They are tried in turn, each on top of the last."""


class Delta(NamedTuple):
    """What is added to a layer's weight: `up @ down * scale`."""

    layer: nn.Module
    down: torch.Tensor
    up: torch.Tensor
    scale: float


class Adapters:
    def __init__(self, index: Index, networks: Mapping[str, nn.Module]) -> None:
        self._pipeline, self._networks = index.pipeline, networks
        self._denoiser = "unet" if "unet" in networks else "transformer"
        self._layers = {
            path: layer
            for name, network in networks.items()
            for path, layer in network.named_modules(prefix=name)
            if type(layer) in (nn.Linear, nn.Conv2d)
        }
        self._loaded: dict[int, list[Delta]] = {}

    def load(self, adapter: Adapter) -> AdapterFit:
        files = [name for name in adapter.files if name.endswith(".safetensors")]
        if len(files) > 1:
            raise InvalidRequestError(f"It has {len(files)} .safetensors files. Give the path of one.")
        try:
            tensors = safetensors.torch.load(data := adapter.files[files[0]])
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
            config = json.loads(
                adapter.files.get("adapter_config.json") or header.get("lora_adapter_metadata", "{}")
            )
            self._loaded[adapter.key] = self._deltas(self._converted(tensors), config)
        except InvalidRequestError:
            raise
        except Exception as error:  # The converters raise many types for a file of another model.
            raise InvalidRequestError(
                f"It is damaged, or was made for another model. {first_line(error)}"
            ) from error
        return AdapterFit(used=[*tensors])

    def drop(self, key: int) -> None:
        self._loaded.pop(key, None)

    def on_device(self, use: AdapterUse) -> list[Delta]:
        """A copy for one batch."""
        return [
            Delta(layer, down.to(layer.weight), up.to(layer.weight), scale * use.scale)  # type: ignore[arg-type]
            for layer, down, up, scale in self._loaded[use.key]
        ]

    def _converted(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The tensors, and any alphas, under names that `_path` knows."""
        if any("dora_scale" in name or "magnitude" in name for name in tensors):
            raise InvalidRequestError("It is a DoRA. Merge it into the model, or train a plain LoRA.")
        if all(map(self._path, tensors)):
            return tensors
        unet = {"unet_config": self._networks["unet"].config} if "unet" in self._networks else {}
        found = self._pipeline.lora_state_dict(dict(tensors), **unet)
        return {**found[0], **(found[1] or {})} if isinstance(found, tuple) else found

    def _path(self, name: str) -> str | None:
        """The layer that a tensor is for."""
        bare = name.removeprefix("base_model.model.").removesuffix(".alpha")
        path = factor[1] if (factor := _FACTOR.fullmatch(bare)) else bare if name.endswith(".alpha") else ""
        path = path if path.partition(".")[0] in self._networks else f"{self._denoiser}.{path}"
        for old, new in _RENAMES:
            path = path if path in self._layers else re.sub(old, new, path)
        return path if path in self._layers else None

    def _deltas(self, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> list[Delta]:
        by_layer: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if (path := self._path(name)) is None:
                raise InvalidRequestError(f"{name!r:.200} is no LoRA factor of a layer of this model.")
            factor = _FACTOR.fullmatch(name)
            by_layer[path]["alpha" if not factor else "down" if factor[2] in ("A", "down") else "up"] = tensor
        deltas = []
        for path, own in by_layer.items():
            if not own.keys() >= {"down", "up"}:
                raise InvalidRequestError(f"It lacks a factor for {path}.")
            layer, down, up = self._layers[path], own["down"], own["up"]
            (outputs, *inputs), rank = layer.weight.shape, len(down)
            if down.shape != (rank, *inputs) or up.shape != (outputs, rank, *[1] * (len(inputs) - 1)):
                raise InvalidRequestError(f"Its factors for {path} do not fit that layer's shape.")
            # The settings that diffusers saves begin with their network's name.
            settings = {
                key.removeprefix(path.partition(".")[0] + "."): value for key, value in config.items()
            }
            patterns = (settings.get("alpha_pattern") or {}).items()
            alphas = [alpha for end, alpha in patterns if path.endswith("." + end.lstrip("^"))]
            alpha = own.get("alpha", alphas[0] if alphas else settings.get("lora_alpha", rank))
            scale = float(alpha) / (rank**0.5 if settings.get("use_rslora") else rank)
            if not all((factor.float() * scale).isfinite().all() for factor in (down, up)):
                raise InvalidRequestError(f"Its factors for {path} are not finite.")
            deltas.append(Delta(layer, down, up, scale))
        if not deltas:
            raise InvalidRequestError("It has no LoRA factors for this model.")
        return deltas


@contextmanager
def applied(deltas: list[Delta]) -> Iterator[None]:
    with ExitStack() as hooks:
        for delta in deltas:
            hooks.enter_context(delta.layer.register_forward_hook(partial(_add, delta)))
        yield


def _add(delta: Delta, layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, nn.Conv2d):
        low = F.conv2d(inputs[0], delta.down, None, layer.stride, layer.padding, layer.dilation)
        return output.add(F.conv2d(low, delta.up), alpha=delta.scale)
    return output.add(F.linear(F.linear(inputs[0], delta.down), delta.up), alpha=delta.scale)
