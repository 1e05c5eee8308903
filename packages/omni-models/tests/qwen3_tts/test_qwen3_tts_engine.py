"""Whole Qwen3-TTS requests through real workers: the reference's result, whatever else is going on."""

import asyncio
import time
from dataclasses import replace

import numpy as np
import pytest

from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio
from testing.harness.inspection import first_pids
from testing.reference.parity import WRITTEN, Spoken, assert_same, expected, request
from testing.reference.reference_cases import CASES, LONG, Case, Sound

pytestmark = pytest.mark.reference

BASE = [name for name, case in CASES.items() if case.checkpoint == "base"]
CLONES = ["x_vector", "text_shorter_than_clip", "long_clip", "in_context_whole"]
AS_REFERENCE = {"device": "cpu", "silence_ban_frames": 0}
"""The reference has no ban on silence."""
SEEDED = {"temperature": 0.9, "seed": 7}
GREEDY_AND_SEEDED = pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])


@pytest.fixture(scope="module")
def engine():
    with Orchestrator(str(WRITTEN / "base"), Deployment(defaults=StageOptions(**AS_REFERENCE))) as engine:
        yield engine


@pytest.fixture(scope="module")
def split():
    """A worker for each stage, and a talker whose cache holds 192 positions."""
    options = StageOptions(**AS_REFERENCE, process=True)
    talker = StageOptions(**AS_REFERENCE, process=True, max_model_len=192, kv_cache_memory_bytes=192 * 512)
    with Orchestrator(
        str(WRITTEN / "base"), Deployment(defaults=options, stages={"talker": talker})
    ) as engine:
        yield engine


def speak(engine, cases, gap=0.0, **sampling):
    """Submit the cases `gap` seconds apart, and give each one's result."""

    async def one(plan, delay):
        await asyncio.sleep(delay)
        stream = engine.submit(plan)
        try:
            return Spoken.join([chunk async for _, chunk in stream if isinstance(chunk, Audio)])
        finally:
            stream.abort()

    async def together():
        plans = [engine.plan(request(case, engine.pipeline, **sampling)) for case in cases]
        return await asyncio.gather(*(one(plan, n * gap) for n, plan in enumerate(plans)))

    return asyncio.run(together())


def alone(engine, case, **sampling):
    engine.reset_caches()
    return speak(engine, [case], **sampling)[0]


def assert_references(engine, names, gap=0.0):
    for name, result in zip(names, speak(engine, [CASES[name] for name in names], gap), strict=True):
        assert_same(result, expected(name))


def assert_clean(engine):
    deadline = time.monotonic() + 10
    while any(use.requests or use.slots or use.blocks for use in engine.usage().values()):
        assert time.monotonic() < deadline, engine.usage()


def test_one_worker_gives_the_references_results_in_one_batch(engine):
    assert len(set(first_pids(engine).values())) == 1
    assert_references(engine, BASE)


def test_a_worker_per_stage_gives_the_same(split):
    assert len(set(first_pids(split).values())) == 3
    assert_references(split, BASE)


def test_preset_voices_stop_at_their_end_token():
    with Orchestrator(
        str(WRITTEN / "custom_small"), Deployment(defaults=StageOptions(device="cpu"))
    ) as engine:
        assert_references(engine, [name for name, case in CASES.items() if case.checkpoint == "custom_small"])
        [endless] = speak(engine, [replace(CASES["small_eric"], max_new_tokens=10)], ignore_eos=True)
        assert len(expected("small_eric").codes) < len(endless.codes) == 10


@pytest.mark.parametrize("gap", [0.0, 0.15], ids=["together", "staggered"])
def test_four_clones_keep_their_own_voices(engine, gap):
    engine.reset_caches()
    assert_references(engine, CLONES, gap)


def test_a_seed_fixes_the_codes_whatever_shares_the_batch(engine, split):
    case, others = CASES["text_shorter_than_clip"], [CASES["x_vector"], CASES["embedding_whole"]]
    first = alone(engine, case, **SEEDED)
    assert_same(speak(engine, [case], **SEEDED)[0], first)
    assert_same(speak(engine, [*others, case, *others], **SEEDED)[2], first)
    assert_same(alone(split, case, **SEEDED), first)
    for other in (alone(engine, case, **SEEDED | {"seed": 8}), expected("text_shorter_than_clip")):
        assert np.mean(other.codes == first.codes) < 0.2


@GREEDY_AND_SEEDED
def test_preemption_changes_nothing(engine, split, sampling):
    cases = [Case("base", LONG[n:], 16, ref_audio=Sound(20 + n, 2.5), ref_text="Once.") for n in range(4)]
    # Their prompts fill the cache. With the clips encoded already, they reach the talker together.
    speak(split, [replace(case, max_new_tokens=1) for case in cases], **sampling)
    before = split.usage()["talker"].preemptions
    crowded = speak(split, cases, **sampling)
    assert split.usage()["talker"].preemptions > before
    for case, result in zip(cases, crowded, strict=True):
        assert_same(result, alone(engine, case, **sampling))
    assert_clean(split)


def test_a_repeated_request_hits_the_caches_and_is_the_same(engine):
    engine.reset_caches()
    before = engine.usage()
    for _ in range(4):
        assert_references(engine, ["text_shorter_than_clip"])
    after = engine.usage()
    assert (
        after["encoder"].cache_hits - before["encoder"].cache_hits == 3 * 2
    )  # The embedding, and the codes.
    assert after["talker"].cache_hits > before["talker"].cache_hits
    assert_clean(engine)


@GREEDY_AND_SEEDED
@pytest.mark.parametrize("x_vector_only", [False, True])
def test_an_earlier_clip_of_the_same_length_changes_nothing(engine, sampling, x_vector_only):
    # With the whole text in the prompt, even an x-vector alone lies in a block that is cached.
    earlier, case = (
        replace(CASES[name], text=LONG, x_vector_only_mode=x_vector_only, non_streaming_mode=True)
        for name in ("same_length_clip", "text_shorter_than_clip")
    )
    fresh, other = alone(engine, case, **sampling), alone(engine, earlier, **sampling)
    assert not np.array_equal(other.codes, fresh.codes)
    assert_same(speak(engine, [case], **sampling)[0], fresh)
