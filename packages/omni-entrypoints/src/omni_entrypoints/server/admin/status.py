"""The routes for models, health, version, metrics and request timelines."""

import time
from importlib import metadata

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.auth import is_allowed
from omni_entrypoints.server.http.body import served_name
from omni_entrypoints.server.http.drain import Drain
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.telemetry.observer import REMEMBERED


def routes(context: ServerContext, drain: Drain) -> list[BaseRoute]:
    engine, settings = context.engine, context.settings
    created, release = int(time.time()), metadata.version("omni-entrypoints")

    def card(name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "omni",
            "root": settings.model,
            "max_model_len": engine.orchestrator.max_model_len[engine.pipeline.numbered[0].name],
        }

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(card, settings.names)]})

    async def model(request: Request) -> Response:
        served_name(name := request.path_params["id"], settings)
        return JSONResponse(card(name))

    async def health(request: Request) -> Response:
        report = engine.orchestrator.health()
        stages = msgspec.to_builtins(report.stages)
        if not is_allowed(request.scope, settings.api_keys):
            for stage in stages:
                del stage["cause"]  # It may hold paths, or a piece of someone's request.
        if report.serving and not drain.begun:
            return JSONResponse({"status": "healthy", "stages": stages})
        return JSONResponse({"status": "unhealthy", "stages": stages, "draining": drain.begun}, 503)

    async def live(request: Request) -> Response:
        return (
            JSONResponse({"status": "alive"}) if engine.is_running else JSONResponse({"status": "dead"}, 503)
        )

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


def metrics_routes(context: ServerContext) -> list[BaseRoute]:
    observer = context.engine.observer

    async def metrics(request: Request) -> Response:
        return Response(observer.scrape(context.settings.names[0]), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def timeline(request: Request) -> Response:
        if found := observer.timeline(request.path_params["id"]):
            return JSONResponse(found)
        message = f"None of the last {REMEMBERED} requests has this id. Give a reply's X-Request-Id."
        raise HttpError(404, message, "id")

    return [Route("/metrics", metrics), Route("/v1/omni/requests/{id}", timeline)]
