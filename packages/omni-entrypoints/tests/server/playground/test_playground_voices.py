"""The playground's reading, cloning and key dialog in Chromium, on a small Qwen3-TTS that clones."""

import asyncio
import re
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from omni_entrypoints import Omni
from omni_entrypoints.voices.saved import Encoder
from testing.checkpoints import tiny_tts
from testing.harness.browsing import MARKUP, SOUND, button, download, limit, record, send
from testing.harness.serving import FRAME, SMALL, attached, read_wav, tones, until, wav_bytes

VOICES = "/v1/audio/voices"
FRAMES = 12
LONG = "This goes on. " * 2000


@pytest.fixture(scope="module")
def omni(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tts")
    with Omni(tiny_tts.write(folder, "base"), **SMALL, custom_voice_dir=str(folder / "voices")) as omni:
        limit(omni, FRAMES)
        yield omni


@pytest.fixture
def http(omni):
    with attached(omni, "tts") as http:
        yield http
        for name in saved(http):
            http.delete(f"{VOICES}/{quote(name)}").raise_for_status()


def saved(http):
    return {voice["name"]: voice.get("ref_text") for voice in http.get(VOICES).json()["uploaded_voices"]}


def upload(http, name):
    files = {"audio_sample": SOUND["buffer"]}
    http.post(VOICES, data={"name": name, "consent": "yes"}, files=files).raise_for_status()


def save(page, name, sample=SOUND, words=""):
    page.get_by_label("Name").fill(name)
    if sample:
        page.locator("#clone-file").set_input_files(sample)
    page.get_by_label("What is said").fill(words)
    page.get_by_label("The speaker agrees").check()
    button(page, "Save").click()


def test_without_a_voice_the_page_leads_to_cloning_one_which_is_used_and_deleted(visit, http):
    page = visit(http)
    page.on("dialog", lambda dialog: dialog.accept())
    voice = page.get_by_label("Voice", exact=True)
    expect(button(page, "Clone the first voice")).to_be_visible()
    page.locator("#text").fill("Hello.")
    button(page, "Read").click()
    record(page, 2)
    save(page, "mine", sample=None)
    expect(voice).to_have_value("mine")
    expect(button(page, "Clone the first voice")).to_be_hidden()

    button(page, "Clone a voice").click()
    save(page, MARKUP, words="Hum.")
    expect(voice).to_have_value(MARKUP)
    assert saved(http) == {"mine": None, MARKUP: "Hum."}
    request, _ = send(page)
    expect(page.locator("#stages b")).to_have_text(["talker", "code2wav"])
    assert (request.post_data_json["input"], request.post_data_json["voice"]) == ("Hello.", MARKUP)
    assert len(read_wav(download(page)[1])[0]) == FRAMES * FRAME
    button(page, "Delete").click()
    expect(voice.locator("option")).to_have_text(["mine"])
    expect(page.locator("#error")).to_be_hidden()
    assert saved(http) == {"mine": None}


def test_a_silent_clip_and_a_name_of_dots_are_refused(visit, http):
    page = visit(http)
    button(page, "Clone the first voice").click()
    save(page, "quiet", SOUND | {"buffer": wav_bytes(0 * tones(2, 16000), 16000)})
    expect(page.locator("#clone-error")).to_contain_text("a.wav: it is silent")
    save(page, "..")
    expect(page.locator("#clone-error")).to_contain_text("name cannot be '..'")
    assert saved(http) == {}


def test_a_name_that_another_tab_took_is_replaced_only_on_request(visit, http):
    page = visit(http)
    button(page, "Clone a voice").click()
    upload(http, "Hum")
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        save(page, "hum", words="New.")
    expect(button(page, "Save")).to_be_enabled()
    assert saved(http) == {"Hum": None}
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert saved(http) == {"hum": "New."}


def test_cancel_ends_a_save(visit, http, monkeypatch):
    began, cancelled = threading.Event(), threading.Event()

    async def slowly(self, clip):
        began.set()
        try:
            await asyncio.sleep(120)
        finally:
            cancelled.set()

    monkeypatch.setattr(Encoder, "encode", slowly)
    page = visit(http)
    button(page, "Clone a voice").click()
    save(page, "hum")
    assert began.wait(60)
    button(page, "Cancel").click()
    assert cancelled.wait(60) and saved(http) == {}


def test_cancel_takes_back_a_save_whose_reply_is_on_its_way(visit, http, omni, monkeypatch):
    add = omni._engine.voices.add

    async def late(*arguments, **texts):
        await add(*arguments, **texts)
        await asyncio.sleep(120)

    monkeypatch.setattr(omni._engine.voices, "add", late)
    page = visit(http)
    button(page, "Clone a voice").click()
    save(page, "hum")
    until(lambda: saved(http))
    button(page, "Cancel").click()
    until(lambda: not saved(http))


def test_a_stopped_request_ends_on_the_server_and_has_a_timeline(visit, http):
    upload(http, "hum")
    page = visit(http)
    _, response = send(page, LONG)
    expect(page.locator(".player")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(page.locator("#figures")).to_contain_text("Stopped after")
    expect(page.locator("#stages b")).to_have_text(["talker", "code2wav"])
    assert http.get(f"/v1/omni/requests/{response.headers['x-request-id']}").json()["outcome"] == "abort"
    expect(button(page, "Stop")).to_be_disabled()
    expect(page.locator("#error")).to_be_hidden()
    assert len(read_wav(download(page)[1])[0])


def test_a_stream_that_breaks_shows_the_servers_message(visit, http, omni, release):
    upload(http, "hum")
    page = visit(http)
    _, response = send(page, LONG)
    expect(page.get_by_role("status")).to_have_text("Reading")
    omni.abort(response.headers["x-request-id"])
    expect(page.get_by_role("status")).to_have_text("Failed")
    assert "aborted" in page.get_by_role("alert").text_content()


def test_the_page_needs_no_key_and_asks_for_the_apis(visit, omni):
    with attached(omni, "tts", api_keys=("sesame",)) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/playground/none.js").status_code == 404
        assert http.get("/v1/omni/model").status_code == 401
        page = visit(http)
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.press("Escape")
        button(page, "Enter the key").click()
        for key, problem in (("wrong", ""), ("sesame", re.compile("wrong API key"))):
            expect(page.locator("#key-error")).to_have_text(problem)
            expect(page.get_by_label("API key", exact=True)).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#text")).to_be_focused()
        page.reload()
        expect(page.locator("#model")).to_have_text("tts")
