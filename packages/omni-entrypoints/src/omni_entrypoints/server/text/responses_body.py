"""The body of `POST /v1/responses`, and its translation into the chat route's options and messages."""

from typing import Annotated, Any, Literal

import msgspec

from omni_core import InvalidRequestError
from omni_core.sampling import StructuredOutputsParams
from omni_entrypoints.inputs.chat import MAX_MESSAGES, MAX_PARTS, Turn
from omni_entrypoints.server.http.body import Ignored, require, unsupported
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.text.chat_body import (
    ChatOptions,
    Effort,
    ToolChoice,
    Tools,
    Verbosity,
)
from omni_entrypoints.server.text.text_body import JsonSchema, ResponseFormat

STATELESS = "no response is stored, so send the whole conversation in input"


class InputPart(msgspec.Struct):
    """A content part. This and the next allow unknown fields, as clients echo responses with extras."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    input_audio: Json | None = None


Parts = Annotated[list[InputPart], msgspec.Meta(max_length=MAX_PARTS)]


class InputItem(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    content: str | Parts | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | Parts | None = None
    call_id: str | None = None


class TextFormat(JsonSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(msgspec.Struct, forbid_unknown_fields=True):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(msgspec.Struct, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: Annotated[Any, unsupported("auto", advice="the reasoning itself is returned")] = None
    generate_summary: Annotated[Any, unsupported("auto", advice="the reasoning itself is returned")] = None
    context: Annotated[Any, unsupported("auto")] = None
    mode: Annotated[Any, unsupported("standard")] = None
    experimental: Annotated[Any, unsupported({})] = None


class ResponsesBody(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A Responses API request. Null counts as left out."""

    input: str | Annotated[list[InputItem], msgspec.Meta(max_length=MAX_MESSAGES)]
    model: str | None = None
    lora_scale: float | None = None
    cache_salt: str | None = None
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    # vLLM's.
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    chat_template_kwargs: Json | None = None

    store: Ignored = None
    user: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    storage_routing: Ignored = None
    access_programs: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    stream_options: Ignored = None
    background_options: Ignored = None
    max_tool_calls: Ignored = None
    """It counts only the calls of OpenAI's own tools."""

    previous_response_id: Annotated[Any, unsupported(advice=STATELESS)] = None
    conversation: Annotated[Any, unsupported(advice=STATELESS)] = None
    prompt: Annotated[Any, unsupported(advice="no prompts are stored, so send instructions")] = None
    background: Annotated[Any, unsupported(False)] = None
    context_management: Annotated[Any, unsupported([])] = None
    truncation: Annotated[Any, unsupported("disabled", advice="shorten the input yourself")] = None
    top_logprobs: Annotated[Any, unsupported(0, advice="/v1/chat/completions gives logprobs")] = None
    moderation: Annotated[Any, unsupported()] = None
    image: Annotated[Any, unsupported()] = None


def to_options(body: ResponsesBody) -> ChatOptions:
    # All else that `include` can name belongs to OpenAI's own tools and storage, and so is empty.
    if "message.output_text.logprobs" in (body.include or ()):
        raise InvalidRequestError("include cannot give logprobs: /v1/chat/completions does.", "include")
    same = (
        "temperature",
        "top_p",
        "top_k",
        "seed",
        "repetition_penalty",
        "logit_bias",
        "chat_template_kwargs",
    )
    text = body.text or TextOptions()
    form = text.format and ResponseFormat(text.format.type, text.format).structured_outputs("text.format")
    require([("text.format", not (form and body.structured_outputs), "contradicts structured_outputs")])
    return ChatOptions(
        **{name: getattr(body, name) for name in same},
        modalities=["text"],
        max_tokens=body.max_output_tokens,
        tools=[_chat_tool(tool) for tool in body.tools or ()],
        tool_choice=_chat_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        structured_outputs=form or body.structured_outputs,
        verbosity=text.verbosity,
        reasoning_effort=(body.reasoning or ReasoningOptions()).effort,
    )


def to_turns(body: ResponsesBody) -> tuple[list[Turn], list[str]]:
    """The messages, and for errors the field that each came from."""
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    if not items:
        raise InvalidRequestError("input is empty: send at least one message.", "input")
    turns: dict[str, Json] = {}
    if body.instructions:
        turns["instructions"] = {"role": "system", "content": body.instructions}
    reply: Json | None = None
    """The assistant's turn, to which its reasoning, text and calls come as separate items."""
    for index, item in enumerate(items):
        where, kind = f"input[{index}]", item.type or "message"
        if kind in ("reasoning", "function_call") or (kind, item.role) == ("message", "assistant"):
            if reply is None or (kind != "function_call" and (reply["content"] or reply["tool_calls"])):
                reply = turns[where] = {"role": "assistant", "content": "", "tool_calls": []}
            if kind == "message":
                reply["content"] = _content(item.content, f"{where}.content")
            elif kind == "reasoning":
                parts = item.content if isinstance(item.content, list) else []
                reply["reasoning"] = "".join(part.text or "" for part in parts)
            else:
                function = {"name": item.name, "arguments": item.arguments}
                reply["tool_calls"].append({"id": item.call_id, "function": function})
            continue
        reply = None
        if kind == "message":
            turns[where] = {"role": item.role, "content": _content(item.content, f"{where}.content")}
        elif kind == "function_call_output":
            turns[where] = {"role": "tool", "tool_call_id": item.call_id}
            turns[where]["content"] = _content(item.output, f"{where}.output")
        else:
            raise InvalidRequestError(
                f"{where}.type {kind!r:.80} is not supported. The types are message, reasoning, "
                "function_call and function_call_output.",
                where,
            )
    return [_convert(turn, Turn, where) for where, turn in turns.items()], list(turns)


def _content(content: str | list[InputPart] | None, where: str) -> str | list[Json] | None:
    if not isinstance(content, list):
        return content
    parts: list[Json] = []
    for index, part in enumerate(content):
        if part.type in ("input_text", "output_text", "refusal"):
            parts.append({"type": "text", "text": part.refusal if part.text is None else part.text})
        elif part.type == "input_image" and part.image_url:
            parts.append({"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}})
        elif part.type == "input_audio":
            parts.append({"type": "input_audio", "input_audio": part.input_audio})
        else:
            raise InvalidRequestError(
                f"{where}[{index}] of the type {part.type!r:.80} is not supported. Send input_text, "
                "input_audio, or input_image with an image_url.",
                f"{where}[{index}]",
            )
    return parts


def _chat_tool(tool: Json) -> Json:
    """A tool or a tool choice in the chat route's format. Types other than function are refused later."""
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    function |= {"strict": True} if tool.get("strict") else {}
    return {"type": tool.get("type"), "function": function}


def _chat_tool_choice(choice: str | Json | None) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _convert(_chat_tool(choice), ToolChoice, "tool_choice")
    tools = [*map(_chat_tool, _convert(choice.get("tools"), Tools, "tool_choice"))]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
    return _convert(allowed, ToolChoice, "tool_choice")


def _convert(value: object, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"Bad {where}: {str(error).replace('`$.', '`'):.300}.", where) from None
