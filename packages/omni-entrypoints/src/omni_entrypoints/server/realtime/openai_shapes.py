"""The options of a session and of a response, as OpenAI's events hold them.

A field that cannot change the answer is taken. One that can is honoured, or refused by name.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from omni_core import InvalidRequestError
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.realtime.dialogue import ReplyConfig
from omni_entrypoints.server.realtime.formats import PCM, Reader, Writer
from omni_entrypoints.server.realtime.history import MAX_ITEMS
from omni_entrypoints.server.realtime.microphone import RATE, Detection

T = TypeVar("T")
Id = Annotated[str, Meta(min_length=1, max_length=256)]
Language = Annotated[str, Meta(pattern=r"^([A-Za-z]{2,3})?\Z")]
Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]
Level = Literal["minimal", "low", "medium", "high", "xhigh"]
SILENCE_MS = {"low": 1200, "medium": 700, "auto": 700, "high": 400}
"""The silence that ends a turn of `semantic_vad` without a turn model, by its `eagerness`."""
FINISHED_MS = {"low": 500, "medium": 128, "auto": 128, "high": 96}
UNFINISHED_MS = {"low": 6000, "medium": 3000, "auto": 3000, "high": 1500}
"""The same with one, for a turn that it calls finished and for one that it does not."""
CHOICES = {
    "session.type": "realtime or transcription",
    "turn_detection.type": "server_vad or semantic_vad, or set turn_detection to null",
    "transcription.languages": "one ISO 639 code, or none to have the language detected",
    "include": "an empty list, since transcripts have no logprobs",
    "conversation": "auto or none",
    "format.type": "audio/pcm, audio/pcmu or audio/pcma",
    "format.rate": "24000 with audio/pcm",
    "tool_choice": "auto, none, required or a function",
    "truncation": "auto",
    "].type": "function for a tool, text, audio or image for content, and no MCP item",
    "item.type": "message, function_call or function_call_output",
}
"""The valid choices for error messages, by the end of a field's path."""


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
    language: Language | None = None
    languages: Annotated[list[Language], Meta(max_length=1)] | None = None
    prompt: str | None = None
    keywords: list[str] | None = None
    delay: Level | None = None
    """Changes nothing: a turn is transcribed whole, once it has ended."""

    def __post_init__(self) -> None:
        if self.language and self.languages and self.languages != [self.language]:
            raise ValueError("language and languages differ, so set one of them to null")

    @property
    def hints(self) -> tuple[str | None, str | None]:
        """The language, and the text that helps with spelling."""
        language = self.language or "".join(self.languages or ())
        spelling = " ".join(filter(None, [self.prompt, ", ".join(self.keywords or ())]))
        return language.lower() or None, spelling or None


class TurnDetection(Strict):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Milliseconds | None = None
    silence_duration_ms: Milliseconds | None = None
    idle_timeout_ms: Annotated[int, Meta(ge=100)] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None

    def in_force(self, has_turn_model: bool) -> Detection:
        """Without a model that judges whether a sentence is finished, `semantic_vad` waits for silence."""
        rules = {name: getattr(self, name, None) for name in Detection.__struct_fields__}
        if self.type == "semantic_vad":
            if self.silence_duration_ms is None:
                rules["silence_duration_ms"] = (FINISHED_MS if has_turn_model else SILENCE_MS)[self.eagerness]
            rules["unfinished_ms"] = UNFINISHED_MS[self.eagerness] if has_turn_model else None
        return Detection(**{name: value for name, value in rules.items() if value is not None})

    def shown(self, has_turn_model: bool) -> Json:
        rules = msgspec.structs.asdict(self.in_force(has_turn_model))
        if rules.pop("unfinished_ms") is None:
            return {"type": "server_vad"} | rules
        # As it was given, or a client that sends the session back would override every later eagerness.
        return msgspec.structs.asdict(self) | rules | {"silence_duration_ms": self.silence_duration_ms}


class NoiseReduction(Strict):
    type: Literal["near_field", "far_field"] | None = None
    strength: float | None = None


class Input(Strict):
    format: Format = field(default_factory=Format)
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None
    noise_reduction: NoiseReduction | None = None


class VoiceId(Strict):
    id: Id


class Output(Strict):
    format: Format = field(default_factory=Format)
    voice: Id | VoiceId = "default"
    speed: Annotated[float, Meta(ge=0.25, le=1.5)] = 1.0
    language: Id | msgspec.UnsetType = msgspec.UNSET
    instructions: str | msgspec.UnsetType = msgspec.UNSET
    """How to speak. These two are Omni's own."""

    @property
    def name(self) -> str:
        return self.voice if isinstance(self.voice, str) else self.voice.id


class InputAudio(Strict):
    input: Input = field(default_factory=Input)


class OutputAudio(Strict):
    output: Output = field(default_factory=Output)


class Audio(OutputAudio):
    input: Input = field(default_factory=Input)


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


class Reasoning(Strict):
    effort: Level | None = None


class Tracing(Strict):
    workflow_name: str | None = None
    group_id: str | None = None
    metadata: Any = None


class Options(Strict):
    """The options that a response may set for itself."""

    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1, max_length=2)] = field(
        default_factory=lambda: ["audio"]
    )
    max_output_tokens: Annotated[int, Meta(ge=1)] | Literal["inf"] = "inf"
    audio: OutputAudio = field(default_factory=OutputAudio)
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None

    @property
    def reply_config(self) -> ReplyConfig:
        functions = msgspec.to_builtins([] if self.tool_choice == "none" else self.tools)
        definitions = [{"type": function.pop("type"), "function": function} for function in functions]
        named = self.tool_choice.name if isinstance(self.tool_choice, NamedTool) else None
        voice = self.audio.output.name
        return ReplyConfig(
            speaks="audio" in self.output_modalities,
            instructions=self.instructions,
            voice=None if voice == "default" else voice,
            language=self.audio.output.language or None,
            voice_instructions=self.audio.output.instructions or None,
            speed=self.audio.output.speed,
            max_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
            tools=definitions,
            must_call=named or self.tool_choice == "required",
            effort=self.reasoning.effort if self.reasoning else None,
            one_call=bool(named) or not self.parallel_tool_calls,
        )


class SessionOptions(Options):
    type: Literal["realtime"] = "realtime"
    model: Id | None = None
    audio: Audio = field(default_factory=Audio)
    truncation: Literal["auto"] = "auto"
    include: Annotated[list[str], Meta(max_length=0)] = []
    tracing: Literal["auto"] | Tracing | None = None
    """Labels for OpenAI's dashboard."""


class TranscriptionOptions(Strict):
    """The options of a session that only transcribes."""

    type: Literal["transcription"] = "transcription"
    audio: InputAudio = field(default_factory=InputAudio)
    include: Annotated[list[str], Meta(max_length=0)] = []


class ResponseOptions(Options):
    conversation: Literal["auto", "none"] = "auto"
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    input: Annotated[list[dict[str, Any]], Meta(max_length=MAX_ITEMS)] | None = None


def patched(old: Any, changes: Any) -> Any:
    """Apply an update. Objects are merged unless their `type` differs, and a null removes a field."""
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
