"""The lifecycle and weight routes. Each takes its options as a JSON body, a query or both."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import msgspec
from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute, Route

from omni_core import StageError, WeightBucket
from omni_entrypoints.api.control import Control, OmniACK
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.context import BodyRoute, ServerContext
from omni_entrypoints.server.http.body import decode, read, require
from omni_entrypoints.server.http.endpoint import HttpEndpoint, Json, Reply
from omni_entrypoints.server.http.errors import HttpError, describe

LISTS = ("stage_ids", "tags")
"""The list options, which a query gives by repeating the name."""


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """A command's options, named as the engine's keywords. Null counts as left out."""


class _Stages(_Options):
    stage_ids: list[int] | None = None


class _Sleep(_Stages):
    level: int | None = None
    mode: str | None = None


class _Wake(_Stages):
    tags: list[str] | None = None


class _Pause(_Stages):
    mode: str | None = None
    wait_for_inflight_requests: bool | None = None
    clear_cache: bool | None = None


class _Start(_Options):
    is_checkpoint_format: bool | None = None


class _Update(_Stages):
    path: str | None = None
    bucket: WeightBucket | None = None


class _Finish(_Options):
    weight_version: int | str | None = None


ROUTES: dict[str, tuple[Literal["GET", "POST"], type[_Options]]] = {
    "/sleep": ("POST", _Sleep),
    "/v1/omni/sleep": ("POST", _Sleep),
    "/wake_up": ("POST", _Wake),
    "/v1/omni/wakeup": ("POST", _Wake),
    "/is_sleeping": ("GET", _Options),
    "/pause": ("POST", _Pause),
    "/resume": ("POST", _Stages),
    "/is_paused": ("GET", _Options),
    "/start_weight_update": ("POST", _Start),
    "/v1/omni/update_weights": ("POST", _Update),
    "/finish_weight_update": ("POST", _Finish),
}


class Commands:
    """Runs the routes' commands, in the process that has the workers."""

    def __init__(self, engine: Engine) -> None:
        self._control = Control(engine)

    async def run(self, path: str, query: bytes, body: bytes) -> tuple[int, bytes]:
        """The reply's status and JSON."""
        result = await _run(self._control, path, await _options(body, QueryParams(query), ROUTES[path][1]))
        return 500 if "error" in result else 200, msgspec.json.encode(result)


def routes(context: ServerContext, commands: Commands) -> list[BaseRoute]:
    """The command routes. They take no request slot, and run to their end even if the client leaves."""
    made: list[BaseRoute] = []
    for path, (method, options) in ROUTES.items():
        handler = partial(_command, context, commands, path)
        endpoint = HttpEndpoint(handler, None, lambda: context.engine.weight_version)
        if method == "POST":
            made.append(BodyRoute(path, endpoint, options))
        else:
            made.append(Route(path, endpoint, methods=[method]))
    return made


async def _command(context: ServerContext, commands: Commands, path: str, data: bytes, reply: Reply) -> None:
    engine, settings = context.engine, context.settings
    if not (settings.dev_mode or engine.orchestrator.deployment.enable_sleep_mode):
        raise HttpError(404, f"{path} is off. It needs --enable-sleep-mode or VLLM_SERVER_DEV_MODE=1.")
    # Any page that the user's browser shows can post to loopback. Browsers alone send this header.
    if not settings.api_keys and b"origin" in dict(reply.scope["headers"]):
        raise HttpError(403, f"A web page may call {path} only on a server that has an --api-key.")
    status, result = await commands.run(path, reply.scope["query_string"], data)
    await reply.whole("application/json", result, status=status)


async def _options(data: bytes, query: QueryParams, kind: type[_Options]) -> dict[str, Any]:
    """The options that were given, in the query and in the body together."""
    require((name, name in LISTS or len(query.getlist(name)) == 1, "is given twice") for name in query)
    values = {name: query.getlist(name) if name in LISTS else query[name] for name in query}
    in_query = _given(decode(msgspec.json.encode(values), kind, strict=False))
    in_body = {} if data.strip() in (b"", b"null") else _given(await read(data, kind))
    require(
        (name, in_query[name] == in_body[name], "differs between the query and the body: give it once")
        for name in in_query.keys() & in_body.keys()
    )
    return in_query | in_body


def _given(options: _Options) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(options).items() if value is not None}


async def _run(control: Control, path: str, options: dict[str, Any]) -> Json:
    match path:
        case "/sleep":
            return _outcome(await control.sleep(**options))
        case "/v1/omni/sleep":
            return _outcome(await control.sleep(level=options.pop("level", 2), **options))
        case "/wake_up" | "/v1/omni/wakeup":
            acks = await control.wake_up(**options)
            return _outcome(acks) if acks else {"status": "SKIPPED", "reason": "The stages are awake."}
        case "/is_sleeping":
            return {"is_sleeping": await control.is_sleeping()}
        case "/pause":
            await control.pause_generation(**options)
            return {"status": "paused"}
        case "/resume":
            await control.resume_generation(**options)
            return {"status": "resumed"}
        case "/is_paused":
            return {"is_paused": await control.is_paused()}
        case "/start_weight_update":
            await control.start_weight_update(**options)
            return {"status": "SUCCESS"}
        case "/finish_weight_update":
            return _outcome(await control.finish_weight_update(**options))
        case _:
            sources = [options.pop(name) for name in ("path", "bucket") if name in options]
            require([("path", len(sources) == 1, "or bucket is needed, not both")])
            return _outcome(await control.update_weights(sources[0], **options))


def _outcome(acks: Sequence[OmniACK]) -> Json:
    for ack in acks:
        if ack.status != "SUCCESS":
            error = StageError(f"Stage {ack.stage_id} failed: {ack.error_msg}")
            return {"status": "ERROR", "acks": acks, "error": describe(error)}
    return {"status": "SUCCESS", "acks": acks}
