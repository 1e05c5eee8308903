"""Both Omni thinkers on a real vLLM, and the talkers behind them, against the native runner in fp32."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_core import Deployment, InvalidRequestError, StageOptions
from omni_core.outputs import Finished, Text
from omni_core.stage import Job, Sent, StageContext
from omni_core.weights.manager import NativeWeightManager
from omni_models import qwen2_5_omni, qwen3_omni
from testing.checkpoints import trained, wide_thinkers
from testing.harness import stages
from testing.reference.omni_cases import CASES, OTHER_IMAGE, request
from testing.reference.parity import TOLERANCE, error

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

ALL = CASES | {"other_image": OTHER_IMAGE}
CONTEXT, TOKENS, FRAMES = 512, 10, 14
FAMILIES = {
    "qwen3": (qwen3_omni.family, wide_thinkers.write_qwen3, {1: 5120, 2: 7680, 4: 15360}),
    "qwen25": (qwen2_5_omni.family, wide_thinkers.write_qwen2_5, {1: 1024, 2: 3072}),
}
"""Each with a token's bytes in all ranks' caches, by the number of ranks."""
RIGS = [
    pytest.param((name, ranks), id=f"{name}-tp{ranks}", marks=[pytest.mark.tensor_parallel] * (ranks > 1))
    for name, (*_, token_bytes) in FAMILIES.items()
    for ranks in token_bytes
]


class Answer(NamedTuple):
    tokens: list
    thought_tokens: list
    states: np.ndarray
    codes: list


class Rig:
    def __init__(self, family, folder, ranks, token_bytes):
        deployment = Deployment(stages={"thinker": StageOptions(engine="vllm")})
        self.pipeline = family.pipeline(family.fetch(folder, deployment), deployment)
        self.processor = self.pipeline.processor()
        encoder, thinker, talker, _ = self.pipeline.stages
        self.encoder, self.talker = stages.start(encoder), stages.start(talker, max_model_len=CONTEXT)
        self.native = stages.start(thinker, max_model_len=CONTEXT)
        # Prompts take several chunks, and the cache holds only a few long replies.
        small = {"max_num_batched_tokens": 48, "kv_cache_memory_bytes": CONTEXT * token_bytes}
        self.shim = stages.start(
            thinker, engine="vllm", tensor_parallel_size=ranks, max_model_len=CONTEXT, **small
        )
        self.numbers, self.folder = itertools.count(), Path(folder)
        self.weight_manager = NativeWeightManager(
            StageContext("thinker", self.native._options, self.native._device)
        )

    def think(self, stage, names, credit=1000, **sampling):
        """Adds the requests, and gives each one's job with the talker's leg."""
        thinker, talker, vocoder = (spec.sampling for spec in self.pipeline.numbered)
        thinker = replace(thinker, **{"max_tokens": TOKENS, "ignore_eos": True} | sampling)
        talker = replace(talker, temperature=0.0, max_tokens=FRAMES)
        added = []
        for name in names:
            asked = request(ALL[name], [thinker, talker, vocoder])
            *before, leg, spoken, _ = self.processor.plan(asked, {"thinker": CONTEXT, "talker": CONTEXT}).legs
            job = Job(next(self.numbers), leg.input, leg.sampling, has_downstream=True, send_credit=credit)
            self.give(stage, job, sent(self.work(self.encoder, before[0], [])) if before else [])
            added.append((job, spoken))
        return added

    def answers(self, stage, names, **sampling):
        added = self.think(stage, names, **sampling)
        stages.drive(stage)
        assert stage.usage().requests == 0
        return [self.answer(*each) for each in added]

    def answer(self, job, spoken):
        thoughts = sent(job)
        states = [thought.states for thought in thoughts if thought.states is not None]
        return Answer(
            [token for text in stages.notices(job, Text) for token in text.token_ids],
            [token for thought in thoughts for token in thought.token_ids],
            np.concatenate(states) if states else None,
            [
                row
                for frames in sent(self.work(self.talker, spoken, thoughts))
                for row in frames.codes.tolist()
            ],
        )

    def work(self, stage, leg, chunks):
        job = Job(next(self.numbers), leg.input, leg.sampling, has_downstream=True)
        self.give(stage, job, chunks, stage is self.talker)
        stages.drive(stage)
        return job

    def give(self, stage, job, chunks, has_upstream=False):
        job.has_upstream = has_upstream or bool(chunks)
        stage.add(job)
        for chunk in chunks:
            stage.feed(job.id, chunk)
        if job.has_upstream:
            stage.end(job.id, "stop")

    def compare(self, names, **sampling):
        ours, theirs = (self.answers(stage, names, **sampling) for stage in (self.shim, self.native))
        for our, their in zip(ours, theirs, strict=True):
            assert_same(our, their)
        return ours


def sent(job):
    assert stages.notices(job, Exception) == []
    assert stages.notices(job, Finished)
    return [notice.payload for notice in stages.notices(job, Sent)]


def assert_same(ours, theirs):
    assert (ours.tokens, ours.thought_tokens) == (theirs.tokens, theirs.thought_tokens)
    assert (ours.states is None) == (theirs.states is None)
    if ours.states is not None:
        assert error(ours.states, theirs.states) < TOLERANCE
    assert ours.codes == theirs.codes


@pytest.fixture(scope="module", params=RIGS)
def rig(request, tmp_path_factory):
    name, ranks = request.param
    family, write, token_bytes = FAMILIES[name]
    rig = Rig(family, str(write(tmp_path_factory.mktemp("omni"), ranks)), ranks, token_bytes[ranks])
    assert len(rig.shim._in_workers("omni_modules")) == ranks
    yield rig
    rig.shim.close()


@pytest.mark.parametrize("name", ALL)
def test_tokens_states_and_codes_are_the_native_runners(rig, name):
    (answer,) = rig.compare([name])
    assert len(answer.tokens) == TOKENS
    assert answer.codes


def test_a_batch_that_outgrows_the_cache(rig):
    rig.shim.reset_cache()
    rig.compare(["mixed", *["audio", "image", "video"] * 3], max_tokens=80)


def test_a_prefix_cache_hit_keeps_states_and_positions(rig):
    rig.shim.reset_cache()
    before = rig.shim.usage().cache_hits
    rig.compare(["mixed"])
    assert rig.shim.usage().cache_hits == before
    rig.compare(["mixed"])
    assert rig.shim.usage().cache_hits > before


@pytest.mark.parametrize(
    "sampling", [{"max_tokens": 1}, {"repetition_penalty": 0.2}, {"repetition_penalty": 1.5}], ids=str
)
def test_short_and_repetitive_replies(rig, sampling):
    """vLLM drafts each token again as the next one, so a repeat comes two to a step."""
    rig.compare(["mixed"], **sampling)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-4}, {"temperature": 1e-4}], ids=str)
def test_sampling_settings_hold_for_drafts_too(rig, narrow):
    """Each leaves only the likeliest token, so the two engines' random numbers do not matter."""
    rig.compare(["image", "text"], **{"temperature": 2.0, "seed": 1} | narrow)


def test_a_seed_repeats_its_reply_however_many_steps_the_prompt_takes(rig):
    rig.shim.reset_cache()
    chunked, cached, other = (
        rig.answers(rig.shim, ["mixed"], temperature=2.0, seed=seed)[0].tokens for seed in (1, 1, 2)
    )
    assert chunked == cached != other


def test_the_talker_hears_the_thinker_while_it_writes(rig):
    ((job, spoken),) = rig.think(rig.shim, ["image"], credit=2, max_tokens=40)
    while len(stages.notices(job, Sent)) < 2:
        rig.shim.launch()
        rig.shim.collect()
    assert rig.shim.usage().slots == 1
    assert stages.notices(job, Sent)[0].payload.states is not None
    stages.drive(rig.shim)
    assert len(stages.notices(job, Sent)) == 2
    job.send_credit = 1000
    stages.drive(rig.shim)
    assert_same(rig.answer(job, spoken), *rig.answers(rig.native, ["image"], max_tokens=40))


def test_min_p_is_refused_beside_a_talker(rig):
    ((job, _),) = rig.think(rig.shim, ["text"], temperature=1.0, min_p=0.1)
    stages.drive(rig.shim)
    (refusal,) = stages.notices(job, InvalidRequestError)
    assert refusal.param == "min_p"


@torch.inference_mode()
def test_new_weights_give_the_native_runners_result(rig, tmp_path):
    family = "qwen3_omni" if "qwen3" in type(rig.processor).__module__ else "qwen2_5_omni"
    new = trained.train(rig.folder, tmp_path / "new")
    tensors, (before,) = trained.in_memory(family, new), rig.compare(["image"])
    for stage, weight_manager in ((rig.shim, rig.shim.weight_manager), (rig.native, rig.weight_manager)):
        stage.reset_cache()
        weight_manager.begin()
        names = sorted(tensors, key=lambda name: name[::-1])  # Scatters each fused layer over the buckets.
        for start in range(0, len(names), 150):
            bucket = {name: tensors[name] for name in names[start : start + 150]}
            assert weight_manager.check(bucket, ["thinker"]) == set(bucket)
            weight_manager.write(bucket, ["thinker"])
        assert not weight_manager.commit()
    assert rig.compare(["image"])[0].tokens != before.tokens
    for stage, weight_manager in ((rig.shim, rig.shim.weight_manager), (rig.native, rig.weight_manager)):
        stage.reset_cache()
        assert weight_manager.check_folder(str(rig.folder), ["thinker"])
        weight_manager.write_folder(str(rig.folder), ["thinker"])
        assert not weight_manager.commit()
    assert_same(*rig.compare(["image"]), before)


def test_a_request_goes_on_after_a_sleep(rig):
    ((job, spoken),) = rig.think(rig.shim, ["mixed"], max_tokens=100)
    while not stages.notices(job, Sent):
        rig.shim.launch()
        rig.shim.collect()
    rig.shim.pause()
    assert rig.shim.usage().slots == 1
    rig.shim.reset_cache()
    rig.shim.weight_manager.sleep(2)
    rig.shim.weight_manager.wake(["weights", "kv_cache"])
    assert not rig.shim.weight_manager.commit()
    rig.shim.resume()
    stages.drive(rig.shim)
    assert_same(rig.answer(job, spoken), *rig.answers(rig.native, ["mixed"], max_tokens=100))
