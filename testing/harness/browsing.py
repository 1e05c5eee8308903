"""Chromium with a fake microphone, a record of the sound that a page plays, and the playground's controls."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from testing.harness.serving import tones, wav_bytes

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  if (this.context instanceof AudioContext) played.push({ when, buffer: this.buffer, context: this.context });
  return start.call(this, when);
};
"""
MICROPHONE = """
navigator.mediaDevices.getUserMedia = async () => {
  const context = new AudioContext({ sampleRate: 16000 });
  const [microphone, room] = [context.createMediaStreamDestination(), context.createConstantSource()];
  room.offset.value = 0;
  room.connect(microphone);
  room.start();
  window.microphone = microphone.stream;
  window.say = (samples) => {
    const buffer = context.createBuffer(1, samples.length, 16000);
    buffer.copyToChannel(Float32Array.from(samples), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(microphone);
    AudioScheduledSourceNode.prototype.start.call(source);
  };
  return microphone.stream;
};
"""
"""A microphone that speaks on cue. Chromium's own plays a file by the clock, however slow the server."""
MARKUP = '<script>window.ran=1</script><img src=x onerror="window.ran=1">'
SOUND = {"name": "a.wav", "mimeType": "audio/wav", "buffer": wav_bytes(tones(1.2, 16000), 16000)}
RENDER = """async () => {
  const [first, last, rate] = [played[0], played.at(-1), played[0].buffer.sampleRate];
  const context = new OfflineAudioContext(1, Math.round(last.when * rate) + last.buffer.length, rate);
  for (const { when, buffer } of played) {
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.start(when);
  }
  return [...(await context.startRendering()).getChannelData(0).slice(Math.round(first.when * rate))];
}"""


@contextmanager
def chromium(*flags):
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*FLAGS, *flags])


def heard(page):
    """For a page with `LISTEN`: its buffers, mixed at the times that it gave them, as 16-bit values."""
    return np.array(page.evaluate(RENDER)) * 32768


def say(page, samples):
    """Plays samples at 16 kHz into a page's `MICROPHONE`."""
    page.wait_for_function("() => window.say")
    page.evaluate("text => say(JSON.parse(text))", str(samples.astype(float).round(4).tolist()))


def limit(omni, *tokens):
    """Random weights never stop, and the page sends no limit."""
    for stage, count in zip(omni._engine.pipeline.numbered, tokens, strict=False):
        stage.sampling.min_tokens = stage.sampling.max_tokens = count


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, task):
    page.locator("#tasks").get_by_text(task).click()


def send(page, text=None, path=""):
    """The first POST whose address ends in `path`, and its response."""
    if text is not None:
        page.locator("#text").fill(text)
    with page.expect_response(lambda got: got.request.method == "POST" and got.url.endswith(path)) as caught:
        page.locator("#send").click()
    return caught.value.request, caught.value


def download(page, name="Download"):
    """The name and the bytes of the file that the last button of this name gives."""
    with page.expect_download() as caught:
        button(page, name).last.click()
    return caught.value.suggested_filename, caught.value.path().read_bytes()


def record(page, seconds):
    button(page, "Record").last.click()
    page.get_by_role("button", name=re.compile(rf"Finish \((?![0-{seconds - 1}] )")).click()
