"""The cascade's listener: trained Whisper on audio that is not all speech, and another family."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from omni_core import Deployment, StageOptions
from omni_core.ipc.messages import decode, encode
from omni_core.outputs import Text
from omni_core.request import Clip, Request, Transcription
from omni_core.stage import Job, Sent
from omni_models.cascade import family, parts, recogniser
from omni_models.cascade.listening import Listening
from omni_models.cascade.messages import ListenerInput
from omni_models.processing.pieces import speech_pieces
from testing.checkpoints import tiny_asr
from testing.harness import stages
from testing.media.utterances import RATE, hiss, utterance

FIRST = "Please close the window before the rain ruins the carpet."
SECOND = "The children walked to school along the river every day."


def start(model=None):
    """With limits for all stages that would suit no recogniser."""
    limits = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 2}
    defaults = StageOptions(**limits)
    models = {"listener": model, "thinker": "none", "speaker": "none"}
    deployment = Deployment(
        defaults=defaults, stages={k: replace(defaults, model=v) for k, v in models.items()}
    )
    files = family.fetch("cascade", deployment)
    stage = stages.start(family.pipeline(files, deployment).stages[0], **limits)
    planner = Listening(recogniser.read(files, deployment), deployment)
    return SimpleNamespace(stage=stage, planner=planner, length=stage.budget.max_model_len)


@pytest.fixture(scope="module")
def listener():
    return start()


def run(listener, leg, salt=b""):
    job = Job(0, decode(encode(leg.input), ListenerInput), has_downstream=True, cache_salt=salt)
    return stages.work(listener.stage, job)


def hear(listener, *clips, salt=b""):
    leg = listener.planner.question([Clip(samples, RATE) for samples in clips], listener.length)
    return [(one.payload.clip, one.payload.text) for one in stages.notices(run(listener, leg, salt), Sent)]


def heard(listener, *sounds):
    return " ".join(text for _, text in hear(listener, np.concatenate(sounds)))


def test_hiss_around_and_between_sentences_adds_no_words(listener):
    parts = hiss(40), utterance(FIRST), hiss(12), utterance(SECOND), hiss(35)
    assert heard(listener, *parts) == f"{FIRST} {SECOND}"


@pytest.mark.parametrize(("pause", "count"), [(12, 1), (40, 2)])
def test_only_speech_that_lies_close_shares_a_window(pause, count):
    cut = speech_pieces(Clip(np.concatenate([utterance(FIRST), hiss(pause), utterance(SECOND)]), RATE), 30)
    assert len(cut) == count and sum(map(len, cut)) < 10 * RATE


def test_silence_never_reaches_whisper(listener):
    steps = listener.stage.usage().steps
    assert heard(listener, np.zeros(3 * RATE, np.float32)) == heard(listener, hiss(45)) == ""
    assert listener.stage.usage().steps == steps


def test_a_tone_that_passes_for_a_vowel_gives_no_words(listener):
    tone = 0.3 * np.sin(2 * np.pi * 220 * np.arange(3 * RATE) / RATE).astype(np.float32)
    assert speech_pieces(Clip(tone, RATE), 30) and heard(listener, tone) == ""


def test_one_very_quiet_word_is_heard(listener):
    assert heard(listener, hiss(2, 2e-5), 0.003 * utterance("Yes."), hiss(1, 2e-5)) == "Yes."


def test_the_pieces_of_several_clips_keep_their_order(listener):
    long = np.concatenate([utterance(FIRST), hiss(40), utterance("Yes.")])
    assert hear(listener, long, hiss(1), utterance(SECOND)) == [(0, FIRST), (0, "Yes."), (2, SECOND)]


def test_a_clip_that_comes_again_is_heard_again_only_with_another_salt_or_after_a_reset(
    listener, monkeypatch
):
    clip, expected = utterance("Good morning."), [(0, "Good morning.")]
    assert hear(listener, clip) == expected
    steps = listener.stage.usage().steps
    monkeypatch.setattr("omni_models.cascade.listening.speech_pieces", None)
    assert hear(listener, clip.copy()) == expected and listener.stage.usage().steps == steps
    assert hear(listener, clip, salt=b"an adapter's") == expected
    assert steps < (steps := listener.stage.usage().steps)
    listener.stage.reset_cache()
    assert hear(listener, clip) == expected and listener.stage.usage().steps > steps


def test_another_family_gives_what_it_does_alone(tmp_path):
    tiny_asr.write(tmp_path)
    listener, alone = (
        start(str(tmp_path)),
        stages.Chain(tmp_path, Deployment(defaults=StageOptions(device="cpu"))),
    )
    asked = {"audio": [Clip(utterance(FIRST), RATE)], "transcription": Transcription(language="en")}
    own = replace(alone.pipeline.numbered[0].sampling, max_tokens=8, logprobs=0)
    expected, _, _ = alone.answer(Request(sampling=[own], **asked))
    request = Request(sampling=[replace(parts.SAMPLING, max_tokens=8, logprobs=0)], **asked)
    [leg] = listener.planner.transcription(request, parts.SAMPLING, listener.length).legs
    chunks = stages.notices(run(listener, leg), Text)
    assert [id_ for chunk in chunks for id_ in chunk.token_ids] == expected and len(set(expected)) > 2
