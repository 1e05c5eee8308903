"""Work that starts in a caller's pause, and the cut at an interruption, on the trained cascade."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from omni_core.orchestrator import OpenRequest
from omni_entrypoints import Omni
from omni_entrypoints.server.realtime import history, openai_response, openai_turns, prefill, turn_model
from omni_models.processing.voice_activity import runs
from testing.harness.realtime_client import RATE, floats, of, said, silence, sound, talking
from testing.harness.serving import attached, until

PARTS = {
    "thinker": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "listener": {"model": "openai/whisper-tiny"},
}
FRANCE = "What is the capital of France?"
SESSION = {"output_modalities": ["text"], "max_output_tokens": 3, "audio": {"input": {"transcription": {}}}}
STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"
HEARD = "conversation.item.input_audio_transcription.completed"


@pytest.fixture(scope="module")
def omni():
    with Omni(stage_overrides=PARTS, device="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "cascade") as client:
        yield client


@pytest.fixture(scope="module")
def question(http):
    """It ends about 0.25 s after its last word."""
    return (
        silence(0.3) + http.post("/v1/audio/speech", json={"input": FRANCE, "response_format": "pcm"}).content
    )


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(prefill, "DELAY_SECONDS", 3600)
    monkeypatch.setattr(openai_response, "HOLD_SECONDS", 600)
    monkeypatch.setattr(turn_model, "VERDICT_SECONDS", 600)


@pytest.fixture
def asked(omni, monkeypatch):
    """For each request to the engine: the thinker's prompt, or None for the listener."""
    tokenizer, requests, submit = omni._engine.orchestrator.processor.tokenizer, [], OpenRequest.submit

    def watched(request, plans, *rest, **options):
        is_heard = plans[0].legs[0].stage == "listener"
        requests.append(None if is_heard else tokenizer.decode(plans[0].prompt_token_ids))
        return submit(request, plans, *rest, **options)

    monkeypatch.setattr(OpenRequest, "submit", watched)
    return requests


def pause(talk, audio, asked):
    """Speak, and wait until the answer has started."""
    count = len(asked)
    talk.append(audio, piece=len(audio))
    until(lambda: len(asked) == count + 2, 120)


def kinds(events):
    return [event["type"] for event in events]


def test_the_turn_takes_over_the_work_of_its_pause(http, question, asked):
    with talking(http, **SESSION) as talk:
        pause(talk, question, asked)
        assert kinds(talk.settle()) == [STARTED] and FRANCE in asked[1]
        talk.append(silence(0.5))
        events = talk.until("response.done")
    assert len(asked) == 2 and said(events) and of(events, HEARD)[0]["transcript"] == FRANCE
    assert kinds(events)[:2] == [STOPPED, "input_audio_buffer.committed"]
    assert events[2]["item"]["content"] == [{"type": "input_audio", "transcript": None}]
    assert kinds(events)[4] == "response.created"


def test_a_discarded_start_leaves_nothing(omni, http, question, asked, monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 3)  # One item more would drop the first.
    calls = []
    for is_early in (True, False):
        with talking(http, **SESSION) as talk:
            talk.write("Hello.")
            if is_early:
                pause(talk, question, asked)
            else:
                monkeypatch.setattr(openai_turns, "MAX_EARLY_SECONDS", 0)
                talk.append(question)
            talk.append(question[len(silence(0.3)) :] + silence(1), piece=1 << 20)
            events = talk.until("response.done")
            calls.append((sorted(kinds(events)), said(events), events[-1]["response"]["usage"], asked[-1]))
    assert calls[0] == calls[1] and calls[0][0].count("response.created") == 1
    assert len(asked) == 6 and asked[1] != asked[3] and "conversation.item.deleted" not in calls[0][0]
    until(lambda: not any(stage.requests for stage in omni._engine.orchestrator.usage().values()))


@pytest.mark.parametrize("change", ["instructions", "item", "deletion", "spelling"])
def test_a_change_during_the_pause_is_in_the_answer(http, question, asked, change):
    with talking(http, **SESSION) as talk:
        old = talk.write("Old.")
        pause(talk, question, asked)
        match change:
            case "instructions":
                talk.update(instructions="New.")
            case "item":
                talk.write("New.")
            case "deletion":
                talk.sdk.conversation.item.delete(item_id=old)
            case "spelling":
                talk.update(audio={"input": {"transcription": {"language": "en"}}})
        talk.append(silence(0.5), piece=1 << 20)
        assert said(talk.until("response.done"))
    assert asked.count(None) == 1 + (change == "spelling") and len(asked) == asked.count(None) + 2
    assert ("New." in asked[-1], "Old." in asked[-1]) == (
        change in ("instructions", "item"),
        change != "deletion",
    )


def test_a_start_that_the_engine_aborted_is_made_again(omni, http, question, asked, monkeypatch):
    with talking(http, **SESSION | {"max_output_tokens": 2000}) as talk:
        monkeypatch.setattr(omni._engine.pipeline.numbered[0].sampling, "ignore_eos", True)
        pause(talk, question, asked)
        omni.pause_generation(mode="abort", clear_cache=False)
        omni.resume_generation()
        talk.append(silence(0.5))
        assert not of(talk.until("response.output_text.delta"), "response.done") and len(asked) == 3


def test_a_start_is_given_up_if_no_more_audio_comes(omni, http, question, asked, monkeypatch):
    monkeypatch.setattr(openai_response, "HOLD_SECONDS", 0)
    with talking(http, **SESSION) as talk:
        talk.append(question, piece=len(question))
        until(lambda: asked, 120)
        assert kinds(talk.settle()) == [STARTED]
        talk.append(silence(0.5))
        assert said(talk.until("response.done")) and len(asked) == 2


@pytest.mark.parametrize(
    ("eagerness", "chance", "wait"),
    [("auto", 0.9, 0.128), ("low", 0.9, 0.5), ("high", 0.1, 1.5), ("medium", 0.1, 3), ("low", 0.1, 6)],
)
def test_the_verdict_and_the_eagerness_set_the_wait(http, question, monkeypatch, eagerness, chance, wait):
    monkeypatch.setattr(openai_turns, "MAX_EARLY_SECONDS", 0)
    monkeypatch.setattr(openai_turns.Transcripts, "start", lambda *_: None)
    model = SimpleNamespace(probability=lambda _: chance)  # testing/clients runs the trained one.
    monkeypatch.setattr(turn_model.Loader, "get", AsyncMock(return_value=model))
    rules = {"type": "semantic_vad", "eagerness": eagerness, "create_response": False}
    speech = question[: 2 * np.flatnonzero(abs(floats(question)) > 0.03)[-1]]
    with talking(http) as talk:
        session = talk.update(audio={"input": {"turn_detection": rules}})
        assert rules.items() <= session["audio"]["input"]["turn_detection"].items()
        assert talk.update(**session) == session
        talk.append(speech + silence(wait))
        assert kinds(talk.settle()) == [STARTED]
        talk.append(silence(0.2))
        assert kinds(talk.settle())[0] == STOPPED


def test_an_interruption_in_a_pause_of_the_answer_keeps_exactly_the_clauses_before_it(http):
    with talking(http, max_output_tokens=30) as talk:
        talk.write("Say three short sentences about cats.")
        events = talk.respond()
        item, kept = events[-1]["response"]["output"][0]["id"], []
        pauses = [run for run in runs(floats(sound(events)) == 0) * 1000 // RATE if run[1] - run[0] > 80]
        for ms in np.ravel(pauses[:-1])[::-1].tolist():  # The last follows the token limit's cut.
            talk.sdk.conversation.item.truncate(item_id=item, content_index=0, audio_end_ms=ms)
            kept.append(talk.retrieve(item)["content"][0]["transcript"])
    assert kept and kept[::2] == kept[1::2] and len(set(kept)) == len(kept) // 2
    assert all(map(said(events).startswith, kept)) and {kept[0][-1], kept[-1][-1]} <= set(",.:!")
