"""Realtime sessions with small Omni checkpoints, and with a model that only reads aloud."""

import time

import numpy as np
import pytest
import soxr

from omni_entrypoints import Omni
from omni_entrypoints.server.realtime import openai_response, openai_turns, prefill
from omni_entrypoints.server.realtime.reply import VERBATIM
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts
from testing.harness.realtime_client import (
    MANUAL,
    RATE,
    b64,
    connected,
    floats,
    of,
    picture,
    plain,
    said,
    silence,
    sound,
    talking,
)
from testing.harness.serving import SMALL, attached
from testing.media.utterances import pcm, utterance

CLIPS, CONTEXT = 4, 512


@pytest.fixture(scope="module", params=[tiny_qwen3_omni, tiny_qwen2_5_omni], ids=["qwen3", "qwen2_5"])
def omni(request, tmp_path_factory):
    folder = request.param.write(tmp_path_factory.mktemp("omni"))
    with Omni(folder, device="cpu", max_model_len=CONTEXT, limit_mm_per_prompt={"audio": CLIPS}) as omni:
        for stage in omni._engine.pipeline.numbered[:2]:  # Random weights never come to an end.
            stage.sampling.max_tokens, stage.sampling.ignore_eos = 4, True
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tiny") as client:
        yield client


@pytest.fixture(autouse=True)
def late_prefills(monkeypatch):
    """Early prefills would blur the counts of the tests that do not ask for them."""
    monkeypatch.setattr(prefill, "DELAY_SECONDS", 3600)


def noise(seconds, seed):
    return np.random.default_rng(seed).integers(-9000, 9000, round(seconds * RATE), np.int16).tobytes()


def turn(omni, talk, **response):
    """Its events, its prompt's length, and by stage the cache's hits and the steps."""
    usage = omni._engine.orchestrator.usage
    before, events, after = usage(), talk.respond(**response), usage()
    hits = {name: after[name].cache_hits - before[name].cache_hits for name in after}
    steps = {name: after[name].steps - before[name].steps for name in after}
    assert events[-1]["response"]["status"] != "failed", events[-1]
    return events, events[-1]["response"]["usage"]["input_tokens"], hits, steps


def test_earlier_turns_come_from_the_caches_until_half_are_dropped(omni, http):
    with talking(http, audio=MANUAL) as talk:
        ids, last = [], 0
        for number, seconds in enumerate([1.503, 0.4, 1.2, 0.7, 1.1, 0.9]):
            ids.append(talk.commit(noise(seconds, number)))
            events, length, hits, steps = turn(omni, talk)
            dropped = {event["item_id"] for event in of(events, "conversation.item.deleted")}
            assert sound(events) and events[-1]["response"]["usage"]["input_token_details"]["audio_tokens"]
            assert dropped & set(ids) == (set(ids[:2]) if number == CLIPS else set())
            if number < CLIPS:
                assert (hits["encoder"], steps["encoder"]) == (number, 1)
            if number != CLIPS:
                assert hits["thinker"] > last - 16
            last = length


def test_a_longer_turn_leaves_the_earlier_ones_in_the_prefix_cache(omni, http):
    with talking(http, audio=MANUAL, output_modalities=["text"]) as talk:
        last = 0
        for seconds in (0.333, 1.777, 2.5):
            talk.commit(noise(seconds, 9))
            _, length, hits, _ = turn(omni, talk)
            assert hits["thinker"] > last - 16
            last = length


def prefilled(omni, since):
    """Waits until a prefill has run to its end, and gives the usage."""
    usage, deadline = omni._engine.orchestrator.usage, time.monotonic() + 60
    while (now := usage())["thinker"].steps == since["thinker"].steps or any(
        u.requests for u in now.values()
    ):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return now


@pytest.mark.parametrize("ends_louder", [False, True])
def test_a_turn_is_heard_while_it_is_spoken_and_gets_the_same_answer(omni, http, monkeypatch, ends_louder):
    orchestrator, rules = omni._engine.orchestrator, "Be brief, and say nothing that is not so. " * 2
    assert orchestrator.processor.audio_window == 2
    # A tone, most of whose features lie at the floor that the loudest moment sets.
    tone = np.sin(np.arange(round(4.6 * RATE)) * 0.1) * np.linspace(1000, 900, round(4.6 * RATE))
    tone[-RATE // 4 :] *= 20 if ends_louder else 1
    audio, split = tone.astype("<i2").tobytes(), 2 * round(4.3 * RATE)
    answers = []
    for is_early in (False, True):
        orchestrator.reset_caches()
        monkeypatch.setattr(prefill, "DELAY_SECONDS", 0 if is_early else 3600)
        before = orchestrator.usage()
        with talking(http, audio=MANUAL, instructions=rules) as talk:
            before = prefilled(omni, before) if is_early else before
            talk.append(audio[:split], piece=split)
            if is_early:
                assert prefilled(omni, before)["code2wav"].steps == before["code2wav"].steps
                monkeypatch.setattr(prefill, "DELAY_SECONDS", 3600)
            assert not talk.settle()
            talk.commit(audio[split:])
            answers.append(turn(omni, talk))
    (late, length, cold, _), (early, _, hits, _) = answers
    usage = late[-1]["response"]["usage"]
    assert said(early) == said(late) and early[-1]["response"]["usage"] == usage
    assert np.abs(floats(sound(early)) - floats(sound(late))).max() < 1e-4
    heard = usage["input_token_details"]["audio_tokens"]
    assert cold["thinker"] == cold["talker"] == 0 and hits["thinker"] > length - heard - 32
    if ends_louder:
        assert hits["encoder"] == 0 and hits["thinker"] < length - heard
    else:
        assert hits["encoder"] == 2 and hits["thinker"] > length - heard // 5 - 32 and hits["talker"] >= 48


def test_vllm_omnis_dialect_is_heard_early_too(omni, http, monkeypatch):
    monkeypatch.setattr(prefill, "DELAY_SECONDS", 0)
    before = omni._engine.orchestrator.usage()
    with plain(http) as client:
        client.send("session.update", model="tiny")
        client.send("input_audio_buffer.append", audio=b64(noise(3, 77)))  # 4.5 s at this dialect's rate.
        before = prefilled(omni, before)
        monkeypatch.setattr(prefill, "DELAY_SECONDS", 3600)
        client.send("input_audio_buffer.commit", final=True)
        assert client.until("response.output_audio.done")[-1]["has_audio"]
    after = omni._engine.orchestrator.usage()
    assert after["thinker"].cache_hits - before["thinker"].cache_hits >= 48


def test_a_full_context_is_halved(omni, http):
    with talking(http, output_modalities=["text"]) as talk:
        rule, drops, lengths = talk.write("Rules.", "system"), [], []
        for number in range(20):
            talk.write(f"This is question number {number}.")
            events, length, _, _ = turn(omni, talk)
            drops.append(bool(of(events, "conversation.item.deleted")))
            lengths.append(length)
        assert 1 <= sum(drops) <= 4 and CONTEXT / 2 < max(lengths) <= CONTEXT * 0.75
        assert talk.retrieve(rule)["role"] == "system"
        # A turn that fits no context costs nothing else.
        huge = talk.write("word " * CONTEXT)
        failed = talk.respond()
        assert "context" in failed[-1]["response"]["status_details"]["error"]["message"]
        assert not of(failed, "conversation.item.deleted")
        talk.sdk.conversation.item.delete(item_id=huge)
        assert turn(omni, talk)[1] >= lengths[-1] / 2


def test_the_thinker_transcribes_if_asked(http):
    with talking(http, audio={"input": {"transcription": {"language": "en"}}}) as talk:
        content = [
            {"type": "input_audio", "audio": b64(noise(0.5, 0))},
            {"type": "input_text", "text": "Hm?"},
        ]
        talk.sdk.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        heard = talk.until("conversation.item.input_audio_transcription.completed")[-1]
        assert heard["usage"] == {"type": "duration", "seconds": 0.5}
        assert talk.retrieve(heard["item_id"])["content"][0]["transcript"] == heard["transcript"] == ""


def test_the_thinker_prompts_an_idle_user_and_takes_a_text_to_read(http):
    rules = {"type": "server_vad", "idle_timeout_ms": 500}
    with talking(http, audio={"input": {"turn_detection": rules}}) as talk:
        talk.append(silence(0.6))
        events = talk.until("response.done")
        assert events[0]["type"] == "input_audio_buffer.timeout_triggered" and sound(events)
        text = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]}
        events = talk.respond(instructions=VERBATIM, input=[text])
        assert sound(events) and events[-1]["response"]["usage"]["output_tokens"] == 4


def image(seed, *size, **fields):
    return {"type": "input_image", "image_url": picture(seed, *size), **fields}


def message(*content):
    return {"type": "message", "role": "user", "content": list(content)}


def test_an_image_gets_the_chat_routes_answer_and_is_encoded_once(omni, http):
    question = "What is this?"
    parts = [{"type": "image_url", "image_url": {"url": picture(1)}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "modalities": ["text"]}
    chat = http.post("/v1/chat/completions", json=body).json()
    with talking(http, audio=MANUAL, output_modalities=["text"]) as talk:
        first, other = (message(image(seed), {"type": "input_text", "text": question}) for seed in (1, 2))
        talk.sdk.conversation.item.create(item=first)
        assert talk.until("conversation.item.done")[-1]["item"]["content"][0]["type"] == "input_image"
        events, length, _, _ = turn(omni, talk)
        assert (said(events), length) == (
            chat["choices"][0]["message"]["content"],
            chat["usage"]["prompt_tokens"],
        )
        talk.commit(noise(0.5, 5))
        events, _, hits, steps = turn(omni, talk, output_modalities=["audio"])
        assert sound(events) and (hits["encoder"], steps["encoder"]) == (1, 1)
        _, same, hits, _ = turn(omni, talk, conversation="none", input=[other])
        assert (same, hits["encoder"]) == (length, 0)


def test_images_that_cannot_be_used_stay_out_of_the_history(http):
    with talking(http, output_modalities=["text"]) as talk:
        for content, cause in [
            ([image(0)] * 9, "may hold 8 images"),
            ([image(0, 2000, 2)], "image"),
            ([image(0) | {"image_url": f"{http.base_url}/health"}], "data:image"),
        ]:
            talk.sdk.conversation.item.create(item=message(*content))
            assert cause in talk.error()["message"]
        talk.write("Hello.")
        assert talk.seen[-1]["previous_item_id"] is None and said(talk.respond())


@pytest.fixture
def spoken():
    """A question at the session's rate, up to a little after its pause has begun."""
    samples = soxr.resample(utterance("What is the capital of France?"), 16000, RATE)
    return silence(0.3) + pcm(samples).tobytes() + silence(0.2)


def test_an_answer_that_starts_in_the_pause_is_the_one_that_the_turn_gets(omni, http, spoken, monkeypatch):
    answers, usage = [], omni._engine.orchestrator.usage
    monkeypatch.setattr(openai_response, "HOLD_SECONDS", 600)
    for is_early in (False, True):
        monkeypatch.setattr(openai_turns, "MAX_EARLY_SECONDS", 30 * is_early)
        with talking(http) as talk:
            before = usage()
            talk.append(spoken, piece=len(spoken))
            if is_early:
                before = prefilled(omni, before)
            assert [event["type"] for event in talk.settle()] == ["input_audio_buffer.speech_started"]
            talk.append(silence(0.5))
            answers.append(talk.until("response.done"))
            assert (usage()["thinker"].steps == before["thinker"].steps) == is_early
    late, early = answers
    assert {event["type"] for event in early} == {event["type"] for event in late}
    assert said(early) == said(late) and early[-1]["response"]["usage"] == late[-1]["response"]["usage"]
    assert np.abs(floats(sound(early)) - floats(sound(late))).max() < 1e-4


def test_vllm_omnis_dialect_twice(http):
    with plain(http) as client:
        client.send("session.update", model="tiny")
        for seed in range(2):
            client.send("input_audio_buffer.commit")
            client.send("input_audio_buffer.append", audio=b64(noise(0.5, seed)))
            client.send("input_audio_buffer.commit", final=True)
        first, second = (client.until("response.output_audio.done") for _ in range(2))
    assert first[-1]["has_audio"] and second[-1]["has_audio"]
    assert first[-3]["usage"]["prompt_tokens"] < second[-3]["usage"]["prompt_tokens"]


def test_a_model_that_cannot_converse_says_so(tmp_path):
    with Omni(tiny_tts.write(tmp_path, "base"), **SMALL) as omni, attached(omni, "tts") as http:
        with connected(http) as talk:
            assert "cannot hold a conversation" in talk.error()["message"]
        with plain(http) as client:
            assert "/v1/audio/speech" in client.next()["error"]
