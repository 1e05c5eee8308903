"""The table of routes, the guards in front of them, and the errors for paths that none serves."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from omni_core import OmniError
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server import playground
from omni_entrypoints.server.admin import control, openapi, status
from omni_entrypoints.server.context import FORM, ServerContext, Transcripts
from omni_entrypoints.server.http.auth import guard_origins, require_key
from omni_entrypoints.server.http.drain import Drain
from omni_entrypoints.server.http.endpoint import RequestSlots
from omni_entrypoints.server.http.errors import INTERNAL, HttpError, error_response
from omni_entrypoints.server.http.sockets import POLICY_VIOLATION
from omni_entrypoints.server.http.spool import UploadRoom
from omni_entrypoints.server.images import videos
from omni_entrypoints.server.images.chat import ImageChatBody, image_chat
from omni_entrypoints.server.images.images import EditBody, GenerationBody, edits, generations
from omni_entrypoints.server.images.jobs import VideoJobs
from omni_entrypoints.server.realtime import client_secrets, converse
from omni_entrypoints.server.rollouts.generate import GenerateBody, generate
from omni_entrypoints.server.rollouts.render import render
from omni_entrypoints.server.rollouts.speech import SpeechRolloutBody, speech_rollouts
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.speech import voices
from omni_entrypoints.server.speech.batch import BatchBody, speech_batch
from omni_entrypoints.server.speech.body import SpeechBody
from omni_entrypoints.server.speech.socket import speech_socket
from omni_entrypoints.server.speech.speech import speech
from omni_entrypoints.server.speech.transcriptions import (
    TranscriptionForm,
    TranslationForm,
    transcriptions,
    translations,
)
from omni_entrypoints.server.text.chat import ChatBatchBody, chat, chat_batch
from omni_entrypoints.server.text.chat_body import ChatBody
from omni_entrypoints.server.text.completions import CompletionBody, completions
from omni_entrypoints.server.text.responses import responses
from omni_entrypoints.server.text.responses_body import ResponsesBody
from omni_entrypoints.server.text.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize

PROBES = ("/health", "/health/live", "/ping", "/version", "/metrics")
"""The paths that need no API key, and that answer during a drain."""
LINGER_SECONDS = 5
MISSING_SOCKETS = {
    "/v1/video/chat/stream": "Streamed video is not supported. Send a video_url to /v1/chat/completions.",
    "/v1/realtime/video": "Streamed video generation is not supported. Use /v1/videos.",
    "/v1/realtime/robot/openpi": "Robot policies are not supported.",
    "/v1/duplex": "Duplex sessions are not supported. /v1/realtime has turns with interruption.",
}
"""vLLM-Omni's sockets that Omni lacks. Its clients show an `error` event, but not a refused handshake."""


@dataclass(frozen=True)
class SharedState:
    """What a server has once, however many frontend processes it has."""

    slots: RequestSlots
    uploads: UploadRoom
    transcripts: Transcripts
    secrets: client_secrets.ClientSecrets
    monitor: status.Monitor
    commands: control.Commands
    videos: VideoJobs

    @classmethod
    def of(cls, engine: Engine, settings: Settings) -> Self:
        return cls(
            RequestSlots(engine.orchestrator.deployment.max_num_requests, engine.observer.turned_away),
            UploadRoom(settings.max_upload_mib),
            Transcripts(),
            client_secrets.ClientSecrets(),
            status.Monitor(engine, settings.names[0]),
            control.Commands(engine, settings),
            VideoJobs(engine),
        )


def build_app(engine: Engine, settings: Settings, shared: SharedState | None = None) -> Drain:
    shared = shared or SharedState.of(engine, settings)
    app = Starlette(exception_handlers={OmniError: _refused, Exception: _unexpected})
    keyed = require_key(app, settings.api_keys, PROBES)
    changing = ("/v1/audio/voices", videos.PATH, client_secrets.PATH, *control.ROUTES)
    guarded = guard_origins(keyed, settings, changing)
    guarded = client_secrets.admit_secrets(guarded, shared.secrets, settings.api_keys)
    drain = Drain(_also_for_openai(guarded), PROBES)
    context = ServerContext(engine, settings, shared.slots, shared.uploads, shared.transcripts)
    chatting = (image_chat, ImageChatBody) if engine.pipeline.imaging else (chat, ChatBody)
    listed = [
        context.post("/v1/audio/speech", speech, SpeechBody),
        context.post("/v1/audio/speech/batch", speech_batch, BatchBody),
        context.socket("/v1/audio/speech/stream", speech_socket),
        context.upload("/v1/audio/transcriptions", transcriptions, TranscriptionForm),
        context.upload("/v1/audio/translations", translations, TranslationForm),
        context.post("/v1/images/generations", generations, GenerationBody),
        context.post("/v1/images/edits", edits, EditBody, FORM),
        *videos.routes(context, shared.videos),
        context.post("/v1/chat/completions", *chatting),
        context.post("/v1/chat/completions/batch", chat_batch, ChatBatchBody),
        context.post("/v1/responses", responses, ResponsesBody),
        context.post("/v1/completions", completions, CompletionBody),
        context.post("/v1/chat/completions/render", render, ChatBody),
        context.post("/inference/v1/generate", generate, GenerateBody),
        context.post("/inference/v1/speech", speech_rollouts, SpeechRolloutBody),
        context.socket("/v1/realtime", converse),
        *client_secrets.routes(context, shared.secrets),
        context.post("/tokenize", tokenize, TokenizeBody),
        context.post("/detokenize", detokenize, DetokenizeBody),
        *voices.routes(context),
        *status.routes(context, shared.monitor, drain),
        *status.metrics_routes(shared.monitor),
        *playground.routes(context),
    ]
    listed.append(openapi.route(app.routes, bool(settings.api_keys)))
    app.routes.extend([*listed, *control.routes(context, shared.commands), other_sockets(listed)])

    async def unknown(request: Request, error: Any) -> Response:
        refusal = no_route(error.status_code, request.method, request.scope["path"], listed)
        return error_response(refusal, error.headers)

    app.add_exception_handler(HTTPException, unknown)
    return drain


async def _refused(request: Request, error: Any) -> Response:
    return error_response(error)


async def _unexpected(request: Request, error: Exception) -> Response:
    return error_response(HttpError(500, INTERNAL))


def _also_for_openai(app: ASGIApp) -> ASGIApp:
    """Serves every `/v1` route under `/openai/v1` too, where OpenAI's defaults hold."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        scope["openai"] = scope["path"].startswith("/openai/v1/")
        if scope["openai"]:
            scope["path"] = scope["path"].removeprefix("/openai")
        await app(scope, receive, send)

    return marked


def no_route(status: int, method: str, path: str, routes: Sequence[BaseRoute]) -> HttpError:
    listed = ", ".join(
        f"{min(getattr(route, 'methods', None) or ['WS'])} {getattr(route, 'path_format', '')}"
        for route in routes
    )
    return HttpError(status, f"{method} {path!r:.200} is not supported. The routes are {listed}.")


def other_sockets(routes: Sequence[BaseRoute]) -> BaseRoute:
    """The last route. Without it, Starlette refuses a handshake with a bare 403."""

    async def refuse(socket: WebSocket) -> None:
        path = socket.scope["path"]
        if message := MISSING_SOCKETS.get(path):
            await socket.accept()
            await socket.send_json({"type": "error", "message": message, "code": "unsupported"})
            # They send their frames before they read, and would fail in a send if the socket closed first.
            try:
                async with asyncio.timeout(LINGER_SECONDS):
                    while (await socket.receive())["type"] != "websocket.disconnect":
                        pass
            except TimeoutError:
                await socket.close(POLICY_VIOLATION, message)
        else:
            await socket.send_denial_response(error_response(no_route(404, "WS", path, routes)))

    return WebSocketRoute("/{path:path}", refuse)
