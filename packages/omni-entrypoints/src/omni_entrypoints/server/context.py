"""The context that every route's handler receives, with the transcripts of recent spoken replies."""

import secrets
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache
from starlette.routing import BaseRoute, Route, WebSocketRoute

from omni_core import InvalidRequestError, SamplingParams
from omni_core.pipeline import ONLY_DRAWS, ONLY_TRANSCRIBES
from omni_core.request import Lora
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.chat import Turn
from omni_entrypoints.server.http.body import served_name
from omni_entrypoints.server.http.endpoint import HttpEndpoint, Reply, RequestSlots
from omni_entrypoints.server.http.form import read_upload
from omni_entrypoints.server.http.sockets import Socket, SocketEndpoint
from omni_entrypoints.server.http.spool import UploadRoom
from omni_entrypoints.server.settings import Settings

LIFETIME_SECONDS = 3600
MAX_BYTES = 64 << 20
ENTRY_BYTES = 512
"""The memory counted for an entry's id and the cache's own records."""
JSON, FORM = "application/json", "multipart/form-data"
Handler = Callable[["ServerContext", bytes, Reply], Coroutine[Any, Any, None]]
UploadHandler = Callable[["ServerContext", Any, Reply], Coroutine[Any, Any, None]]
SocketHandler = Callable[["ServerContext", Socket], Coroutine[Any, Any, None]]


def new_audio_id() -> str:
    """A secret id. The request's id is logged, and whoever has this one can replay the reply."""
    return f"audio_{secrets.token_hex(16)}"


class Transcripts:
    """Transcripts for a history that names a reply by `audio.id` alone. The least recently used go first."""

    def __init__(self, max_bytes: int = MAX_BYTES, timer: Callable[[], float] = time.monotonic) -> None:
        self._texts: TTLCache[str, str] = TTLCache(
            max_bytes, LIFETIME_SECONDS, timer, lambda text: ENTRY_BYTES + sys.getsizeof(text)
        )

    def keep(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text

    async def find(self, audio_ids: list[str]) -> dict[str, str]:
        return {audio_id: text for audio_id in audio_ids if (text := self._texts.get(audio_id)) is not None}


class BodyRoute(Route):
    """A route that tells the OpenAPI document which struct parses its body."""

    def __init__(
        self,
        path: str,
        endpoint: HttpEndpoint,
        body: type[msgspec.Struct],
        media_type: str = JSON,
        method: str = "POST",
    ) -> None:
        super().__init__(path, endpoint, methods=[method])
        self.body, self.media_type = body, media_type


class Model(NamedTuple):
    name: str
    """Its name in a reply."""
    lora: Lora | None


def choose_model(engine: Engine, settings: Settings, name: str | None, scale: float | None = None) -> Model:
    """What a request's `model` names: the served model or a loaded adapter, and never a path.

    A scale beside the served model is for the adapter of the request's voice, which `Voices` names.
    """
    if name and name in (loras := engine.orchestrator.loras):
        return Model(name, Lora(name, scale))
    served = served_name(name, settings, loras if name else ())
    return Model(served, None if scale is None else Lora("", scale))


@dataclass(frozen=True)
class ServerContext:
    engine: Engine
    settings: Settings
    slots: RequestSlots
    uploads: UploadRoom
    transcripts: Transcripts
    warned: set[str] = field(default_factory=set)
    """The warnings that are logged only once, and have been."""

    @cached_property
    def sampling(self) -> list[SamplingParams]:
        """The stages' defaults, shared by all requests: copying them for each would delay its first audio."""
        return self.engine.default_sampling_params_list

    def model(self, name: str | None, scale: float | None = None) -> Model:
        return choose_model(self.engine, self.settings, name, scale)

    async def fill_transcripts(self, turns: Sequence[Turn]) -> None:
        """Give each turn the text of its audio, if that is known and the turn came without."""
        if bare := [turn.audio for turn in turns if turn.audio and turn.audio.transcript is None]:
            texts = await self.transcripts.find([audio.id or "" for audio in bare])
            for audio in bare:
                audio.transcript = texts.get(audio.id or "")

    def upload(self, path: str, handler: UploadHandler, form: type[msgspec.Struct]) -> BaseRoute:
        """A POST route whose form has a file of any size. Its handler gets the form parsed."""
        read = partial(read_upload, form, self.uploads)
        endpoint = HttpEndpoint(partial(handler, self), self.slots, lambda: self.engine.weight_version, read)
        return BodyRoute(path, endpoint, form, FORM)

    def post(
        self, path: str, handler: Handler, body: type[msgspec.Struct], media_type: str = JSON
    ) -> BaseRoute:
        """A POST route. Each of its requests holds a request slot."""
        endpoint = HttpEndpoint(partial(handler, self), self.slots, lambda: self.engine.weight_version)
        return BodyRoute(path, endpoint, body, media_type)

    def socket(self, path: str, handler: SocketHandler) -> BaseRoute:
        """A WebSocket route. Each socket holds a request slot for as long as it is open."""
        stall_timeout = self.engine.orchestrator.deployment.stall_timeout
        return WebSocketRoute(path, SocketEndpoint(partial(handler, self), self.slots, stall_timeout))


def require_thinker(engine: Engine) -> str:
    """The name of the stage that writes text."""
    first = engine.pipeline.numbered[0]
    if engine.pipeline.only_transcribes:
        raise InvalidRequestError(ONLY_TRANSCRIBES, "model")
    if engine.pipeline.imaging:
        raise InvalidRequestError(ONLY_DRAWS, "model")
    if first.output != "text":
        raise InvalidRequestError("This model writes no text. It reads aloud at /v1/audio/speech.", "model")
    return first.name
