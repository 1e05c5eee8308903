"""`POST /v1/audio/speech`: whole, as raw chunks, or as server-sent events."""

import msgspec
from starlette.routing import BaseRoute

from omni_core import OmniError
from omni_entrypoints.audio.writer import Form, Writer
from omni_entrypoints.call import Call
from omni_entrypoints.server.body import served_name
from omni_entrypoints.server.errors import describe
from omni_entrypoints.server.events import STREAM_HEADERS
from omni_entrypoints.server.exchange import Reply
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.speech_batch import BatchRoute
from omni_entrypoints.server.speech_body import (
    OPENAI_MODELS,
    SpeechBody,
    clips,
    default_format,
    parse,
    to_request,
)
from omni_entrypoints.server.speech_reply import blocks, finish_reason, spool, usage
from omni_entrypoints.server.speech_socket import SpeechSession


def routes(served: Served) -> list[BaseRoute]:
    return [
        served.post("/v1/audio/speech", SpeechRoute(served)),
        served.post("/v1/audio/speech/batch", BatchRoute(served)),
        served.socket("/v1/audio/speech/stream", lambda socket: SpeechSession(served, socket).run()),
    ]


class SpeechRoute:
    def __init__(self, served: Served) -> None:
        self._engine, self._settings = served.engine, served.settings
        self._sampling = served.engine.default_sampling_params_list
        self._load = clips(served.settings.access)

    async def __call__(self, data: bytes, reply: Reply) -> None:
        body = parse(data, SpeechBody)
        served_name(body.model, self._settings, OPENAI_MODELS)
        form = body.form(default_format(reply.scope["openai"]))
        mode = body.stream_format or (self._settings.stream_default if body.stream else None)
        if reply.scope["openai"] and form.format == "pcm" and body.stream is None:
            mode = mode or "audio"  # The bytes are the same, and such clients play them as they come.
        send = _send_raw if mode == "audio" else _send_events if mode == "sse" else _send_whole
        with self._engine._call() as call:
            await call.start(await to_request(body, body.input, self._sampling, self._load))
            reply.stream = call.stream
            await send(call, form, Writer(form, self._engine._pipeline.sample_rate), reply)


async def _send_whole(call: Call, form: Form, writer: Writer, reply: Reply) -> None:
    with spool() as file:
        size = await writer.save(call.sound(), file)
        counts = usage(call)
        headers = {
            "content-length": size,
            "x-omni-finish-reason": finish_reason(call),
            "x-vllm-omni-input-tokens": counts["input_tokens"],
            "x-vllm-omni-output-tokens": counts["output_tokens"],
            "x-vllm-omni-total-tokens": counts["total_tokens"],
            "x-vllm-omni-input-text-tokens": counts["input_token_details"]["text_tokens"],
            "x-vllm-omni-input-audio-tokens": counts["input_token_details"]["audio_tokens"],
        }
        reply.stream = call.stream
        await reply.start(form.media_type, headers)
        async for block in blocks(file):
            await reply.write(block)
        await reply.write(b"", last=True)


async def _send_raw(call: Call, form: Form, writer: Writer, reply: Reply) -> None:
    most = call.plan.max_samples
    limit = {} if most is None else {"x-omni-max-samples": writer.length(most)}
    pieces = writer.stream(call.sound())
    # The headers wait for the first piece, so that an early failure still gets its status code.
    first = await anext(pieces, b"")
    await reply.start(form.media_type, {**STREAM_HEADERS, **limit})
    await reply.write(first)
    async for piece in pieces:
        await reply.write(piece)
    await reply.write(b"", last=True)


async def _send_events(call: Call, form: Form, writer: Writer, reply: Reply) -> None:
    pieces = writer.stream(call.sound())
    piece = await anext(pieces, None)
    await reply.start("text/event-stream", STREAM_HEADERS)
    reply.error_event = _error_event
    while piece is not None:
        await reply.write(_event("speech.audio.delta", audio=piece, response_format=form.format))
        piece = await anext(pieces, None)
    done = _event("speech.audio.done", usage=usage(call), finish_reason=finish_reason(call))
    await reply.write(done, last=True)


def _event(kind: str, **fields: object) -> bytes:
    # msgspec writes bytes as base64.
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def _error_event(error: OmniError) -> bytes:
    return _event("speech.audio.error", error=describe(error) | {"partial_audio": True, "action": "discard"})
