"""What `omni serve` adds to the engine's options."""

import re
import ssl
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from omni_core import ConfigError, Deployment
from omni_entrypoints.inputs.media.sources import Access

EXAMPLE = """'{"backend": "nccl", "vllm_version": "0.35"}'"""


class WeightTransfer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`--weight-transfer-config`."""

    backend: Literal["nccl"] = "nccl"
    vllm_version: Annotated[str, msgspec.Meta(pattern=r"^\d{1,4}\.\d{1,4}(\D|$)")] = ""
    """The version of the vLLM that the trainer has, which decides how it packs tensors."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            config = msgspec.json.decode(text, type=cls)
            return cls(config.backend, config.vllm_version or metadata.version("vllm"))
        except ValueError as error:
            raise ConfigError(f"Bad --weight-transfer-config: {error}. Give {EXAMPLE}.") from None
        except metadata.PackageNotFoundError:
            raise ConfigError(
                "--weight-transfer-config needs the version of the trainer's vLLM (`pip show vllm` there): "
                f"versions pack tensors differently, and do not say how. Give {EXAMPLE}."
            ) from None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.vllm_version)[:2]))


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    names: tuple[str, ...]
    api_keys: tuple[str, ...] = ()
    access: Access
    api_server_count: int | None = None
    """The number of frontend processes. None chooses it from the cores."""
    dev_mode: bool = False
    """Opens the lifecycle routes, as `enable_sleep_mode` does."""
    weight_transfer: WeightTransfer | None = None
    """Lets a trainer send weights over NCCL, and opens the lifecycle routes too."""
    lora_updates: bool = False
    """Opens only the routes that load and unload adapters."""
    drain_timeout: float = 25
    stream_default: str | None = None
    """The `stream_format` of a request that has only `stream: true`. None is `sse`, with a warning."""
    max_upload_mib: int = 4096
    """The size limit of a recording. Four hours of 48 kHz stereo WAV take 2,640 MiB."""
    needs_tools: bool = False
    """Whether the start fails if the model has no tool format."""
    socket_idle_timeout: float = 30
    turn_model: Path | None = None
    """For `semantic_vad`. None takes it from the hub when a session first needs it."""
    voices_format: str = "names"
    allowed_origins: tuple[str, ...] = ()
    """The origins of web pages that may use the server, beside its own."""
    tls: ssl.SSLContext | None = None

    def has_lifecycle_routes(self, deployment: Deployment) -> bool:
        return self.dev_mode or self.weight_transfer is not None or deployment.enable_sleep_mode
