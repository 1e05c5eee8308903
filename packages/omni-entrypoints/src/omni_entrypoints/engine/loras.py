"""LoRA adapters as vLLM's users name them: `LoRARequest`, and the entries of `lora_modules`."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from omni_core import InvalidRequestError
from omni_core.adapters import LoraInfo
from omni_core.errors import shown
from omni_core.orchestrator import LoraTensors, Orchestrator

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, known by `lora_int_id`. vLLM's own class and verl's `TensorLoRARequest` are taken too."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A PEFT folder or a name on the hub. It is read when the id is not loaded."""
    base_model_name: str | None = None
    """A label, which changes nothing."""
    load_inplace: bool = False
    """Whether to read the adapter again if the id is loaded."""
    is_3d_lora_weight: bool = False
    """It changes nothing: the experts' layout is told from the tensors."""
    _: KW_ONLY
    lora_tensors: Mapping[str, Any] | None = None
    """The adapter's tensors, in place of `lora_path`. They replace what is loaded under the id."""
    peft_config: Any = None
    """With `lora_tensors`: a `LoraConfig`, or its dict."""
    scale: float | None = None
    """The scale of requests that give none."""
    stage: str | None = None
    """The stage that it is for, where its tensors' names fit several."""

    @classmethod
    def of(cls, given: object) -> "LoRARequest":
        if not all(hasattr(given, name) for name in ("lora_name", "lora_int_id")):
            message = f"lora_request must be a LoRARequest(name, id, path); got {shown(given)}."
            raise InvalidRequestError(message, "lora_request")
        names = (name for name in cls.__dataclass_fields__ if hasattr(given, name))
        request = cls(**{name: getattr(given, name) for name in names})
        if not isinstance(request.lora_path, str | os.PathLike):
            raise InvalidRequestError(
                f"lora_path must be a path; got {shown(request.lora_path)}.", "lora_path"
            )
        if (request.lora_tensors is None) != (request.peft_config is None):
            raise InvalidRequestError("Give lora_tensors and peft_config together.", "lora_tensors")
        return request

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)

    @property
    def replaces(self) -> bool:
        return self.load_inplace or self.lora_tensors is not None


def with_id(orchestrator: Orchestrator, id: object) -> LoraInfo | None:
    return next((info for info in orchestrator.loras.values() if info.id == id), None)


def loaded(orchestrator: Orchestrator, request: LoRARequest) -> LoraInfo | None:
    """The adapter that a request means, unless it must be loaded first."""
    if (info := with_id(orchestrator, request.lora_int_id)) is None or request.replaces:
        return None
    if info.path and request.path:
        is_same = os.path.realpath(info.path) == os.path.realpath(os.path.expanduser(request.path))
    else:  # verl gives a made-up path for the adapter that it sent as tensors.
        is_same = info.name in _names(request)
    if not is_same:
        raise InvalidRequestError(
            f"lora_int_id {info.id} is that of another adapter: {info.name!r}, from "
            f"{info.path or 'tensors'}. Choose another id, or set load_inplace=True to replace that one.",
            "lora_int_id",
        )
    return info


def load(orchestrator: Orchestrator, request: LoRARequest) -> LoraInfo:
    """Load a request's adapter, unless it is loaded. This blocks, so it runs as the engine's command."""
    if info := loaded(orchestrator, request):
        return info
    source: str | LoraTensors = request.path
    if request.lora_tensors is not None:
        config = request.peft_config
        source = LoraTensors(request.lora_tensors, config.to_dict() if hasattr(config, "to_dict") else config)
    elif not source:
        message = f"No adapter has the id {shown(request.lora_int_id)}. Give lora_path, or lora_tensors."
        raise InvalidRequestError(message, "lora_path")
    old = with_id(orchestrator, request.lora_int_id)
    plain, numbered = _names(request)
    name = old.name if old else numbered if isinstance(plain, str) and plain in orchestrator.loras else plain
    return orchestrator.adapters.add(
        name, source, id=request.lora_int_id, scale=request.scale, stage=request.stage, replace=bool(old)
    )


def _names(request: LoRARequest) -> tuple[str, str]:
    """Scripts give one name to adapters of several ids. All but the first are loaded under the second."""
    return request.lora_name, f"{request.lora_name}#{request.lora_int_id}"
