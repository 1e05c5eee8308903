"""Conversations and transcription in Chromium, with the cascade's trained weights and real speech."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from omni_entrypoints import Omni
from testing.harness.browsing import MICROPHONE, button, choose, download, say, send
from testing.harness.serving import attached, wav_bytes
from testing.media.utterances import RATE, hiss, pcm, utterance

VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]
PARTS = {
    "thinker": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "listener": {"model": "openai/whisper-tiny"},
    "speaker": {"model": ",".join(VOICES)},
}
FRANCE, ITALY = "What is the capital of France?", "What is the capital of Italy?"
STORY = "Tell me a long story about a dragon."
CHAT = "/completions"
ABOUT = {
    question: re.compile(question.split()[-1][:-1], re.IGNORECASE) for question in (FRANCE, ITALY, STORY)
}
"""A busy machine drops some of a microphone's sound, so a transcript need hold only the last word."""
KEY = "a key, that no subprotocol can hold"


@pytest.fixture(scope="module")
def omni(browser):
    with Omni(stage_overrides=PARTS, device="cpu") as omni:
        omni._engine.pipeline.numbered[0].sampling.max_tokens = 48
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "cascade") as client:
        yield client


@pytest.fixture
def conversations(omni, monkeypatch):
    """The messages of each request that is planned, without the system's."""
    orchestrator, seen = omni._engine.orchestrator, []
    plan = orchestrator.plan

    def noting(request):
        seen.append([one.content for one in request.messages or () if one.role != "system"])
        return plan(request)

    monkeypatch.setattr(orchestrator, "plan", noting)
    return seen


def words(page, role=".turn"):
    return page.locator(f"{role} .words:not(:empty)")


def ask(page, text=None):
    send(page, text, CHAT)
    expect(page.get_by_role("status")).to_have_text("Done")


def clip(name, samples):
    return {"name": name, "mimeType": "audio/wav", "buffer": wav_bytes(pcm(samples), RATE)}


def test_a_typed_conversation_is_kept_until_a_new_one(visit, http, conversations):
    page = visit(http)
    page.get_by_label("Speak the answers").uncheck()
    page.get_by_label("Message").last.fill("My name is Priya.")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Done")
    expect(page.locator("#text")).to_have_value("")
    ask(page, "What is my name?")
    *earlier, answer = words(page).all_text_contents()
    assert conversations[-1] == earlier and earlier[::2] == ["My name is Priya.", "What is my name?"]
    assert "Priya" in answer

    button(page, "New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    ask(page, "Hello.")
    assert conversations[-1] == ["Hello."]


def test_each_recording_is_heard_once_and_its_words_show(visit, http, conversations):
    page = visit(http, MICROPHONE)
    page.get_by_label("Speak the answers").uncheck()
    for question in (FRANCE, ITALY):
        button(page, "Record").click()
        expect(page.locator("#record")).to_contain_text("Finish")
        say(page, samples := utterance(question))
        page.wait_for_timeout(1000 * len(samples) / RATE + 1000)
        ask(page)
        expect(page.locator("#attachments li")).to_have_count(0)
    expect(words(page, ".user")).to_have_text([ABOUT[FRANCE], ABOUT[ITALY]])
    assert conversations[-1] == words(page).all_text_contents()[:3]
    expect(page.locator("#stages b")).to_have_text(["listener", "thinker"])

    page.locator("#files").set_input_files(clip("hiss.wav", hiss(1)))
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_have_text("Nobody speaks in hiss.wav.")


def test_a_call_is_interrupted_and_goes_on_from_what_was_heard(visit, omni, conversations):
    with attached(omni, "cascade", api_keys=(KEY,)) as http:
        page, sent = visit(http, MICROPHONE), []
        page.on(
            "websocket", lambda socket: socket.on("framesent", lambda text: sent.append(json.loads(text)))
        )
        page.get_by_label("API key", exact=True).fill(KEY)
        page.keyboard.press("Enter")
        page.get_by_label("System prompt").fill("You tell long stories.")
        page.get_by_label("your turn ends").select_option("server_vad")
        button(page, "Call").click()
        expect(page.get_by_role("status")).to_have_text("Listening")
        page.locator("#error").evaluate("place => place.textContent = 'An earlier turn failed.'")
        say(page, utterance(STORY))
        expect(words(page, ".user")).to_have_text([ABOUT[STORY]])

        story, question = page.locator(".assistant").first, utterance(FRANCE)
        expect(story.locator(".clock")).to_have_text(re.compile(r"^0:(?!00)"))
        say(page, question)
        expect(story.locator("> .note")).to_have_text(
            re.compile(r"First audio after [\d.]+ m?s.*Interrupted")
        )
        expect(button(story, "Play")).to_be_visible()
        expect(words(page, ".user")).to_have_text([ABOUT[STORY], ABOUT[FRANCE]])
        expect(page.locator(".assistant").nth(1).locator("> .note")).to_contain_text("First audio after")

        [cut] = [event for event in sent if event["type"] == "conversation.item.truncate"]
        played = float(story.get_by_role("slider").input_value())
        assert played >= 1 and cut["audio_end_ms"] == pytest.approx(1000 * played, abs=100)
        unheard = story.locator("del").text_content()
        kept = story.locator(".words").text_content().removesuffix(unheard)
        first, second = words(page, ".user").all_text_contents()
        assert kept and unheard and [first, kept, second] in conversations

        button(page, "Hang up").click()
        assert page.evaluate("microphone.getTracks()[0].readyState") == "ended"
        send(page, "Thanks.", CHAT)
        assert conversations[-1][:3] == [first, kept, second]
        expect(page.locator("#error")).to_be_hidden()


def test_a_call_knows_the_typed_turns_takes_more_and_can_be_muted(visit, http, conversations):
    page = visit(http, MICROPHONE)
    page.get_by_label("Speak the answers").uncheck()
    ask(page, "Hello.")
    button(page, "Call").click()
    expect(page.get_by_role("status")).to_have_text("Listening")
    button(page, "Mute").click()
    say(page, samples := utterance(ITALY))
    page.wait_for_timeout(1000 * len(samples) / RATE)
    page.locator("#text").fill(FRANCE)
    button(page, "Send").click()
    expect(page.locator(".assistant").last).to_contain_text(re.compile("Paris.*First word after", re.DOTALL))
    expect(page.get_by_role("status")).to_have_text("Muted")
    expect(words(page, ".user")).to_have_text(["Hello.", FRANCE])
    assert words(page).all_text_contents()[:3] in conversations


def test_a_voice_is_chosen_by_its_language_also_during_a_call(visit, http, omni, monkeypatch):
    voices, plan = [], omni._engine.orchestrator.plan
    monkeypatch.setattr(omni._engine.orchestrator, "plan", lambda one: voices.append(one.voice) or plan(one))
    page = visit(http, MICROPHONE)
    expect(page.locator('#voice optgroup[label="English"] option')).to_have_text(sorted(VOICES))
    button(page, "Call").click()
    expect(page.get_by_role("status")).to_have_text("Listening")
    page.get_by_label("Voice", exact=True).select_option(VOICES[1])
    page.locator("#text").fill("Hello.")
    button(page, "Send").click()
    expect(page.locator(".assistant")).to_contain_text("First audio after")
    assert voices[-1] == VOICES[1]


def test_a_call_that_the_server_ends_says_why(visit, omni):
    with attached(omni, "cascade") as http:
        page = visit(http)
        button(page, "Call").click()
        expect(button(page, "Mute")).to_be_visible()
        page.wait_for_function("() => document.querySelector('meter').value > 0")
    expect(button(page, "Call")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text(re.compile("shutting down|connection to the server"))


def test_a_file_is_transcribed_and_gives_subtitles(visit, http):
    page = visit(http)
    choose(page, "Transcribe")
    page.get_by_label("Language of your speech").select_option(label="English")
    talk = clip("my.talk.wav", np.concatenate([hiss(2), utterance(FRANCE)]))
    page.locator("#files").set_input_files(talk | {"name": "cut.wav", "buffer": b"RIFF"})
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("Cannot use cut.wav")
    page.locator("#files").set_input_files(talk)
    send(page)
    assert download(page, "Text") == ("my.talk.txt", f"{FRANCE}\n".encode())
    for label, format, start in (("SubRip", "srt", "1\n00:00:0[12],"), ("WebVTT", "vtt", "WEBVTT")):
        name, data = download(page, label)
        assert name == f"my.talk.{format}" and re.match(start, data.decode()) and FRANCE in data.decode()
    choose(page, "Chat")
    expect(page.locator(".turn")).to_have_count(0)
