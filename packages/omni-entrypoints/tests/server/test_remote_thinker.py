"""The cascade with its thinker at a URL, where a scripted server stands."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_entrypoints import Omni, SamplingParams
from testing.harness import serving
from testing.harness.chat_server import chat_server, chunk, words
from testing.harness.realtime_client import of, said, sound, talking

KEY = "sk-far-0123456789"
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
TIMEOUT = 20


@pytest.fixture(scope="module")
def far():
    with chat_server() as far:
        yield far


@pytest.fixture(scope="module")
def server(far, tmp_path_factory):
    flags = ["--listener", "openai/whisper-tiny", "--thinker", far.url, "--device", "cpu"]
    flags += ["--step-timeout", TIMEOUT, "--stage-overrides", '{"thinker": {"max_model_len": 400}}']
    env = os.environ | {"OMNI_THINKER_API_KEY": f"{KEY}\n", "OPENAI_API_KEY": "another", "no_proxy": "*"}
    with serving.launched(tmp_path_factory.mktemp("remote"), *flags, env=env) as server:
        yield server.wait_ready()
        assert KEY not in server.log and "Traceback" not in server.log


def body(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "modalities": ["text"], **fields}


def ask(server, content, **fields):
    return server.http.post("/v1/chat/completions", json=body(content, **fields))


def call(index, arguments, name=None):
    first = {"id": f"far-{index}"} if name else {}
    return chunk(tool_calls=[first | {"index": index, "function": {"name": name, "arguments": arguments}}])


def test_a_spoken_question_is_sent_as_text_and_the_answer_is_spoken(server, far):
    clip = server.speak({"input": "What is the capital of France?", "response_format": "wav"}).content
    far.replies['Say "it":\nWhat is the capital of France?'] = words("The capital is Paris.")
    spoken = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(clip).decode(), "format": "wav"},
    }
    content = [{"type": "text", "text": 'Say "it":'}, spoken]
    reply = ask(
        server, content, modalities=["text", "audio"], audio={"voice": "alloy", "format": "wav"}
    ).json()
    audio = reply["choices"][0]["message"]["audio"]
    assert audio["transcript"] == "The capital is Paris."
    heard = server.http.post("/v1/audio/transcriptions", files={"file": base64.b64decode(audio["data"])})
    assert "Paris" in heard.json()["text"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (11, 7)
    assert far.headers[-1]["authorization"] == f"Bearer {KEY}"
    assert far.bodies[-1].keys() == {"model", "messages", "stream", "stream_options"}
    assert far.bodies[-1]["model"] == "far" and far.bodies[-1]["messages"][0]["role"] == "system"


def test_options_reach_the_server_or_are_refused(server, far):
    same = {"temperature": 1, "top_p": 1, "seed": 3, "stop": ["x"], "top_k": 5, "logit_bias": {"7": 1.0}}
    same |= {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"enable_thinking": False}}
    ask(server, "Hi", max_tokens=9, **same).raise_for_status()
    assert far.bodies[-1].items() >= (same | {"max_completion_tokens": 9}).items()
    schema = {"name": "answer", "schema": {"type": "object"}, "strict": True}
    openais = {"response_format": {"type": "json_schema", "json_schema": schema}, "reasoning_effort": "low"}
    ask(server, "Hi", **openais).raise_for_status()
    assert far.bodies[-1].items() >= openais.items()
    assert far.bodies[-1].keys() == {"model", "messages", "stream", "stream_options", *openais}
    for choice in "required", {"type": "function", "function": {"name": "weather"}}:
        tools = [*TOOLS, {"type": "function", "function": {"name": "other"}}]
        ask(server, "Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False).raise_for_status()
        sent = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert far.bodies[-1].items() >= sent.items()
    count = len(far.bodies)
    for reply in (
        ask(server, "Hi", logprobs=True),
        ask(server, " "),
        server.http.post("/v1/completions", json={"prompt": [1, 2]}),
        server.http.post("/v1/completions", json={"prompt": "Hi"}),
        server.http.post("/tokenize", json={"prompt": "Hi"}),
    ):
        assert reply.status_code == 400 and "max_model_len" not in reply.text, reply.text
    assert len(far.bodies) == count


def test_a_call_over_the_realtime_route_and_results_out_of_order(server, far):
    pieces = [call(0, '{"city', "weather"), call(1, '{"city": "Oslo"}', "weather"), call(0, '": "Rome"}')]
    far.replies["Both?"] = [chunk(reasoning_content="Hm."), *pieces, chunk("tool_calls"), "[DONE]"]
    far.replies["Well?"] = words("Take an umbrella.")
    with talking(server.http, tools=[{"type": "function", **WEATHER}]) as talk:
        talk.write("Both?")
        events = talk.respond()
        rome, oslo = of(events, "response.function_call_arguments.done")
        assert json.loads(rome["arguments"]) == {"city": "Rome"} and not sound(events) + said(events).encode()
        talk.write("Hurry.")
        item = {"type": "function_call_output", "call_id": oslo["call_id"], "output": "rain"}
        talk.sdk.conversation.item.create(item=item)
        talk.write("Well?")
        events = talk.respond()
    assert said(events) == "Take an umbrella." and len(sound(events)) > 24000
    _, _, called, first, second, *rest = far.bodies[-1]["messages"]
    assert [one["id"] for one in called["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert [one["content"] for one in (first, second, *rest)] == [
        "No result has come yet.",
        "rain",
        "Hurry.",
        "Well?",
    ]


def test_a_long_conversation_drops_its_oldest_turns(server, far):
    with talking(server.http, output_modalities=["text"]) as talk:
        for number in range(12):
            talk.write(f"{number} " + "word " * 40)
            assert said(talk.respond()) == "Fine."
    questions = [one["content"].split()[0] for one in far.bodies[-1]["messages"] if one["role"] == "user"]
    assert questions[-1] == "11" and 1 < len(questions) < 6
    assert len(set(far.ports[-12:])) < 12  # A connection serves several turns.


def test_the_first_clause_is_spoken_early_and_a_cancel_closes_the_request(server, far):
    far.replies["Go on"] = [chunk(content="This is the first sentence. And "), 300.0]
    with talking(server.http) as talk:
        talk.write("Go on")
        talk.sdk.response.create()
        talk.until("response.output_audio.delta")
        assert "Go on" not in far.aborted
        talk.sdk.response.cancel()
        assert talk.until("response.done")[-1]["response"]["status"] == "cancelled"
        serving.until(lambda: "Go on" in far.aborted, TIMEOUT / 2)


FAILURES = {
    "key": ((401, f"Wrong key {KEY[:9]}***"), 502, "OMNI_THINKER_API_KEY"),
    "rate": ((429, json.dumps({"error": {"message": f"Slow down, {KEY}."}})), 429, "Slow down, ***."),
    "masked": ((402, f"No credit for {KEY[:9]}..{KEY[-4:]} today"), 502, "for *** today"),
    "long": ((400, json.dumps({"message": "Too long."})), 400, "Too long."),
    "down": ((503, "<html>" + "x" * 100_000), 502, "503"),
    "moved": ((307, ""), 502, "307"),
    "page": ((200, "Welcome"), 502, "no stream"),
    "midway": ([chunk(content="So"), {"error": {"message": f"Broke, {KEY}."}}], 502, "Broke, ***."),
    "bare": ([chunk(content="So"), {"object": "error", "message": "Broke."}, "[DONE]"], 502, "Broke."),
    "cut": ([chunk(content="So")], 502, "ended its stream"),
    "reset": ([chunk(content="So"), 0.1, None], 502, "connection"),
    "junk": (["{"], 502, "no chat completion chunk"),
    "huge": (["x" * (4 << 20)], 502, "connection"),
    "endless": ([chunk(content="x" * 100_000)] * 20, 502, "max_tokens"),
    "stalled": ([chunk(), 1.0] * 300, 504, "step_timeout"),
}


def test_a_failing_server_costs_only_that_request(server, far):
    far.replies |= {name: reply for name, (reply, _, _) in FAILURES.items()}
    with ThreadPoolExecutor(len(FAILURES)) as pool:
        replies = {name: pool.submit(ask, server, name) for name in FAILURES}
        assert ask(server, "Hi").json()["choices"][0]["message"]["content"] == "Fine."
        assert not replies["stalled"].done()
    for name, (_, status, cause) in FAILURES.items():
        reply = replies[name].result()
        assert reply.status_code == status and cause in reply.text, (name, reply.text)
        assert KEY[:9] not in reply.text and "127.0.0.1" not in reply.text and len(reply.text) < 1000
    with talking(server.http) as talk:
        talk.write("rate")
        assert talk.respond()[-1]["response"]["status"] == "failed"
        talk.write("Hi")
        assert said(talk.respond()) == "Fine."
    assert not any(stage["restarts"] for stage in server.http.get("/health").json()["stages"])


def test_python_and_a_named_model(far):
    with Omni(listener="none", thinker=far.url, remote_model="other", speaker="none") as omni:
        far.replies["Hi there"] = [*words("One two")[:2], chunk("length")]
        [output] = omni.generate("Hi there", SamplingParams(max_tokens=2))
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("One two", "length")
    assert far.bodies[-1]["model"] == "other" and "authorization" not in far.headers[-1]
