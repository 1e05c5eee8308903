"""The cascade with trained weights, through the orchestrator."""

import asyncio
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
import soxr

from omni_core import Deployment, InvalidRequestError, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Finished, Text
from omni_core.request import Clip, Request, Speech
from testing.harness.inspection import first_pids
from testing.media.words import transcribe, word_error_rate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 24000
FRANCE = "What is the capital of France?"
PASSAGE = (
    "Bread is made of flour, water, salt and yeast, and it rises in a warm kitchen. Dr. Smith measured 3.14 "
    "meters of cloth and wrote about it. My television stopped working on Tuesday, so we played cards until "
    "midnight. Please close the window before the rain ruins the carpet. Seven ships left the harbor in the "
    "morning, but only five came home. The children walked to school along the river every day that winter. "
    "Nobody knew where the old map had come from, or who had drawn it. After dinner we sat in the garden and "
    "counted the stars. The last train leaves at nine, so do not forget your yellow umbrella."
)


def start(process=False, **models):
    models = {"thinker": SMOL} | models
    options = {
        name: StageOptions(model=model, process=process, device="cpu") for name, model in models.items()
    }
    defaults = StageOptions(process=process, device="cpu")
    return Orchestrator("cascade", Deployment(defaults=defaults, stages=options))


@pytest.fixture(scope="module")
def engine():
    with start() as engine:
        yield engine


@dataclass
class Answer:
    items: list

    @property
    def text(self):
        return "".join(item.text for _, item in self.items if isinstance(item, Text))

    @property
    def sound(self):
        return np.concatenate([item.samples for _, item in self.items if isinstance(item, Audio)])

    @property
    def ends(self):
        return {stage: item.reason for stage, item in self.items if isinstance(item, Finished)}


async def answer(engine, sampling=None, **fields):
    thinking, speaking = (stage.sampling for stage in engine.pipeline.numbered)
    request = Request(sampling=[msgspec.structs.replace(thinking, **sampling or {}), speaking], **fields)
    stream = engine.submit(engine.plan(request))
    try:
        return Answer([item async for item in stream])
    finally:
        stream.abort()


def ask(engine, **fields):
    return asyncio.run(answer(engine, **fields))


@pytest.fixture(scope="module")
def question(engine):
    return Clip(soxr.resample(ask(engine, speech=Speech(text=FRANCE)).sound, RATE, 44100), 44100)


@pytest.fixture(scope="module")
def passage(engine):
    return ask(engine, speech=Speech(text=PASSAGE))


@pytest.fixture(scope="module")
def typed(engine):
    return ask(engine, prompt=FRANCE)


def test_a_typed_question_is_answered_aloud(typed):
    assert "Paris" in typed.text
    assert typed.ends == {"thinker": "stop", "speaker": "stop"}
    assert word_error_rate(typed.text, transcribe(typed.sound, RATE)) < 0.15


def test_a_spoken_question_gets_the_typed_ones_answer(engine, question, typed):
    spoken = ask(engine, audio=[question])
    assert spoken.ends == {"listener": "stop", "thinker": "stop", "speaker": "stop"}
    assert spoken.text == typed.text
    assert np.array_equal(spoken.sound, typed.sound)


def test_text_beside_the_audio_is_kept(engine, question):
    brief = {"modalities": ["text"], "sampling": {"max_tokens": 8}}
    both = ask(engine, prompt="My name is Ada.", audio=[question], **brief)
    same = ask(engine, prompt=f"My name is Ada.\n{FRANCE}", **brief)
    assert both.text == same.text
    assert both.items[-1][1].tokens_in == same.items[-1][1].tokens_in


def test_speech_alone(passage):
    assert passage.ends == {"speaker": "stop"}
    assert sum(isinstance(item, Audio) for _, item in passage.items) == 9
    assert passage.sound.dtype == np.float32
    assert 0.5 < np.abs(passage.sound).max() < 1
    assert word_error_rate(PASSAGE, transcribe(passage.sound, RATE)) < 0.15


def test_speech_repeats_and_marks_are_silent(engine):
    plain = ask(engine, speech=Speech(text="A bold plan."), sampling={"seed": 1})
    marked = ask(engine, speech=Speech(text="\ufeff# A **bold** `plan`.\r\n"), sampling={"seed": 1})
    assert np.array_equal(plain.sound, marked.sound)


def test_audio_starts_before_the_text_ends(engine):
    # The text cannot end: it is far from its limit when the first sound arrives.
    async def first_sound():
        thinking, speaking = (stage.sampling for stage in engine.pipeline.numbered)
        endless = msgspec.structs.replace(thinking, max_tokens=2000, ignore_eos=True)
        prompt = "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\nOne. Two. Three."
        stream = engine.submit(engine.plan(Request(sampling=[endless, speaking], prompt=prompt)))
        try:
            async for _, item in stream:
                if not isinstance(item, Text):
                    return item
        finally:
            stream.abort()

    assert isinstance(asyncio.run(first_sound()), Audio)


def test_the_first_clause_is_spoken_alone_and_each_chunk_says_what_it_holds(engine):
    prompt = "<|im_start|>user\nList three fruits.<|im_end|>\n<|im_start|>assistant\nSure: apples,"
    spoken = ask(engine, prompt=prompt, sampling={"max_tokens": 10})
    chunks = [item for _, item in spoken.items if isinstance(item, Audio)]
    assert chunks[0].text.endswith(", ") and "".join(chunk.text for chunk in chunks) == spoken.text
    assert np.array_equal(chunks[0].samples, ask(engine, speech=Speech(text=chunks[0].text)).sound)


def test_audio_alone_and_a_cut_off_answer(engine):
    cut = ask(engine, prompt=FRANCE, modalities=["audio"], sampling={"max_tokens": 4})
    assert not any(isinstance(item, Text) for _, item in cut.items)
    assert cut.ends == {"thinker": "length", "speaker": "length"}
    assert len(cut.sound) > RATE / 2


def test_an_answer_with_nothing_to_say_ends_cleanly(engine, typed):
    nothing = ask(engine, prompt=FRANCE, sampling={"stop": typed.text[:2]})
    assert nothing.text == ""
    assert not any(isinstance(item, Audio) for _, item in nothing.items)
    assert nothing.ends == {"thinker": "stop", "speaker": "stop"}


def test_noise_fails_alone_with_a_clear_error(engine, typed):
    noise = Clip(np.random.default_rng(0).normal(0, 0.02, 48000).astype(np.float32), 16000)

    async def both():
        return await asyncio.gather(
            answer(engine, audio=[noise]), answer(engine, prompt=FRANCE), return_exceptions=True
        )

    error, other = asyncio.run(both())
    assert isinstance(error, InvalidRequestError)
    assert "No speech" in str(error)
    assert other.text == typed.text
    assert {(usage.requests, usage.blocks) for usage in engine.usage().values()} == {(0, 0)}


def test_a_worker_per_stage_gives_the_same_answer(question, typed):
    with start(process=True) as engine:
        assert len(set(first_pids(engine).values())) == 3
        spoken = ask(engine, audio=[question])
    assert spoken.text == typed.text
    np.testing.assert_allclose(spoken.sound, typed.sound, atol=1e-4)


def test_another_voice_with_nothing_else_loaded(question):
    with start(listener="none", thinker="none", speaker="en_US-john-medium") as engine:
        john = ask(engine, speech=Speech(text=FRANCE, voice="en_US-john-medium")).sound
    assert len(john) / RATE != pytest.approx(question.seconds, abs=0.01)
    assert word_error_rate(FRANCE, transcribe(john, RATE)) < 0.15
