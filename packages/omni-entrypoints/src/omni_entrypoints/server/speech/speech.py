"""`POST /v1/audio/speech`: whole, as raw chunks, or as server-sent events."""

from collections.abc import AsyncGenerator

from omni_core import OmniError
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.engine.call import Call
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read, served_name
from omni_entrypoints.server.http.endpoint import Reply
from omni_entrypoints.server.http.errors import describe
from omni_entrypoints.server.http.events import SSE, named_event, send_stream
from omni_entrypoints.server.speech.body import (
    SpeechBody,
    clips,
    default_format,
    parse,
    to_request,
)
from omni_entrypoints.server.speech.reply import blocks, finish_reason, spool, usage


async def speech(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine, settings = context.engine, context.settings
    body = await read(data, SpeechBody, parse)
    served_name(body.model, settings)
    form = body.form(default_format(reply.scope["openai"]))
    mode = body.stream_format or (settings.stream_default if body.stream else None)
    if reply.scope["openai"] and form.is_raw and body.stream is None:
        mode = mode or "audio"  # The bytes are the same, and such clients play them as they come.
    send = _send_raw if mode == "audio" else _send_events if mode == "sse" else _send_whole
    with engine.call() as call:
        request = await to_request(body, body.input, context.sampling, clips(settings.access))
        await call.start(request, live=send is not _send_whole)
        reply.stream = call.stream
        await send(call, form, Writer(form, engine.pipeline.sample_rate), reply)


async def _send_whole(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    with spool() as file:
        size = await writer.save(call.audio(), file)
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


async def _send_raw(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    most = call.plan.max_samples
    limit = {} if most is None else {"x-omni-max-samples": writer.length(most)}
    await send_stream(reply, form.media_type, writer.stream(call.audio()), limit)


async def _send_events(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    async def events() -> AsyncGenerator[bytes, None]:
        async for piece in writer.stream(call.audio()):
            yield named_event("speech.audio.delta", audio=piece, response_format=form.format)
        yield named_event("speech.audio.done", usage=usage(call), finish_reason=finish_reason(call))

    await send_stream(reply, SSE, events(), error_event=_error_event)


def _error_event(error: OmniError) -> bytes:
    return named_event(
        "speech.audio.error", error=describe(error) | {"partial_audio": True, "action": "discard"}
    )
