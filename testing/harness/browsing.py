"""Chromium with a fake microphone, and a record of the sound that a page plays."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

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
