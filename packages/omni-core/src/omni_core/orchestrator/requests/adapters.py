"""The loaded LoRA adapters: which version a name means, and which version each request has."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from omni_core.adapters import AdapterUse, LoraInfo
from omni_core.errors import InvalidRequestError, shown
from omni_core.ipc.commands import LoadAdapter
from omni_core.request import Lora, Request

LARGEST_SCALE = 100
CLONING_FIELDS = ("ref_audio", "ref_codes", "ref_text", "speaker_embedding")
"""A request that sets one of these brings its own voice."""


class AdapterVersion(NamedTuple):
    info: LoraInfo
    digest: bytes
    command: LoadAdapter
    """What gives it to a restarted worker. It holds the files, since their folder may change or go."""


class AdapterRegistry:
    """The request table changes it under its lock. Changes make new collections, so readers need none."""

    def __init__(self) -> None:
        self.infos: dict[str, LoraInfo] = {}
        self.retired: list[AdapterVersion] = []
        """Versions that were replaced or removed. They stay in the workers until no request has them."""
        self._current: dict[str, AdapterVersion] = {}

    def commands(self) -> list[LoadAdapter]:
        return [version.command for version in (*self._current.values(), *self.retired)]

    def set(self, name: str, version: AdapterVersion | None) -> None:
        current = dict(self._current)
        if name in current:
            self.retired = [*self.retired, current.pop(name)]
        self._current = current | ({name: version} if version else {})
        self.infos = {name: one.info for name, one in self._current.items()}

    def use(self, lora: Lora, stages: Collection[str]) -> AdapterUse:
        """The present version, for a request that passes `stages`."""
        info = find(lora.name, self.infos)
        if set(info.stages).isdisjoint(stages):
            raise InvalidRequestError(
                f"The adapter {info.name!r} is for stage '{info.stages[0]}', which this request does not "
                "run. Leave it out.",
                "model",
            )
        _, digest, command = self._current[lora.name]
        scale = info.scale if lora.scale is None else float(lora.scale)
        return AdapterUse(command.adapter.key, scale, digest, info.stages)

    def release(self, uses: Iterable[AdapterUse | None]) -> list[int]:
        """Forget the retired versions that are not among `uses`, and give their keys."""
        unused = {one.command.adapter.key for one in self.retired} - {use.key for use in uses if use}
        self.retired = [one for one in self.retired if one.command.adapter.key not in unused]
        return [*unused]


def find(name: str, infos: Mapping[str, LoraInfo]) -> LoraInfo:
    if name not in infos:
        raise InvalidRequestError(f"No LoRA adapter named {shown(name)} is loaded. Load it first.", "model")
    return infos[name]


def check_scale(scale: object) -> None:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not abs(scale) <= LARGEST_SCALE:
        message = f"lora_scale must be a number from -{LARGEST_SCALE} to {LARGEST_SCALE}; got {shown(scale)}."
        raise InvalidRequestError(message, "lora_scale")


def with_adapter(request: Request, infos: Mapping[str, LoraInfo]) -> Request:
    """Check a request's adapter. If its voice is an adapter's, the processor sees `Lora.is_voice` instead."""
    lora, speech = request.lora, request.speech
    if lora is None and not infos:
        return request
    voice = ((speech.voice if speech else request.voice) or "default").lower()
    named = next((one for one in infos.values() if one.is_voice and one.name.lower() == voice), None)
    if not (lora := lora or (Lora(named.name) if named else None)):
        return request
    info = find(lora.name, infos)
    if lora.scale is not None:
        check_scale(lora.scale)
    if named not in (None, info):
        raise InvalidRequestError(
            f"The voice {shown(voice)} is an adapter, and a request can have only one. Leave out the voice, "
            f"or the adapter {info.name!r}.",
            "voice",
        )
    cloned = request.saved_voice or any(getattr(speech, field, None) is not None for field in CLONING_FIELDS)
    own = {"default", info.name.lower(), *(name.lower() for name in info.speakers or ())}
    if named and cloned:
        message = f"The voice {shown(voice)} is an adapter. To clone another with it, give it as the model."
        raise InvalidRequestError(message, "voice")
    if not info.is_voice or cloned or voice not in own:
        return replace(request, lora=replace(lora, is_voice=False))
    request = replace(request, lora=replace(lora, is_voice=True))
    return replace(request, speech=replace(speech, voice=None)) if speech else replace(request, voice=None)
