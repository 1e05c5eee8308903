"""Reads what PEFT saves, and refuses the variants of LoRA that are more than `scaling * B @ A`."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load

from omni_core.errors import InvalidRequestError, shown

CONFIG = "adapter_config.json"
WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.\w+)?\.weight")
"""A trainer's state dict also has the adapter's name, which PEFT leaves out when it saves."""
_UNSUPPORTED = re.compile(
    r"use_(?!rslora$).*|modules_to_save|lora_bias|trainable_token_indices|layer_replication"
    r"|alora_invocation_tokens|arrow_config|kasa_config"
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the model's own weights as they are."""


class Config(msgspec.Struct):
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None

    def scaling(self, rank: int, *names: str) -> float:
        """The factor on `B @ A` of a layer, which the patterns may know by any of `names`."""
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns for name in names if re.match(rf"(.*\.)?({key})$", name))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class Pair(NamedTuple):
    names: list[str]
    """What the file calls the two."""
    a: torch.Tensor
    """`[rank, inputs]`"""
    b: torch.Tensor
    """`[outputs, rank]`"""


class PeftAdapter(NamedTuple):
    config: Config
    pairs: dict[str, Pair]
    """By the layer's name in the model that was trained."""
    others: dict[str, torch.Tensor]
    """All other tensors, by their names in the files."""


def read(files: Mapping[str, bytes]) -> PeftAdapter:
    config, others = _config(files), dict[str, torch.Tensor]()
    halves = defaultdict[str, dict[str, tuple[str, torch.Tensor]]](dict)
    for file in sorted(files):
        for name, tensor in (
            read_tensors(file, files[file]) if file.endswith(".safetensors") else {}
        ).items():
            if not (match := _FACTOR.fullmatch(name)):
                others[name] = tensor
            elif match[2] in (own := halves[match[1].removeprefix(WRAPPER)]):
                raise InvalidRequestError(
                    f"It has {name} and {own[match[2]][0]}. Give one adapter at a time."
                )
            else:
                own[match[2]] = name, tensor
    return PeftAdapter(config, {layer: _pair(own) for layer, own in halves.items()}, others)


def read_tensors(file: str, content: bytes) -> dict[str, torch.Tensor]:
    try:
        return load(content)
    except (SafetensorError, KeyError, ValueError) as error:
        raise InvalidRequestError(f"{file} is damaged ({error}). Download or save it again.") from error


def _pair(halves: Mapping[str, tuple[str, torch.Tensor]]) -> Pair:
    if len(halves) < 2:
        [(name, _)] = halves.values()
        raise InvalidRequestError(f"It has {name}, but not the other of lora_A and lora_B.")
    for name, tensor in halves.values():
        if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.numel():
            raise InvalidRequestError(f"{name} is {tensor.dtype} {list(tensor.shape)}. Save it in float32.")
    return Pair([halves["A"][0], halves["B"][0]], halves["A"][1], halves["B"][1])


def _config(files: Mapping[str, bytes]) -> Config:
    if CONFIG not in files:
        raise InvalidRequestError(f"It has no {CONFIG}. Give the folder that PEFT's save_pretrained wrote.")
    try:
        given = msgspec.json.decode(files[CONFIG].removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        config = msgspec.convert(given, Config)
        for key in config.alpha_pattern or ():
            re.compile(rf"(.*\.)?({key})$")
    except (ValueError, re.error) as error:
        raise InvalidRequestError(f"Its {CONFIG} cannot be read: {error}.") from error
    usual = {"peft_type": (None, "LORA"), "bias": (None, "none"), "init_lora_weights": _PLAIN_STARTS}
    for key, value in given.items():
        if value not in usual[key] if key in usual else value and _UNSUPPORTED.fullmatch(key):
            raise InvalidRequestError(
                f"It uses {key}={shown(value)}, and Omni applies only plain LoRA. Merge it into the model "
                "with PEFT's merge_and_unload, and serve that."
            )
    return config
