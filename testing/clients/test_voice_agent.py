"""The guide's agent with trained weights: a spoken question, a tool call, and an answer from its result.

`nox -s agent` runs it. The thinker is a download of 3.4 GB, and takes 8 GB of memory.
"""

import asyncio

import pytest

from examples.voice_agent import agent
from testing.clients.client_caller import Caller
from testing.clients.test_livekit_calls import running
from testing.harness import serving

TEMPLATE = "examples/voice_agent/smollm2_tools.jinja"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    flags = ["--thinker", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "--chat-template", TEMPLATE]
    flags += ["--device", "cpu", "--max-model-len", 2048, "--max-num-seqs", 2, "--api-key", "far-key"]
    with serving.launched(tmp_path_factory.mktemp("local"), *flags) as server:
        server.wait_ready().http.headers["authorization"] = "Bearer far-key"
        yield server


@pytest.fixture
def remote(local, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_THINKER_API_KEY", "far-key")
    with serving.launched(tmp_path, "--thinker", f"{local.url}/v1", "--device", "cpu") as server:
        yield server.wait_ready()


@pytest.mark.parametrize("thinker", ["local", "remote"])
def test_the_answer_uses_the_tools_result(thinker, request, monkeypatch):
    server = request.getfixturevalue(thinker)
    monkeypatch.setenv("OMNI_URL", f"{server.url}/v1")
    monkeypatch.setenv("OMNI_API_KEY", "far-key")
    caller, calls = Caller(server), []

    async def call():
        async with running(caller, agent.Clerk(), llm=agent.realtime_model()) as session:
            session.on("function_tools_executed", lambda event: calls.extend(event.function_calls))
            await caller.say("What is the status of order number 17?")
            await caller.until(lambda: calls)
            await caller.until(lambda: caller.answers and caller.played and not caller.is_playing)
            assert "Friday" in await caller.words(caller.played), caller.answers
            assert len(caller.answers[0]) < 200  # The words alone, and none of a second server's audio.

    asyncio.run(call())
    assert [(call.name, call.arguments) for call in calls] == [("order_status", '{"number": 17}')]
