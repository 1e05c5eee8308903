"""The routes under `/v1/videos`."""

import time
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from omni_core import InvalidRequestError
from omni_core.request import Request
from omni_entrypoints.images.files import video_file
from omni_entrypoints.images.request import require_imaging
from omni_entrypoints.images.result import finish
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.server.context import FORM, JSON, ServerContext
from omni_entrypoints.server.http.body import require, unsupported
from omni_entrypoints.server.http.endpoint import HttpEndpoint, Reply
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.http.form import File
from omni_entrypoints.server.images.body import (
    DiffusionBody,
    ImageUrl,
    from_json,
    read_form_or_json,
    source_of,
)
from omni_entrypoints.server.images.jobs import VideoJobs

PATH = "/v1/videos"


class VideoForm(DiffusionBody, kw_only=True):
    prompt: str
    seconds: float | None = None
    num_frames: int | None = None
    fps: float | None = None
    input_reference: File | ImageUrl | None = None
    image_reference: ImageUrl | str | None = None

    video_reference: Annotated[Any, unsupported()] = None
    audio_reference: Annotated[Any, unsupported()] = None
    generate_sound: Annotated[bool | None, unsupported(False)] = None


class _Page(msgspec.Struct, forbid_unknown_fields=True):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def routes(context: ServerContext, jobs: VideoJobs) -> list[BaseRoute]:
    async def create(context: ServerContext, data: bytes, reply: Reply) -> None:
        request, model = await _read(context, data, reply)
        assert request.diffusion
        job = await jobs.create(request.diffusion, request.images, request.lora, model)
        await reply.whole(JSON, msgspec.json.encode(job))

    async def page(request: HttpRequest) -> Response:
        try:
            asked = msgspec.convert(dict(request.query_params), _Page, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(
                f"Bad query: {error!s:.200}. It takes after, limit and order."
            ) from None
        data, has_more = await jobs.page(asked.after, asked.limit, asked.order == "desc")
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return _json(
            {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}
        )

    async def get(request: HttpRequest) -> Response:
        return _json(await jobs.get(request.path_params["id"]))

    async def delete(request: HttpRequest) -> Response:
        await jobs.delete(id := request.path_params["id"])
        return _json({"id": id, "object": "video.deleted", "deleted": True})

    async def content(_: bytes, reply: Reply) -> None:
        request = HttpRequest(reply.scope)
        require([("variant", request.query_params.get("variant", "video") == "video", "must be video")])
        job = await jobs.get(request.path_params["id"])
        if job.error:
            raise HttpError(422, f"The video failed: {job.error.message}", "id")
        if job.status != "completed":
            raise HttpError(404, f"The video is not ready. Ask {PATH}/{job.id} until it is completed.", "id")
        name, offset = f'attachment; filename="{job.file_name}"', 0
        await reply.start(job.media_type, {"content-length": job.file_size, "content-disposition": name})
        while offset < job.file_size:
            offset += len(piece := await jobs.read(job.id, offset))
            await reply.write(piece, last=offset == job.file_size)

    download = HttpEndpoint(content, context.slots, lambda: context.engine.weight_version)
    return [
        context.post(PATH, create, VideoForm, FORM),
        context.post(f"{PATH}/sync", _at_once, VideoForm, FORM),
        Route(PATH, page),
        Route(f"{PATH}/{{id}}", get),
        Route(f"{PATH}/{{id}}", delete, methods=["DELETE"]),
        Route(f"{PATH}/{{id}}/content", download, methods=["GET"]),
    ]


async def _at_once(context: ServerContext, data: bytes, reply: Reply) -> None:
    began = time.monotonic()
    request, model = await _read(context, data, reply)
    with context.engine.call() as call:
        await call.start(request)
        reply.stream = call.stream
        [video] = (await finish(call)).videos
        file = await video_file(video)
        await reply.whole(
            "video/mp4", file, {"x-model": model, "x-inference-time-s": f"{time.monotonic() - began:.3f}"}
        )


async def _read(context: ServerContext, data: bytes, reply: Reply) -> tuple[Request, str]:
    """The request, and the model's name for the reply."""
    require_imaging(context.engine.pipeline, "video")
    form = await read_form_or_json(data, reply.scope, VideoForm)
    model = context.model(form.model).name
    references = {
        "input_reference": form.input_reference,
        "image_reference": from_json(form.image_reference, ImageUrl, "image_reference"),
    }
    items = [Item("image", source_of(one, name), name) for name, one in references.items() if one is not None]
    is_one = form.parameters.get("num_outputs_per_prompt", 1) == 1
    require([("num_outputs_per_prompt", is_one, "must be 1: send a request for each video")])
    more = {name: getattr(form, name) for name in ("prompt", "seconds", "num_frames", "fps")}
    return await form.request(context, more | {"num_outputs_per_prompt": 1}, items), model


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type=JSON)
