"""`POST /v1/responses`: OpenAI's Responses API for text and function calls, with no stored state."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from omni_core import OmniError
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import read
from omni_entrypoints.server.http.endpoint import SSE, Json, Reply, named_event, send_json, send_stream
from omni_entrypoints.server.text.answer import Answer, Written
from omni_entrypoints.server.text.chat_body import to_request
from omni_entrypoints.server.text.responses_body import ResponsesBody, to_options, to_turns
from omni_entrypoints.threads import PER_BYTE, offload


async def responses(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, ResponsesBody)
    (model, lora), thinker = context.model(body.model, body.lora_scale), require_thinker(engine)
    options, (turns, fields) = to_options(body), await offload(len(data) * PER_BYTE, to_turns, body)
    with engine.call() as call:
        request = await to_request(options, turns, context, fields)
        request.lora, request.cache_salt = lora, body.cache_salt or ""
        await call.start(request)
        reply.stream = call.stream
        writer = _Writer(body, Answer(call, thinker, request.tools, options.is_one_call), model)
        if body.stream:
            await send_stream(reply, SSE, writer.stream(), error_event=writer.failure)
        else:
            async for _ in writer.events():
                pass
            await send_json(reply, writer.response)


class _Writer:
    """Builds the response, and the events that tell each step of it. An event is good until the next."""

    def __init__(self, body: ResponsesBody, answer: Answer, model: str) -> None:
        self._answer = answer
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._open: Json | None = None
        """The message or reasoning item that is being written."""
        self._pieces: list[str] = []
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        self.response: Json = {
            "id": f"resp_{answer.call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in echoed},
        }

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.events()) as events:
            async for kind, fields in events:
                yield named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def failure(self, error: OmniError) -> bytes:
        details = {"code": "server_error", "message": str(error)}
        failed = self.response | {"status": "failed", "error": details}
        return named_event("response.failed", sequence_number=next(self._numbers), response=failed)

    async def events(self) -> AsyncGenerator[tuple[str, Json], None]:
        answer, response = self._answer, self.response
        # Only with the first text, so that a request that finds no room still gets its status code.
        opening = ["created", "in_progress"]
        reasoning_tokens = 0
        async for written in answer:
            assert isinstance(written, Written)
            while opening:
                yield opening.pop(0), {"response": response}
            if written.reasoning:  # It opens the reply.
                reasoning_tokens = answer.usage["completion_tokens"]
            for event in self._add(written):
                yield event
        answer.call.require_complete()
        status = "incomplete" if answer.text_reason == "length" else "completed"
        for event in self._close(status):
            yield event
        counts = answer.usage
        response["status"] = status
        response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response["usage"] = {
            "input_tokens": counts["prompt_tokens"],
            # The SDK requires these. They tell of OpenAI's prices; hits in the prefix cache are not counted.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": counts["total_tokens"],
        }
        yield status, {"response": response}

    def _add(self, written: Written) -> Iterator[tuple[str, Json]]:
        if written.reasoning:
            yield from self._write("reasoning", written.reasoning)
        # Templates put a line break between calls, which is no message.
        if written.content.strip() or (written.content and self._open):
            yield from self._write("message", written.content)
        for call_id, call in written.calls.items():
            yield from self._close("completed")
            item = {"type": "function_call", "call_id": call_id, "name": call.name, "arguments": ""}
            yield self._begin("fc", item)
            item["arguments"] = call.arguments
            yield "function_call_arguments.delta", self._place | {"delta": call.arguments}
            yield (
                "function_call_arguments.done",
                self._place | {"name": call.name, "arguments": call.arguments},
            )
            yield self._end("completed")

    def _write(self, kind: str, text: str) -> Iterator[tuple[str, Json]]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            part: Json
            if kind == "message":
                self._open, part = {"role": "assistant"}, {"type": "output_text", "annotations": []}
            else:
                self._open, part = {"summary": []}, {"type": "reasoning_text"}
            self._open |= {"type": kind, "content": []}
            yield self._begin("msg" if kind == "message" else "rs", self._open)
            self._open["content"].append(part := part | {"text": ""})
            yield "content_part.added", self._place | {"content_index": 0, "part": part}
        self._pieces.append(text)
        yield self._text_event("delta", delta=text)

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._open is not None:
            [part] = self._open["content"]
            part["text"] = "".join(self._pieces)
            yield self._text_event("done", text=part["text"])
            yield "content_part.done", self._place | {"content_index": 0, "part": part}
            yield self._end(status)
            self._open, self._pieces = None, []

    def _text_event(self, step: str, **fields: object) -> tuple[str, Json]:
        kind = self._output[-1]["content"][0]["type"]
        return f"{kind}.{step}", self._place | {"content_index": 0, "logprobs": [], **fields}

    def _begin(self, prefix: str, item: Json) -> tuple[str, Json]:
        item |= {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"}
        self._output.append(item)
        return "output_item.added", {"output_index": len(self._output) - 1, "item": item}

    def _end(self, status: str) -> tuple[str, Json]:
        self._output[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    @property
    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
