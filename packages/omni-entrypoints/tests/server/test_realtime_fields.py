"""Every field of the openai SDK's realtime types is honoured, taken without effect, or refused by name.

The events are made from the types, so a field that a newer SDK adds fails here until Omni knows it.
"""

import json
import re
import types
import typing

import pydantic
import pytest
from openai.types.realtime import RealtimeClientEvent

from omni_entrypoints import Omni
from testing.checkpoints import tiny_caller
from testing.harness.realtime_client import RATE, b64, of, said, silence, sound, talking
from testing.harness.serving import attached

NO_EFFECT = r"session\.(tracing|audio\.input\.(noise_reduction|turn_detection\.eagerness))"
"""Taken, and left out of the session that is shown. `eagerness` shows as `silence_duration_ms`."""
REFUSED = {
    r"\.prompt<": r"\.prompt$",
    r"\.truncation(=disabled|<)": "truncation$",
    r"\.include": "include$",
    r"\.(image_url|type=input_image)": "content$",  # Its example is no data URL.
    r"<\w*Mcp\w*>": r"(\.type|\.server_label)$",
    r"AssistantMessage>.*\.audio": "content$",
    r"<OutputAudioBufferClearEvent>": "type",
}
"""The paths of fields that would change the answer and are not honoured, and the error's `param`."""
VALUES = {
    "arguments": "{}",
    "audio": b64(silence(0.2)),
    "audio_end_ms": 0,
    "call_id": "call",
    "content_index": 0,
    "conversation": "none",
    "language": "en",
    "languages": "en",
    "model": "gpt-realtime",
    "name": "weather",
    "parameters": {"type": "object"},
    "previous_item_id": "root",
    "voice": "alloy",
}
"""For the fields that do not take just any value of their type."""
NEEDED = {"text", "transcript", "name", "call_id"}
"""Optional in the SDK's types, though an object says nothing without them."""


def examples(kind, name="", path=""):
    """A path and a value for each field, union member and literal under `kind`. The first is the plainest."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        yield from examples(arguments[0], name, path)
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            if member is not type(None):
                yield from examples(member, name, path)
    elif origin is typing.Literal:
        yield from ((f"{path}={value}", value) for value in arguments)
    elif origin is list:
        yield from ((inner, [value]) for inner, value in examples(arguments[0], name, path))
    elif origin is dict:
        yield from ((inner, {"key": value}) for inner, value in examples(arguments[1], name, path))
    elif issubclass(kind, pydantic.BaseModel):
        path, fields = f"{path}<{kind.__name__}>", kind.model_fields
        needed = [key for key in fields if fields[key].is_required() or key in NEEDED or key == "type"]
        base = {key: next(examples(fields[key].annotation, key))[1] for key in needed}
        if kind.__name__.endswith("VoiceID"):
            yield f"{path}.id", {"id": VALUES["voice"]}
            return
        yield path, base
        for key, field in fields.items():
            for inner, value in examples(field.annotation, key, f"{path}.{key}"):
                is_sound = key == "audio" and "transcript" in fields  # The plainest content is text.
                yield inner, {key: value} if is_sound else base | {key: value}
    else:
        yield path, VALUES.get(name, {str: "text", int: 200, float: 0.75, bool: False, object: {}}[kind])


def bare(path):
    return re.sub(r"<\w+>", "", path).removeprefix(".")


def refusal_of(path):
    return next((param for rule, param in REFUSED.items() if re.search(rule, path)), None)


def holds(shown, given):
    if isinstance(given, dict):
        return all(key in shown and holds(shown[key], value) for key, value in given.items())
    if isinstance(given, list):
        return len(shown) == len(given) and all(map(holds, shown, given))
    return shown == given or (given, shown) == ("semantic_vad", "server_vad")


TOOLS = [{"type": "function", **tool["function"]} for tool in tiny_caller.TOOLS]
EVENTS = list(examples(RealtimeClientEvent))


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    thinker = tiny_caller.write(tmp_path_factory.mktemp("caller"))
    parts = {"thinker": {"model": str(thinker)}, "listener": {"model": "openai/whisper-tiny"}}
    with Omni(stage_overrides=parts, device="cpu") as omni, attached(omni, "caller") as client:
        yield client


def outcome(talk, event):
    """The events that it causes at once, up to the reply to an event that always fails."""
    talk.sdk.send(event)
    talk.sdk.send({"type": "conversation.item.retrieve", "item_id": "end", "event_id": "end"})
    events = []
    while (last := talk.next())["type"] != "error" or last["error"]["event_id"] != "end":
        events.append(last)
    return events


def check(talk, path, event):
    """Gives the events, if it was taken."""
    events = outcome(talk, event)
    errors = [event["error"] for event in of(events, "error")]
    if param := refusal_of(path):
        assert len(errors) == 1 and re.search(param, errors[0]["param"]), (path, errors)
        return None
    assert not errors, (path, errors)
    return events


def test_the_walk_reaches_every_kind_of_field_and_no_refusal_is_stale():
    paths = [path for path, _ in EVENTS]
    assert {refusal_of(path) for path in paths} == {None, *REFUSED.values()}
    assert "session.audio.input.turn_detection.idle_timeout_ms" in map(bare, paths)
    assert "response.input.content.transcript" in map(bare, paths)


def test_session_fields(http):
    with talking(http) as talk:
        for path, event in EVENTS:
            if event["type"] != "session.update":
                continue
            given = event["session"]
            talk.update(
                type="transcription" if given["type"] == "realtime" else "realtime"
            )  # Resets the rest.
            if (events := check(talk, path, event)) and not re.match(NO_EFFECT, bare(path)):
                assert holds(events[-1]["session"], given), (path, events[-1])


def test_response_fields(http):
    with talking(http, instructions="Help.", max_output_tokens=1) as talk:
        for path, event in EVENTS:
            if event["type"] != "response.create":
                continue
            if events := check(talk, path, event):
                given, shown = event.get("response", {}), events[0]["response"]
                if "VoiceID" not in path:
                    assert holds(shown, {key: given[key] for key in given if key in shown}), (path, shown)
                outcome(talk, {"type": "response.cancel"})


def test_item_fields_and_the_other_events(http):
    call = {"type": "function_call", "name": "weather", "arguments": "{}", "call_id": VALUES["call_id"]}
    with talking(http, instructions="Help.", audio={"input": {"turn_detection": None}}) as talk:
        talk.sdk.conversation.item.create(item=call)
        for path, event in EVENTS:
            if event["type"] in ("session.update", "response.create"):
                continue
            if "item_id" in event:
                greeting = {
                    "type": "message",
                    "role": "user",
                    "content": [{"type": "input_text", "text": "Hi"}],
                }
                event = event | {"item_id": talk.respond(input=[greeting])[-1]["response"]["output"][0]["id"]}
            elif event["type"] == "input_audio_buffer.commit":
                talk.append(silence(0.2))
            elif event["type"] == "response.cancel":  # Known, with all its fields, but nothing is running.
                assert outcome(talk, event)[-1]["error"]["code"] == "response_cancel_not_active"
                continue
            if (events := check(talk, path, event)) and "item" in event:
                added = of(events, "conversation.item.added")[-1]
                given = {
                    key: value for key, value in event["item"].items() if key not in ("content", "status")
                }
                assert holds(added["item"], given), (path, added)
                talk.sdk.conversation.item.delete(item_id=added["item"]["id"])


def test_reasoning_effort_reaches_the_chat_template(http):
    with talking(http, instructions="Help.", max_output_tokens=1, reasoning={"effort": "high"}) as talk:
        talk.write("Hi")
        thinking, plain = (
            talk.respond(conversation="none", **own)[-1]["response"]["usage"]["input_tokens"]
            for own in ({}, {"reasoning": {"effort": "minimal"}})
        )
    assert thinking == plain + 1  # The template opens the answer with <think>.


def test_a_tool_is_called_and_its_result_spoken(http):
    with talking(http, instructions="Help.", tools=TOOLS) as talk:
        talk.write("Paris?")
        events = talk.respond()
        [call] = events[-1]["response"]["output"]
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})
        assert of(events, "response.function_call_arguments.done")[0]["call_id"] == call["call_id"]
        assert not sound(events) and events[-1]["response"]["status"] == "completed"
        result = {"type": "function_call_output", "call_id": "other", "output": "rain"}
        talk.sdk.conversation.item.create(item=result)
        assert talk.error()["param"] == "item.call_id"
        talk.sdk.conversation.item.create(item=result | {"call_id": call["call_id"]})
        events = talk.respond()
        assert said(events) == "Take an umbrella." and sound(events)
    with talking(http, instructions="Help.", tools=TOOLS) as talk:
        talk.write("Both?")
        events = talk.respond(conversation="none")
        kinds = [item["type"] for item in events[-1]["response"]["output"]]
        assert kinds == ["message", "function_call", "function_call"]
        assert said(events) == "One moment." and 0 < len(sound(events)) < 2 * RATE * 2
        assert len(talk.respond(parallel_tool_calls=False)[-1]["response"]["output"]) == 2
    with talking(http, instructions="Help.") as talk:
        talk.write("Why?")
        events = talk.respond()
        assert said(events) == tiny_caller.BECAUSE and 0 < len(sound(events)) < 1.5 * RATE * 2
    for choice in ("required", {"type": "function", "name": "weather"}):
        with talking(http, instructions="Help.", tools=TOOLS) as talk:
            talk.write("Paris?")
            free = talk.respond(conversation="none")[-1]["response"]
            forced = talk.respond(tool_choice=choice)[-1]["response"]
            [call] = forced["output"]
            assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})
            assert forced["usage"]["input_tokens"] > free["usage"]["input_tokens"]  # By the opening.
