"""The page at `/`, its files, and the route that tells it what the model can do."""

import asyncio
from functools import cache, partial
from importlib import resources

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.playground.abilities import abilities

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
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

    async def file(request: Request) -> Response:
        name = request.path_params.get("file", "index.html")
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=HEADERS, media_type=MEDIA_TYPES[name.rpartition(".")[2]])

    async def model(request: Request) -> Response:
        return JSONResponse({"name": context.settings.names[0], **await asyncio.to_thread(found)})

    return [Route("/", file), Route("/playground/{file}", file), Route("/v1/omni/model", model)]
