"""The routes that list, save and delete voices."""

from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_entrypoints.server.context import FORM, ServerContext
from omni_entrypoints.server.http.body import require
from omni_entrypoints.server.http.endpoint import Reply, send_json
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.http.form import File, read_form
from omni_entrypoints.threads import PER_BYTE, offload
from omni_entrypoints.voices.record import FIELDS, Record

TEXTS = ("name", "consent", "ref_text", "speaker_description")


class VoiceForm(msgspec.Struct):
    name: str = ""
    consent: str = ""
    ref_text: str = ""
    speaker_description: str = ""
    overwrite: bool = True
    audio_sample: File | None = None
    speaker_embedding: bytes | None = None
    """A JSON list, as a field or a file."""


def routes(context: ServerContext) -> list[BaseRoute]:
    voices, settings = context.engine.voices, context.settings

    async def list_models(request: Request) -> Response:
        return JSONResponse({"models": _objects([*settings.names, *context.engine.orchestrator.loras])})

    async def list_voices(request: Request) -> Response:
        names, records, faults = await voices.listing()
        as_objects = request.scope["openai"] or settings.voices_format == "objects"
        body = {"voices": _objects(names) if as_objects else names, "uploaded_voices": [*map(_card, records)]}
        return JSONResponse(body | ({"unreadable_voices": faults} if faults else {}))

    async def upload(context: ServerContext, data: bytes, reply: Reply) -> None:
        form = await offload(len(data) * PER_BYTE, read_form, data, reply.scope, VoiceForm)
        sources = [source for source, field in FIELDS.items() if getattr(form, field) is not None]
        require([("audio_sample", len(sources) == 1, "or speaker_embedding must be given, and not both")])
        texts = {field: getattr(form, field) for field in TEXTS}
        record = await voices.add(getattr(form, FIELDS[sources[0]]), sources[0], form.overwrite, **texts)
        await send_json(reply, {"success": True, "voice": _card(record)})

    async def delete(request: Request) -> Response:
        name = request.path_params["name"]
        if not await voices.delete(name):
            raise HttpError(404, f"This model has no saved voice {name!r:.80}.", "name")
        return JSONResponse({"success": True, "message": f"Voice '{name}' is deleted."})

    return [
        Route("/v1/audio/models", list_models, methods=["GET"]),
        Route("/v1/audio/voices", list_voices, methods=["GET"]),
        context.post("/v1/audio/voices", upload, VoiceForm, FORM),
        Route("/v1/audio/voices/{name:path}", delete, methods=["DELETE"]),
    ]


def _objects(names: Sequence[str]) -> list[dict[str, str]]:
    return [{"id": name, "name": name} for name in names]


def _card(record: Record) -> dict[str, Any]:
    card = msgspec.structs.asdict(record)
    del card["version"], card["sha256"]
    return {field: value for field, value in card.items() if value is not None or field not in TEXTS}
