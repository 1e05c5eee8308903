"""`GET /openapi.json`: the routes, with the schemas of the structs that parse their bodies."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from omni_entrypoints.server.context import BodyRoute
from omni_entrypoints.server.http.endpoint import Json


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int


class Error(msgspec.Struct):
    error: ErrorDetail


def route(routes: Sequence[BaseRoute], needs_key: bool) -> BaseRoute:
    built = cache(lambda: document([one for one in routes if isinstance(one, Route)], needs_key))

    async def openapi(request: Request) -> Response:
        return JSONResponse(built())

    return Route("/openapi.json", openapi)


def document(routes: Sequence[Route], needs_key: bool) -> Json:
    kinds = [Error, *(route.body for route in routes if isinstance(route, BodyRoute))]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(kinds, references, strict=True))
    replies = {
        "200": {"description": "Success"},
        "default": {"description": "An error", "content": {"application/json": {"schema": schema_of[Error]}}},
    }
    paths: dict[str, Json] = {}
    for route in routes:
        operation: Json = {"responses": replies}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        if isinstance(route, BodyRoute) and "POST" in (route.methods or ()):
            operation["requestBody"] = {"content": {route.media_type: {"schema": schema_of[route.body]}}}
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Omni", "version": metadata.version("omni-entrypoints")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if needs_key else [],
    }
