"""`WS /v1/realtime`."""

from starlette.routing import BaseRoute

from omni_entrypoints.server.served import Served


def routes(served: Served) -> list[BaseRoute]:
    return []
