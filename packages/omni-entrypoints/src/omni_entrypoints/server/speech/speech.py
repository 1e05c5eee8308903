"""`POST /v1/audio/speech`, whole or streamed, and the parts of its reply that other speech routes share."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, Any

from starlette.datastructures import Headers

from omni_core import OmniError
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.speech_times import Timestamps
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import SSE, Reply, named_event, send_stream
from omni_entrypoints.server.http.errors import HttpError, describe
from omni_entrypoints.server.speech.body import SpeechBody, clips, default_format, parse, to_request

BLOCK_BYTES = (1 << 20) // 3 * 3
"""A multiple of 3, so that the blocks' base64 joins. WebSocket clients commonly take up to 1 MiB."""
EVENTS_WARNING = (
    "A speech request with `stream: true` and no `stream_format` is answered with server-sent events. "
    "Clients written for vLLM-Omni 0.20 or earlier expect raw audio, and play the events as noise. "
    'For raw audio, send `stream_format: "audio"` or start the server with `--speech-stream-default audio`. '
    "For events without this warning, use `sse` in either place."
)
NOT_STREAMED = "cannot go with a stream. Ask for the whole file, or use the socket /v1/audio/speech/stream"
MAX_HEADER_BYTES = 4096
"""The longest X-Word-Timestamps. Proxies commonly fail a reply with longer headers."""
log = logging.getLogger("omni")


async def speech(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine, settings = context.engine, context.settings
    body = await read(data, SpeechBody, parse)
    lora = context.model(body.model, body.lora_scale).lora
    form = body.form(default_format(reply.scope["openai"]))
    mode = body.stream_format or (_default_stream_format(context, form, reply) if body.stream else None)
    if body.word_timestamps:
        require([("word_timestamps", mode is None, NOT_STREAMED)])
    elif reply.scope["openai"] and form.is_raw and body.stream is None:
        mode = mode or "audio"  # The bytes are the same, and such clients play them as they come.
    send = _send_raw if mode == "audio" else _send_events if mode == "sse" else _send_whole
    with engine.call() as call:
        reader, load = context.engine.pipeline.reader, clips(settings.access)
        request = await to_request(body, body.input, context.sampling, reader, load, lora)
        await call.start(request, live=send is not _send_whole, speed=form.speed)
        reply.stream = call.stream
        await send(call, form, Writer(form, engine.pipeline.sample_rate), reply)


def _default_stream_format(context: ServerContext, form: AudioFormat, reply: Reply) -> str:
    if context.settings.stream_default:
        return context.settings.stream_default
    if form.is_raw and EVENTS_WARNING not in context.warned:
        accepted = ",".join(Headers(scope=reply.scope).getlist("accept"))
        if SSE not in accepted.lower():
            context.warned.add(EVENTS_WARNING)
            log.warning(EVENTS_WARNING)
    return "sse"


async def _send_whole(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    with spool() as file:
        size = await writer.save(call.audio(), file, call.is_long)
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
        if call.samples[0].timer:
            headers |= _times_header(await word_timestamps(call, form))
        reply.stream = call.stream
        await reply.start(form.media_type, headers)
        async for block in blocks(file):
            await reply.write(block)
        await reply.write(b"", last=True)


async def word_timestamps(call: Call, form: AudioFormat) -> Timestamps:
    return (await call.times()).at_speed(form.speed).word_timestamps()


def _times_header(words: Timestamps) -> dict[str, str]:
    text = json.dumps(words, separators=(",", ":"))  # It escapes all but ASCII.
    if len(text) > MAX_HEADER_BYTES:
        return {"x-word-timestamps-omitted": f"oversize; bytes={len(text)}; limit={MAX_HEADER_BYTES}"}
    return {"x-word-timestamps": text}


async def _send_raw(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    most = call.plan.max_samples
    limit = {} if most is None else {"x-omni-max-samples": writer.length(most)}
    await send_stream(reply, form.media_type, live_file(call, writer), limit)


async def _send_events(call: Call, form: AudioFormat, writer: Writer, reply: Reply) -> None:
    async def events() -> AsyncGenerator[bytes, None]:
        async for piece in live_file(call, writer):
            yield named_event("speech.audio.delta", audio=piece, response_format=form.format)
        yield named_event("speech.audio.done", usage=usage(call), finish_reason=finish_reason(call))

    await send_stream(reply, SSE, events(), error_event=_error_event)


async def live_file(call: Call, writer: Writer) -> AsyncGenerator[bytes, None]:
    """The file's bytes as they are encoded, for a reply that is played as it arrives."""
    held = b""
    async with aclosing(writer.stream(call.audio())) as pieces:
        async for piece in pieces:
            held += piece
            if call.samples[0].stream.encoded():
                yield held
                held = b""
    if held:
        yield held


def _error_event(error: OmniError) -> bytes:
    details = describe(error) | {"partial_audio": True, "action": "discard"}
    return named_event("speech.audio.error", error=details)


class _Spool(SpooledTemporaryFile[bytes]):
    def write(self, data: Any) -> int:
        try:
            count = super().write(data)
            self.flush()  # So that a full disk shows here, and not in a later seek or close.
        except OSError as error:
            with suppress(OSError):
                self.close()  # Other replies can use the space at once.
            raise HttpError(
                507,
                f"The reply is too long for memory, and cannot be written to the temporary folder "
                f"{gettempdir()}: {error.strerror}. Ask for a stream, or make room there or set TMPDIR.",
            ) from None
        return count


def spool() -> IO[bytes]:
    """A buffer for a whole reply. A long one moves from memory to the temporary folder."""
    return _Spool(4 * BLOCK_BYTES)


async def blocks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while block := file.read(BLOCK_BYTES):
        yield block
        if len(block) == BLOCK_BYTES:
            await asyncio.sleep(0)  # A client that keeps up would otherwise have the loop to itself.


def finish_reason(call: Call) -> str:
    return call.finished[call.plan.legs[-1].stage].reason


def usage(call: Call) -> dict[str, Any]:
    text, audio = len(call.plan.prompt_token_ids), call.plan.audio_tokens
    made = next(iter(call.numbered.values())).tokens_out
    return {
        "input_tokens": text + audio,
        "output_tokens": made,
        "total_tokens": text + audio + made,
        "input_token_details": {"text_tokens": text, "audio_tokens": audio},
    }
