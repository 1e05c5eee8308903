"""The objects in OpenAI's events, as far as they are honoured: a session's options, and items."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from omni_core import InvalidRequestError
from omni_core.request import Clip, ToolCall
from omni_entrypoints.checks import check_depth
from omni_entrypoints.conversation import to_tools
from omni_entrypoints.server.events import Json
from omni_entrypoints.server.realtime.dialogue import Style
from omni_entrypoints.server.realtime.formats import PCM, Reader, Writer
from omni_entrypoints.server.realtime.history import Item, Sound, new_id
from omni_entrypoints.server.realtime.microphone import MAX_SECONDS, RATE, Detection

T = TypeVar("T")
Id = Annotated[str, Meta(min_length=1, max_length=256)]
CHOICES = {
    "session.type": "realtime",
    "turn_detection.type": "server_vad, or set turn_detection to null",
    "format.type": "audio/pcm, audio/pcmu or audio/pcma",
    "format.rate": "24000 with audio/pcm",
    "tool_choice": "auto, none, required or a function",
    "truncation": "auto",
    "].type": "function for a tool, and text or audio for content",
    "item.type": "message, function_call or function_call_output",
}
"""By how a field's path ends."""


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Format(Strict):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24000] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.type == PCM:
            self.rate = 24000
        elif self.rate:
            raise ValueError("G.711 is always at 8000 Hz, so leave rate out")

    def reader(self) -> Reader:
        return Reader(self.type, self.rate or 8000, RATE)

    def writer(self, given: int) -> Writer:
        return Writer(self.type, self.rate or 8000, given)


class Transcription(Strict, omit_defaults=True):
    model: Id | None = None
    language: Annotated[str, Meta(pattern=r"^[A-Za-z]{2,3}\Z")] | None = None
    prompt: str | None = None


class Input(Strict):
    format: Format = field(default_factory=Format)
    transcription: Transcription | None = None
    turn_detection: Detection | None = None


class VoiceId(Strict):
    id: Id


class Output(Strict):
    format: Format = field(default_factory=Format)
    voice: Id | VoiceId = "default"
    speed: Annotated[float, Meta(ge=0.25, le=1.5)] = 1.0

    @property
    def name(self) -> str:
        return self.voice if isinstance(self.voice, str) else self.voice.id


class Audio(Strict):
    input: Input = field(default_factory=Input)
    output: Output = field(default_factory=Output)


class Tool(Strict, omit_defaults=True):
    name: Id
    type: Literal["function"] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.type = "function"


class NamedTool(Strict):
    name: Id
    type: Literal["function"] = "function"


class Options(Strict):
    """What a response may set for itself."""

    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1, max_length=2)] = field(
        default_factory=lambda: ["audio"]
    )
    max_output_tokens: Annotated[int, Meta(ge=1)] | Literal["inf"] = "inf"
    audio: Audio = field(default_factory=Audio)
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def style(self) -> Style:
        functions = msgspec.to_builtins([] if self.tool_choice == "none" else self.tools)
        definitions = [{"type": function.pop("type"), "function": function} for function in functions]
        named = self.tool_choice.name if isinstance(self.tool_choice, NamedTool) else None
        voice = self.audio.output.name
        return Style(
            speaks="audio" in self.output_modalities,
            instructions=self.instructions,
            voice=None if voice == "default" else voice,
            speed=self.audio.output.speed,
            max_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
            tools=to_tools(definitions, self.tool_choice == "required", named),
            one_call=bool(named) or not self.parallel_tool_calls,
        )


class SessionOptions(Options):
    type: Literal["realtime"] = "realtime"
    model: Id | None = None
    truncation: Literal["auto"] = "auto"
    include: Annotated[list[str], Meta(max_length=0)] = []


class ResponseOptions(Options):
    conversation: Literal["auto", "none"] = "auto"
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None


class _Content(Strict):
    type: Literal["input_text", "input_audio", "output_text", "output_audio"]
    text: str | None = None
    audio: bytes | None = None
    transcript: str | None = None


class _Item(Strict, kw_only=True):
    id: Id = field(default_factory=lambda: new_id("item"))
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"


class _Message(_Item, tag="message"):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Content], Meta(min_length=1, max_length=16)]


class _Call(_Item, tag="function_call"):
    name: Id
    arguments: str
    call_id: Id = field(default_factory=lambda: new_id("call"))


class _Result(_Item, tag="function_call_output"):
    call_id: Id
    output: str


def patched(old: Any, changes: Any) -> Any:
    """Objects are merged unless their `type` differs, and a null takes a field out."""
    if isinstance(changes, list):
        return [patched(None, one) for one in changes]
    if not isinstance(changes, dict):
        return changes
    if not isinstance(old, dict) or changes.get("type") not in (None, old.get("type")):
        old = {}
    # A schema is the client's own, and null may be a value in it.
    new = {k: v if k == "parameters" else patched(old.get(k), v) for k, v in changes.items()}
    return {key: value for key, value in (old | new).items() if value is not None}


def convert(value: Json, kind: type[T], root: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        # msgspec gives the field only inside its message.
        cause, _, path = f"{error!s:.500}".partition(" - at `$")
        param = root + path.rstrip("`")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause):
            param += f".{unknown[1]}"
            raise InvalidRequestError(f"{param} is not supported. Leave it out.", param) from None
        fix = next((f" Use {choices}." for end, choices in CHOICES.items() if param.endswith(end)), "")
        raise InvalidRequestError(f"{param}: {cause}.{fix}", param) from None


def read_item(value: Json, format: Format) -> Item:
    kinds: Any = _Message | _Call | _Result
    given = convert(patched(None, value), kinds, "item")
    if isinstance(given, _Result):
        return Item("tool", [given.output], given.id, call_id=given.call_id)
    if isinstance(given, _Message):
        return Item(given.role, [_part(given.role, content, format) for content in given.content], given.id)
    try:
        arguments = msgspec.json.decode(given.arguments, type=dict)
    except (ValueError, RecursionError):
        raise InvalidRequestError("item.arguments must be a JSON object.", "item.arguments") from None
    check_depth(arguments, "item.arguments")
    return Item("assistant", [], given.id, call=ToolCall(given.name, given.arguments), call_id=given.call_id)


def _part(role: str, content: _Content, format: Format) -> str | Sound:
    is_audio = content.type.endswith("audio")
    if not (is_audio and content.audio and role == "user"):
        if (text := content.transcript if is_audio else content.text) is None or content.audio:
            raise InvalidRequestError(
                "Each part of item.content needs its text, its transcript or, from a user alone, its audio.",
                "item.content",
            )
        return text
    reader = format.reader()
    if len(content.audio) > MAX_SECONDS * reader.bytes_per_second:
        raise InvalidRequestError(f"The audio lasts over {MAX_SECONDS} s. Send less.", "item.content")
    return Sound(Clip(reader.read(content.audio, last=True), RATE), content.transcript)


def show_item(item: Item, format: Format | None = None) -> Json:
    """With a `format`, the user's audio is in it."""
    head: Json = {"id": item.id, "object": "realtime.item", "status": item.status}
    if item.call:
        return head | {"type": "function_call", "call_id": item.call_id} | msgspec.structs.asdict(item.call)
    if item.role == "tool":
        return head | {"type": "function_call_output", "call_id": item.call_id, "output": item.text}
    content: list[Json] = []
    for part in item.parts:
        if isinstance(part, Sound):
            sound = {"audio": format.writer(RATE).write(part.clip.samples, last=True)} if format else {}
            content.append({"type": "input_audio", "transcript": part.transcript, **sound})
        elif item.seconds is not None:
            content.append({"type": "output_audio", "transcript": part})
        else:
            content.append(
                {"type": "output_text" if item.role == "assistant" else "input_text", "text": part}
            )
    return head | {"type": "message", "role": item.role, "content": content}
