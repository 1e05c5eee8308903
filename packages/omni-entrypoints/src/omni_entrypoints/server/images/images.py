"""`POST /v1/images/generations` and `/v1/images/edits`."""

import asyncio
import time
import zipfile
from collections.abc import AsyncGenerator, Sequence
from io import BytesIO
from typing import Annotated, Any, Literal

import msgspec

from omni_core.pipeline import Imaging
from omni_entrypoints.images.files import ImageFormat, image_file, size_of
from omni_entrypoints.images.mask import Mask
from omni_entrypoints.images.request import require_imaging
from omni_entrypoints.images.result import Result, finish
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.server.context import JSON, ServerContext
from omni_entrypoints.server.http.body import Ignored, read, require, unsupported
from omni_entrypoints.server.http.endpoint import SSE, Json, Reply, named_event, send_stream
from omni_entrypoints.server.http.errors import HttpError, describe
from omni_entrypoints.server.http.form import File
from omni_entrypoints.server.images.body import DiffusionBody, ImageUrl, read_form_or_json, source_of
from omni_entrypoints.threads import PER_BYTE, offload

BY_STEPS = unsupported("auto", "standard", advice="set num_inference_steps")


class GenerationBody(DiffusionBody, kw_only=True):
    prompt: str
    n: Annotated[int, msgspec.Meta(ge=1, le=Imaging.max_outputs)] | None = None
    response_format: str | None = None
    output_format: ImageFormat | None = None
    output_compression: Annotated[int, msgspec.Meta(ge=0, le=100)] | None = None
    stream: bool | None = None
    progress: bool | None = None
    """Whether a stream has an event for each step. OpenAI's clients would take those for images."""

    partial_images: Ignored = None

    quality: Annotated[Any, BY_STEPS] = None
    background: Annotated[Any, unsupported("auto", "opaque")] = None
    moderation: Annotated[Any, unsupported("auto", "low")] = None
    style: Annotated[Any, unsupported(advice="name it in the prompt")] = None


class EditBody(GenerationBody, kw_only=True):
    image: list[File] | File | None = None
    images: list[ImageUrl] | None = None
    url: list[str] | str | None = None
    mask: File | ImageUrl | None = None
    mask_image: File | None = None

    input_fidelity: Annotated[Any, unsupported("low")] = None
    reference_image: Annotated[File | None, unsupported(advice="send it as one more image")] = None
    store: Annotated[bool | None, unsupported(False)] = None


async def generations(context: ServerContext, data: bytes, reply: Reply) -> None:
    require_imaging(context.engine.pipeline, "image")
    await _answer(context, await read(data, GenerationBody), reply, "image_generation")


async def edits(context: ServerContext, data: bytes, reply: Reply) -> None:
    require_imaging(context.engine.pipeline, "image")
    body, items, mask = await read_form_or_json(data, reply.scope, EditBody), [], None
    for name in ("image", "images", "url"):
        if isinstance(given := getattr(body, name), list):
            items += [Item("image", source_of(one, name), f"{name}[{at}]") for at, one in enumerate(given)]
        elif given is not None:
            items.append(Item("image", given, name))
    if not items:
        raise HttpError(422, "image is missing: send the file to edit in it, or its address in url.", "image")
    require([("mask", body.mask is None or body.mask_image is None, "and mask_image are both given")])
    if body.mask is not None:
        mask = Mask(source_of(body.mask, "mask"), "mask", by_alpha=True)
    elif body.mask_image is not None:
        mask = Mask(body.mask_image, "mask_image", by_alpha=False)
    await _answer(context, body, reply, "image_edit", items, mask)


async def _answer(
    context: ServerContext,
    body: GenerationBody,
    reply: Reply,
    event: Literal["image_generation", "image_edit"],
    items: Sequence[Item] = (),
    mask: Mask | None = None,
) -> None:
    as_file = body.response_format == "file"
    require(
        [
            (
                "response_format",
                body.response_format in (None, "b64_json", "file"),
                "must be b64_json or file",
            ),
            ("response_format", not (as_file and body.stream), "must be b64_json in a stream"),
            ("progress", bool(body.stream) or not body.progress, "needs stream: true"),
        ]
    )
    with context.engine.call() as call:
        more = {"prompt": body.prompt, "num_outputs_per_prompt": body.n}
        await call.start(await body.request(context, more, items, mask))
        reply.stream = call.stream
        if body.stream:
            events = _events(body, Result(call), event)
            return await send_stream(
                reply, SSE, events, error_event=lambda e: named_event("error", error=describe(e))
            )
        result = await finish(call)
        files, format = await _files(body, result), body.output_format or "png"
        if not as_file:
            data = [{"b64_json": file, "url": None, "revised_prompt": None} for file in files]
            whole = {
                "created": int(time.time()),
                "data": data,
                **_about(body, result),
                "metrics": call.record(),
            }
            await reply.whole(JSON, await offload(_seconds(files), msgspec.json.encode, whole))
        elif len(files) == 1:
            await reply.whole(f"image/{format}", files[0])
        else:
            await reply.whole("application/zip", await offload(_seconds(files), _zipped, files, format))


async def _events(body: GenerationBody, result: Result, event: str) -> AsyncGenerator[bytes, None]:
    async for step in result.steps():
        if body.progress:
            yield named_event(f"{event}.progress", step=step.step, steps=step.steps)
    result.call.require_complete()
    for file in await _files(body, result):
        yield named_event(
            f"{event}.completed", b64_json=file, created_at=int(time.time()), **_about(body, result)
        )


async def _files(body: GenerationBody, result: Result) -> list[bytes]:
    quality = 100 if body.output_compression is None else body.output_compression
    return await asyncio.gather(
        *(image_file(one, body.output_format or "png", quality) for one in result.images)
    )


def _about(body: GenerationBody, result: Result) -> Json:
    size = size_of(result.images[0].pixels)
    return {"output_format": body.output_format or "png", "size": size, "seed": result.seed}


def _seconds(files: list[bytes]) -> float:
    return sum(map(len, files)) * PER_BYTE


def _zipped(files: list[bytes], format: str) -> bytes:
    with zipfile.ZipFile(archive := BytesIO(), "w") as writer:
        for number, file in enumerate(files):
            writer.writestr(f"image_{number}.{format}", file)
    return archive.getvalue()
