"""The playground in Chromium, on a small Qwen3-Omni and a small Qwen3-TTS that clones."""

import asyncio
import base64
import json
import re
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from omni_entrypoints import Omni
from omni_entrypoints.server.http.endpoint import Reply
from testing.checkpoints import tiny_qwen3_omni, tiny_tts
from testing.harness.browsing import LISTEN, chromium, heard
from testing.harness.serving import FRAME, SMALL, attached, read_wav, tones, until, wav_bytes
from testing.media.media_files import image_bytes, noise, video_bytes

MARKUP = '<script>window.ran=1</script><img src=x onerror="window.ran=1">'
SOUND = {"name": "a.wav", "mimeType": "audio/wav", "buffer": wav_bytes(tones(1.2, 16000), 16000)}
FRAMES = 12
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def limit(omni, *tokens):
    """Random weights never stop, and the page sends no limit."""
    for stage, count in zip(omni._engine.pipeline.numbered, tokens, strict=False):
        stage.sampling.min_tokens = stage.sampling.max_tokens = count


@pytest.fixture(scope="module")
def chatter(browser, tmp_path_factory):
    folder = tiny_qwen3_omni.write(tmp_path_factory.mktemp("omni"))
    with Omni(folder, device="cpu", max_model_len=512) as omni, attached(omni, "chatter") as http:
        limit(omni, 4, FRAMES)
        yield http


@pytest.fixture(scope="module")
def tts(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tts")
    with Omni(tiny_tts.write(folder, "base"), **SMALL, custom_voice_dir=str(folder / "voices")) as omni:
        limit(omni, FRAMES)
        yield omni


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must ask no other origin, break no policy and run no user's markup."""
    context, urls, faults, origins = browser.new_context(), [], [], []
    context.add_init_script(LISTEN)
    page = context.new_page()
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("dialog", lambda dialog: dialog.accept())

    def visit(http):
        origins.append(str(http.base_url.join("/")))
        page.goto(origins[-1])
        return page

    yield visit
    assert page.evaluate("[window.ran, document.scripts.length]") == [None, 1]
    context.close()
    # Chromium draws an audio element's buttons from data: URLs.
    assert urls and all(url.startswith((*origins, "data:image/svg")) for url in urls)
    assert not faults


@pytest.fixture
def release(monkeypatch):
    """Until it is set, the server neither ends a chat's stream nor breaks a failed one of speech."""
    event, write = threading.Event(), Reply.write

    async def held(self, data, last=False):
        if data.startswith(b"data: [DONE]"):
            await asyncio.to_thread(event.wait, 120)
        await write(self, data, last)
        if data.startswith(b"event: speech.audio.error"):
            await asyncio.to_thread(event.wait, 120)

    monkeypatch.setattr(Reply, "write", held)
    yield event
    event.set()


def button(page, name):
    return page.get_by_role("button", name=name)


def send(page, text=None):
    """The request and the response."""
    if text is not None:
        page.locator("#text").fill(text)
    with page.expect_response(lambda response: response.request.method == "POST") as caught:
        page.locator("#text").press("Control+Enter")
    return caught.value.request, caught.value


def download(page):
    with page.expect_download() as caught:
        button(page, "Download").click()
    return read_wav(caught.value.path().read_bytes())


def record(page, seconds):
    button(page, "Record").last.click()
    page.get_by_role("button", name=re.compile(rf"Finish \((?![0-{seconds - 1}] )")).click()


def test_an_answer_plays_before_its_stream_ends_and_has_a_timeline(visit, chatter, release):
    page = visit(chatter)
    voice = chatter.get("/v1/audio/voices").json()["voices"][-1]
    page.get_by_label("Voice", exact=True).select_option(voice)
    request, response = send(page, "Hello.")
    until(lambda: page.evaluate("played.length && played[0].context.currentTime > played[0].when"), 60)
    expect(page.get_by_role("status")).to_have_text("Streaming")
    release.set()

    expect(page.locator("#stages b")).to_have_text(["thinker", "talker", "code2wav"])
    record = chatter.get(f"/v1/omni/requests/{response.headers['x-request-id']}").json()
    first, factor, *_ = page.locator("#figures dd").all_text_contents()
    number, unit = first.split()
    assert float(number) * {"ms": 1, "s": 1000}[unit] == pytest.approx(record["first_audio_ms"], abs=6)
    assert float(factor) == pytest.approx(record["e2e_time_ms"] / 1000 / record["audio_seconds"], abs=0.006)
    track, bar = (page.locator(f"#stages {name}").last.bounding_box() for name in (".track", ".giving"))
    share = record["stages"][-1]["first_output_ms"] / record["e2e_time_ms"]
    assert (bar["x"] - track["x"]) / track["width"] == pytest.approx(share, abs=0.01)

    assert request.post_data_json["audio"]["voice"] == voice
    [choice] = chatter.post(request.url, json=request.post_data_json | {"stream": False}).json()["choices"]
    expected = np.frombuffer(base64.b64decode(choice["message"]["audio"]["data"]), "<i2")
    samples, rate = download(page)
    assert page.locator("#answer").text_content() == choice["message"]["content"]
    assert rate == 24000 and expected.std() > 100
    np.testing.assert_allclose(samples, expected, atol=4)

    # A slow machine may starve the first playing, but a replay has every chunk.
    page.evaluate("played.length = 0")
    button(page, "Replay").click()
    assert page.evaluate("played.length") > 1
    np.testing.assert_allclose(heard(page), samples, atol=0.1)


def test_stop_ends_the_request_and_the_sound(visit, chatter, release):
    page = visit(chatter)
    send(page, "Hello.")
    expect(button(page, "Download")).to_be_disabled()
    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(button(page, "Stop")).to_be_disabled()
    expect(page.locator("#error")).to_be_hidden()
    assert len(download(page)[0])


def test_a_recording_and_attachments_reach_the_model_on_a_phone(visit, chatter):
    page = visit(chatter)
    page.set_viewport_size({"width": 340, "height": 700})
    record(page, 1)
    expect(page.locator("#attachments li")).to_have_count(1)
    picture = {"name": MARKUP.replace("/", ""), "mimeType": "image/png", "buffer": image_bytes(noise())}
    video = {"name": "a.mp4", "mimeType": "video/mp4", "buffer": video_bytes(2, 2)}
    with page.expect_file_chooser() as caught:
        button(page, "Attach audio, image or video").press("Enter")
    caught.value.set_files([picture, video, SOUND])
    button(page, "Remove a.wav").click()
    expect(page.locator("#attachments span")).to_have_text(["recording.webm", picture["name"], "a.mp4"])
    page.get_by_label("Speak the answer").uncheck()
    request, _ = send(page)
    expect(page.locator("#stages b")).to_have_text(["encoder", "thinker"])
    [message] = request.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["audio_url", "image_url", "video_url"]
    assert page.evaluate("[played.length, document.documentElement.scrollWidth]") == [0, 340]


def test_errors_show_the_servers_message(visit, chatter):
    page = visit(chatter)
    page.locator("#files").set_input_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": b"%"})
    expect(page.get_by_role("alert")).to_contain_text("a.pdf is not of a kind that this model takes")
    page.locator("#files").set_input_files(SOUND | {"buffer": b"RIFF"})
    _, response = send(page, "What is this?")
    expect(page.get_by_role("alert")).to_have_text(response.json()["error"]["message"])


def test_markup_in_a_prompt_an_answer_and_an_error_stays_text(visit, chatter):
    page = visit(chatter)
    written = [{"choices": [{"delta": {"content": piece}}]} for piece in (MARKUP[:4], MARKUP[4:])]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in [*written, {"error": {"message": MARKUP}}])
    page.route("**/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    send(page, MARKUP)
    for place in ("#asked", "#answer", "#error"):
        expect(page.locator(place)).to_have_text(MARKUP)
        expect(page.locator(f"{place} *")).to_have_count(0)
    expect(page.get_by_role("status")).to_have_text("Failed")


def test_voices_are_cloned_used_and_deleted(visit, tts):
    def clone(name, give_sample):
        button(page, "Clone a voice").click()
        page.get_by_label("Name").fill(name)
        give_sample()
        page.get_by_label("The speaker agrees").check()
        button(page, "Save").click()
        expect(page.get_by_label("Voice", exact=True)).to_have_value(name)

    def from_a_file():
        page.locator("#clone-file").set_input_files(SOUND)
        page.get_by_label("What is said").fill("Hum.")

    def saved():
        return {v["name"]: v.get("ref_text") for v in http.get("/v1/audio/voices").json()["uploaded_voices"]}

    with attached(tts, "tts") as http:
        page = visit(http)
        expect(page.locator("#request").get_by_role("button")).to_have_text(["Clone a voice", "Send"])
        clone("mine", lambda: record(page, 2))
        clone(MARKUP, from_a_file)
        assert saved() == {"mine": None, MARKUP: "Hum."}
        expect(page.locator("#voice option:checked")).to_have_text(MARKUP)
        request, _ = send(page, "Hello.")
        expect(page.locator("#stages b")).to_have_text(["talker", "code2wav"])
        assert request.post_data_json["voice"] == MARKUP and len(download(page)[0]) == FRAMES * FRAME
        button(page, "Delete").click()
        expect(page.locator("#voice option")).to_have_text(["default", "mine"])
        assert saved() == {"mine": None}
        http.delete("/v1/audio/voices/mine").raise_for_status()


def test_a_stream_that_breaks_shows_the_servers_message(visit, tts, release):
    with attached(tts, "tts") as http:
        form = {"data": {"name": "hum", "consent": "yes"}, "files": {"audio_sample": SOUND["buffer"]}}
        http.post("/v1/audio/voices", **form).raise_for_status()
        page = visit(http)
        _, response = send(page, "This goes on. " * 2000)
        expect(page.get_by_role("status")).to_have_text("Streaming")
        tts.abort(response.headers["x-request-id"])
        expect(page.get_by_role("status")).to_have_text("Failed")
        assert "aborted" in page.get_by_role("alert").text_content()
        release.set()
        http.delete("/v1/audio/voices/hum").raise_for_status()


def test_the_page_needs_no_key_and_asks_for_the_apis(visit, tts):
    with attached(tts, "tts", api_keys=("sesame",)) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert [http.get(path).status_code for path in ("/playground/none.js", "/v1/omni/model")] == [
            404,
            401,
        ]
        page = visit(http)
        for key, problem in (("wrong", ""), ("sesame", re.compile("wrong API key"))):
            expect(page.locator("#key-error")).to_have_text(problem)
            expect(page.get_by_label("API key", exact=True)).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#text")).to_be_focused()
        page.reload()
        expect(page.locator("#model")).to_have_text("tts")


def test_the_page_is_told_what_each_model_can_do(chatter, tts):
    common = {"instructions": False, "sample_rate": 24000}
    assert chatter.get("/v1/omni/model").json() == common | {
        "name": "chatter",
        "takes": ["text", "audio", "image", "video"],
        "makes": ["text", "audio"],
        "reads_aloud": False,
        "clones": False,
    }
    with attached(tts, "tts") as http:
        speech = {"name": "tts", "takes": [], "makes": [], "reads_aloud": True, "clones": True}
        assert http.get("/v1/omni/model").json() == common | speech
