"""`POST /v1/audio/speech`: whole, as raw chunks, or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.routing import BaseRoute

from omni_core import OmniError
from omni_core.outputs import Audio
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.audio.encode import ENCODERS, Encoder
from omni_entrypoints.call import Call, join
from omni_entrypoints.server.errors import describe, require_complete
from omni_entrypoints.server.events import STREAM_HEADERS
from omni_entrypoints.server.exchange import Reply
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.speech_body import parse, to_request


def routes(served: Served) -> list[BaseRoute]:
    return [served.post("/v1/audio/speech", SpeechRoute(served.engine, served.settings))]


class SpeechRoute:
    def __init__(self, engine: AsyncOmni, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._rate = engine._pipeline.sample_rate
        self._sampling = engine.default_sampling_params_list

    async def __call__(self, data: bytes, reply: Reply) -> None:
        body = parse(data, self._settings, self._rate)
        mode = body.stream_format or (self._settings.stream_default if body.stream else None)
        kind = ENCODERS[body.format]
        with self._engine._call() as call:
            await call.start(await to_request(body, self._settings, self._sampling))
            reply.stream = call.stream
            encoder = await asyncio.to_thread(kind, self._rate) if kind.slow else kind(self._rate)
            if mode == "audio":
                await _send_raw(call, encoder, reply)
            elif mode == "sse":
                await _send_events(call, encoder, reply, body.format)
            else:
                await _send_whole(call, encoder, reply)


async def _send_whole(call: Call, encoder: Encoder, reply: Reply) -> None:
    chunks = [chunk async for _, chunk in call if isinstance(chunk, Audio)]
    require_complete(call)
    data = await asyncio.to_thread(lambda: encoder.whole(join(chunks).samples))
    usage = _usage(call)
    headers = {
        "x-omni-finish-reason": _finish_reason(call),
        "x-vllm-omni-input-tokens": usage["input_tokens"],
        "x-vllm-omni-output-tokens": usage["output_tokens"],
        "x-vllm-omni-total-tokens": usage["total_tokens"],
        "x-vllm-omni-input-text-tokens": usage["input_token_details"]["text_tokens"],
        "x-vllm-omni-input-audio-tokens": usage["input_token_details"]["audio_tokens"],
    }
    await reply.whole(encoder.media_type, data, headers)


async def _send_raw(call: Call, encoder: Encoder, reply: Reply) -> None:
    limit = {} if call.plan.max_samples is None else {"x-omni-max-samples": call.plan.max_samples}
    pieces = _encoded(call, encoder)
    # The headers wait for the first piece, so that an early failure still gets its status code.
    first = await anext(pieces, b"")
    await reply.start(encoder.media_type, {**STREAM_HEADERS, **limit})
    await reply.write(first)
    async for piece in pieces:
        await reply.write(piece)
    await reply.write(b"", last=True)


async def _send_events(call: Call, encoder: Encoder, reply: Reply, response_format: str) -> None:
    pieces = _encoded(call, encoder)
    piece = await anext(pieces, None)
    await reply.start("text/event-stream", STREAM_HEADERS)
    reply.error_event = _error_event
    while piece is not None:
        await reply.write(_event("speech.audio.delta", audio=piece, response_format=response_format))
        piece = await anext(pieces, None)
    done = _event("speech.audio.done", usage=_usage(call), finish_reason=_finish_reason(call))
    await reply.write(done, last=True)


async def _encoded(call: Call, encoder: Encoder) -> AsyncIterator[bytes]:
    """The pieces of one file, none of them empty."""
    async for _, chunk in call:
        if isinstance(chunk, Audio) and len(samples := chunk.samples):
            piece = (
                await asyncio.to_thread(encoder.encode, samples) if encoder.slow else encoder.encode(samples)
            )
            if piece:
                yield piece
    require_complete(call)
    if piece := encoder.finish():
        yield piece


def _event(kind: str, **fields: object) -> bytes:
    # msgspec writes bytes as base64.
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def _error_event(error: OmniError) -> bytes:
    return _event("speech.audio.error", error=describe(error) | {"partial_audio": True, "action": "discard"})


def _finish_reason(call: Call) -> str:
    return call.finished[call.plan.legs[-1].stage].reason


def _usage(call: Call) -> dict[str, Any]:
    text, audio = len(call.plan.prompt_token_ids), call.plan.audio_tokens
    made = next(iter(call.numbered.values())).tokens_out
    return {
        "input_tokens": text + audio,
        "output_tokens": made,
        "total_tokens": text + audio + made,
        "input_token_details": {"text_tokens": text, "audio_tokens": audio},
    }
