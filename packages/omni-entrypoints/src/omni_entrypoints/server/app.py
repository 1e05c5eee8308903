"""The routes, and the key that guards them."""

import hmac
import time
from functools import partial
from importlib import metadata
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.server import metrics, playground, realtime, speech, voices
from omni_entrypoints.server.chat import chat
from omni_entrypoints.server.commands import ROUTES, command
from omni_entrypoints.server.completions import completions
from omni_entrypoints.server.drain import Drain
from omni_entrypoints.server.errors import HttpError, error_response
from omni_entrypoints.server.exchange import Exchange, Room
from omni_entrypoints.server.origins import guard_origins
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.tokens import detokenize, tokenize
from omni_entrypoints.server.transcriptions import transcriptions

PROBES = ("/health", "/health/live", "/ping", "/version", "/metrics")
"""They need no key, and answer during a drain."""


def build_app(engine: AsyncOmni, settings: Settings) -> Drain:
    app = FastAPI(openapi_url=None)
    guarded = guard_origins(_require_key(app, settings.api_keys), settings, ("/v1/audio/voices", *ROUTES))
    drain = Drain(_also_for_openai(guarded), PROBES)
    created, release = int(time.time()), metadata.version("omni-entrypoints")
    handlers: dict[str, Any] = {
        "/v1/audio/transcriptions": partial(transcriptions, engine, settings),
        "/v1/chat/completions": partial(chat, engine, settings),
        "/v1/completions": partial(completions, engine, settings),
        "/tokenize": partial(tokenize, engine, settings),
        "/detokenize": partial(detokenize, engine, settings),
    }
    served = Served(engine, settings, Room(engine._orchestrator.deployment.max_num_requests))
    for group in (speech, voices, realtime, metrics, playground):
        app.routes.extend(group.routes(served))
    app.routes.extend(served.post(path, handler) for path, handler in handlers.items())
    routes = f"{', '.join(map(_label, app.routes))}; GET /v1/models, /health"
    for path, (method, _) in ROUTES.items():
        exchange: Any = Exchange(
            partial(command, engine, settings, path), None, lambda: engine.weight_version
        )
        app.add_route(path, exchange, methods=[method])

    @app.get("/v1/models")
    async def models() -> Response:
        card = {
            "object": "model",
            "created": created,
            "owned_by": "omni",
            "root": settings.model,
            "max_model_len": engine._orchestrator.max_model_len[engine.stage_configs[0].model_stage],
        }
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in settings.names]})

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health(request: Request) -> Response:
        report = engine._orchestrator.health()
        stages = msgspec.to_builtins(report.stages)
        if not _is_allowed(request.scope, settings.api_keys):
            for stage in stages:
                del stage["cause"]  # It may hold paths, or a piece of someone's request.
        if report.serving and not drain.begun:
            return JSONResponse({"status": "healthy", "stages": stages})
        return JSONResponse({"status": "unhealthy", "stages": stages, "draining": drain.begun}, 503)

    @app.get("/health/live")
    async def live() -> Response:
        return (
            JSONResponse({"status": "alive"}) if engine.is_running else JSONResponse({"status": "dead"}, 503)
        )

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": release})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.scope['path']!r:.200} is not supported. The routes are {routes}."
        )
        return error_response(HttpError(error.status_code, message), error.headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(HttpError(500, "Internal error. The server's log has the cause."))

    return drain


def _label(route: Any) -> str:
    return f"{min(getattr(route, 'methods', None) or ['WS'])} {route.path}"


def _is_allowed(scope: Scope, keys: tuple[str, ...]) -> bool:
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    known = scheme.lower() == b"bearer" and any(hmac.compare_digest(token, key.encode()) for key in keys)
    return known or not keys


def _require_key(app: ASGIApp, keys: tuple[str, ...]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["path"] == "/" or scope["path"].startswith("/playground/")
        if scope["path"] in PROBES or is_page or _is_allowed(scope, keys):
            await app(scope, receive, send)
        else:
            error = HttpError(401, "Missing or wrong API key. Send it as `Authorization: Bearer KEY`.")
            await error_response(error, {"www-authenticate": "Bearer"})(scope, receive, send)

    return guarded


def _also_for_openai(app: ASGIApp) -> ASGIApp:
    """Serves every `/v1` route under `/openai/v1` too, where OpenAI's defaults hold."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        scope["openai"] = scope["path"].startswith("/openai/v1/")
        if scope["openai"]:
            scope["path"] = scope["path"].removeprefix("/openai")
        await app(scope, receive, send)

    return marked
