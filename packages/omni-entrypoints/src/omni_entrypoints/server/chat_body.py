"""The body of `POST /v1/chat/completions`, and its translation into a `Request`."""

from typing import Annotated, Any, Literal

import msgspec

from omni_core.request import Modality, Request
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.audio.encode import ENCODERS, G711_ENCODERS, Encoder
from omni_entrypoints.conversation import Turns, to_messages, to_tools
from omni_entrypoints.engine.threads import PER_MESSAGE, offload
from omni_entrypoints.media.sources import Access
from omni_entrypoints.prompts import speaker
from omni_entrypoints.server.body import require
from omni_entrypoints.server.speech_body import VoiceId
from omni_entrypoints.server.text_body import TextBody

FORMATS = {name: kind for name, kind in ENCODERS.items() if name not in G711_ENCODERS} | {"pcm16": Encoder}
"""A reply has the model's own sample rate, which G.711 cannot state."""
MAX_TOOLS = 128
Tools = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_TOOLS)]


class AudioOptions(msgspec.Struct, forbid_unknown_fields=True):
    format: str | None = None
    voice: str | VoiceId | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text"]


class FunctionName(msgspec.Struct):
    """Not strict: some clients send the tool's whole definition."""

    name: str


class NamedTool(msgspec.Struct, forbid_unknown_fields=True):
    function: FunctionName
    type: Literal["function"] = "function"


class ChatBody(TextBody, kw_only=True):
    messages: Turns
    modalities: list[Modality] | None = None
    audio: AudioOptions | None = None
    voice: str | VoiceId | None = None
    speaker: str | VoiceId | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    sampling_params_list: list[dict[str, Any] | None] | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include_reasoning: bool | None = None
    additional_information: dict[str, Any] | None = None
    return_stage_metrics: bool | None = None

    @property
    def openai_shape(self) -> bool:
        """OpenAI's types require a voice in `audio`, and vLLM-Omni's clients leave it out."""
        return bool(self.audio and self.audio.voice is not None)

    @property
    def format(self) -> str:
        return "wav" if self.audio is None or self.audio.format is None else self.audio.format.lower()

    @property
    def gives_text(self) -> bool:
        return self.openai_shape or "text" in (self.modalities or ["text"])


async def to_request(body: ChatBody, engine: AsyncOmni, access: Access) -> Request:
    voices = (
        (body.audio or AudioOptions()).voice,
        body.voice,
        body.speaker,
        speaker(body.additional_information),
    )
    names = [voice.id if isinstance(voice, VoiceId) else voice for voice in voices if voice is not None]
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    require(
        [
            ("messages", bool(body.messages), "is empty: send at least one"),
            ("modalities", body.modalities != [], "must hold text, audio or both"),
            ("audio.format", body.format in FORMATS, f"must be one of {', '.join(FORMATS)}"),
            ("voice", len({str(name).lower() for name in names}) < 2, "is given twice, and differently"),
            ("max_completion_tokens", len(limits) < 2, "contradicts max_tokens"),
            ("top_logprobs", bool(body.logprobs) or not body.top_logprobs, "needs logprobs: true"),
        ]
    )
    choice = body.tool_choice
    named = choice.function.name if isinstance(choice, NamedTool) else None
    tools = to_tools([] if choice == "none" else body.tools or [], choice == "required", named)
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    modalities = body.modalities or (["text", "audio"] if body.audio else engine._default_modalities)
    if modalities and "text" not in modalities and (body.openai_shape or tools):
        modalities = ["text", *modalities]  # For the transcript, and to find the calls.
    messages, items = await offload(len(body.messages) * PER_MESSAGE, to_messages, body.messages)
    request = Request(
        sampling=body.sampling(
            engine, body.sampling_params_list, max_tokens=body.max_completion_tokens, logprobs=logprobs
        ),
        messages=messages,
        modalities=modalities,
        tools=tools,
        voice=names[0] if names else None,
        mm_processor_kwargs=body.mm_processor_kwargs or {},
        chat_template_kwargs=body.chat_template_kwargs or {},
    )
    await engine._media.fill(request, items, access)
    return request
