"""The routes for models, health, version, metrics and request timelines."""

import time
from importlib import metadata
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_core.orchestrator.lifecycle import Health
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.auth import is_allowed
from omni_entrypoints.server.http.drain import Drain
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.telemetry.observer import REMEMBERED


class Monitor:
    """Reports on the whole server, from the process that has the workers."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine, self._model_name = engine, model_name

    async def health(self) -> Health:
        return self._engine.orchestrator.health()

    async def is_running(self) -> bool:
        return self._engine.is_running

    async def scrape(self) -> bytes:
        await self._catch_up()
        return self._engine.observer.metrics.render(self._model_name)

    async def timeline(self, request_id: str) -> dict[str, Any] | None:
        return next(filter(None, await self._timelines(request_id)), None)

    async def _catch_up(self) -> None:
        """Wait until the requests that have ended in other processes are counted."""

    async def _timelines(self, request_id: str) -> list[dict[str, Any] | None]:
        """What each frontend knows of a request."""
        return [self._engine.observer.timeline(request_id)]


def routes(context: ServerContext, monitor: Monitor, drain: Drain) -> list[BaseRoute]:
    engine, settings = context.engine, context.settings
    created, release = int(time.time()), metadata.version("omni-entrypoints")

    def card(name: str) -> dict[str, object]:
        adapter = engine.orchestrator.loras.get(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "omni",
            "root": adapter.path if adapter else settings.model,
            **({"parent": settings.names[0]} if adapter else {}),
            "max_model_len": engine.orchestrator.max_model_len[engine.pipeline.numbered[0].name] or None,
        }

    async def models(request: Request) -> Response:
        names = [*settings.names, *engine.orchestrator.loras]
        return JSONResponse({"object": "list", "data": [*map(card, names)]})

    async def model(request: Request) -> Response:
        context.model(name := request.path_params["id"])
        return JSONResponse(card(name))

    async def health(request: Request) -> Response:
        report = await monitor.health()
        stages = msgspec.to_builtins(report.stages)
        if not is_allowed(request.scope, settings.api_keys):
            for stage in stages:
                del stage["cause"]  # It may hold paths, or a piece of someone's request.
        if report.serving and not drain.begun:
            return JSONResponse({"status": "healthy", "stages": stages})
        return JSONResponse({"status": "unhealthy", "stages": stages, "draining": drain.begun}, 503)

    async def live(request: Request) -> Response:
        if await monitor.is_running():
            return JSONResponse({"status": "alive"})
        return JSONResponse({"status": "dead"}, 503)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": release})

    return [
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", model),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/health/live", live),
        Route("/version", version),
    ]


def metrics_routes(monitor: Monitor) -> list[BaseRoute]:
    async def metrics(request: Request) -> Response:
        return Response(await monitor.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def timeline(request: Request) -> Response:
        if found := await monitor.timeline(request.path_params["id"]):
            return JSONResponse(found)
        message = f"None of the last {REMEMBERED} requests has this id. Give a reply's X-Request-Id."
        raise HttpError(404, message, "id")

    return [Route("/metrics", metrics), Route("/v1/omni/requests/{id}", timeline)]
