"""The body of `POST /v1/chat/completions`, and its translation into a `Request`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from omni_core import InvalidRequestError
from omni_core.request import Message, Modality, Part, Request, Tool
from omni_entrypoints.api.prompts import speaker
from omni_entrypoints.audio.encode import ENCODERS, G711_ENCODERS
from omni_entrypoints.inputs.chat import Turn, Turns, to_messages, to_tools
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import Ignored, require, unsupported
from omni_entrypoints.server.speech.body import VoiceId
from omni_entrypoints.server.text.text_body import TextBody
from omni_entrypoints.threads import PER_MESSAGE, offload
from omni_models.processing.chat import effort_variables

FORMATS = {name: name for name in ENCODERS if name not in G711_ENCODERS} | {"pcm16": "pcm"}
"""The audio formats of chat. G.711 is left out, as it cannot state the model's sample rate."""
MAX_TOOLS = 128
FEW_PARTS = 16
Tools = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_TOOLS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
VERBOSITY_PROMPTS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class AudioOptions(msgspec.Struct, forbid_unknown_fields=True):
    format: str | None = None
    voice: str | VoiceId | None = None
    language: str | None = None
    instructions: str | None = None


class FunctionName(msgspec.Struct):
    """A function's name. Other fields are allowed: some clients send the tool's whole definition."""

    name: str


class NamedTool(msgspec.Struct):
    function: FunctionName


class AllowedTools(msgspec.Struct, forbid_unknown_fields=True):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], msgspec.Meta(max_length=MAX_TOOLS)]


class ToolChoice(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatOptions(TextBody, kw_only=True):
    """All of a chat request but its messages."""

    modalities: list[Modality] | None = None
    audio: AudioOptions | None = None
    voice: str | VoiceId | None = None
    speaker: str | VoiceId | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    sampling_params_list: list[dict[str, Any] | None] | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include_reasoning: bool | None = None
    additional_information: dict[str, Any] | None = None
    return_stage_metrics: bool | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None

    store: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    echo: Annotated[Any, unsupported(False, advice="/v1/completions has it")] = None
    functions: Annotated[Any, unsupported([], advice="send them as tools")] = None
    function_call: Annotated[Any, unsupported("none", "auto", advice="use tool_choice")] = None
    moderation: Annotated[Any, unsupported()] = None
    web_search_options: Annotated[Any, unsupported()] = None
    add_generation_prompt: Annotated[Any, unsupported(True)] = None
    continue_final_message: Annotated[Any, unsupported(False)] = None
    add_special_tokens: Annotated[Any, unsupported(False)] = None

    @property
    def openai_shape(self) -> bool:
        """Whether to reply in OpenAI's format. Its clients put a voice in `audio`; vLLM-Omni's do not."""
        return bool(self.audio and self.audio.voice is not None)

    @property
    def format(self) -> str:
        return "wav" if self.audio is None or self.audio.format is None else self.audio.format.lower()

    @property
    def gives_text(self) -> bool:
        return self.openai_shape or "text" in (self.modalities or ["text"])

    @property
    def is_one_call(self) -> bool:
        is_named = isinstance(self.tool_choice, ToolChoice) and self.tool_choice.type == "function"
        return is_named or self.parallel_tool_calls is False


class ChatBody(ChatOptions, kw_only=True):
    messages: Turns


async def to_request(
    body: ChatOptions, turns: Sequence[Turn], context: ServerContext, fields: Sequence[str] = ()
) -> Request:
    """Build a chat request. `fields` name the turns in errors, if they did not come as `messages`."""
    engine = context.engine
    audio = body.audio or AudioOptions()
    voices = audio.voice, body.voice, body.speaker, speaker(body.additional_information)
    names = [voice.id if isinstance(voice, VoiceId) else voice for voice in voices if voice is not None]
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    require(
        [
            ("messages", bool(turns), "is empty: send at least one"),
            ("modalities", body.modalities != [], "must hold text, audio or both"),
            ("audio.format", body.format in FORMATS, f"must be one of {', '.join(FORMATS)}"),
            ("voice", len({str(name).lower() for name in names}) < 2, "is given twice, and differently"),
            ("max_completion_tokens", len(limits) < 2, "contradicts max_tokens"),
            ("top_logprobs", bool(body.logprobs) or not body.top_logprobs, "needs logprobs: true"),
        ]
    )
    tools = _tools(body)
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    modalities = body.modalities or (["text", "audio"] if body.audio else engine.default_modalities)
    if modalities and "text" not in modalities and (body.openai_shape or tools):
        modalities = ["text", *modalities]  # For the transcript, and to find the calls.
    await context.fill_transcripts(turns)
    messages, items = await _messages(turns, fields)
    if prompt := VERBOSITY_PROMPTS.get(body.verbosity or ""):
        messages[0] = _with_sentence(messages[0], prompt)
    request = Request(
        sampling=body.sampling(
            engine, body.sampling_params_list, max_tokens=body.max_completion_tokens, logprobs=logprobs
        ),
        messages=messages,
        modalities=modalities,
        tools=tools,
        parallel_tool_calls=not (tools and body.is_one_call),
        voice=names[0] if names else None,
        language=audio.language,
        voice_instructions=audio.instructions,
        mm_processor_kwargs=body.mm_processor_kwargs or {},
        chat_template_kwargs=effort_variables(body.reasoning_effort) | (body.chat_template_kwargs or {}),
    )
    await engine.media.fill(request, items, context.settings.access)
    return request


async def _messages(turns: Sequence[Turn], fields: Sequence[str]) -> tuple[list[Message], list[Item]]:
    """On a thread, unless that would take longer than the work. Tool calls hold JSON that is parsed."""
    parts = sum(len(turn.content) if isinstance(turn.content, list) else 1 for turn in turns)
    if len(turns) + parts <= FEW_PARTS and not any(turn.tool_calls for turn in turns):
        return to_messages(turns, (), fields)
    return await offload(len(turns) * PER_MESSAGE, to_messages, turns, (), fields)


def _tools(body: ChatOptions) -> list[Tool]:
    choice, definitions = body.tool_choice, body.tools or []
    if not isinstance(choice, ToolChoice):
        return to_tools([] if choice == "none" else definitions, choice == "required")
    if choice.type == "function" and choice.function:
        return to_tools(definitions, named=choice.function.name)
    if choice.type == "function" or not choice.allowed_tools:
        raise InvalidRequestError(f"tool_choice lacks its field {choice.type}.", "tool_choice")
    names = {tool.function.name for tool in choice.allowed_tools.tools}
    allowed = [tool.definition for tool in to_tools(definitions) if tool.name in names]
    require([("tool_choice", len(allowed) >= len(names), "allows a function that is not among tools")])
    return to_tools(allowed, choice.allowed_tools.mode == "required")


def _with_sentence(message: Message, sentence: str) -> Message:
    """Append a sentence to a message. A new system message would displace the model's default one."""
    content, added = message.content, f"\n\n{sentence}"
    longer = content + added if isinstance(content, str) else [*content, Part("text", added)]
    return msgspec.structs.replace(message, content=longer)
