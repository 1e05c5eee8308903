"""LoRA adapters as the orchestrator, the workers and the stages speak of them. No file format is assumed."""

from typing import Protocol

import msgspec

__all__ = ["Adapter", "AdapterFit", "AdapterManager", "AdapterUse", "LoraInfo"]


class Adapter(msgspec.Struct, frozen=True):
    """One version of an adapter. Replacing it makes another, and both exist while requests use the old."""

    key: int
    """Unique among all versions of all adapters."""
    files: dict[str, bytes]
    """The `*.safetensors` and `*config.json` files of its folder, by name. A trainer's tensors and config
    come as adapter_model.safetensors and adapter_config.json."""


class AdapterFit(msgspec.Struct, frozen=True):
    """What a stage makes of an adapter's tensors. Each must be used by exactly one stage."""

    used: list[str]
    unused: list[str] = []
    """Those that would change a result, and that this stage cannot apply."""
    speakers: list[str] | None = None
    """Set if it brings a voice: the names that its files give the speaker, if any."""


class AdapterUse(msgspec.Struct, frozen=True, array_like=True):
    """The version of an adapter that a request has from its start to its end."""

    key: int
    scale: float
    """A factor on the adapter's own scaling."""
    digest: bytes
    """A hash of its files."""
    stages: tuple[str, ...]

    @property
    def cache_key(self) -> bytes:
        return self.digest + repr((self.scale, self.stages)).encode()


class LoraInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A loaded adapter, as a frontend lists it."""

    name: str
    id: int
    """vLLM's `lora_int_id`."""
    path: str = ""
    """Where it was read from. Empty for a trainer's tensors."""
    scale: float = 1.0
    """The scale of requests that give none."""
    stages: tuple[str, ...] = ()
    """The stages that it changes."""
    speakers: tuple[str, ...] | None = None
    """As in `AdapterFit`."""

    @property
    def is_voice(self) -> bool:
        """Whether a request may give its name as the voice."""
        return self.speakers is not None


class AdapterManager(Protocol):
    """A stage's `adapter_manager`, which it has if it can apply adapters and `enable_lora` is set.

    The stage applies `Job.lora` to that job alone, and covers `Job.cache_salt` in the keys of its caches.
    `load` runs on a thread, beside the stage's steps or during its sleep. So it leaves the device alone, and
    keeps the adapter on the host. A restarted worker is given all adapters again.
    """

    def load(self, adapter: Adapter) -> AdapterFit:
        """Check an adapter and keep it. A refusal is an `InvalidRequestError`, and changes nothing."""

    def drop(self, key: int) -> None:
        """Forget an adapter that no job uses. An unknown key does nothing."""
