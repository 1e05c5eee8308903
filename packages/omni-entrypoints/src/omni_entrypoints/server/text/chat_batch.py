"""`POST /v1/chat/completions/batch`: several conversations with the same options, and a choice for each."""

import asyncio
import time
import uuid
from contextlib import ExitStack
from typing import Annotated

import msgspec

from omni_core import InvalidRequestError
from omni_entrypoints.inputs.chat import Turns
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read, require, served_name
from omni_entrypoints.server.http.endpoint import Reply
from omni_entrypoints.server.http.events import Json, send_json
from omni_entrypoints.server.text.chat import start
from omni_entrypoints.server.text.chat_body import ChatOptions
from omni_entrypoints.server.text.text_body import usage

MAX_CONVERSATIONS = 64


class ChatBatchBody(ChatOptions, kw_only=True):
    messages: Annotated[list[Turns], msgspec.Meta(min_length=1, max_length=MAX_CONVERSATIONS)]


async def chat_batch(context: ServerContext, data: bytes, reply: Reply) -> None:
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
