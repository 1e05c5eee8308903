"""`POST /v1/chat/completions` on a model that makes images. The last message is the prompt."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator
from typing import Literal

import msgspec

from omni_entrypoints.images.files import image_file
from omni_entrypoints.images.request import require_imaging
from omni_entrypoints.images.result import finish
from omni_entrypoints.inputs.chat import Turns, to_messages
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import Ignored, read, require
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.images.body import DiffusionBody
from omni_entrypoints.server.text.text_body import usage
from omni_entrypoints.threads import PER_BYTE, offload


class ImageChatBody(DiffusionBody, kw_only=True):
    messages: Turns
    extra_body: DiffusionBody | None = None
    """More of the same fields. An SDK spreads its argument of this name, and plain clients send it whole."""
    modalities: tuple[Literal["image", "text"], ...] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Ignored = None


async def image_chat(context: ServerContext, data: bytes, reply: Reply) -> None:
    require_imaging(context.engine.pipeline, "image")
    body = await read(data, ImageChatBody)
    for name, value in msgspec.structs.asdict(body.extra_body or DiffusionBody()).items():
        if value is not None:
            require([(name, getattr(body, name) in (None, value), "is given twice, and differently")])
            setattr(body, name, value)
    model = context.model(body.model).name
    require(
        [
            (
                "messages",
                bool(body.messages) and body.messages[-1].role == "user",
                "must end with the user's",
            ),
            (
                "modalities",
                "image" in (body.modalities or ["image"]),
                "must hold image: this model writes no text",
            ),
        ]
    )
    [message], items = to_messages(body.messages[-1:], fields=[f"messages[{len(body.messages) - 1}]"])
    parts = message.content
    prompt = parts if isinstance(parts, str) else "\n".join(part.text for part in parts if part.text)
    with context.engine.call() as call:
        await call.start(await body.request(context, {"prompt": prompt}, items))
        reply.stream = call.stream
        files = await asyncio.gather(*map(image_file, (await finish(call)).images))
        content = [await offload(len(file) * PER_BYTE, _part, file) for file in files]
        answer, choice = {"role": "assistant", "content": content}, {"index": 0, "finish_reason": "stop"}
        head = {
            "id": f"chatcmpl-{call.id}",
            "created": int(time.time()),
            "model": model,
            "usage": usage(0, 0),
        }

        async def chunks() -> AsyncGenerator[Json, None]:
            yield head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": answer}]}

        if body.stream:
            await send_events(reply, chunks())
        else:
            choices = [choice | {"message": answer}]
            await send_json(
                reply, head | {"object": "chat.completion", "choices": choices, "metrics": call.record()}
            )


def _part(png: bytes) -> Json:
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }
