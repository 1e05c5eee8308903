"""What `omni serve` adds to the engine's options."""

import ssl
from dataclasses import dataclass

from omni_entrypoints.inputs.media.sources import Access
from omni_models.processing.smart_turn import SmartTurn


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
    drain_timeout: float = 25
    stream_default: str | None = None
    """The `stream_format` of a request that has only `stream: true`. None is `sse`, with a warning."""
    max_upload_mib: int = 4096
    """The size limit of a recording. Four hours of 48 kHz stereo WAV take 2,640 MiB."""
    needs_tools: bool = False
    """Whether the start fails if the model has no tool format."""
    socket_idle_timeout: float = 30
    turn_model: SmartTurn | None = None
    """For `semantic_vad`. None takes it from the hub when a session first needs it."""
    voices_format: str = "names"
    allowed_origins: tuple[str, ...] = ()
    """The origins of web pages that may use the server, beside its own."""
    tls: ssl.SSLContext | None = None
