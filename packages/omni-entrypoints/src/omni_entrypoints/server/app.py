"""The table of routes, and the guards that a request passes on its way to one."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_core import OmniError
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.server import commands, metrics, playground, status, voices
from omni_entrypoints.server.api_key import require_key
from omni_entrypoints.server.chat import chat
from omni_entrypoints.server.completions import completions
from omni_entrypoints.server.drain import Drain
from omni_entrypoints.server.errors import INTERNAL, HttpError, error_response
from omni_entrypoints.server.exchange import Room
from omni_entrypoints.server.origins import guard_origins
from omni_entrypoints.server.realtime import converse
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.speech import speech
from omni_entrypoints.server.speech_batch import speech_batch
from omni_entrypoints.server.speech_socket import speech_socket
from omni_entrypoints.server.tokens import detokenize, tokenize
from omni_entrypoints.server.transcriptions import transcriptions

PROBES = ("/health", "/health/live", "/ping", "/version", "/metrics")
"""They need no key, and answer during a drain."""


def build_app(engine: AsyncOmni, settings: Settings) -> Drain:
    app = FastAPI(openapi_url=None)
    keyed = require_key(app, settings.api_keys, PROBES)
    guarded = guard_origins(keyed, settings, ("/v1/audio/voices", *commands.ROUTES))
    drain = Drain(_also_for_openai(guarded), PROBES)
    room = Room(engine._orchestrator.deployment.max_num_requests, engine._observer.turned_away)
    served = Served(engine, settings, room)
    listed = [
        served.post("/v1/audio/speech", speech),
        served.post("/v1/audio/speech/batch", speech_batch),
        served.socket("/v1/audio/speech/stream", speech_socket),
        served.post("/v1/audio/transcriptions", transcriptions),
        served.post("/v1/chat/completions", chat),
        served.post("/v1/completions", completions),
        served.socket("/v1/realtime", converse),
        served.post("/tokenize", tokenize),
        served.post("/detokenize", detokenize),
        *voices.routes(served),
        *status.routes(served, drain),
        *metrics.routes(served),
        *playground.routes(served),
    ]
    app.routes.extend([*listed, *commands.routes(served)])
    routes = ", ".join(map(_label, listed))

    @app.exception_handler(OmniError)
    async def refused(request: Request, error: OmniError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.scope['path']!r:.200} is not supported. The routes are {routes}."
        )
        return error_response(HttpError(error.status_code, message), error.headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(HttpError(500, INTERNAL))

    return drain


def _label(route: Any) -> str:
    return f"{min(getattr(route, 'methods', None) or ['WS'])} {route.path}"


def _also_for_openai(app: ASGIApp) -> ASGIApp:
    """Serves every `/v1` route under `/openai/v1` too, where OpenAI's defaults hold."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        scope["openai"] = scope["path"].startswith("/openai/v1/")
        if scope["openai"]:
            scope["path"] = scope["path"].removeprefix("/openai")
        await app(scope, receive, send)

    return marked
