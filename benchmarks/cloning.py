"""Qwen3-TTS's Base checkpoint: many saved voices, and a new clip in each request."""

import time

from benchmarks.harness import Rows, Server
from benchmarks.setting import Run
from benchmarks.speech import closed_loop, open_loop
from omni_entrypoints.bench.media import noise
from omni_entrypoints.bench.texts import text

SHORT = 4
"""The frames of a short reply. Length does not change first audio, so one client need not wait for more."""


def saved_voices(run: Run, server: Server) -> Rows:
    names, began = [f"voice-{number}" for number in range(run.sizes.voices)], time.monotonic()
    with server.http() as http:
        for number, name in enumerate(names):
            form = {"name": name, "consent": "noise", "ref_text": text(1, number)}
            clip = noise(run.sizes.clip_seconds, 1, number)
            reply = http.post("/v1/audio/voices", data=form, files={"audio_sample": ("clip.wav", clip)})
            if not reply.is_success:
                raise RuntimeError(f"A voice was not saved: HTTP {reply.status_code} {reply.text:.300}")
    yield "saving_ms", 1000 * (time.monotonic() - began) / len(names)
    preset = run.figures["single"]["1 client"]["first_audio_ms"]["median"]
    # Each voice speaks once in a round. In the first, no cache holds anything of it but its encoding.
    for name in ("first use", "later use"):
        report = closed_loop(run, server, 1, voice=names, requests=len(names), frames=SHORT)
        yield name, report | {"against_preset": report["first_audio_ms"]["median"] / preset}
    yield "busy", closed_loop(run, server, run.sizes.busy, voice=names)


def new_clips(run: Run, server: Server) -> Rows:
    """In the open loop, each stream plays while the clips of later requests are encoded."""
    clip = {"clip_seconds": run.sizes.clip_seconds}
    yield "1 client", closed_loop(run, server, 1, frames=SHORT, **clip)
    yield "open loop", open_loop(run, server, run.sizes.rate, run.sizes.seconds / 2, **clip)
