"""`GET /metrics`, and one request's timeline."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.telemetry.observer import REMEMBERED


def routes(context: ServerContext) -> list[BaseRoute]:
    observer = context.engine.observer

    async def metrics(request: Request) -> Response:
        return Response(observer.scrape(context.settings.names[0]), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def timeline(request: Request) -> Response:
        if found := observer.timeline(request.path_params["id"]):
            return JSONResponse(found)
        message = f"None of the last {REMEMBERED} requests has this id. Give a reply's X-Request-Id."
        raise HttpError(404, message, "id")

    return [Route("/metrics", metrics), Route("/v1/omni/requests/{id}", timeline)]
