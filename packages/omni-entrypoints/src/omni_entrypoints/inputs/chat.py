"""Chat messages and tools in OpenAI's form, and their translation into the core's and a list of media."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from omni_core import InvalidRequestError
from omni_core.request import Message, Part, Request, Tool, ToolCall
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.inputs.validate import check_depth

MAX_MESSAGES = 4096
MAX_PARTS = 1024
LOW_DETAIL_PIXELS = 512 * 512


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Url(_Strict):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None
    num_frames: Any = None
    """Ignored. vLLM-Omni's example clients send it, and its server does not read it either."""


class _AudioData(_Strict):
    data: str
    format: str | None = None
    """Ignored: the format is detected from the bytes."""


class _Content(_Strict, kw_only=True):
    """A part of a message. Its fields are hints to other servers' caches, and cannot change the answer."""

    prompt_cache_breakpoint: Any = None
    cache_control: Any = None
    uuid: Any = None


class _Text(_Content, tag="text"):
    text: str


class _Refusal(_Content, tag="refusal"):
    refusal: str


class _File(_Content, tag="file"):
    """A file part, parsed only to be refused by name."""

    file: Any


class _ImageUrl(_Content, tag="image_url"):
    image_url: _Url | str


class _VideoUrl(_Content, tag="video_url"):
    video_url: _Url | str


class _AudioUrl(_Content, tag="audio_url"):
    audio_url: _Url | str


class _InputAudio(_Content, tag="input_audio"):
    input_audio: _AudioData


_Part = _Text | _Refusal | _File | _ImageUrl | _VideoUrl | _AudioUrl | _InputAudio


class _Function(msgspec.Struct):
    """A called function. This and the next two allow unknown fields, as clients echo replies with extras."""

    name: str
    arguments: str


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Spoken(msgspec.Struct):
    id: str | None = None
    transcript: str | None = None


class Turn(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], msgspec.Meta(max_length=MAX_PARTS)] | None = None
    tool_calls: Annotated[list[_Call], msgspec.Meta(max_length=MAX_PARTS)] | None = None
    audio: _Spoken | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The name that DeepSeek's clients and vLLM's older ones have for `reasoning`."""
    refusal: str | None = None
    tool_call_id: str | None = None
    # Labels that no template reads, and what a client's copy of a reply holds empty.
    name: str | None = None
    parsed: None = None
    function_call: None = None
    annotations: tuple[()] | None = None


Turns = Annotated[list[Turn], msgspec.Meta(max_length=MAX_MESSAGES)]


def to_messages(
    turns: Sequence[Turn], loose: Sequence[Item] = (), fields: Sequence[str] = ()
) -> tuple[list[Message], list[Item]]:
    """Convert turns to messages and media, in order. `loose` media open the last user message.

    `fields` name the turns in errors, if they did not come as `messages`.
    """
    if loose and not (turns and turns[-1].role == "user"):
        turns = [*turns, Turn("user", [])]
    messages, items = [], []
    for number, turn in enumerate(turns):
        where = fields[number] if fields else f"messages[{number}]"
        reasoning = turn.reasoning or turn.reasoning_content or ""
        if turn.role != "assistant" and (turn.tool_calls is not None or turn.audio or reasoning):
            raise InvalidRequestError(
                f"{where}: only an assistant has tool_calls, audio or reasoning.", where
            )
        content = turn.content or (turn.audio and turn.audio.transcript) or turn.refusal or ""
        if turn.audio and turn.audio.transcript is None and not content:
            raise InvalidRequestError(
                f"{where}.audio.id names no recent reply of this server. Send the reply's text as content.",
                where,
            )
        if turn.content is None and not (content or turn.audio or turn.tool_calls or reasoning):
            raise InvalidRequestError(f"{where} has no content. Send its text.", where)
        given = [_Text(content)] if isinstance(content, str) else content
        pieces = [_piece(part, f"{where}.content[{index}]") for index, part in enumerate(given)]
        if number == len(turns) - 1:
            pieces[:0] = loose
        items += [piece for piece in pieces if isinstance(piece, Item)]
        parts = [Part(p.kind) if isinstance(p, Item) else Part("text", p) for p in pieces if p]
        # Templates differ in what they make of parts, but all take a string.
        plain = all(part.type == "text" for part in parts)
        messages.append(
            Message(
                "system" if turn.role == "developer" else turn.role,
                "\n".join(part.text for part in parts) if plain else parts,
                [_call(c.function, f"{where}.tool_calls[{i}]") for i, c in enumerate(turn.tool_calls or ())],
                reasoning,
                [turn.tool_call_id] if turn.tool_call_id else [c.id or "" for c in turn.tool_calls or ()],
            )
        )
    return messages, items


def with_system(prompt: str, request: Request) -> Request:
    """Add the system prompt that a model needs to speak, if speech is asked for and the messages do not begin
    with their own."""
    messages, speaks = request.messages, request.modalities is None or "audio" in request.modalities
    if not (prompt and messages and speaks) or messages[0].role == "system":
        return request
    return msgspec.structs.replace(request, messages=[Message("system", prompt), *messages])


def _piece(part: _Part, field: str) -> str | Item:
    def url(value: _Url | str) -> str:
        return value if isinstance(value, str) else value.url

    match part:
        case _Text():
            return part.text
        case _Refusal():
            return part.refusal
        case _File():
            raise InvalidRequestError(
                f"{field} is a file, which is not supported. Send text, image_url, video_url or input_audio.",
                field,
            )
        case _ImageUrl():
            is_low = isinstance(part.image_url, _Url) and part.image_url.detail == "low"
            return Item("image", url(part.image_url), field, LOW_DETAIL_PIXELS if is_low else None)
        case _VideoUrl():
            return Item("video", url(part.video_url), field)
        case _AudioUrl():
            return Item("audio", url(part.audio_url), field)
        case _InputAudio():
            data = part.input_audio.data
            # Some clients put a URL here. Base64 has no colon.
            return Item("audio", data if re.match(r"\w{4,5}:", data) else f"data:;base64,{data}", field)


def _call(function: _Function, field: str) -> ToolCall:
    arguments = function.arguments.strip() or "{}"
    try:
        parsed = msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"The arguments of {field} must be a JSON object: {error}.", field
        ) from None
    check_depth(parsed, field)
    return ToolCall(function.name, arguments)


def to_tools(
    definitions: Sequence[dict[str, Any]], required: bool = False, named: str | None = None
) -> list[Tool]:
    """Parse tool definitions. The reply must call one if `required`, or else the one that is `named`."""
    tools = []
    for number, definition in enumerate(definitions):
        field, function = f"tools[{number}]", definition.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if (kind := definition.get("type", "function")) != "function":
            raise InvalidRequestError(
                f"{field} has the type {kind!r:.80}, and only function tools are supported.", field
            )
        if not (name and isinstance(name, str)):
            raise InvalidRequestError(
                f'{field} must look like {{"type": "function", "function": {{"name": ...}}}}.', field
            )
        tools.append(Tool(name, definition, required or name == named))
    if (required or named is not None) and not any(tool.forced for tool in tools):
        raise InvalidRequestError("tool_choice asks for a function that is not among tools.", "tool_choice")
    return tools
