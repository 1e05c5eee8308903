"""A remote thinker's address, its stream of chunks, and the pairing of tool results."""

import asyncio
import json
import random

import pytest

from omni_core.errors import ConfigError
from omni_core.request import Message, ToolCall
from omni_models.processing.reply import Prose, Reasoning, ReplyParser
from omni_models.processing.tool_results import in_call_order
from omni_models.remote.client import complete, only_model, open_session
from omni_models.remote.reply import Reply
from omni_models.remote.server import ChatServer
from testing.harness.chat_server import chat_server, chunk


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_as_people_write_it(end):
    assert ChatServer(f"http://127.0.0.1:9{end}").base_url == "http://127.0.0.1:9/v1"


@pytest.mark.parametrize(
    "url", ["http://me:secret@h/v1", "http://h/v1?key=secret", "http://h:secret", "http://"]
)
def test_a_url_that_may_hold_a_key_is_refused_unseen(url):
    with pytest.raises(ConfigError) as refusal:
        ChatServer(url)
    assert "secret" not in str(refusal.value)


def test_the_model_must_be_named_unless_it_is_the_only_one(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with chat_server() as far:
        assert asyncio.run(only_model(ChatServer(far.url))) == "far"
        far.models.append("near")
        with pytest.raises(ConfigError, match=r"2 models \(far, near\).*--remote-model"):
            asyncio.run(only_model(ChatServer(far.url)))
    with pytest.raises(ConfigError, match="start its server first"):
        asyncio.run(only_model(ChatServer(far.url)))


def test_a_server_that_would_speak_is_asked_for_text_alone(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    body, written = json.dumps({"messages": [{"content": "Hi"}]}).encode(), []

    async def ask_twice(server):
        async with open_session(server) as session:
            for _ in range(2):
                await complete(server, session, body, 60, written.append)

    with chat_server() as far:
        text, audio = chunk("stop", content="Yes."), chunk(content="UklGRg==")
        far.replies["Hi"] = [text | {"modality": "text"}, audio | {"modality": "audio"}, "[DONE]"]
        asyncio.run(ask_twice(ChatServer(far.url)))
    assert written == ["Yes.", "Yes."]
    assert [body.get("modalities") for body in far.bodies] == [None, ["text"], ["text"]]


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text)), k=3))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


@pytest.mark.parametrize("index", ["counted", "all zero", "none"])
def test_any_chunking_gives_the_same_reasoning_prose_and_calls(index):
    for rng in map(random.Random, range(100)):
        values = rng.choices(['a "b"', "</tool_call>", "é\n", ""], k=rng.randrange(4))
        calls = [ToolCall(f"f{n}", json.dumps({"x": value})) for n, value in enumerate(values)]
        chunks = [chunk(reasoning=piece) for piece in cut("Let me see.", rng)]
        chunks += [chunk(content=piece) for piece in cut("One moment.", rng)]
        for n, call in enumerate(calls):
            head = {"index": {"counted": n, "all zero": 0, "none": None}[index]}
            chunks.append(chunk(tool_calls=[head | {"id": f"id{n}", "function": {"name": call.name}}]))
            chunks += [
                chunk(tool_calls=[head | {"function": {"arguments": p}}]) for p in cut(call.arguments, rng)
            ]
        reply, parser = Reply(), ReplyParser()
        text = "".join(reply.add(json.dumps(one).encode()) for one in chunks) + reply.finish()
        assert [*parser.add(text), *parser.finish()] == [
            Reasoning("Let me see."),
            Prose("One moment.", 26),
            *calls,
        ]


def test_content_in_parts_arguments_as_an_object_and_null_counts():
    chunks = [
        chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]),
        chunk(content=[{"type": "text", "text": "Yes."}]) | {"usage": {"prompt_tokens": None}},
        chunk(tool_calls=[{"function": {"name": "f", "arguments": {"x": "é"}}}]),
    ]
    reply, parser = Reply(), ReplyParser()
    text = "".join(reply.add(json.dumps(one).encode()) for one in chunks) + reply.finish()
    assert parser.add(text) == [Reasoning("Hm."), Prose("Yes.", 18), ToolCall("f", '{"x": "é"}')]


def turn(ids, order):
    called = Message("assistant", "", [ToolCall("f", "{}")] * len(ids), call_ids=ids)
    return [Message("user", "?"), called, *(Message("tool", str(n), call_ids=[ids[n]]) for n in order)]


def test_results_follow_the_order_of_their_calls():
    for rng in map(random.Random, range(100)):
        ids = ["a", "b", "c", "d"]  # The same in each turn, as some clients have them.
        orders = [rng.sample(range(4), rng.randrange(5)) for _ in range(3)]
        given = [message for order in orders for message in turn(ids, order)]
        assert in_call_order(given) == [message for order in orders for message in turn(ids, sorted(order))]


@pytest.mark.parametrize("ids", [["", ""], ["same", "same"]])
def test_results_without_telling_ids_keep_their_order(ids):
    assert in_call_order(turn(ids, [1, 0])) == turn(ids, [1, 0])


@pytest.mark.parametrize("size", [1, 3, 100])
def test_reasoning_that_names_its_closing_tag_is_not_spoken(size):
    thought, reply, parser = "Write </think> and then </think>, secretly.", Reply(), ReplyParser()
    pieces = [chunk(reasoning=thought[at : at + size]) for at in range(0, len(thought), size)]
    text = "".join(reply.add(json.dumps(one).encode()) for one in [*pieces, chunk("stop", content="Yes.")])
    parts = parser.add(text) + parser.finish()
    assert "".join(part.text for part in parts if isinstance(part, Prose)) == "Yes."
    assert "".join(part.text for part in parts if isinstance(part, Reasoning)) == thought.replace(">", " >")
