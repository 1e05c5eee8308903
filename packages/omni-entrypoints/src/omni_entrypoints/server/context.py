"""The context that every route's handler receives."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import msgspec
from starlette.routing import BaseRoute, Route, WebSocketRoute

from omni_core import InvalidRequestError, SamplingParams
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.http.endpoint import HttpEndpoint, Reply, RequestSlots
from omni_entrypoints.server.http.sockets import Socket, SocketEndpoint
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.transcripts import Transcripts

JSON, FORM = "application/json", "multipart/form-data"
Handler = Callable[["ServerContext", bytes, Reply], Coroutine[Any, Any, None]]
SocketHandler = Callable[["ServerContext", Socket], Coroutine[Any, Any, None]]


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


@dataclass(frozen=True)
class ServerContext:
    engine: Engine
    settings: Settings
    slots: RequestSlots
    transcripts: Transcripts = field(default_factory=Transcripts)

    @cached_property
    def sampling(self) -> list[SamplingParams]:
        """The stages' defaults, shared by all requests: copying them for each would delay its first audio."""
        return self.engine.default_sampling_params_list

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
    if first.output != "text":
        raise InvalidRequestError("This model writes no text. It reads aloud at /v1/audio/speech.", "model")
    return first.name
