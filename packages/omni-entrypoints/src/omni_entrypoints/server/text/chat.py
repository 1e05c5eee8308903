"""`POST /v1/chat/completions` and its `/batch`."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing
from typing import Annotated

import msgspec

from omni_core import InvalidRequestError
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.merge import gathered, merged, task_group
from omni_entrypoints.inputs.chat import Turn, Turns
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import is_openai_model, read, require
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.text.answer import Answer
from omni_entrypoints.server.text.chat_body import ChatBody, ChatOptions, to_request
from omni_entrypoints.server.text.chat_writer import Writer
from omni_entrypoints.server.text.text_body import usage

MAX_CONVERSATIONS = 64


async def chat(context: ServerContext, data: bytes, reply: Reply) -> None:
    body = await read(data, ChatBody)
    context.model(body.model)
    require_thinker(context.engine)
    with context.engine.call() as call:
        writers = await start(context, body, body.messages, call, reply)
        if body.stream:
            await send_events(reply, _chunks(writers, body))
        else:
            replies = await gathered([writer.whole() for writer in writers])
            choices = [choice for one in replies for choice in one["choices"]]
            metrics = {"metrics": call.record()} if "metrics" in replies[0] else {}
            await send_json(reply, replies[0] | {"choices": choices, "usage": _usage(writers)} | metrics)


async def start(
    context: ServerContext,
    body: ChatOptions,
    turns: Sequence[Turn],
    call: Call,
    reply: Reply,
    position: int = 0,
    count: int = 1,
) -> list[Writer]:
    """Start the samples of one of a reply's `count` conversations."""
    engine = context.engine
    (model, lora), thinker = context.model(body.model, body.lora_scale), require_thinker(engine)
    is_stock_client = reply.scope["openai"] or (is_openai_model(body.model) and body.model != model)
    if is_stock_client and body.modalities is None and body.audio is None:
        body.modalities = ["text"]  # Such clients would print the audio of a stream as its text.
    request = await to_request(body, turns, context)
    request.lora, request.cache_salt = lora, body.cache_salt or ""
    reply.claim(count * request.sampling[0].n)
    is_scored = request.sampling[0].logprobs is not None or request.sampling[0].prompt_logprobs is not None
    speller = await engine.speller(bool(body.return_tokens_as_token_ids)) if is_scored else None
    await call.start(request, live=bool(body.stream), follows=position > 0, rollouts=True)
    reply.stream = reply.stream or call.stream
    answers = (Answer(call, thinker, request.tools, body.is_one_call, n) for n in range(len(call.samples)))
    return [Writer(context, body, answer, model, speller) for answer in answers]


async def _chunks(writers: list[Writer], body: ChatBody) -> AsyncGenerator[Json, None]:
    async with aclosing(merged([writer.chunks() for writer in writers])) as rounds:
        async for chunks in rounds:
            for chunk in chunks:
                yield chunk | {"usage": _usage(writers)} if body.usage_throughout else chunk
    if body.usage_at_end:
        yield writers[0].usage_chunk(_usage(writers))


def _usage(writers: Sequence[Writer]) -> Json:
    """A prompt counts once, however many samples it has."""
    answers = [writer.answer for writer in writers]
    prompts = sum(answer.usage["prompt_tokens"] for answer in answers if answer.index == 0)
    return usage(prompts, sum(answer.usage["completion_tokens"] for answer in answers))


class ChatBatchBody(ChatOptions, kw_only=True):
    messages: Annotated[list[Turns], msgspec.Meta(min_length=1, max_length=MAX_CONVERSATIONS)]


async def chat_batch(context: ServerContext, data: bytes, reply: Reply) -> None:
    """Answer several conversations with the same options, with `n` choices for each."""
    body = await read(data, ChatBatchBody)
    model = context.model(body.model, body.lora_scale).name
    require([("stream", not body.stream, "is not supported for a batch: use /v1/chat/completions")])
    reply.claim(len(body.messages))
    with ExitStack() as stack:
        calls = [stack.enter_context(context.engine.call()) for _ in body.messages]
        writers, tasks = [], []
        async with task_group() as group:
            for index, (call, turns) in enumerate(zip(calls, body.messages, strict=True)):
                try:
                    own = await start(context, body, turns, call, reply, index, len(calls))
                except InvalidRequestError as error:
                    raise InvalidRequestError(f"Conversation {index}: {error}", error.param) from None
                writers += own
                tasks += [group.create_task(writer.whole()) for writer in own]
        head = {"id": f"chatcmpl-batch-{uuid.uuid4().hex}", "object": "chat.completion", "model": model}
        choices = [_one_choice(task.result(), body) | {"index": index} for index, task in enumerate(tasks)]
        await send_json(
            reply, head | {"created": int(time.time()), "choices": choices, "usage": _usage(writers)}
        )


def _one_choice(reply: Json, body: ChatBatchBody) -> Json:
    """A conversation's text and audio in one choice, with what was asked for beside its choices."""
    first, last = reply["choices"][0], reply["choices"][-1]
    asked = {"prompt_token_ids": body.return_token_ids, "metrics": body.return_stage_metrics}
    asked["prompt_logprobs"] = "prompt_logprobs" in reply
    joined = {"message": last["message"] | first["message"], "finish_reason": last["finish_reason"]}
    return last | first | joined | {name: reply[name] for name, is_asked in asked.items() if is_asked}
