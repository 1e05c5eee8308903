"""`POST /v1/audio/speech/batch`: many texts at once, each of which fails alone."""

import asyncio
import base64
import logging
import uuid
from contextlib import ExitStack
from functools import cache
from typing import IO, Annotated, Any

import msgspec

from omni_core import InvalidRequestError, OmniError
from omni_core.errors import OverloadedError
from omni_core.request import Request
from omni_entrypoints.audio.writer import Writer
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.merge import gathered
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read
from omni_entrypoints.server.http.endpoint import Reply
from omni_entrypoints.server.http.errors import INTERNAL
from omni_entrypoints.server.speech.body import (
    Fields,
    Item,
    LoadClip,
    clips,
    default_format,
    parse,
    to_request,
)
from omni_entrypoints.server.speech.speech import blocks, finish_reason, spool, usage, word_timestamps

log = logging.getLogger("omni")


class BatchBody(Fields, kw_only=True):
    items: Annotated[
        list[msgspec.Raw], msgspec.Meta(description="Each has `input`, and any of the other fields.")
    ]
    """The items, unparsed so that each can fail alone."""


class _Admission:
    """Admits a batch as a whole: only its first item can be refused for lack of capacity."""

    def __init__(self) -> None:
        self._lock, self._is_admitted = asyncio.Lock(), False

    async def start(self, call: Call, request: Request) -> None:
        async with self._lock:
            if not self._is_admitted:
                await call.start(request)
                self._is_admitted = True
                return
        await call.start(request, follows=True)


async def speech_batch(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine, settings = context.engine, context.settings
    body, limit = await read(data, BatchBody, parse), engine.options.tts_batch_max_items
    context.model(body.model)
    if not 1 <= len(body.items) <= limit:
        raise InvalidRequestError(
            f"items must hold from 1 to {limit} items (--tts-batch-max-items); got {len(body.items)}.",
            "items",
        )
    body.response_format = body.form(default_format(reply.scope["openai"])).format
    engine.orchestrator.require_awake()
    reply.claim(len(body.items))
    # Items that share a clip share its download and its decoding.
    fetch = cache(lambda url: asyncio.ensure_future(clips(settings.access)(url)))
    admission = _Admission()
    with ExitStack() as stack:
        files = [stack.enter_context(spool()) for _ in body.items]
        items = zip(body.items, files, strict=True)
        works = [_speak(context, bytes(item), body, fetch, file, admission) for item, file in items]
        await _send(await gathered(works), files, reply)


async def _speak(
    context: ServerContext,
    data: bytes,
    defaults: Fields,
    load: LoadClip,
    file: IO[bytes],
    admission: _Admission,
) -> dict[str, Any]:
    try:
        item = (await read(data, Item, parse)).over(defaults)
        lora = context.model(item.model, item.lora_scale).lora
        form = item.form("wav")
        with context.engine.call() as call:
            reader = context.engine.pipeline.reader
            request = await to_request(item, item.input, context.sampling, reader, load, lora)
            await admission.start(call, request)
            await Writer(form, context.engine.pipeline.sample_rate).save(call.audio(), file, call.is_long)
            times = {"word_timestamps": await word_timestamps(call, form)} if item.word_timestamps else {}
    except OverloadedError:
        raise
    except OmniError as error:
        return _failure(str(error))
    except Exception:
        log.exception("An item of a speech batch failed.")
        return _failure(INTERNAL)
    return {
        "status": "success",
        "error": None,
        "media_type": form.media_type,
        "usage": usage(call),
        "finish_reason": finish_reason(call),
        **times,
    }


def _failure(message: str) -> dict[str, Any]:
    return {"status": "error", "error": message, "media_type": None, "usage": None}


async def _send(results: list[dict[str, Any]], files: list[IO[bytes]], reply: Reply) -> None:
    """Stream the JSON reply around the audio files, which together may not fit in memory."""
    good = sum(result["error"] is None for result in results)
    counts = {"total": len(results), "succeeded": good, "failed": len(results) - good}
    await reply.start("application/json", {})
    await reply.write(_open({"id": f"speech-batch-{uuid.uuid4().hex}", **counts}) + b'"results":[')
    for index, (result, file) in enumerate(zip(results, files, strict=True)):
        await reply.write(b"," * bool(index) + _open({"index": index, **result}) + b'"audio_data":')
        if result["error"] is None:
            await reply.write(b'"')
            async for block in blocks(file):
                await reply.write(base64.b64encode(block))
        await reply.write(b'"}' if result["error"] is None else b"null}")
    await reply.write(b"]}", last=True)


def _open(fields: dict[str, Any]) -> bytes:
    """A JSON object left open for one more field."""
    return msgspec.json.encode(fields)[:-1] + b","
