"""Turns a conversation into the body of a chat completion request."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.request import Message, Request
from omni_core.sampling import SamplingParams, StructuredOutputsParams
from omni_models.processing.chat import effort_variables, text_of
from omni_models.processing.tool_results import results_of
from omni_models.remote import SAMPLING

PASSED_ON = {
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    # vLLM's and Omni's own.
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("skip_special_tokens", "allowed_token_ids", "bad_words", "include_stop_str_in_output"),
}
OF_FRONTEND = {"n", "output_kind", "logprobs_mode"}
NO_RESULT = "No result has come yet."


def chat_body(
    request: Request, messages: Sequence[Message], model: str, template_kwargs: dict[str, Any]
) -> str:
    body = {"model": model, "messages": list(_turns(messages)), "stream": True}
    body |= {"stream_options": {"include_usage": True}, **_sampling(request.sampling[0]), **_tools(request)}
    body |= _variables(template_kwargs | request.chat_template_kwargs)
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    return json.dumps(body, ensure_ascii=False)


def _variables(given: dict[str, Any]) -> dict[str, Any]:
    """An effort goes in OpenAI's own field, since hosted APIs have no template variables."""
    effort = given.get("reasoning_effort")
    implied = effort_variables(effort)
    rest = {name: value for name, value in given.items() if (name, value) not in implied.items()}
    fields = {"reasoning_effort": effort, "chat_template_kwargs": rest}
    return {name: value for name, value in fields.items() if value}


def _turns(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """OpenAI refuses a whole conversation unless each call's result follows it at once. In a live one the
    caller may speak in between, or a result may never come."""
    results = results_of(messages)
    answered, count = set(results.values()), 0
    for at, message in enumerate(messages):
        if message.role == "tool":
            if at not in answered:
                yield {"role": "user", "content": text_of(message)}
        elif not message.tool_calls:
            yield {"role": message.role, "content": text_of(message)}
        else:
            ids = [f"call{count + n:05}" for n in range(len(message.tool_calls))]  # As Mistral's must be.
            count += len(ids)
            calls = [
                {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for id, call in zip(ids, message.tool_calls, strict=True)
            ]
            yield {"role": "assistant", "content": text_of(message) or None, "tool_calls": calls}
            for number, id in enumerate(ids):
                result = text_of(messages[results[at, number]]) if (at, number) in results else NO_RESULT
                yield {"role": "tool", "tool_call_id": id, "content": result}


def _sampling(sampling: SamplingParams) -> dict[str, Any]:
    """Only what was changed, so that the server's own defaults hold, and it meets no field that it lacks."""
    fields: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(sampling).items():
        if (
            value in (getattr(SAMPLING, name), [], {})
            or name in OF_FRONTEND
            or (name, value) == ("top_k", -1)
        ):
            continue
        if name in PASSED_ON:
            fields[name] = value
        elif name == "max_tokens":
            fields["max_completion_tokens"] = value
        elif name == "structured_outputs":
            fields |= _structure(value)
        else:
            raise InvalidRequestError(
                f"A remote thinker gives no tokens, so it has no {name}. Leave it out.", name
            )
    return fields


def _structure(wanted: StructuredOutputsParams) -> dict[str, Any]:
    fields = msgspec.to_builtins(wanted)
    given = {key: value for key, value in fields.items() if key != "field" and value is not False}
    if given.keys() == {"json_object"}:
        return {"response_format": {"type": "json_object"}}
    if given.keys() == {"json"}:
        schema = {"name": "answer", "schema": json.loads(given["json"]), "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    return {"structured_outputs": given}


def _tools(request: Request) -> dict[str, Any]:
    if not request.tools:
        return {}
    fields: dict[str, Any] = {"tools": [{"type": "function"} | tool.definition for tool in request.tools]}
    if forced := [tool.name for tool in request.tools if tool.forced]:
        named = {"type": "function", "function": {"name": forced[0]}}
        fields["tool_choice"] = "required" if len(forced) == len(request.tools) else named
    if not request.parallel_tool_calls:
        fields["parallel_tool_calls"] = False
    return fields
