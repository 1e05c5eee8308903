"""Conversation items in OpenAI's events, to and from the history's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from omni_core import InvalidRequestError
from omni_core.request import Clip, Request, ToolCall
from omni_entrypoints.inputs.chat import LOW_DETAIL_PIXELS
from omni_entrypoints.inputs.media import loader
from omni_entrypoints.inputs.validate import check_depth
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.realtime.history import (
    MAX_IMAGES,
    AudioPart,
    ImagePart,
    Item,
    count_images,
    new_id,
)
from omni_entrypoints.server.realtime.microphone import MAX_SECONDS, RATE
from omni_entrypoints.server.realtime.openai_shapes import Format, Id, Strict, convert, patched

PIXELS = {"low": LOW_DETAIL_PIXELS, "auto": 1280 * 720, "high": 1920 * 1080}
"""The area to which an image is scaled down, by its `detail`. Every later answer reads it again."""


class _Content(Strict):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"] | None = None
    text: str | None = None
    audio: bytes | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] = "auto"


class _Item(Strict, kw_only=True):
    id: Id = field(default_factory=lambda: new_id("item"))
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"


class _Message(_Item, tag="message"):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Content], Meta(max_length=16)]


class _Call(_Item, tag="function_call"):
    name: Id
    arguments: str
    call_id: Id = field(default_factory=lambda: new_id("call"))


class _Result(_Item, tag="function_call_output"):
    call_id: Id
    output: str


class _Reference(Strict, tag="item_reference"):
    id: Id


def read_input(values: list[Json], format: Format) -> list[Item | str]:
    """A response's own `input`: new items, and the ids of those that it takes from the conversation."""
    items: list[Item | str] = []
    for number, value in enumerate(values):
        root = f"response.input[{number}]"
        is_reference = value.get("type") == "item_reference"
        items.append(convert(value, _Reference, root).id if is_reference else read_item(value, format, root))
    return items


def read_item(value: Json, format: Format, root: str = "item") -> Item:
    kinds: Any = _Message | _Call | _Result
    given = convert(patched(None, value), kinds, root)
    if isinstance(given, _Result):
        return Item("tool", [given.output], given.id, call_id=given.call_id)
    if isinstance(given, _Message):
        parts = [_part(given.role, content, format, f"{root}.content") for content in given.content]
        return Item(given.role, parts, given.id)
    text, param = given.arguments or "{}", f"{root}.arguments"
    try:
        arguments = msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        raise InvalidRequestError(f"{param} must be a JSON object.", param) from None
    check_depth(arguments, param)
    return Item("assistant", [], given.id, call=ToolCall(given.name, text), call_id=given.call_id)


async def decode_images(items: list[Item], media: loader.Loader, param: str) -> None:
    if count_images(items) > MAX_IMAGES:
        raise InvalidRequestError(f"{param} may hold {MAX_IMAGES} images. Send fewer.", param)
    for part in [part for item in items for part in item.image_parts if isinstance(part.source, str)]:
        request = Request(sampling=[])
        await media.fill(request, [loader.Item("image", part.source, param, PIXELS[part.detail])])
        [part.source] = request.images


def _part(role: str, content: _Content, format: Format, param: str) -> str | AudioPart | ImagePart:
    if content.type == "input_image" or content.image_url is not None:
        # No other URL: a web page with a client secret must not make the server fetch or open anything.
        url = content.image_url or ""
        if role != "user" or content.type not in (None, "input_image") or url[:5].lower() != "data:":
            raise InvalidRequestError(
                f"An image in {param} must be a user's input_image, with data:image/TYPE;base64,... as its "
                "image_url.",
                param,
            )
        return ImagePart(url, content.detail)
    is_audio = content.type.endswith("audio") if content.type else content.text is None
    if not (is_audio and content.audio and role == "user"):
        if (text := content.transcript if is_audio else content.text) is None or content.audio:
            raise InvalidRequestError(
                f"Each part of {param} needs its text, its transcript or, from a user alone, its audio.",
                param,
            )
        return text
    reader = format.reader()
    if len(content.audio) > MAX_SECONDS * reader.bytes_per_second:
        raise InvalidRequestError(f"The audio lasts over {MAX_SECONDS} s. Send less.", param)
    return AudioPart(Clip(reader.read(content.audio, last=True), RATE), content.transcript)


def show_item(item: Item, format: Format | None = None) -> Json:
    """An item as JSON. With a `format`, it includes the user's audio."""
    head: Json = {"id": item.id, "object": "realtime.item", "status": item.status}
    if item.call:
        return head | {"type": "function_call", "call_id": item.call_id} | msgspec.structs.asdict(item.call)
    if item.role == "tool":
        return head | {"type": "function_call_output", "call_id": item.call_id, "output": item.text}
    content: list[Json] = []
    for part in item.parts:
        if isinstance(part, AudioPart):
            audio = {"audio": format.writer(RATE).write(part.clip.samples, last=True)} if format else {}
            content.append({"type": "input_audio", "transcript": part.transcript, **audio})
        elif isinstance(part, ImagePart):
            content.append({"type": "input_image", "detail": part.detail})
        elif item.seconds is not None:
            content.append({"type": "output_audio", "transcript": part})
        else:
            content.append(
                {"type": "output_text" if item.role == "assistant" else "input_text", "text": part}
            )
    return head | {"type": "message", "role": item.role, "content": content}
