"""The talker behind a thinker is fed an answer as it is written, and says what it would of the whole."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omni_core import Deployment, SamplingParams
from omni_core.outputs import Finished
from omni_core.request import Request, Speech
from omni_core.stage import Job, Sent
from omni_models.qwen3_tts import family
from omni_models.qwen3_tts.handler import frames_for
from omni_models.text.messages import TextChunk
from testing.checkpoints import tiny_tts
from testing.harness import stages

TEXT = "Sure, the shop opens at 9:30. It's near."
EMBEDDED = {"speaker_embedding": [0.1] * tiny_tts.WIDTH}


def in_context(frames, transcript):
    codes = np.random.default_rng(0).integers(0, 2048, (frames, 16))
    return EMBEDDED | {"ref_codes": codes, "ref_text": transcript}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def start(kind):
        folder = str(tiny_tts.write(tmp_path_factory.mktemp(kind), kind, words=[" the", " shop", "Sure"]))
        pipeline = family.pipeline(family.fetch(folder, Deployment()), Deployment())
        device = "cuda" if torch.cuda.is_available() else "cpu"
        options = {"load_format": "dummy", "dtype": "float32", "device": device, "max_num_seqs": 2}
        talker = stages.start(pipeline.numbered[0].build_for_answers, **options)
        return SimpleNamespace(processor=pipeline.processor(), talker=talker)

    return {kind: start(kind) for kind in ("custom_voice", "voice_design", "base")}


def job_for(plan, speech, **sampling):
    request = Request(sampling=[SamplingParams(seed=1, **sampling), SamplingParams()], speech=speech)
    leg = plan(request, {"talker": 500}).legs[0]
    return Job(0, leg.input, leg.sampling, has_downstream=True)


def frames(job):
    sent = [one.payload for one in stages.notices(job, Sent)]
    return [row for chunk in sent if not chunk.silent for row in chunk.codes.tolist()]


@pytest.mark.parametrize(
    ("kind", "voice", "is_early"),
    [
        ("custom_voice", {"voice": "ryan", "language": "English", "instructions": "Calm."}, True),
        ("voice_design", {"instructions": "Deep."}, True),
        ("base", EMBEDDED, True),
        ("base", in_context(12, "Hi."), True),
        ("base", in_context(3, "A transcript longer than its clip."), True),
        ("base", in_context(60, "Hi."), False),  # All of the text stands beside the clip, in the prompt.
    ],
)
def test_an_answer_gives_the_frames_of_its_whole_text(models, kind, voice, is_early):
    processor, talker, chance = models[kind].processor, models[kind].talker, random.Random(0)
    length = {"max_tokens": 45, "ignore_eos": True}
    whole = job_for(processor.plan, Speech(text=TEXT, non_streaming_mode=False, **voice), **length)
    stages.work(talker, whole)

    fed, text = job_for(processor.plan_answer, Speech(text="Hello.", **voice), **length), f" **{TEXT}** "
    fed.has_upstream = True
    talker.add(fed)
    while text and not stages.notices(fed, Finished):
        size = chance.randint(1, 5)
        talker.feed(0, TextChunk(text[:size]))
        stages.drive(talker)
        text = text[size:]
    assert bool(frames(fed)) == is_early
    if not stages.notices(fed, Finished):
        talker.end(0, "stop")
        stages.drive(talker)
    assert frames(fed) == frames(whole) and len({tuple(row) for row in frames(fed)}) == 45


def test_a_talker_that_misses_its_end_is_cut_off_by_the_answers_length(models):
    processor, talker = models["custom_voice"].processor, models["custom_voice"].talker
    job = job_for(processor.plan_answer, Speech(text="Hello."), max_tokens=None, temperature=0.0)
    stages.work(talker, job, [TextChunk("Sure "), TextChunk("the")])
    assert len(frames(job)) == frames_for(2) and stages.notices(job, Finished)[0].reason == "length"


def test_an_answer_with_nothing_to_say_is_silent(models):
    job = job_for(models["custom_voice"].processor.plan_answer, Speech(text="Hello."))
    assert not frames(stages.work(models["custom_voice"].talker, job, [TextChunk("🎉 ...")]))
