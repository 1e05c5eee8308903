"""The routes, and the key that guards them."""

import hmac
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.server.errors import HttpError, error_response
from omni_entrypoints.server.exchange import Exchange
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.speech import SpeechRoute

ROUTES = "POST /v1/audio/speech, GET /v1/models and GET /health"


def build_app(engine: AsyncOmni, settings: Settings) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    created = int(time.time())
    speech: Any = Exchange(SpeechRoute(engine, settings), engine._orchestrator.deployment.stall_timeout)
    app.add_route("/v1/audio/speech", speech, methods=["POST"])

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
    async def health() -> Response:
        if engine.is_running:
            return JSONResponse({"status": "healthy"})
        return JSONResponse({"status": "unhealthy"}, 503)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.scope['path']!r:.200} is not supported. The routes are {ROUTES}."
        )
        return error_response(HttpError(error.status_code, message), error.headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(HttpError(500, "Internal error. The server's log has the cause."))

    return _require_key(app, settings.api_keys) if settings.api_keys else app


def _require_key(app: ASGIApp, keys: tuple[str, ...]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and any(hmac.compare_digest(token, key.encode()) for key in keys)
        if known or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            error = HttpError(401, "Missing or wrong API key. Send it as `Authorization: Bearer KEY`.")
            await error_response(error, {"www-authenticate": "Bearer"})(scope, receive, send)

    return guarded
