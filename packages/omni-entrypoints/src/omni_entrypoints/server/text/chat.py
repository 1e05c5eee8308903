"""`POST /v1/chat/completions` and its `/batch`: whole or streamed, in OpenAI's shape or in vLLM-Omni's."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack
from typing import Annotated

import msgspec
import numpy as np

from omni_core import InvalidRequestError
from omni_core.outputs import Audio
from omni_entrypoints.audio.writer import AudioFormat
from omni_entrypoints.audio.writer import Writer as AudioWriter
from omni_entrypoints.engine.call import Call, join
from omni_entrypoints.engine.logprobs import Spell, for_chat
from omni_entrypoints.inputs.chat import Turn, Turns
from omni_entrypoints.server.context import LIFETIME_SECONDS, ServerContext, new_audio_id, require_thinker
from omni_entrypoints.server.http.body import is_openai_model, read, require, served_name
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.text.answer import Answer, Written
from omni_entrypoints.server.text.chat_body import FORMATS, ChatBody, ChatOptions, to_request
from omni_entrypoints.server.text.text_body import usage

MAX_CONVERSATIONS = 64


async def chat(context: ServerContext, data: bytes, reply: Reply) -> None:
    body = await read(data, ChatBody)
    served_name(body.model, context.settings)
    require_thinker(context.engine)
    with context.engine.call() as call:
        writer = await start(context, body, body.messages, call, reply)
        if body.stream:
            await send_events(reply, writer.chunks())
        else:
            await send_json(reply, await writer.whole())


async def start(
    context: ServerContext,
    body: ChatOptions,
    turns: Sequence[Turn],
    call: Call,
    reply: Reply,
    follows: bool = False,
) -> "Writer":
    """Start one conversation's answer. It `follows` if it is not the first of its reply."""
    engine = context.engine
    model, thinker = served_name(body.model, context.settings), require_thinker(engine)
    is_stock_client = reply.scope["openai"] or (is_openai_model(body.model) and body.model != model)
    if is_stock_client and body.modalities is None and body.audio is None:
        body.modalities = ["text"]  # Such clients would print the audio of a stream as its text.
    request = await to_request(body, turns, context)
    spell = None if request.sampling[0].logprobs is None else await engine.speller()
    await call.start(request, live=bool(body.stream), follows=follows)
    reply.stream = reply.stream or call.stream
    return Writer(context, body, Answer(call, thinker, request.tools, body.is_one_call), model, spell)


class Writer:
    """Gives an answer the shape of a whole reply, or of a stream's chunks."""

    def __init__(
        self, context: ServerContext, body: ChatOptions, answer: Answer, model: str, spell: Spell | None
    ) -> None:
        self._body, self._answer, self._spell = body, answer, spell
        self._rate, self._transcripts = context.engine.pipeline.sample_rate, context.transcripts
        self._head: Json = {"id": f"chatcmpl-{answer.call.id}", "created": int(time.time()), "model": model}
        self._form = AudioFormat(FORMATS[body.format])
        self._audio_id = new_audio_id()
        self._expires_at = self._head["created"] + LIFETIME_SECONDS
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
            file = await self._file(samples)
            audio = {"id": self._audio_id, "data": file, "expires_at": self._expires_at}
            self._transcripts.keep(self._audio_id, transcript)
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
        encoder = AudioWriter(self._form, self._rate) if body.openai_shape else None
        modality, spoken = "text", False
        transcript = []
        try:
            if encoder and self._speaks:
                await encoder.write()  # Opens the codec while the model works.
            async for piece in answer:
                if isinstance(piece, Written):
                    transcript.append(piece.transcript)
                    if delta := self._text_delta(piece):
                        yield self._chunk(delta, "text", **self._tokens([piece]))
                elif len(samples := piece.samples):
                    modality, spoken = "audio", True
                    data = await (encoder.write(samples) if encoder else self._file(samples))
                    answer.call.samples[0].stream.encoded()
                    if encoder is None:
                        yield self._chunk({"content": data}, modality)
                    elif data:
                        yield self._chunk({"audio": {"id": self._audio_id, "data": data}}, modality)
            rest = await encoder.write(last=True) if encoder and self._speaks else b""
        finally:  # A client that interrupts the reply has its id too.
            if encoder and self._speaks:
                encoder.close()
                self._transcripts.keep(self._audio_id, "".join(transcript))
        if encoder and self._speaks and (spoken or answer.reason != "tool_calls"):
            yield self._chunk({"audio": {"id": self._audio_id, "data": rest}}, modality)
            yield self._chunk({"audio": {"expires_at": self._expires_at}}, modality)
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

    async def _file(self, samples: np.ndarray) -> bytes:
        return await AudioWriter(self._form, self._rate).whole(samples)


def _tool_calls(written: Written) -> list[Json]:
    return [{"id": id, "type": "function", "function": call} for id, call in written.calls.items()]


class ChatBatchBody(ChatOptions, kw_only=True):
    messages: Annotated[list[Turns], msgspec.Meta(min_length=1, max_length=MAX_CONVERSATIONS)]


async def chat_batch(context: ServerContext, data: bytes, reply: Reply) -> None:
    """Answer several conversations with the same options, with a choice for each."""
    body = await read(data, ChatBatchBody)
    model = served_name(body.model, context.settings)
    require([("stream", not body.stream, "is not supported for a batch: use /v1/chat/completions")])
    reply.claim(len(body.messages))
    with ExitStack() as stack:
        calls = [stack.enter_context(context.engine.call()) for _ in body.messages]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = []
                for index, (call, turns) in enumerate(zip(calls, body.messages, strict=True)):
                    try:
                        writer = await start(context, body, turns, call, reply, follows=index > 0)
                    except InvalidRequestError as error:
                        raise InvalidRequestError(f"Conversation {index}: {error}", error.param) from None
                    tasks.append(group.create_task(writer.whole()))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        replies = [task.result() for task in tasks]
        counts = (sum(one["usage"][key] for one in replies) for key in ("prompt_tokens", "completion_tokens"))
        head = {"id": f"chatcmpl-batch-{uuid.uuid4().hex}", "object": "chat.completion", "model": model}
        choices = [_one_choice(one, body) | {"index": index} for index, one in enumerate(replies)]
        await send_json(
            reply, head | {"created": int(time.time()), "choices": choices, "usage": usage(*counts)}
        )


def _one_choice(reply: Json, body: ChatBatchBody) -> Json:
    """A conversation's text and audio in one choice, with what was asked for beside its choices."""
    first, last = reply["choices"][0], reply["choices"][-1]
    asked = {"prompt_token_ids": body.return_token_ids, "metrics": body.return_stage_metrics}
    joined = {"message": last["message"] | first["message"], "finish_reason": last["finish_reason"]}
    return last | first | joined | {name: reply[name] for name, is_asked in asked.items() if is_asked}
