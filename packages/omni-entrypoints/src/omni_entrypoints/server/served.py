"""What a group of routes is made from."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from starlette.routing import BaseRoute, Route, WebSocketRoute

from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.server.exchange import Exchange, Reply, Room
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.sockets import Session, Socket


@dataclass(frozen=True)
class Served:
    engine: AsyncOmni
    settings: Settings
    room: Room

    def post(self, path: str, handler: Callable[[bytes, Reply], Coroutine[Any, Any, None]]) -> BaseRoute:
        """A route whose requests take a place in the queue."""
        return Route(path, Exchange(handler, self.room, lambda: self.engine.weight_version), methods=["POST"])

    def socket(self, path: str, handler: Callable[[Socket], Coroutine[Any, Any, None]]) -> BaseRoute:
        """A WebSocket, which holds a place for as long as it is open."""
        return WebSocketRoute(
            path, Session(handler, self.room, self.engine._orchestrator.deployment.stall_timeout)
        )
