"""What Qwen3-Omni's family and processor make of deployments and requests, and how its talker is fed."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_core import Deployment, InvalidRequestError, SamplingParams, StageError
from omni_core.outputs import Finished
from omni_core.request import Clip, Message, Request, Speech
from omni_core.stage import Consumed, Job, Sent
from omni_models.qwen3_omni import family
from omni_models.qwen_thinker.messages import ThinkerChunk
from testing.checkpoints import tiny_qwen3_omni as tiny
from testing.harness import stages
from testing.reference import omni_cases
from testing.reference.omni_cases import CASES, ask

CONTEXTS = {"thinker": 512, "talker": 128}


def describe(folder, **settings):
    deployment = Deployment(**settings)
    return family.pipeline(family.fetch(str(folder), deployment), deployment)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"), weights=False)


@pytest.fixture(scope="module")
def pipeline(folder):
    return describe(folder)


@pytest.fixture(scope="module")
def plan(pipeline):
    processor = pipeline.processor()

    def plan(case=CASES["text"], talker=None, code2wav=None, **fields):
        changes = zip(pipeline.numbered, (None, talker, code2wav), strict=True)
        sampling = [replace(stage.sampling, **change or {}) for stage, change in changes]
        request = omni_cases.request(case, sampling, **fields)
        pipeline.check(request)
        return {leg.stage: leg for leg in processor.plan(request, CONTEXTS).legs}

    return plan


@pytest.fixture(scope="module")
def talker(pipeline):
    return stages.start(pipeline.stages[2], load_format="dummy", max_num_seqs=2, max_model_len=128)


def test_stages_and_their_defaults(pipeline):
    assert [stage.name for stage in pipeline.numbered] == ["thinker", "talker", "code2wav"]
    assert pipeline.voices == ("aiden", "chelsie", "ethan")
    thinker, talker, _ = (stage.sampling for stage in pipeline.numbered)
    assert (thinker.temperature, thinker.max_tokens) == (0, 2048)
    assert (talker.temperature, talker.top_k, talker.repetition_penalty) == (0.9, 50, 1.05)
    assert (talker.max_tokens, talker.seed) == (4096, 42)


@pytest.mark.parametrize("has_talker", [False, True])
def test_a_thinker_only_checkpoint_or_a_text_deployment_has_no_talker(tmp_path, has_talker):
    folder = tiny.write(tmp_path, talker=has_talker, weights=False)
    pipeline = describe(folder, output_modalities=("text",) if has_talker else None)
    assert [stage.name for stage in pipeline.stages] == ["encoder", "thinker"] and not pipeline.voices
    processor, sampling = pipeline.processor(), [pipeline.numbered[0].sampling]
    [leg] = processor.plan(omni_cases.request(CASES["text"], sampling), CONTEXTS).legs
    assert (leg.stage, leg.output) == ("thinker", True)
    with pytest.raises(InvalidRequestError, match="no talker"):
        processor.plan(omni_cases.request(CASES["text"], sampling, modalities=["audio"]), CONTEXTS)


@pytest.mark.parametrize(
    ("modalities", "outputs"),
    [
        (None, {"thinker": True, "talker": False, "code2wav": True}),
        (["audio"], {"thinker": False, "talker": False, "code2wav": True}),
        (["text"], {"thinker": True}),
    ],
)
def test_a_request_walks_only_the_stages_it_needs(plan, modalities, outputs):
    assert {name: leg.output for name, leg in plan(modalities=modalities).items()} == outputs


def test_only_the_users_media_rows_cross_the_edge(plan):
    case = omni_cases.Case([("system", [omni_cases.clip(1, 0)]), ("user", [omni_cases.picture(64, 96, 0)])])
    thinker = plan(case)["thinker"].input
    assert [thinker.ids[row] for row in thinker.state_rows] == [tiny.IDS["<|image_pad|>"]] * 6
    assert not thinker.reply_states and not plan(case, modalities=["text"])["thinker"].input.state_rows


@pytest.mark.parametrize(
    ("voice", "name"),
    [(None, "ethan"), ("Default", "ethan"), ("ethan", "ethan"), ("Chelsie", "chelsie"), ("AIDEN", "aiden")],
)
def test_voices(plan, voice, name):
    assert plan(voice=voice)["talker"].input.speaker_id == tiny.SPEAKERS[name]


@pytest.mark.parametrize(
    ("settings", "param", "words"),
    [
        ({"voice": "alloy"}, "voice", "default, aiden, chelsie, ethan"),
        ({"talker": {"logprobs": 1}}, "logprobs", "'talker'"),
        ({"talker": {"stop": "."}}, "stop", "'talker'"),
        ({"code2wav": {"logprobs": 1}}, "logprobs", "'code2wav'"),
        ({"code2wav": {"stop": ["."]}}, "stop", "'code2wav'"),
        ({"talker": {"stop_token_ids": [3072]}}, "stop_token_ids", "0 to 3071"),
        ({"talker": {"min_tokens": 128}}, "min_tokens", "max_model_len"),
        ({"talker": {"extra_args": {"speed": 2}}}, "extra_args", "subtalker_top_p"),
        ({"speech": Speech(text="Hello."), "messages": None}, "model", "Qwen3-TTS"),
    ],
)
def test_refusals_name_the_field_and_the_way_out(plan, settings, param, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        plan(**settings)
    assert refusal.value.param == param


def test_a_prompt_that_fits_the_thinker_but_not_the_talker(plan):
    # Five ids wrap the user's turn, and nine rows follow it.
    assert plan(ask("x" * 113))["talker"].sampling.max_tokens == 1
    with pytest.raises(InvalidRequestError, match=r"takes 128 positions in the talker.*max_model_len of 128"):
        plan(ask("x" * 114))
    assert list(plan(ask("x" * 114), modalities=["text"])) == ["thinker"]


@pytest.mark.parametrize(
    ("talker", "predictor"),
    [
        ({}, (1.0, 50, 0.8)),
        ({"extra_args": {"subtalker_temperature": 0.5, "subtalker_top_k": -1}}, (0.5, 0, 0.8)),
        ({"temperature": 0.0, "extra_args": {"subtalker_temperature": 0.5}}, (0.0, 50, 0.8)),
    ],
)
def test_the_predictors_sampling(plan, talker, predictor):
    assert plan(talker=talker)["talker"].input.residual_filter == predictor


@pytest.mark.parametrize(
    ("prompt", "heard", "opening"),
    [
        ("Hello", 0, b""),
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nSo", 7, b"So"),
        ("<|im_start|>assistant\nSo<|im_end|>\n<|im_start|>user\nHi", 5, b""),
        ("<|im_start|>user\nHi<|im_start|>", 6, b""),
    ],
)
def test_only_a_last_turn_of_the_assistants_opens_the_reply(plan, prompt, heard, opening):
    input = plan(messages=None, prompt=prompt)["talker"].input
    assert (len(input.prompt_ids), input.opening) == (heard, list(opening))


def begin(talker, plan, id, case=CASES["text"]):
    leg = plan(case, talker={"max_tokens": 8, "ignore_eos": True})["talker"]
    job = Job(id, leg.input, leg.sampling, has_upstream=True, has_downstream=True)
    stages.drive(talker, [job])
    return job


def frames(job):
    return [sent.payload.codes.tolist() for sent in stages.notices(job, Sent)]


def test_the_talker_starts_on_the_first_token_and_waits_for_late_ones(talker, plan):
    reply = [11, 12, 13, 14]
    late = begin(talker, plan, 0)
    for count, token in enumerate(reply):
        assert len(frames(late)) == count
        talker.feed(late.id, ThinkerChunk([token]))
        stages.drive(talker)
    assert len(frames(late)) == len(stages.notices(late, Consumed)) == len(reply)
    talker.end(late.id, "stop")
    prompt = begin(talker, plan, 1)
    talker.feed(prompt.id, ThinkerChunk(reply))
    talker.end(prompt.id, "stop")
    stages.drive(talker)
    assert len(frames(late)) == 8 and frames(late) == frames(prompt)


def test_an_empty_reply_ends_the_talker_without_a_step(talker, plan):
    steps, job = talker.usage().steps, begin(talker, plan, 2)
    talker.end(job.id, "length")
    assert [(end.reason, end.tokens_out) for end in stages.notices(job, Finished)] == [("length", 0)]
    assert (talker.usage().steps, talker.usage().requests) == (steps, 0)


def test_missing_states_fail_the_request(talker, plan):
    job = begin(talker, plan, 3, CASES["audio"])
    talker.feed(job.id, ThinkerChunk([11], np.zeros((2, tiny.WIDTH), np.float32), [(2, b"")]))
    assert talker.deadline() is None
    with pytest.raises(StageError, match="2 states for 31 rows"):
        talker.end(job.id, "stop")
    talker.abort(job.id)


def test_no_id_past_the_codebook_is_drawn(pipeline, plan):
    talker = stages.start(pipeline.stages[2], load_format="dummy", max_num_seqs=1, max_model_len=128)
    with torch.inference_mode():
        talker.model.codec_head.weight[2048:] *= 100
    job = begin(talker, plan, 0)
    talker.feed(job.id, ThinkerChunk([11]))
    talker.end(job.id, "stop")
    stages.drive(talker)
    assert len(frames(job)) == 8 and np.max(frames(job)) < 2048


def test_only_a_few_short_messages_of_text_are_quick(pipeline):
    is_quick, hello = pipeline.processor().is_quick, Message("user", "Hello")
    assert is_quick(Request(sampling=[SamplingParams()], messages=[hello]))
    for fields in (
        {"messages": [hello], "sampling": [SamplingParams(bad_words=["a"])]},
        {"messages": [hello] * 5},
        {"messages": [Message("user", "a" * 501)]},
        {"messages": [hello], "audio": [Clip(np.zeros(16000, np.float32), 16000)]},
        {"messages": [hello], "chat_template_kwargs": {"a": "b"}},
        {"prompt_token_ids": [1]},
    ):
        assert not is_quick(Request(**{"sampling": [SamplingParams()]} | fields))
