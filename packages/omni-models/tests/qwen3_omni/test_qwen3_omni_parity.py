"""Qwen3-Omni against Transformers: stage by stage, then through real workers."""

import asyncio
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import Qwen3OmniMoeForConditionalGeneration

from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Finished, Text
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_core.stage import Job, Sent
from omni_models.qwen3_omni import family
from omni_models.qwen3_omni.talker import Talker
from testing.checkpoints import tiny_qwen3_omni as tiny
from testing.harness import stages
from testing.harness.inspection import first_pids
from testing.reference import omni_cases
from testing.reference.omni_cases import SMALL, ask, clip, picture, video
from testing.reference.parity import TOLERANCE, Spoken, assert_logprobs, assert_same, error

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`", "ignore:__array__")

CASES = omni_cases.CASES | {"other_image": omni_cases.OTHER_IMAGE}
UNUSUAL = {
    "sound_in_the_system_turn": omni_cases.Case([("system", [clip(0.5, 20)]), ("user", [clip(0.7, 21)])]),
    "silent_video_between": ask(clip(0.5, 22), video(4, 64, 96, 23), picture(64, 64, 24), "Well?", **SMALL),
    # Its width reaches further than the rows after it, which decides where generated rows go on.
    "wide_video": ask(
        video(2, 32, 1280, 25, clip(0.5, 26)),
        picture(64, 64, 27),
        use_audio_in_video=True,
        min_pixels=64 * 64,
        max_pixels=64 * 1280,
    ),
}
TOKENS, FRAMES = 7, 10
"""The speech outlasts the text, and the vocoder's window."""
END = 2150


class Answer(NamedTuple):
    tokens: list
    spoken: Spoken
    talker_logits: np.ndarray | None = None
    predictor_logits: np.ndarray | None = None
    logprobs: np.ndarray | None = None


class Reference:
    def __init__(self, folder):
        self.folder, self.model = folder, Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder)
        # Its talker looks for this when a prompt has both sound and pixels, and would raise without it.
        self.model.talker.config.audio_config = self.model.thinker.config.audio_config
        self.of = cache(lambda name: self.run((CASES | UNUSUAL)[name]))

    @torch.no_grad()
    def decode(self, codes):
        return self.model.code2wav(torch.tensor(codes).T[None])[0, 0].numpy()

    def run(self, case, tokens=TOKENS, stop=tiny.EOS, voice="Ethan", then=()):
        """`then` are ids that follow the prompt. It never speaks the last token, so it draws one more."""
        inputs, talker = omni_cases.reference_inputs(self.folder, case), self.model.talker
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([then], dtype=torch.long)], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        first, rest, codes = [], [], []
        with ExitStack() as hooks:
            for head in (talker.codec_head, *talker.code_predictor.lm_head):
                seen = first if head is talker.codec_head else rest
                hooks.enter_context(head.register_forward_hook(lambda _, __, y, to=seen: to.append(y[0, -1])))
            hooks.enter_context(self.model.code2wav.register_forward_pre_hook(lambda _, x: codes.extend(x)))
            ids, _ = self.model.generate(
                **inputs,
                speaker=voice,
                thinker_max_new_tokens=tokens + 1,
                thinker_eos_token_id=stop,
                talker_do_sample=False,
                talker_max_new_tokens=FRAMES + 1,  # It completes a frame at the start of the next step.
            )
        frames = codes[0][0].T.numpy()
        return Answer(
            ids[0, inputs["input_ids"].shape[1] :].tolist()[:tokens],
            Spoken(frames, self.decode(frames)),
            torch.stack(first).numpy()[:FRAMES],
            torch.stack(rest).numpy().reshape(len(frames), 15, -1),
        )


def request(pipeline, case, thinking=None, talking=None, **fields):
    thinker, talker, vocoder = (stage.sampling for stage in pipeline.numbered)
    thinker = replace(thinker, **{"max_tokens": TOKENS} | (thinking or {}))
    talker = replace(talker, **{"max_tokens": FRAMES, "temperature": 0.0, "logprobs": 0} | (talking or {}))
    return omni_cases.request(case, [thinker, talker, vocoder], **fields)


class Direct:
    """The stages, called one after the other."""

    def __init__(self, folder):
        self.pipeline = family.pipeline({"model": folder, "tokenizer": folder}, Deployment())
        self.processor = self.pipeline.processor()
        options = {"max_num_seqs": 2, "max_model_len": 512, "enable_prefix_caching": False}
        self.stages = {spec.name: stages.start(spec, **options) for spec in self.pipeline.stages}
        self.talker = self.stages["talker"].model

    def plan(self, case, **settings):
        return self.processor.plan(request(self.pipeline, case, **settings), {"thinker": 512, "talker": 512})

    def run(self, case, **settings):
        logits = []

        def sample(hidden, draw):
            def watch(values, codebook):
                logits[-1].append(values[0].numpy().copy())
                return draw(values, codebook)

            logits.append([])
            return Talker.sample(self.talker, hidden, watch)

        self.talker.sample = sample
        jobs, chunks = {}, None
        for leg in self.plan(case, **settings).legs:
            job = jobs[leg.stage] = Job(0, leg.input, leg.sampling, has_downstream=leg.stage != "code2wav")
            stages.work(self.stages[leg.stage], job, chunks)
            chunks = [sent.payload for sent in stages.notices(job, Sent)]
        spoken = Spoken.join(stages.notices(jobs["code2wav"], Audio))
        first = np.array(
            [step[0] for step in logits[: stages.notices(jobs["talker"], Finished)[0].tokens_out]]
        )
        return Answer(
            [id for text in stages.notices(jobs["thinker"], Text) for id in text.token_ids],
            spoken,
            first,
            np.array([step[1:] for step in logits[: len(spoken.codes)]]),
            np.concatenate([audio.logprobs for audio in stages.notices(jobs["code2wav"], Audio)]),
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny.write(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def direct(folder):
    return Direct(folder)


@pytest.fixture(scope="module", params=["one_worker", "worker_per_stage"])
def engine(folder, request):
    split = request.param == "worker_per_stage"
    with Orchestrator(folder, Deployment(defaults=StageOptions(device="cpu", process=split))) as engine:
        assert len(set(first_pids(engine).values())) == (4 if split else 1)
        yield engine


def assert_agree(ours, theirs):
    assert ours.tokens == theirs.tokens
    assert_same(ours.spoken, theirs.spoken)
    if ours.talker_logits is not None:
        assert error(ours.talker_logits, theirs.talker_logits) < TOLERANCE
        assert error(ours.predictor_logits, theirs.predictor_logits) < TOLERANCE
        codes = ours.spoken.codes
        assert_logprobs(ours.logprobs, codes, theirs.talker_logits[: len(codes)], theirs.predictor_logits)


@pytest.mark.parametrize("name", CASES | UNUSUAL)
def test_text_codes_logits_and_waveform_are_the_references(direct, reference, name):
    theirs = reference.of(name)
    codes, waveform = theirs.spoken
    assert len(codes) == FRAMES and len(set(codes[:, 0])) > FRAMES // 2
    assert waveform.std() > 0.05 and np.abs(waveform).max() < 1
    assert_agree(direct.run((CASES | UNUSUAL)[name]), theirs)


@pytest.mark.parametrize("voice", ["Chelsie", "AIDEN"])
def test_each_speaker_is_the_references(direct, reference, voice):
    ours = direct.run(CASES["text"], voice=voice)
    assert_agree(ours, reference.run(CASES["text"], voice=voice))
    assert not np.array_equal(ours.spoken.codes, reference.of("text").spoken.codes)


def test_a_reply_of_one_token_is_spoken_and_its_end_token_is_not(direct, reference):
    first, end = reference.of("image").tokens[:2]
    ours = direct.run(CASES["image"], thinking={"stop_token_ids": [end]})
    assert ours.tokens == [first, end]
    assert_agree(ours, reference.run(CASES["image"], stop=end))


def test_a_reply_that_the_prompt_begins_is_spoken_from_its_beginning(direct, reference):
    opening = list(b"It is")
    ids = direct.plan(CASES["text"]).prompt_token_ids + opening
    ours = direct.run(CASES["text"], messages=None, prompt_token_ids=ids)
    # Given an end token, the reference speaks only as many tokens as the thinker drew, and loses the last.
    assert_agree(ours, reference.run(CASES["text"], stop=None, then=opening))


@contextmanager
def changed(tensor, values):
    with torch.inference_mode():
        kept = tensor.clone()
        tensor.copy_(values)
    try:
        yield
    finally:
        with torch.inference_mode():
            tensor.copy_(kept)


def test_speech_stops_at_the_talkers_end_token(direct, reference):
    ours, theirs = direct.talker.codec_head.weight, reference.model.talker.codec_head.weight.data
    louder = 1.1 * theirs[reference.of("text").spoken.codes[5, 0]]
    with changed(ours[END], louder), changed(theirs[END], louder):
        answer = direct.run(CASES["text"])
        assert 0 < len(answer.spoken.codes) <= 5
        assert_agree(answer, reference.run(CASES["text"]))
        assert len(direct.run(CASES["text"], talking={"ignore_eos": True}).spoken.codes) == FRAMES


@pytest.mark.parametrize(
    ("stage", "part"),
    [
        ("thinker", "model.layers.3.mlp.down"),
        ("talker", "hidden_projection.linear_fc1.weight"),
        ("talker", "model.layers.1.mlp.down"),
        ("talker", "model.layers.0.mlp.shared_expert_gate.weight"),
        ("talker", "code_predictor.model.layers.0.mlp.down_proj.weight"),
        ("code2wav", "pre_transformer.layers.1.scales"),
    ],
)
def test_zeroing_a_layer_breaks_parity(direct, reference, stage, part):
    weight, theirs = direct.stages[stage].model.get_parameter(part), reference.of("image")
    with changed(weight, torch.zeros(())):
        ours = direct.run(CASES["image"])
    with pytest.raises(AssertionError):
        assert_agree(ours, theirs)


def vocode(stage, codes, first_chunk=None):
    job = stages.work(stage, Job(0, StreamInput(first_chunk)), [Frames(frame[None]) for frame in codes])
    return stages.notices(job, Audio)


def test_changing_one_code_breaks_parity(direct, reference):
    codes, waveform = reference.of("text").spoken
    codes = codes.copy()
    codes[3, 15] ^= 1
    assert error(Spoken.join(vocode(direct.stages["code2wav"], codes)).waveform, waveform) > 100 * TOLERANCE


@pytest.mark.parametrize(("size", "first"), [(1, 1), (3, 2), (16, 1), (25, 0)])
def test_chunks_join_to_one_pass_over_the_codes(direct, reference, size, first):
    codes = np.random.default_rng(size).integers(2048, size=(6 * tiny.VOCODER_WINDOW + 3, 16))
    stage = stages.start(direct.pipeline.stages[-1], codec_chunk_frames=size, max_num_seqs=1)
    for part in (codes, codes[:1]):  # The second takes over the first's slot.
        chunks = vocode(stage, part, first)
        assert len(chunks[0].samples) == 1920 * min(first or size, len(part)) - 555
        assert_same(Spoken.join(chunks), Spoken(part, reference.decode(part)))


def submit(engine, requests):
    """Each request's outputs, by stage and kind."""

    async def one(plan):
        outputs = defaultdict(list)
        async for stage, item in engine.submit(plan):
            outputs[stage, type(item)].append(item)
        return outputs

    async def together():
        return await asyncio.gather(*map(one, [engine.plan(request) for request in requests]))

    return asyncio.run(together())


def answer(outputs):
    tokens = [id for text in outputs["thinker", Text] for id in text.token_ids]
    return Answer(tokens, Spoken.join(outputs["code2wav", Audio]))


def assert_references(engine, reference, names):
    results = submit(engine, [request(engine.pipeline, CASES[name]) for name in names])
    for name, outputs in zip(names, results, strict=True):
        assert_agree(answer(outputs), reference.of(name))


def assert_clean(engine):
    deadline = time.monotonic() + 10
    while any(use.requests or use.slots or use.blocks for use in engine.usage().values()):
        assert time.monotonic() < deadline, engine.usage()


def test_each_case_alone_and_again_from_the_caches(engine, reference):
    for name in omni_cases.CASES:
        engine.reset_caches()
        assert_references(engine, reference, [name])
        before = engine.usage()
        assert_references(engine, reference, [name])
        for stage in ("thinker", "talker"):
            assert engine.usage()[stage].cache_hits > before[stage].cache_hits, (name, stage)
    assert_clean(engine)


def test_all_cases_in_one_batch(engine, reference):
    engine.reset_caches()
    assert_references(engine, reference, list(CASES))
    assert_clean(engine)


def test_an_earlier_image_of_the_same_size_changes_nothing(engine, reference):
    engine.reset_caches()
    assert not np.array_equal(reference.of("image").spoken.codes, reference.of("other_image").spoken.codes)
    for name in ("image", "other_image", "image"):
        assert_references(engine, reference, [name])


def test_a_text_answer_skips_the_talker_and_leaves_states_for_a_spoken_one(engine, reference):
    engine.reset_caches()
    before = engine.usage()
    [outputs] = submit(engine, [request(engine.pipeline, CASES["mixed"], modalities=["text"])])
    assert {stage for stage, _ in outputs} == {"encoder", "thinker"}
    assert engine.usage()["talker"].steps == before["talker"].steps
    assert_references(engine, reference, ["mixed"])
    assert engine.usage()["thinker"].cache_hits > before["thinker"].cache_hits


def test_speech_starts_before_the_text_ends(engine):
    endless = {"max_tokens": 4000, "ignore_eos": True}

    async def first_audio():
        stream = engine.submit(engine.plan(request(engine.pipeline, CASES["image"], endless)))
        try:
            async for _, item in stream:
                if isinstance(item, Audio):
                    return engine.usage()["thinker"].requests
        finally:
            stream.abort()

    assert asyncio.run(first_audio()) == 1
    assert_clean(engine)


@pytest.mark.parametrize("name", ["text", "image"])
def test_an_empty_reply_has_no_speech(engine, reference, name):
    ending = {"stop_token_ids": reference.of(name).tokens[:1]}
    [outputs] = submit(engine, [request(engine.pipeline, CASES[name], ending)])
    assert not outputs["code2wav", Audio]
    assert [outputs[stage, Finished][0].reason for stage in ("thinker", "code2wav")] == ["stop"] * 2
    assert_clean(engine)


def test_a_reply_cut_after_one_token_is_spoken(direct, reference):
    assert_agree(direct.run(CASES["text"], thinking={"max_tokens": 1}), reference.run(CASES["text"], 1))


def test_a_seed_fixes_the_codes_whatever_shares_the_batch(engine):
    same, other = (
        request(engine.pipeline, CASES["audio"], talking={"temperature": 0.9, "seed": seed})
        for seed in (7, 8)
    )
    [alone], batched = map(answer, submit(engine, [same])), list(map(answer, submit(engine, [other, same])))
    assert_agree(batched[1], alone)
    assert np.mean(batched[0].spoken.codes == alone.spoken.codes) < 0.2
