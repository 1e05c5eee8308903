"""The lifecycle, weight and adapter routes. Each takes its options as a JSON body, a query or both."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import msgspec
from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute, Route

from omni_core import InvalidRequestError, OmniError, StageError, WeightBucket
from omni_core.orchestrator.broadcast.group import TrainerGroup
from omni_core.orchestrator.broadcast.protocol import InitInfo, UpdateInfo
from omni_entrypoints.api.control import Control, OmniACK, to_acks
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.admin.server_info import vllm_config
from omni_entrypoints.server.context import BodyRoute, ServerContext
from omni_entrypoints.server.http.body import Ignored, decode, is_openai_model, read, require
from omni_entrypoints.server.http.endpoint import HttpEndpoint, Json, Reply
from omni_entrypoints.server.http.errors import HttpError, describe
from omni_entrypoints.server.settings import Settings

LISTS = ("stage_ids", "tags")
"""The list options, which a query gives by repeating the name."""
log = logging.getLogger("omni")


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


class _Join(_Options):
    init_info: InitInfo | None = None


class _Receive(_Options):
    update_info: UpdateInfo | None = None


class _Reset(_Options):
    reset_running_requests: Ignored = None
    reset_external: Ignored = None


class _WorldSize(_Options):
    include_dp: Ignored = None


class _Info(_Options):
    config_format: Literal["text", "json"] | None = None


class _Unload(_Options):
    lora_name: str | None = None
    lora_int_id: Ignored = None


class _Load(_Options):
    lora_name: str | None = None
    lora_path: str | None = None
    load_inplace: bool | None = None
    scale: float | None = None
    stage: str | None = None
    is_3d_lora_weight: Ignored = None


LORA_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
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
    "/weight_info": ("GET", _Options),
    "/init_weight_transfer_engine": ("POST", _Join),
    "/update_weights": ("POST", _Receive),
    "/shutdown_weight_transfer_engine": ("POST", _Options),
    "/get_world_size": ("GET", _WorldSize),
    "/server_info": ("GET", _Info),
    "/reset_prefix_cache": ("POST", _Reset),
    "/reset_mm_cache": ("POST", _Options),
    "/reset_encoder_cache": ("POST", _Options),
    "/v1/load_lora_adapter": ("POST", _Load),
    "/v1/unload_lora_adapter": ("POST", _Unload),
}


class Commands:
    """Runs the routes' commands, in the process that has the workers."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings, self._control = engine, settings, Control(engine)
        transfer = settings.weight_transfer
        self._group = transfer and TrainerGroup(engine.orchestrator, transfer.release)

    async def run(self, path: str, query: bytes, body: bytes) -> tuple[int, bytes]:
        """The reply's status and JSON."""
        options = await _options(body, QueryParams(query), ROUTES[path][1])
        match path:
            case "/init_weight_transfer_engine" | "/update_weights" | "/shutdown_weight_transfer_engine":
                result = await self._transfer(path, options)
            case "/v1/load_lora_adapter" | "/v1/unload_lora_adapter":
                result = await self._adapter(path, options)
            case "/server_info":
                config = msgspec.to_builtins(vllm_config(self._engine, self._settings))
                result = {"vllm_config": config if options.get("config_format") == "json" else str(config)}
            case _:
                result = await _run(self._control, path, options)
        return 500 if "error" in result else 200, msgspec.json.encode(result)

    async def _transfer(self, path: str, options: dict[str, Any]) -> Json:
        if not (group := self._group):
            raise HttpError(404, f"{path} is off. It needs --weight-transfer-config.")
        require((name, name in options, "is missing") for name in ROUTES[path][1].__struct_fields__)
        try:
            if path == "/update_weights":
                outcomes = await self._engine.run_command(group.receive, options["update_info"])
                if error := (result := _outcome(to_acks(self._engine, outcomes))).get("error"):
                    raise StageError(error["message"])
                return result
            if path == "/init_weight_transfer_engine":
                await asyncio.to_thread(group.join, options["init_info"])
            else:
                group.leave()
        except OmniError as error:
            if error.status_code < 500:
                raise
            log.error("%s failed: %s", path, error)
            # TRL repeats a call that gets a 5xx, but not its own half of it.
            raise HttpError(409, str(error)) from None
        return {"status": "SUCCESS"}

    async def _adapter(self, path: str, options: dict[str, Any]) -> Json:
        orchestrator, name = self._engine.orchestrator, options.get("lora_name", "")
        require([("lora_name", bool(name), "is missing")])
        if path == "/v1/unload_lora_adapter":
            if name not in orchestrator.loras:
                raise HttpError(404, f"No adapter named {name!r:.80} is loaded.", "lora_name")
            await self._engine.run_command(orchestrator.adapters.remove, name)
            return {"status": "SUCCESS"}
        require([("lora_path", bool(options.get("lora_path")), "is missing")])
        check_adapter_name(name, self._settings)
        scale, stage, replace = options.get("scale"), options.get("stage"), options.get("load_inplace", False)
        add = partial(orchestrator.adapters.add, scale=scale, stage=stage, replace=replace)
        info = await self._engine.run_command(add, name, options["lora_path"])
        return {"status": "SUCCESS", "lora_int_id": info.id, "stages": info.stages, "is_voice": info.is_voice}


def check_adapter_name(name: str, settings: Settings) -> None:
    """Once such an adapter was unloaded, its requests would get the base model without a word."""
    if name in settings.names or is_openai_model(name):
        message = f"{name!r:.80} stands for the served model. Give the adapter another name."
        raise InvalidRequestError(message, "lora_name")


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
    is_lora = path in LORA_ROUTES
    if not (
        settings.has_lifecycle_routes(engine.orchestrator.deployment) or (is_lora and settings.lora_updates)
    ):
        switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" if is_lora else "--enable-sleep-mode"
        raise HttpError(404, f"{path} is off. It needs {switch} or VLLM_SERVER_DEV_MODE=1.")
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
        case "/weight_info":
            return {"weight_version": str(control.weight_version)}
        case "/get_world_size":
            return {"world_size": 1}
        case "/reset_prefix_cache" | "/reset_mm_cache" | "/reset_encoder_cache":
            return {"success": await control.reset_prefix_cache()}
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
