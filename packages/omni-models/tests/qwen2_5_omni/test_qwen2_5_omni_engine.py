"""Whole Qwen2.5-Omni requests against Transformers, through real workers."""

import asyncio
import functools
import random
import shutil
import time

import msgspec
import numpy as np
import pytest
import torch

from omni_core import Deployment, StageOptions
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Finished, Text
from omni_core.request import Speech
from omni_core.stage import Job, Sent
from omni_models.qwen2_5_omni import family
from testing.checkpoints import tiny_qwen2_5_omni
from testing.harness import stages
from testing.harness.inspection import first_pids
from testing.reference import omni_cases
from testing.reference.omni_cases import CASES, OTHER_IMAGE, ask, clip, picture, video
from testing.reference.parity import TOLERANCE, assert_logprobs, error
from testing.reference.qwen2_5_omni_reference import CODEBOOK, Answer, Reference

TOKENS, CODES = 8, 14
"""The talker outlasts the text, its end mark and some padding, and fills more than a block."""
CONTEXT = 896
WHOLE = {"extra_args": {"whole": True}}
EVERY_CASE = CASES | {"other_image": OTHER_IMAGE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_qwen2_5_omni.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(folder):
    reference = Reference(folder)

    @functools.cache
    def answer(name, tokens=TOKENS, voice="Chelsie"):
        return reference.answer(EVERY_CASE[name], tokens, CODES, voice)

    return answer


@pytest.fixture(scope="module")
def engine(folder):
    talker = StageOptions(device="cpu", max_model_len=CONTEXT)
    deployment = Deployment(defaults=StageOptions(device="cpu"), stages={"talker": talker})
    with Orchestrator(str(folder), deployment) as engine:
        yield engine


def request(pipeline, case, thinker=None, talker=None, vocoder=WHOLE, **fields):
    """Greedy and short, unless a stage's settings say otherwise."""
    changes = (
        {"max_tokens": TOKENS} | (thinker or {}),
        {"max_tokens": CODES, "temperature": 0.0} | (talker or {}),
        vocoder,
    )
    sampling = [
        msgspec.structs.replace(stage.sampling, **own)
        for stage, own in zip(pipeline.numbered, changes, strict=False)
    ]
    return omni_cases.request(case, sampling, **fields)


async def chunks_of(engine, request, delay=0.0):
    await asyncio.sleep(delay)
    stream = engine.submit(engine.plan(request))
    try:
        return [item async for item in stream]
    finally:
        stream.abort()


def join(chunks):
    audio = [Audio(np.empty(0), np.empty((0, 1), int)), *(c for _, c in chunks if isinstance(c, Audio))]
    return Answer(
        [id for _, chunk in chunks if isinstance(chunk, Text) for id in chunk.token_ids],
        np.concatenate([chunk.codes[:, 0] for chunk in audio]),
        np.concatenate([chunk.samples for chunk in audio]),
    )


def answer(engine, case, **settings):
    return join(asyncio.run(chunks_of(engine, request(engine.pipeline, case, **settings))))


def assert_same(ours, theirs):
    assert ours.tokens == theirs.tokens
    np.testing.assert_array_equal(ours.codes, theirs.codes)
    assert error(ours.waveform, theirs.waveform) < TOLERANCE


def assert_batch_is_the_references(engine, expected):
    async def together():
        return await asyncio.gather(*(chunks_of(engine, request(engine.pipeline, c)) for c in CASES.values()))

    engine.reset_caches()
    for name, chunks in zip(CASES, asyncio.run(together()), strict=True):
        assert_same(join(chunks), expected(name))
    assert_clean(engine)


def assert_clean(engine):
    deadline = time.monotonic() + 10
    while any(use.requests or use.slots or use.blocks for use in engine.usage().values()):
        assert time.monotonic() < deadline, engine.usage()


@pytest.mark.parametrize("name", CASES)
def test_alone_it_gives_the_references_text_codes_and_waveform(engine, expected, name):
    engine.reset_caches()
    theirs = expected(name)
    assert len(set(theirs.codes)) > CODES // 2
    assert theirs.waveform.std() > 0.05 and np.abs(theirs.waveform).max() < 1
    assert_same(answer(engine, CASES[name]), theirs)


def test_the_talkers_logprobs_are_the_references(engine, expected):
    theirs = expected("text")
    chunks = asyncio.run(chunks_of(engine, request(engine.pipeline, CASES["text"], talker={"logprobs": 0})))
    logprobs = np.concatenate([chunk.logprobs for _, chunk in chunks if isinstance(chunk, Audio)])
    assert_logprobs(logprobs, theirs.codes[:, None], theirs.logits[: len(theirs.codes)])


def test_a_batch_in_one_worker_gives_the_same(engine, expected):
    assert len(set(first_pids(engine).values())) == 1
    assert_batch_is_the_references(engine, expected)


def test_a_worker_per_stage_gives_the_same(folder, expected):
    with Orchestrator(str(folder), Deployment(defaults=StageOptions(device="cpu", process=True))) as split:
        assert len(set(first_pids(split).values())) == 4
        assert_batch_is_the_references(split, expected)


def test_a_prefix_cache_hit_gives_the_same_and_another_image_its_own(engine, expected):
    engine.reset_caches()
    answer(engine, CASES["image"])
    before = engine.usage()
    assert_same(answer(engine, CASES["image"]), expected("image"))
    for stage in ("thinker", "talker"):
        assert engine.usage()[stage].cache_hits >= before[stage].cache_hits + 32
    assert error(expected("other_image").logits, expected("image").logits) > 0.01
    assert_same(answer(engine, OTHER_IMAGE), expected("other_image"))


def test_the_talkers_logits_are_the_references_until_a_layer_is_zeroed(engine, expected):
    running = {spec.name: stages.start(spec, max_model_len=CONTEXT) for spec in engine.pipeline.stages[:-1]}

    def logits(case):
        seen, payloads = [], None
        running["talker"].reset_cache()
        with running["talker"].model.codec_head.register_forward_hook(lambda _, __, out: seen.append(out[0])):
            for leg in engine.plan(request(engine.pipeline, case)).legs[:-1]:
                stage, job = running[leg.stage], Job(1, leg.input, leg.sampling, has_downstream=True)
                job.has_upstream = payloads is not None
                stage.add(job)
                for payload in payloads or ():
                    stage.feed(job.id, payload)
                    stages.drive(stage)  # So the talker has to wait for each token.
                if job.has_upstream and not stages.notices(job, Finished):
                    stage.end(job.id, "stop")
                stages.drive(stage)
                payloads = [sent.payload for sent in stages.notices(job, Sent)]
        return torch.stack(seen).numpy()

    for name, case in CASES.items():
        assert error(logits(case), expected(name).logits) < TOLERANCE, name
    with torch.inference_mode():
        running["talker"].model.model.layers[1].self_attn.o_proj.weight.zero_()
    assert error(logits(CASES["text"]), expected("text").logits) > 100 * TOLERANCE


def test_every_voice_speaks_under_its_name_in_any_case(engine, expected):
    assert engine.pipeline.voices == ("chelsie", "ethan")
    assert error(expected("text", voice="Ethan").logits, expected("text").logits) > 0.01
    assert_same(answer(engine, CASES["text"], voice="ETHAN"), expected("text", voice="Ethan"))
    assert_same(answer(engine, CASES["text"], voice="Default"), expected("text"))


def test_a_reply_of_one_token_and_its_end_is_the_references(engine, expected):
    assert_same(answer(engine, CASES["text"], thinker={"max_tokens": 2}), expected("text", tokens=2))


def test_a_reply_cut_after_one_token_is_spoken_and_counts_one_token(engine, expected):
    chunks = asyncio.run(chunks_of(engine, request(engine.pipeline, CASES["text"], {"max_tokens": 1})))
    assert_same(join(chunks), expected("text", 1))
    [end] = [chunk for stage, chunk in chunks if stage == "thinker" and isinstance(chunk, Finished)]
    assert (end.reason, end.tokens_out) == ("length", 1)
    assert_clean(engine)


def test_a_reply_that_ends_with_its_first_token_is_silent(engine, expected):
    thinker = {"stop_token_ids": expected("text").tokens[:1]}
    chunks = asyncio.run(chunks_of(engine, request(engine.pipeline, CASES["text"], thinker)))
    assert not any(isinstance(chunk, Audio) for _, chunk in chunks)
    endings = {stage: chunk.reason for stage, chunk in chunks if isinstance(chunk, Finished)}
    assert endings == dict.fromkeys(["thinker", "talker", "code2wav"], "stop")
    assert_clean(engine)


def test_speech_starts_before_the_text_ends(engine):
    endless = {"max_tokens": 4000, "ignore_eos": True}

    async def until_audio():
        plan = engine.plan(request(engine.pipeline, CASES["text"], endless, {"max_tokens": 500}, vocoder={}))
        stream = engine.submit(plan)
        try:
            async for _, chunk in stream:
                assert not isinstance(chunk, Finished)
                if isinstance(chunk, Audio):
                    return chunk
        finally:
            stream.abort()

    assert len(asyncio.run(until_audio()).samples) == 12 * 480
    assert_clean(engine)


def test_a_request_for_text_never_reaches_the_talker(engine, expected):
    before = engine.usage()["talker"].steps
    result = answer(engine, CASES["mixed"], modalities=["text"])
    assert result.tokens == expected("mixed").tokens and not len(result.waveform)
    assert engine.usage()["talker"].steps == before


def test_a_seed_fixes_the_codes_and_the_noise(engine):
    def sampled(talker_seed, **vocoder):
        return answer(
            engine, CASES["text"], talker={"temperature": 0.9, "seed": talker_seed}, vocoder=vocoder
        )

    first, other_noise = sampled(1), sampled(1, seed=2)
    assert_same(sampled(1), first)
    assert list(sampled(2).codes) != list(first.codes) == list(other_noise.codes)
    assert error(other_noise.waveform, first.waveform) > 0.1


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_talker_sends_no_id_past_the_table_even_if_it_prefers_them(engine, ignore_eos):
    talker = stages.start(engine.pipeline.stages[-2], max_model_len=CONTEXT)
    thinker = stages.start(engine.pipeline.stages[-3], max_model_len=CONTEXT)
    first, second, _ = engine.plan(
        request(engine.pipeline, CASES["text"], talker={"ignore_eos": ignore_eos})
    ).legs
    thought = Job(1, first.input, first.sampling, has_downstream=True)
    job = Job(1, second.input, second.sampling, has_upstream=True, has_downstream=True)
    stages.drive(thinker, [thought])
    talker.add(job)
    for sent in stages.notices(thought, Sent):
        talker.feed(job.id, sent.payload)
    talker.end(job.id, "stop")
    talker.model.codec_head.register_forward_hook(
        lambda _, __, out: out + 100 * (torch.arange(8448) >= CODEBOOK)
    )
    stages.drive(talker)
    codes = [sent.payload.codes.item() for sent in stages.notices(job, Sent)]
    (ending,) = stages.notices(job, Finished)
    assert (len(codes), ending.reason) == ((CODES, "length") if ignore_eos else (0, "stop"))
    assert all(code < CODEBOOK for code in codes)


@pytest.mark.parametrize(
    ("settings", "param", "words"),
    [
        ({"voice": "Nobody"}, "voice", "default, chelsie, ethan"),
        ({"voice": ""}, "voice", "Unknown voice"),
        ({"talker": {"logprobs": 1}}, "logprobs", "talker"),
        ({"talker": {"stop": "x"}}, "stop", "talker"),
        ({"talker": {"stop_token_ids": [8448]}}, "stop_token_ids", "8447"),
        ({"talker": WHOLE}, "extra_args", "talker"),
        ({"vocoder": {"stop": ["x"]}}, "stop", "code2wav"),
        ({"vocoder": {"logprobs": 1}}, "logprobs", "code2wav"),
        ({"vocoder": {"extra_args": {"whole": "yes"}}}, "extra_args", "true or false"),
        ({"vocoder": {"extra_args": {"steps": 4}}}, "extra_args", "steps"),
        ({"speech": Speech(text="Hello.")}, "model", "Qwen3-TTS"),
    ],
)
def test_what_cannot_be_honoured_is_refused(engine, settings, param, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        engine.plan(request(engine.pipeline, CASES["text"], **settings))
    assert caught.value.param == param


def test_a_prompt_that_fits_only_the_thinker_is_refused_with_its_length_and_the_limit(engine):
    def of_length(tokens, **fields):
        return request(engine.pipeline, ask(), messages=None, prompt_token_ids=[65] * tokens, **fields)

    with pytest.raises(InvalidRequestError, match=f"takes {CONTEXT} positions in the talker.* of {CONTEXT}"):
        engine.plan(of_length(CONTEXT - 2))
    assert len(engine.plan(of_length(CONTEXT - 2, modalities=["text"])).legs) == 1
    assert len(join(asyncio.run(chunks_of(engine, of_length(CONTEXT - 3)))).codes) == 1


@pytest.mark.full
def test_a_hundred_mixed_requests_at_one_a_second_succeed_if_they_fit(engine):
    rng, requests = random.Random(1), []
    makers = [
        lambda n: picture(rng.choice([32, 120, 256]), rng.choice([32, 200]), n),
        lambda n: video(rng.choice([2, 4]), 32, rng.choice([32, 64]), n),
        lambda n: clip(rng.uniform(0.5, 2), n),
    ]
    for n in range(100):
        media = [rng.choice(makers)(n) for _ in range(rng.randint(1, 3))]
        # The large picture is scaled to fit the talker, and the long text cannot be.
        words = "1" * CONTEXT if n % 25 == 7 else "Describe."
        case = ask(*media, *[picture(900, 900, n)] * (n % 25 == 8), words, min_pixels=56 * 56)
        talker = {
            "ignore_eos": True,
            "temperature": 5.0,
            "top_k": 0,
            "top_p": 1.0,
            "max_tokens": 6,
            "seed": n,
        }
        requests.append(request(engine.pipeline, case, {"ignore_eos": True, "max_tokens": 2}, talker, {}))

    async def arrive():
        tasks = (chunks_of(engine, request, delay=n) for n, request in enumerate(requests))
        return await asyncio.gather(*tasks, return_exceptions=True)

    for n, result in enumerate(asyncio.run(arrive())):
        if n % 25 == 7:
            assert isinstance(result, InvalidRequestError) and f"max_model_len of {CONTEXT}" in str(result)
            continue
        assert not isinstance(result, Exception), result
        tokens, codes, waveform, _ = join(result)
        assert (len(tokens), len(codes), len(waveform)) == (2, 6, 6 * 480) and codes.max() < CODEBOOK
    assert_clean(engine)


def describe(folder, **deployment):
    deployment = Deployment(**deployment)
    return family.pipeline(family.fetch(str(folder), deployment), deployment)


def test_only_real_speech_needs_the_file_of_voices(tmp_path):
    folder = tiny_qwen2_5_omni.describe(tmp_path)
    assert [stage.name for stage in describe(folder, output_modalities=("text",)).numbered] == ["thinker"]
    assert describe(folder, defaults=StageOptions(load_format="dummy")).voices == ("chelsie", "ethan")
    with pytest.raises(ConfigError, match=r"has no spk_dict.pt.*copy it from"):
        describe(folder, output_modalities=("text", "audio"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"Ann": shutil.which}, "Cannot read"),  # Anything but tensors and plain data.
        ({"Ann": {"bos_token": 1}}, "cond"),
        ({"Ann": {"bos_token": 1, "cond": torch.ones(1, 5), "ref_mel": torch.ones(1, 9, 80)}}, r"\[1, 12\]"),
        ({}, "must hold voices"),
    ],
)
def test_a_bad_file_of_voices_is_named(tmp_path, content, words):
    torch.save(content, tiny_qwen2_5_omni.describe(tmp_path) / "spk_dict.pt")
    with pytest.raises(ConfigError, match=words):
        describe(tmp_path)
