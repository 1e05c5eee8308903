"""`POST /v1/chat/completions`: whole or streamed, in OpenAI's shape or in vLLM-Omni's."""

import itertools
import time
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

import numpy as np

from omni_core.outputs import Audio
from omni_entrypoints.call import join
from omni_entrypoints.engine.threads import PER_SAMPLE, offload
from omni_entrypoints.logprobs import Spell, for_chat
from omni_entrypoints.server.answer import Answer, Written
from omni_entrypoints.server.body import is_openai_model, read, served_name
from omni_entrypoints.server.chat_body import FORMATS, ChatBody, NamedTool, to_request
from omni_entrypoints.server.events import Json, send_events, send_json
from omni_entrypoints.server.exchange import Reply
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.text_body import require_thinker

T = TypeVar("T")


async def chat(served: Served, data: bytes, reply: Reply) -> None:
    engine, settings = served.engine, served.settings
    body = await read(data, ChatBody)
    model, thinker = served_name(body.model, settings), require_thinker(engine)
    is_stock_client = reply.scope["openai"] or (is_openai_model(body.model) and body.model != model)
    if is_stock_client and body.modalities is None and body.audio is None:
        body.modalities = ["text"]  # Such clients would print the sound of a stream as its text.
    with engine._call() as call:
        request = await to_request(body, engine, settings.access)
        spell = None if request.sampling[0].logprobs is None else await engine._speller()
        await call.start(request, live=bool(body.stream))
        reply.stream = call.stream
        one_call = body.parallel_tool_calls is False or isinstance(body.tool_choice, NamedTool)
        answer = Answer(call, thinker, request.tools, one_call)
        writer = _Writer(body, answer, model, engine._pipeline.sample_rate, spell)
        if body.stream:
            await send_events(reply, writer.chunks())
        else:
            await send_json(reply, await writer.whole())


class _Writer:
    def __init__(self, body: ChatBody, answer: Answer, model: str, rate: int, spell: Spell | None) -> None:
        self._body, self._answer, self._rate, self._spell = body, answer, rate, spell
        self._head: Json = {"id": f"chatcmpl-{answer.call.id}", "created": int(time.time()), "model": model}
        self._encoder = FORMATS[body.format]
        self._audio_id = f"audio-{answer.call.id}"
        self._speaks = answer.call.plan.legs[-1].stage != answer.thinker
        self._opening: Json = {"role": "assistant"}
        self._call_numbers = itertools.count()

    async def whole(self) -> Json:
        body, answer = self._body, self._answer
        pieces = [piece async for piece in answer]
        texts = [piece for piece in pieces if isinstance(piece, Written)]
        content = "".join(text.content for text in texts)
        calls = [call for text in texts for call in _tool_calls(text)]
        transcript = "".join(text.transcript for text in texts)
        reasoning = "".join(text.reasoning for text in texts)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning and body.include_reasoning is not False:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "stop_reason": answer.stop_reason} | self._tokens(texts)
        choices = [choice | {"finish_reason": answer.reason if body.openai_shape else answer.text_reason}]
        if not (body.gives_text or calls):
            choices = []
        if self._speaks and (content or not calls):
            samples = join([piece for piece in pieces if isinstance(piece, Audio)]).samples
            file = await offload(len(samples) * PER_SAMPLE, self._file, samples)
            audio = {"id": self._audio_id, "data": file, "expires_at": self._head["created"]}
            if body.openai_shape:
                message["audio"] = audio | {"transcript": transcript}
            else:
                choices.append(self._audio_choice(audio | {"transcript": ""}, len(samples)))
        reply = self._head | {"object": "chat.completion", "choices": choices, "usage": answer.usage}
        if body.return_stage_metrics or not body.openai_shape:
            reply["metrics"] = answer.call.record()
        return reply | self._prompt()

    async def chunks(self) -> AsyncGenerator[Json, None]:
        body, answer = self._body, self._answer
        encoder = await self._encoding(lambda: self._encoder(self._rate)) if body.openai_shape else None
        modality, spoken = "text", False
        async for piece in answer:
            if isinstance(piece, Written):
                if delta := self._text_delta(piece):
                    yield self._chunk(delta, "text", **self._tokens([piece]))
            elif len(samples := piece.samples):
                modality, spoken = "audio", True
                if encoder is None:
                    yield self._chunk({"content": await self._encoding(self._file, samples)}, modality)
                elif data := await self._encoding(encoder.encode, samples):
                    yield self._chunk({"audio": {"id": self._audio_id, "data": data}}, modality)
        if encoder and self._speaks and (spoken or answer.reason != "tool_calls"):
            yield self._chunk(
                {"audio": {"id": self._audio_id, "data": await self._encoding(encoder.finish)}}, modality
            )
            yield self._chunk({"audio": {"expires_at": self._head["created"]}}, modality)
        last = self._chunk({}, modality, finish_reason=answer.reason, stop_reason=answer.stop_reason)
        yield last | ({"metrics": answer.call.record()} if body.return_stage_metrics else {})
        if body.usage_at_end:
            yield self._head | {"object": "chat.completion.chunk", "choices": [], "usage": answer.usage}

    def _text_delta(self, written: Written) -> Json:
        calls = [{"index": next(self._call_numbers), **call} for call in _tool_calls(written)]
        delta: Json = {"tool_calls": calls} if calls else {}
        has_tokens = written.tokens.token_ids and (self._spell or self._body.return_token_ids)
        if self._body.gives_text and (written.content or has_tokens):
            delta["content"] = written.content
        if written.reasoning and self._body.gives_text and self._body.include_reasoning is not False:
            delta["reasoning"] = written.reasoning
        if written.transcript and self._body.openai_shape and self._speaks:
            delta["audio"] = {"id": self._audio_id, "transcript": written.transcript}
        return delta

    def _chunk(self, delta: Json, modality: str, **fields: object) -> Json:
        choice = {"index": 0, "delta": self._opening | delta, "logprobs": None, "finish_reason": None}
        chunk = self._head | {"object": "chat.completion.chunk", "choices": [choice | fields]}
        if self._opening:
            chunk |= self._prompt()
            self._opening = {}
        if not self._body.openai_shape:
            chunk["modality"] = modality
        if self._body.usage_throughout:
            chunk["usage"] = self._answer.usage
        return chunk

    def _audio_choice(self, audio: Json, count: int) -> Json:
        about = {
            "format": self._body.format,
            "sample_rate_hz": self._rate,
            "frame_count": count,
            "channels": 1,
        }
        return {
            "index": 0,
            "message": {"role": "assistant", "content": None, "audio": audio},
            "audio_metadata": about,
            "logprobs": None,
            "finish_reason": self._answer.reason,
        }

    def _tokens(self, texts: list[Written]) -> Json:
        fields: Json = {"logprobs": None}
        if spell := self._spell:
            fields["logprobs"] = {"content": [one for text in texts for one in for_chat(text.tokens, spell)]}
        if self._body.return_token_ids:
            fields["token_ids"] = [token for text in texts for token in text.tokens.token_ids]
        return fields

    def _prompt(self) -> Json:
        ids = self._answer.call.plan.prompt_token_ids
        return {"prompt_token_ids": ids} if self._body.return_token_ids else {}

    def _file(self, samples: np.ndarray) -> bytes:
        return self._encoder(self._rate).whole(samples)

    async def _encoding(self, work: Callable[..., T], *arguments: object) -> T:
        return await offload(0, work, *arguments) if self._encoder.slow else work(*arguments)


def _tool_calls(written: Written) -> list[Json]:
    return [{"id": id, "type": "function", "function": call} for id, call in written.calls.items()]
