"""The playground's chat, player and timeline in Chromium, on a small Qwen3-Omni."""

import base64
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from omni_entrypoints import Omni
from testing.checkpoints import tiny_qwen3_omni
from testing.harness.browsing import MARKUP, MICROPHONE, SOUND, button, download, heard, limit, record, send
from testing.harness.serving import attached, read_wav, tones, until, wav_bytes
from testing.media.clips import recording
from testing.media.media_files import image_bytes, noise, video_bytes
from testing.media.utterances import pcm, utterance

CHAT = "/completions"
PHONE = {"width": 360, "height": 640}
ANSWER = ".assistant .words"


@pytest.fixture(scope="module")
def omni(browser, tmp_path_factory):
    folder = tiny_qwen3_omni.write(tmp_path_factory.mktemp("omni"))
    with Omni(folder, device="cpu", max_model_len=512) as omni:
        limit(omni, 4, 12)
        yield omni


@pytest.fixture(scope="module")
def chatter(omni):
    with attached(omni, "chatter") as http:
        yield http


def answer_with(page, *events):
    """Has the page get these events in place of the model's."""
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def speech(seconds):
    return delta(audio={"data": base64.b64encode(tones(seconds, 24000).tobytes()).decode()})


def file(name, type, data):
    return {"name": name, "mimeType": type, "buffer": data}


def milliseconds(text):
    number, unit = text.split()
    return float(number) * {"ms": 1, "s": 1000}[unit]


def test_an_answer_plays_before_its_stream_ends_and_is_the_routes(visit, chatter, release):
    page = visit(chatter)
    voice = chatter.get("/v1/audio/voices").json()["voices"][-1]
    page.get_by_label("Voice", exact=True).select_option(voice)
    request, _ = send(page, "Hello.")
    until(lambda: page.evaluate("played.length && played[0].context.currentTime > played[0].when"), 60)
    expect(page.get_by_role("status")).to_have_text("Answering")
    expect(button(page, "Download")).to_be_disabled()
    release.set()

    assert request.post_data_json["audio"]["voice"] == voice
    [choice] = chatter.post(request.url, json=request.post_data_json | {"stream": False}).json()["choices"]
    expected = np.frombuffer(base64.b64decode(choice["message"]["audio"]["data"]), "<i2")
    samples, rate = read_wav(download(page)[1])
    assert page.locator(ANSWER).text_content() == choice["message"]["content"]
    assert rate == 24000 and expected.std() > 100
    np.testing.assert_allclose(samples, expected, atol=4)


def test_the_timeline_shows_work_and_waiting_apart_on_an_axis(visit, chatter):
    page = visit(chatter)
    _, response = send(page, "Hello.")
    expect(page.locator("#stages b")).to_have_text(["thinker", "talker", "code2wav"])
    record = chatter.get(f"/v1/omni/requests/{response.headers['x-request-id']}").json()
    total, vocoder = record["e2e_time_ms"], record["stages"][-1]
    first, factor, *_ = page.locator("#figures dd").all_text_contents()
    assert milliseconds(first) == pytest.approx(record["first_audio_ms"], abs=6)
    assert float(factor) == pytest.approx(total / 1000 / record["audio_seconds"], abs=0.006)

    row = page.locator("#stages li").last
    track = row.locator(".track").bounding_box()

    def drawn_at(part):
        return pytest.approx(
            total * (part.bounding_box()["x"] - track["x"]) / track["width"], abs=total / 100
        )

    assert vocoder["start_ms"] == drawn_at(row.locator(".waiting"))
    assert [began for began, _ in vocoder["work_ms"]] == [*map(drawn_at, row.locator(".working").all())]
    worked, waited = map(milliseconds, re.findall(r"[\d.]+ m?s", row.locator(".end").text_content()))
    assert worked == pytest.approx(np.diff(vocoder["work_ms"]).sum(), abs=6)
    assert worked + waited == pytest.approx(vocoder["end_ms"] - vocoder["start_ms"], abs=12)
    ticks = page.locator(".tick").all()
    assert len(ticks) > 1 and all(milliseconds(tick.text_content()) == drawn_at(tick) for tick in ticks)


def test_the_player_joins_chunks_pauses_seeks_and_changes_speed(visit, chatter):
    page = visit(chatter, "window.Audio = class extends Audio { constructor() { window.audio = super(); } }")
    answer_with(page, speech(1), speech(1), speech(58))
    send(page, "Hello.")
    slider = page.get_by_role("slider", name="Position")

    def position():
        return float(slider.input_value())

    until(lambda: position() > 0.2)
    button(page, "Stop").click()
    expect(button(page, "Play")).to_be_visible()
    expect(button(page, "Stop")).to_be_disabled()
    stopped = position()
    assert 0.2 < stopped < 50
    page.evaluate("played.length = 2")
    np.testing.assert_allclose(heard(page), np.tile(tones(1, 24000)[:, 0], 2), atol=0.1)

    page.get_by_label("Speed").select_option("2")
    assert position() == pytest.approx(stopped, abs=0.01)
    button(page, "Play").click()
    until(lambda: position() > stopped + 0.2)
    assert page.evaluate("[audio.playbackRate, audio.paused]") == [2, False]
    slider.fill("59.5")
    expect(button(page, "Play")).to_be_visible()
    expect(page.locator(".clock")).to_have_text("1:00 / 1:00")
    button(page, "Play").click()
    button(page, "Pause").click()
    assert position() < 50


def test_stop_stays_in_reach_of_a_long_answer_on_a_phone(visit, chatter):
    page = visit(chatter)
    page.set_viewport_size(PHONE)
    answer_with(page, delta(content="On and on. " * 900), speech(60))
    send(page, "Go on.\n" * 50)
    expect(button(page, "Pause")).to_be_in_viewport()
    expect(button(page, "Stop")).to_be_in_viewport(ratio=1)
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_recordings_and_files_are_sent_in_their_own_turn(visit, chatter):
    page = visit(chatter)
    record(page, 1)
    expect(page.locator("#attachments li")).to_have_count(1)
    picture = file(MARKUP.replace("/", ""), "image/png", image_bytes(noise()))
    with page.expect_file_chooser() as caught:
        button(page, "Attach").press("Enter")
    caught.value.set_files([picture, file("a.mp4", "video/mp4", video_bytes(2, 2)), SOUND])
    button(page, "Remove a.wav").click()
    expect(page.locator("#attachments span")).to_have_text(["recording.webm", picture["name"], "a.mp4"])
    page.get_by_label("Speak the answers").uncheck()
    send(page, path=CHAT)
    expect(page.locator("#stages b")).to_have_text(["encoder", "thinker"])
    expect(page.locator("#attachments li")).to_have_count(0)

    record(page, 1)
    request, response = send(page, path=CHAT)
    kinds = [[part["type"] for part in message["content"]] for message in request.post_data_json["messages"]]
    assert kinds == [["audio_url", "image_url", "video_url"], ["text"], ["audio_url"]]
    assert response.ok and page.evaluate("played.length") == 0


def test_the_words_of_a_clip_show(visit, chatter):
    page, clip = visit(chatter), wav_bytes(pcm(utterance("Good morning.")), 16000)
    page.locator("#files").set_input_files(SOUND | {"buffer": clip})
    _, response = send(page, path="/transcriptions")
    assert response.json()["text"].strip()
    expect(page.locator(".user .words").last).to_have_text(response.json()["text"])


def test_a_refused_file_costs_no_other_and_a_webm_goes_by_what_it_holds(visit, chatter):
    page = visit(chatter)
    film = video_bytes(2, 2, format="webm", codec="libvpx")
    files = [
        file("notes.txt", "text/plain", b"Notes."),
        file("a.mp3", "audio/mpeg", recording("mp3", 1, 16000)),
        file("voice.webm", "video/webm", recording("live webm", 1, 48000)),
        file("film.webm", "video/webm", film),
    ]
    page.locator("#files").set_input_files(files)
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not of a kind")
    request, response = send(page, path=CHAT)
    [message] = request.post_data_json["messages"]
    assert response.ok and [part["type"] for part in message["content"]] == [*["audio_url"] * 2, "video_url"]


def test_an_error_names_the_file_and_the_draft_comes_back(visit, chatter, tmp_path):
    page = visit(chatter)
    page.locator("#files").set_input_files([SOUND, file("$& cut.wav", "audio/wav", b"RIFF")])
    _, response = send(page, "What is this?")
    said = response.json()["error"]["message"]
    assert "messages[0].content[1]" in said
    expect(page.get_by_role("alert")).to_have_text(said.replace("messages[0].content[1]", "$& cut.wav"))
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.locator("#text")).to_have_value("What is this?")

    button(page, "Remove $& cut.wav").click()
    (tmp_path / "huge.png").write_bytes(bytes(24 << 20))
    page.locator("#files").set_input_files(tmp_path / "huge.png")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("huge.png.* 23 MiB"))
    expect(page.locator("#attachments span")).to_have_text(["a.wav", "huge.png"])


def test_a_call_is_given_the_images_and_says_what_it_lacks(visit, chatter, omni, monkeypatch):
    counts, plan = [], omni._engine.orchestrator.plan
    monkeypatch.setattr(
        omni._engine.orchestrator, "plan", lambda one: counts.append(len(one.images)) or plan(one)
    )
    page = visit(chatter, MICROPHONE)
    picture, film = (
        file("a.png", "image/png", image_bytes(noise())),
        file("a.mp4", "video/mp4", video_bytes(2, 2)),
    )
    page.locator("#files").set_input_files([picture, film])
    send(page)
    button(page, "Call").click()
    expect(page.locator(".user > .note")).to_have_text("a.mp4 is not in the call")
    page.locator("#files").set_input_files([picture, SOUND])
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("a.wav cannot be sent in a call")
    button(page, "Remove a.wav").click()
    button(page, "Send").click()
    expect(page.locator(".assistant").nth(1)).to_contain_text("First audio after")
    assert max(counts) == 2


def test_markup_in_a_prompt_an_answer_and_an_error_stays_text(visit, chatter):
    page = visit(chatter)
    answer_with(page, delta(content=MARKUP[:4]), delta(content=MARKUP[4:]), {"error": {"message": MARKUP}})
    send(page, MARKUP)
    for place in (".user .words", ANSWER, "#error"):
        expect(page.locator(place)).to_have_text(MARKUP)
        expect(page.locator(f"{place} *")).to_have_count(0)
    expect(page.get_by_role("status")).to_have_text("Failed")


def test_the_page_is_told_what_the_model_can_do(chatter):
    assert chatter.get("/v1/omni/model").json() == {
        "name": "chatter",
        "takes": ["text", "audio", "image", "video"],
        "makes": ["text", "audio"],
        "reads_aloud": False,
        "instructions": False,
        "clones": False,
        "needs_clone": False,
        "recogniser": False,
        "heard_languages": [],
        "voice_languages": {},
        "max_media_bytes": 23 << 20,
        "sample_rate": 24000,
    }
