"""What the host does and holds for a frame must not grow with the speech so far, or with idle requests.

Work is counted in lines of Python, which unlike time does not depend on the machine's load. The networks
are left out: their shapes are fixed.
"""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from omni_core import Deployment, StageOptions
from omni_core.outputs import Audio
from omni_core.request import Request
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Job
from omni_models import qwen2_5_omni, qwen3_omni, qwen3_tts
from omni_models.qwen_thinker.messages import ThinkerChunk
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts
from testing.harness import stages

FAMILIES = {
    "qwen3_tts": (qwen3_tts.family, tiny_tts.write, 16, 12.5),
    "qwen3_omni": (qwen3_omni.family, lambda folder: tiny_qwen3_omni.write(folder, weights=False), 16, 12.5),
    "qwen2_5_omni": (qwen2_5_omni.family, tiny_qwen2_5_omni.describe, 1, 50),
}
"""Each with its codebooks and its frames a second."""
PERIOD = 23.04
"""Seconds that are a whole number of chunks in every family."""


class Speaker:
    def __init__(self, name, folder):
        family, write, self.codebooks, self.rate = FAMILIES[name]
        deployment = Deployment(defaults=StageOptions(load_format="dummy"))
        pipeline = family.pipeline(family.fetch(str(write(folder)), deployment), deployment)
        self.specs = {spec.name: spec for spec in pipeline.stages}
        request = Request(sampling=[spec.sampling for spec in pipeline.numbered], prompt="Hello.")
        *_, self.talker, self.sound = pipeline.processor().plan(request, dict.fromkeys(self.specs, 256)).legs

    def vocoder(self):
        stage = stages.start(self.specs["code2wav"], load_format="dummy")
        stage._run = stage._run_dit = stage._run_bigvgan = lambda *shape: None
        return stage

    def begin(self, stage, number):
        job = Job(number, self.sound.input, has_upstream=True)
        stage.add(job)
        return job

    def speak(self, stage, job, periods):
        for _ in range(round(periods * PERIOD * self.rate)):
            codes = np.full((1, self.codebooks), 1000)
            stage.feed(job.id, Frames(codes, logprobs=codes.astype(np.float32)))
            stages.drive(stage)
        assert stages.notices(job, Audio) and not job.failed
        job.outbox.clear()


@pytest.fixture(scope="module", params=FAMILIES)
def speaker(request, tmp_path_factory):
    return Speaker(request.param, tmp_path_factory.mktemp("model"))


def lines(work):
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def growth(work):
    """Bytes that `work` leaves allocated, beyond what it left the time before."""
    tracemalloc.start()
    try:
        held = []
        for periods in (1, 11):
            work(periods)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return held[1] - held[0]
    finally:
        tracemalloc.stop()


@torch.inference_mode()
def test_a_vocoder_works_and_holds_the_same_after_five_minutes_and_beside_idle_requests(speaker):
    stage = speaker.vocoder()
    job = speaker.begin(stage, 0)
    speaker.speak(stage, job, 1)
    early = lines(lambda: speaker.speak(stage, job, 1))
    assert growth(lambda periods: speaker.speak(stage, job, periods)) < 16 << 10
    for number in range(1, 641):
        speaker.begin(stage, number)
    assert lines(lambda: speaker.speak(stage, job, 1)) < 1.02 * early


def test_a_talkers_handler_keeps_no_frame(speaker):
    stage = stages.start(speaker.specs["talker"], load_format="dummy", max_model_len=64)
    handler = stage._handler(job := Job(0, speaker.talker.input, has_downstream=True))
    if "thinker" in speaker.specs:
        rows = len(job.input.prompt_ids) + 2 if speaker.codebooks == 1 else 0
        handler.receive(ThinkerChunk([5, 6], np.zeros((rows, 64), np.float32), [(max(rows - 2, 0), b"")]))
        handler.close()
    steps = iter(range(1 << 20))

    def talk(periods):
        for _ in range(round(periods * PERIOD * speaker.rate)):
            assert handler.feed(next(steps))
            handler.emit(np.full(speaker.codebooks, 1000), False)
            assert job.outbox
            job.outbox.clear()

    assert growth(talk) < 16 << 10
