"""The page at `/`, its files, and the route that tells it what the model can do."""

import asyncio
from functools import cache, partial
from importlib import resources
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_core import InvalidRequestError
from omni_core.request import Clip, Message, Part, Request, RgbImage, Speech, Video
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.endpoint import MAX_BODY_BYTES

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
MAX_MEDIA_BYTES = MAX_BODY_BYTES * 3 // 4 - (1 << 20)
"""The files that fit in a chat's body as base64, beside its text."""
SETTINGS = (
    "width",
    "height",
    "num_inference_steps",
    "seed",
    "num_frames",
    "guidance_scale",
    "negative_prompt",
)
"""The parameters of an image or a video that the page has fields for."""
POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes(context: ServerContext) -> list[BaseRoute]:
    files = {file.name: file.read_bytes() for file in (resources.files(__name__) / "static").iterdir()}
    found = cache(partial(abilities, context.engine))

    async def file(request: HttpRequest) -> Response:
        name = request.path_params.get("file", "index.html")
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=HEADERS, media_type=MEDIA_TYPES[name.rpartition(".")[2]])

    async def model(request: HttpRequest) -> Response:
        return JSONResponse({"name": context.settings.names[0], **await asyncio.to_thread(found)})

    return [Route("/", file), Route("/playground/{file}", file), Route("/v1/omni/model", model)]


def abilities(engine: Engine) -> dict[str, Any]:
    """What a model takes and makes, found by planning a small request of each kind."""

    def accepts(**fields: Any) -> bool:
        try:
            engine.orchestrator.plan(Request(sampling=engine.default_sampling_params_list, **fields))
        except InvalidRequestError:
            return False
        return True

    def answers(*parts: Part, modalities: tuple[str, ...] = ("text",), **media: Any) -> bool:
        message = Message("user", [*parts, Part("text", "Hello.")])
        return accepts(messages=[message], modalities=list(modalities), **media)

    def reads(**fields: Any) -> bool:
        return accepts(speech=Speech(text="Hello.", **fields))

    tone = Clip(np.sin(np.arange(32000, dtype=np.float32) / 10) / 2, 16000)
    frames = np.zeros((2, 32, 32, 3), np.uint8)
    takes = {
        "text": answers(),
        "audio": answers(Part("audio"), audio=[tone]),
        "image": answers(Part("image"), images=[RgbImage(frames[0])]),
        "video": answers(Part("video"), videos=[Video(frames)]),
    }
    instructed, clones = reads(instructions="Calmly."), reads(ref_audio=tone, x_vector_only_mode=True)
    reads_aloud = instructed or clones or reads()
    # A speaker that needs a cloned or a designed voice refuses a request that has neither.
    makes = {
        "text": takes["text"],
        "audio": takes["text"] and (reads_aloud or answers(modalities=("text", "audio"))),
    }
    pipeline = engine.pipeline
    extras: dict[str, Any] = {"transcribes": True} if pipeline.only_transcribes else {}
    if pipeline.system_prompt:
        extras["system_prompt"] = pipeline.system_prompt
    if imaging := pipeline.imaging:
        extras["imaging"] = {
            "makes": pipeline.numbered[-1].output,
            "min_images": imaging.min_images,
            "max_images": imaging.max_images,
            "defaults": {name: imaging.defaults.get(name) for name in SETTINGS if name in imaging.parameters},
        }
    return {
        "takes": [kind for kind in takes if takes[kind]],
        "makes": [kind for kind in makes if makes[kind]],
        "reads_aloud": reads_aloud,
        "instructions": instructed,
        "clones": clones,
        "needs_clone": clones and not reads(),
        "recogniser": pipeline.has_recogniser,
        "heard_languages": sorted(pipeline.recognition.languages) if pipeline.recognition else [],
        "voice_languages": {voice: next(iter(names)) for voice, names in pipeline.voice_languages.items()},
        "max_media_bytes": MAX_MEDIA_BYTES,
        "sample_rate": pipeline.sample_rate,
    } | extras
