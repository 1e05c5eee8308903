"""A live conversation with the cascade's trained weights."""

import base64
import functools

import numpy as np
import pytest
import soxr
from websockets.exceptions import ConnectionClosed

from omni_core.orchestrator import OpenRequest
from omni_entrypoints import Omni
from omni_entrypoints.server import realtime
from omni_entrypoints.server.realtime import (
    history,
    microphone,
    openai_response,
    openai_session,
    openai_transcripts,
    openai_turns,
    reply,
    turn_model,
)
from omni_entrypoints.server.realtime.formats import LAWS, Writer
from omni_models.processing import smart_turn
from testing.harness.realtime_client import (
    MANUAL,
    RATE,
    b64,
    connected,
    cough,
    floats,
    of,
    picture,
    plain,
    said,
    silence,
    sound,
    talking,
)
from testing.harness.serving import attached, until, wav_bytes

PARTS = {
    "thinker": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "listener": {"model": "openai/whisper-tiny"},
}
FRANCE = "What is the capital of France?"
STORY = {"instructions": "You tell long stories.", "max_output_tokens": 2000}
BRIEF = {"output_modalities": ["text"], "max_output_tokens": 2}
HEARD = "conversation.item.input_audio_transcription"
TIMEOUT = "input_audio_buffer.timeout_triggered"
STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"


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
    return http.post("/v1/audio/speech", json={"input": FRANCE, "response_format": "pcm"}).content


@pytest.fixture
def usage(omni):
    return omni._engine.orchestrator.usage


@pytest.fixture
def prompts(omni, monkeypatch):
    """The text of each prompt that the thinker is to answer."""
    orchestrator, texts = omni._engine.orchestrator, []
    submit = OpenRequest.submit

    def watched(request, plans, policy, **options):
        if (ids := plans[0].prompt_token_ids) and not policy.prefill_only:
            texts.append(orchestrator.processor.tokenizer.decode(ids))
        return submit(request, plans, policy, **options)

    monkeypatch.setattr(OpenRequest, "submit", watched)
    return texts


@pytest.fixture
def endless(omni, monkeypatch):
    """Once it is called, no answer ends by itself, however fast the machine."""
    return lambda: monkeypatch.setattr(omni._engine.pipeline.numbered[0].sampling, "ignore_eos", True)


def words(http, pcm):
    file = wav_bytes(np.frombuffer(pcm, "<i2")[:, None], RATE)
    return http.post("/v1/audio/transcriptions", files={"file": file}).json()["text"]


def is_idle(usage):
    return not any(stage.requests for stage in usage().values())


def test_a_spoken_question_is_answered_aloud_and_speech_stops_an_answer(
    http, question, usage, prompts, endless
):
    with talking(http, audio={"input": {"transcription": {"model": "whisper-1"}}}) as talk:
        before = usage()
        talk.append(silence(1) + question + silence(1))
        events = talk.until("response.done")
        order = list(dict.fromkeys(event["type"] for event in events))
        assert order[:3] == [STARTED, STOPPED, "input_audio_buffer.committed"]
        assert order.index("response.created") < order.index("response.output_audio.delta")
        assert 600 <= events[0]["audio_start_ms"] <= 900
        assert len({event["item_id"] for event in events[:3]}) == 1
        assert of(events, f"{HEARD}.completed")[0]["transcript"] == FRANCE
        assert events[-1]["response"]["status"] == "completed"
        answer, asked = said(events), events[-1]["response"]["usage"]["input_tokens"]
        assert events[-1]["response"]["output"][0]["content"][0]["transcript"] == answer
        first = usage()

        endless()
        talk.write("Tell me a story about a dragon.")
        talk.sdk.response.create(response=STORY)
        story = talk.until("response.output_audio.delta")
        talk.sdk.send(update(audio={"input": {"turn_detection": {"create_response": False}}}))
        talk.append(question + silence(1))
        story += talk.until(STARTED)
        after = talk.until(f"{HEARD}.completed")
        [done] = of(after, "response.done")
        assert done["response"]["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        until(lambda: is_idle(usage))
        after += talk.settle()
        assert not of(after, "response.output_audio.delta") and not said(after)
        assert (
            usage()["thinker"].steps - first["thinker"].steps
            < done["response"]["usage"]["output_tokens"] + 50
        )

        # The client says how much it had played, and the model reads no more than that.
        item = done["response"]["output"][0]
        talk.sdk.conversation.item.truncate(item_id=item["id"], content_index=0, audio_end_ms=450)
        kept = talk.retrieve(item["id"])["content"][0]["transcript"]
        assert 1 <= len(kept.split()) <= 3 and said(story).startswith(kept) and kept != said(story)
        second = usage()
        talk.respond(**BRIEF)
        assert f"assistant\n{kept}<|im_end|>" in prompts[-1] and answer in prompts[-1]
        assert prompts[-1].count(FRANCE) == 2
        assert usage()["thinker"].cache_hits - second["thinker"].cache_hits >= asked - 16
        assert usage()["listener"].steps == second["listener"].steps > before["listener"].steps
    assert "Paris" in answer and "Paris" in words(http, sound(events))


def test_a_turn_that_may_not_interrupt_is_answered_afterwards(http, omni, question, prompts):
    with talking(http, audio={"input": {"turn_detection": {"interrupt_response": False}}}, **BRIEF) as talk:
        first = talk.write("Hello.")
        omni.pause_generation(mode="keep", clear_cache=False)
        try:
            talk.sdk.response.create()
            talk.append(question + silence(1))
            talk.until("input_audio_buffer.committed")
            talk.sdk.response.create()
            assert talk.error()["code"] == "conversation_already_has_active_response"
        finally:
            omni.resume_generation()
        events = talk.until("response.done")
        assert events[-1]["response"]["status_details"]["reason"] == "max_output_tokens"
        assert of(events, "conversation.item.added")[-1]["previous_item_id"] == first
        talk.until("response.done")
        assert prompts[-1].endswith(f"{FRANCE}<|im_end|>\n<|im_start|>assistant\n")


def test_a_cancel_and_a_hang_up_stop_every_stage(http, usage, endless):
    endless()
    with talking(http) as talk:
        talk.write("Tell me a long story about a dragon.")
        talk.sdk.response.create(response=STORY)
        talk.until("response.output_audio_transcript.delta")
        talk.sdk.response.cancel()
        response = talk.until("response.done")[-1]["response"]
        assert response["status_details"]["reason"] == "client_cancelled"
        assert response["output"][0]["status"] == "incomplete"
        until(lambda: is_idle(usage))
        before = usage()["thinker"].steps
        talk.sdk.response.create(response=STORY)
        talk.until("response.output_audio_transcript.delta")
    until(lambda: is_idle(usage))
    assert usage()["thinker"].steps - before < 100


def test_a_telephone_call(http, question):
    audio = {
        "input": {"format": {"type": "audio/pcmu"}, "turn_detection": None},
        "output": {"format": {"type": "audio/pcma"}, "voice": "alloy"},
    }
    with talking(http, audio=audio, max_output_tokens=6) as talk:
        call = Writer("audio/pcmu", 8000, RATE).write(floats(question), last=True)
        talk.append(b"\x01" * 4000)
        talk.sdk.input_audio_buffer.clear()
        id = talk.commit(call)
        events = talk.respond()
        [content] = talk.retrieve(id)["content"]
    assert "capital of France" in content["transcript"]
    sent, kept = (LAWS["audio/pcmu"].decode(data) for data in (call, base64.b64decode(content["audio"])))
    assert np.corrcoef(sent, kept)[0, 1] > 0.99
    assert not of(talk.seen, f"{HEARD}.completed")
    read = http.post("/v1/audio/speech", json={"input": said(events), "response_format": "pcm"}).content
    heard = LAWS["audio/pcma"].decode(sound(events))
    assert np.corrcoef(heard, soxr.resample(floats(read), RATE, 8000))[0, 1] > 0.99


def test_speed_changes_the_length_and_what_a_truncation_may_name(http):
    with talking(http, max_output_tokens=3) as talk:
        talk.write(FRANCE)
        usual = sound(talk.respond(conversation="none"))
        talk.update(audio={"output": {"speed": 0.5}})
        events = talk.respond()
        assert len(sound(events)) == 2 * len(usual)
        id, length = events[-1]["response"]["output"][0]["id"], len(sound(events)) // 48
        talk.sdk.conversation.item.truncate(item_id=id, content_index=0, audio_end_ms=length + 10)
        assert length <= talk.until("conversation.item.truncated")[-1]["audio_end_ms"] <= length + 1
        assert talk.retrieve(id)["content"][0]["transcript"] == said(events).rstrip()


def test_a_wordless_turn_is_harmless(http, question, prompts):
    with talking(http, audio={"input": {"turn_detection": None, "transcription": {}}}, **BRIEF) as talk:
        for noise in (cough(), silence(0.5)):
            talk.commit(noise)
            assert talk.until(f"{HEARD}.completed")[-1]["transcript"] == ""
            response = talk.respond()[-1]["response"]
            assert (response["status"], response["output"]) == ("completed", [])
        assert not prompts
        talk.commit(question)
        talk.commit(cough())
        assert said(talk.respond())
        assert prompts[-1].count("<|im_start|>user") == 1 and FRANCE in prompts[-1]
        talk.settle()


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"audio": {"output": {"voice": "nobody"}}}, "nobody"),
        ({"tool_choice": "required"}, "not among tools"),
    ],
)
def test_a_failure_stands_in_response_done_alone(http, response, cause):
    with talking(http, max_output_tokens=2) as talk:
        talk.write("Hello.")
        failed = talk.respond(**response)[-1]["response"]
        assert failed["status"] == "failed" and cause in failed["status_details"]["error"]["message"]
        assert talk.settle() == [] and said(talk.respond())


def test_the_model_may_speak_first(http):
    with talking(http, **BRIEF) as talk:
        assert said(talk.respond())


def test_livekits_defaults_are_taken_and_what_is_in_force_is_shown(
    http, question, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr(turn_model, "loader", functools.cache(turn_model.Loader))
    monkeypatch.setattr(turn_model, "DOWNLOAD_SECONDS", 100)
    monkeypatch.setattr(smart_turn, "REPOSITORY", str(tmp_path))  # It lacks the file.
    openai_session.log_once.cache_clear()
    heard = {
        "turn_detection": {"type": "semantic_vad", "eagerness": "medium", "create_response": False},
        "noise_reduction": {"type": "near_field"},
        "transcription": {"model": "gpt-4o-mini-transcribe"},
    }
    audio = {"input": heard, "output": {"voice": "marin"}}
    with talking(http) as talk:
        session = talk.update(audio=audio, instructions="Be kind.", tracing="auto", model="gpt-realtime")
        assert (session["instructions"], session["audio"]["output"]["voice"]) == ("Be kind.", "marin")
        assert session["tracing"] is session["audio"]["input"]["noise_reduction"] is None
        ends = []
        for eagerness in ("high", "low"):
            changes = {"type": "semantic_vad", "eagerness": eagerness}
            rules = talk.update(audio={"input": {"turn_detection": changes}})["audio"]["input"][
                "turn_detection"
            ]
            assert (rules["type"], rules["create_response"]) == ("server_vad", False)
            talk.append(question + silence(0.8))
            ends.append((rules["silence_duration_ms"], len(of(talk.settle(), STOPPED))))
            talk.append(silence(1))
    assert ends == [(400, 1), (1200, 0)] and "--turn-model" in caplog.text
    assert caplog.text.count("semantic_vad") == caplog.text.count("noise_reduction") == 1


def test_an_idle_user_is_prompted_once_the_answer_has_been_played(http, question, prompts):
    rules = {"type": "server_vad", "idle_timeout_ms": 5000}
    with talking(http, audio={"input": {"turn_detection": rules}}, max_output_tokens=4) as talk:
        talk.write("Hello.")
        played = len(sound(talk.respond())) / 48
        talk.append(silence(4.9 + played / 1000))
        assert played > 500 and talk.settle() == []
        talk.append(silence(0.3))
        events = talk.until("response.done")
        timeout, committed = events[:2]
        assert (timeout["type"], committed["type"]) == (TIMEOUT, "input_audio_buffer.committed")
        assert timeout["item_id"] == committed["item_id"]
        assert timeout["audio_start_ms"] == pytest.approx(played, abs=2)
        assert 5000 <= timeout["audio_end_ms"] - timeout["audio_start_ms"] <= 5150
        assert sound(events) and openai_turns.IDLE_CUE in prompts[-1]

        # Speech that begins in time starts the wait anew.
        talk.update(audio={"input": {"turn_detection": {"create_response": False}}})
        talk.append(silence(4.5 + len(sound(events)) / 48000) + question + silence(4))
        events = talk.settle()
        assert of(events, STOPPED) and not of(events, TIMEOUT)
        talk.update(audio={"input": {"turn_detection": {"idle_timeout_ms": None}}})
        talk.append(silence(8))
        assert talk.settle() == []


def test_a_client_that_only_commits_may_stream_a_long_pause(http, question, monkeypatch):
    monkeypatch.setattr(microphone, "MAX_SECONDS", 12)
    monkeypatch.setattr(microphone, "QUIET_SECONDS", 2)
    with talking(http, audio={"input": {"turn_detection": None, "transcription": {}}}) as talk:
        talk.commit(question + silence(30) + question)
        assert talk.until(f"{HEARD}.completed")[-1]["transcript"].count("capital of France") == 2
        talk.append(question * 12)
        assert "was not added" in talk.error()["message"]


def test_a_client_may_name_an_item_that_was_dropped_for_room(http, monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 3)
    with talking(http, max_output_tokens=2) as talk:
        talk.write("One")
        answer = talk.respond()[-1]["response"]["output"][0]["id"]
        kept, _ = talk.write("Two"), talk.write("Three")
        assert answer in [event["item_id"] for event in of(talk.seen, "conversation.item.deleted")]
        talk.sdk.send(truncate(answer))
        talk.sdk.conversation.item.delete(item_id=answer)
        assert [event["item_id"] for event in talk.settle()] == [answer, answer]
        talk.write("Late", previous_item_id=answer)
        assert talk.seen[-1]["previous_item_id"] is None and talk.retrieve(kept)


def test_errors_that_clients_forgive_have_the_marks_that_they_look_for(http):
    with talking(http) as talk:
        id = talk.write("Hello.")
        for event, code in [
            ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty"),
            ({"type": "conversation.item.retrieve", "item_id": "none"}, "item_retrieve_invalid_item_id"),
            (create(**TEXT, id=id), "item_create_duplicate_item_id"),
            ({"type": "response.cancel"}, "response_cancel_not_active"),
        ]:
            talk.sdk.send(event)
            assert (error := talk.error())["code"] == code
        assert error["message"].startswith("Cancellation failed")


def test_responses_outside_the_conversation_run_beside_it_on_their_own_input(http, omni, question, prompts):
    with talking(http, **BRIEF) as talk:
        first, _ = talk.write("One"), talk.write("Two")
        aside = {"conversation": "none", "input": [{"type": "item_reference", "id": first}, TEXT]}
        omni.pause_generation(mode="keep", clear_cache=False)
        try:
            talk.sdk.response.create()
            for _ in range(openai_response.MAX_OUT_OF_BAND + 1):
                talk.sdk.response.create(response=aside)
            assert talk.error()["code"] == "conversation_already_has_active_response"
            main, *others = [event["response"]["id"] for event in of(talk.seen, "response.created")]
            talk.sdk.response.cancel(response_id=others.pop())
            talk.until("response.done")
            talk.append(question[: len(question) // 2])
            assert [event["response"]["id"] for event in of(talk.settle(), "response.done")] == [main]
        finally:
            omni.resume_generation()
        ended = [talk.until("response.done")[-1]["response"] for _ in others]
    assert {one["id"] for one in ended} == set(others) and all(one["output"] for one in ended)
    asked = [prompt for prompt in prompts if "user\nHi" in prompt]
    assert len(asked) >= len(others) and all("One" in prompt and "Two" not in prompt for prompt in asked)


def test_a_responses_input_is_bounded_like_the_conversation(http):
    with talking(http) as talk:
        reference = {"type": "item_reference", "id": talk.write("word " * 10_000)}
        talk.sdk.response.create(response={"input": [reference] * 1000})
        assert "32 MiB" in talk.error()["message"]


def test_a_text_to_be_read_verbatim_is_read_and_not_answered(http, question, prompts):
    usual = "You will receive partial sentences. Do not complete the sentence, just read out the text."

    def read(text, manner=usual):
        given = [TEXT | {"content": [{"type": "input_text", "text": text}]}]
        return talk.respond(instructions=f"{reply.VERBATIM} {manner}", input=given)

    with talking(http) as talk:
        events = read(FRANCE)
        assert (said(events), sound(events)) == (FRANCE, question)
        events = read("\N{GRINNING FACE}")
        assert events[-1]["response"]["status"] == "completed" and set(sound(events)) == {0}
        assert (
            "instructions" in read(FRANCE, "Whisper.")[-1]["response"]["status_details"]["error"]["message"]
        )
    assert not prompts


def test_a_transcription_session_loses_no_turn_of_a_recording_and_never_answers(
    http, question, prompts, monkeypatch
):
    monkeypatch.setattr(history, "MAX_ITEMS", 2)
    monkeypatch.setattr(openai_transcripts, "MAX_PENDING", 3)
    with connected(http, model="gpt-transcribe", extra_query={"intent": "transcription"}) as talk:
        assert talk.next()["session"]["type"] == "transcription"
        talk.append((question + silence(1)) * 4, piece=1 << 24)
        assert [talk.until(f"{HEARD}.completed")[-1]["transcript"] for _ in range(4)] == [FRANCE] * 4
        talk.sdk.response.create()
        assert "transcription session" in talk.error()["message"]
        asked = {"model": "gpt-live-transcribe", "languages": ["en"], "keywords": []}
        session = talk.update(type="transcription", audio={"input": {"transcription": asked}})
        assert session["audio"]["input"]["turn_detection"] is None
        id = talk.commit(question + silence(1))
        heard = talk.until(f"{HEARD}.completed")[-1]
        assert (heard["item_id"], heard["transcript"]) == (id, FRANCE)
    assert not prompts and not of(talk.seen, "response.created")


def test_items_are_placed_deleted_and_kept_out(http, prompts):
    with talking(http, instructions="Be kind.", **BRIEF) as talk:
        one, _, gone = talk.write("One"), talk.write("Three"), talk.write("Gone")
        talk.write("Two", "assistant", previous_item_id=one)
        talk.write("Zero", previous_item_id="root")
        talk.sdk.conversation.item.delete(item_id=gone)
        aside = talk.respond(conversation="none", instructions="Be brief.", metadata={"a": "b"})
        assert of(aside, "conversation.item.deleted") and not of(aside, "conversation.item.added")
        assert aside[-1]["response"]["metadata"] == {"a": "b"}
        talk.respond()
    turns = [[turn.split("\n")[-1] for turn in prompt.split("<|im_end|>")[:-1]] for prompt in prompts]
    assert turns == [[rule, "Zero", "One", "Two", "Three"] for rule in ("Be brief.", "Be kind.")]


def update(**session):
    return {"type": "session.update", "session": session}


def create(**item):
    return {"type": "conversation.item.create", "item": item}


def truncate(id):
    return {"type": "conversation.item.truncate", "item_id": id, "content_index": 0, "audio_end_ms": 1}


TEXT = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
BAD = [
    ({"type": "output_audio_buffer.clear"}, "output_audio_buffer.clear"),
    ({"type": "session.update"}, "session"),
    (update(type="translation"), "realtime or transcription"),
    (update(type="transcription", instructions="Lost."), "session.instructions"),
    (update(instructions="Lost.", temperature=0.5), "session.temperature"),
    (update(model="other"), "Unknown model"),
    (update(truncation="disabled"), "session.truncation"),
    (update(instructions="word " * 9000), "context"),
    (update(max_output_tokens=0), "max_output_tokens"),
    (update(output_modalities=[]), "output_modalities"),
    (update(tool_choice="always"), "auto, none, required or a function"),
    (update(tools=[{"type": "function", "name": "f"}]), "no tool format"),
    (update(tools=[{"type": "mcp", "server_label": "x"}]), "session.tools[0].type"),
    (update(audio={"input": {"turn_detection": {"type": "smart"}}}), "Use server_vad"),
    (update(audio={"input": {"turn_detection": {"threshold": 2}}}), "threshold"),
    (update(audio={"input": {"turn_detection": {"idle_timeout_ms": 0}}}), "idle_timeout_ms"),
    (update(audio={"input": {"transcription": {"languages": ["en", "de"]}}}), "languages"),
    (update(audio={"input": {"transcription": {"language": "en", "languages": ["de"]}}}), "differ"),
    (update(audio={"input": {"format": {"type": "audio/pcm", "rate": 16000}}}), "24000"),
    (update(audio={"input": {"transcription": {"language": "zz"}}}), "no language"),
    (update(audio={"output": {"voice": "nobody"}}), "nobody"),
    (update(audio={"output": {"speed": 2}}), "speed"),
    ({"type": "input_audio_buffer.append", "audio": "%%%"}, "base64"),
    ({"type": "input_audio_buffer.append", "audio": b64(silence(241))}, "240 s"),
    ({"type": "input_audio_buffer.commit"}, "at least 0.1 s"),
    ({"type": "input_audio_buffer.commit", "final": True}, "final"),
    (create(**TEXT, id="mine"), "is taken"),
    (create(**TEXT) | {"previous_item_id": "none"}, "no item"),
    (create(**TEXT | {"content": [{"type": "input_image", "image_url": "x"}]}), "data:image"),
    (create(**TEXT | {"content": [{"type": "input_image", "image_url": "data:;base64,AAAA"}]}), "Cannot use"),
    (create(**TEXT | {"content": [{"type": "input_image", "image_url": picture(0)}]}), "image"),
    (create(**TEXT | {"content": [{"type": "input_audio"}]}), "item.content"),
    (create(type="function_call", name="f", arguments="{}"), "no tool format"),
    (create(type="function_call", name="f", arguments="["), "JSON object"),
    ({"type": "conversation.item.delete", "item_id": "none"}, "no item"),
    ({"type": "conversation.item.retrieve", "item_id": "none"}, "no item"),
    (truncate("mine"), "spoken"),
    ({"type": "response.cancel"}, "no such response"),
    ({"type": "response.create", "response": {"input": [{"type": "message"}]}}, "response.input[0]"),
    ({"type": "response.create", "response": {"input": [{"type": "item_reference", "id": "x"}]}}, "no item"),
    ({"type": "response.create", "response": {"audio": {"input": {}}}}, "response.audio.input"),
]


def test_a_bad_event_is_named_and_changes_nothing(http):
    with talking(http) as talk:
        session = talk.update(audio=MANUAL, tracing=None)
        talk.sdk.send(create(**TEXT, id="mine"))
        for number, (event, cause) in enumerate(BAD):
            talk.sdk.send(event | {"event_id": f"e{number}"})
            error = talk.error()
            assert cause in error["message"] and error["event_id"] == f"e{number}", error
            assert error["type"] == "invalid_request_error"
        for data in ("", "{", "[]", '{"type": 1}', b"\xff\x00", '{"session": ' + "[" * 5000):
            talk.raw.send(data)
            assert talk.error()["type"] == "invalid_request_error"
        assert talk.update(**session) == session
        assert said(talk.respond(**BRIEF))
    assert len({event["event_id"] for event in talk.seen}) == len(talk.seen)


def test_vllm_omnis_dialect(http, question):
    pcm = soxr.resample(np.frombuffer(question, "<i2"), RATE, 16000).tobytes()
    with plain(http) as client:
        created = client.next()
        assert created["type"] == "session.created" and created["id"] and created["created"] > 0
        for type, fields, code in [
            ("session.update", {"model": "other"}, "model_not_found"),
            ("nonsense", {}, "unknown_event"),
            ("input_audio_buffer.commit", {"final": True}, "invalid_audio"),
        ]:
            client.send(type, **fields)
            error = client.next()
            assert error["code"] == code and isinstance(error["error"], str)
        client.send("session.update", model="cascade")
        client.send("input_audio_buffer.commit", final=False)
        for start in range(0, len(pcm), 4095):
            client.send("input_audio_buffer.append", audio=b64(pcm[start : start + 4095]))
        client.send("input_audio_buffer.commit", final=True)
        *events, done, old_end, end = client.until("response.output_audio.done")
    assert done["text"] == "".join(event["delta"] for event in of(events, "transcription.delta"))
    assert "Paris" in done["text"] and done["usage"]["completion_tokens"] > 0 and end["has_audio"]
    pieces = of(events, "response.output_audio.delta")
    assert old_end == end | {"type": "response.audio.done"}
    assert [piece["audio"] for piece in of(events, "response.audio.delta")] == [
        piece["audio"] for piece in pieces
    ]
    assert {(piece["format"], piece["sample_rate_hz"]) for piece in pieces} == {("pcm16", RATE)}
    assert "Paris" in words(http, b"".join(base64.b64decode(piece["audio"]) for piece in pieces))


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/realtime?model=cascade", "/openai/v1/realtime"])
def test_audio_before_any_update_is_openais_once_a_commit_ends_it(http, path):
    with plain(http, path, subprotocols=["realtime"]) as client:
        assert client.socket.subprotocol == "realtime"
        client.send("input_audio_buffer.append", audio=b64(silence(0.75)))
        client.send("input_audio_buffer.commit")
        id = client.until("input_audio_buffer.committed")[-1]["item_id"]
        client.send("conversation.item.retrieve", item_id=id)
        item = client.until("conversation.item.retrieved")[-1]["item"]
    assert item["content"][0]["audio"] == b64(silence(0.75))


def closing(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code


def test_what_ends_a_session(http, monkeypatch, omni):
    with plain(http, "/v1/realtime?duplex=1") as client:
        assert client.next()["code"] == "unsupported" and closing(client.socket) == 1008
    with connected(http, model="other") as talk:
        assert "Unknown model" in talk.error()["message"] and closing(talk.raw) == 1008
    assert realtime.IDLE_SECONDS >= 600
    monkeypatch.setattr(realtime, "IDLE_SECONDS", 0.1)
    with attached(omni, "cascade", socket_idle_timeout=0.1) as hasty, talking(hasty) as talk:
        assert talk.error()["code"] == "session_expired" and closing(talk.raw) == 1000
