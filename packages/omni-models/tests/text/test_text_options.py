"""`logit_bias`, `allowed_token_ids`, `bad_words` and `prompt_logprobs`, against Transformers."""

import random

import numpy as np
import pytest
import torch

from omni_core import InvalidRequestError
from omni_core.outputs import Text
from testing.harness.stages import notices
from testing.harness.text_stage import END, TextStage, reason_of, text_of, tokens_of, write_babbler

PROMPT = [40, 41, 42]
GREEDY = {"temperature": 0, "max_tokens": 24, "min_tokens": 24}
LETTERS = list(range(64, 90))
SMALL_CACHE = {"kv_cache_memory_bytes": 8 * 16 * 512, "max_model_len": 128, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("babbler")


@pytest.fixture(scope="module")
def reference(folder):
    return write_babbler(folder)


@pytest.fixture(scope="module")
def stage(folder, reference):
    return TextStage(folder)


def generated(reference, **options):
    ids = reference.generate(torch.tensor([PROMPT]), max_new_tokens=24, min_new_tokens=24, **options)
    return ids[0, len(PROMPT) :].tolist()


def test_each_option_gives_what_transformers_gives_in_one_batch(stage, reference):
    plain, encode = generated(reference), stage.processor.tokenizer.encode
    biases = {plain[0]: -100.0, 41: 2.0, 70: 3.5}
    only_letters = {"prefix_allowed_tokens_fn": lambda *_: LETTERS}
    letters = generated(reference, **only_letters)
    words = [stage.processor.tokenizer.decode(letters[at]) for at in (slice(1), slice(4, 6), slice(8, 11))]
    cases = [
        ({}, {}),
        ({"repetition_penalty": 3}, {"repetition_penalty": 3.0}),
        # The bias comes first, and does not make an id count as seen.
        (
            {"logit_bias": biases, "repetition_penalty": 3},
            {"sequence_bias": [[[id], bias] for id, bias in biases.items()], "repetition_penalty": 3.0},
        ),
        ({"allowed_token_ids": LETTERS}, only_letters),
        *(
            (
                {"allowed_token_ids": LETTERS, "bad_words": some},
                only_letters | {"bad_words_ids": list(map(encode, some))},
            )
            for some in (words[:1], words[1:], words)
        ),
    ]
    expected = [generated(reference, **theirs) for _, theirs in cases]
    assert len(set(map(tuple, expected[:-1]))) == len(cases) - 1  # The last joins the two before it.
    for order in (1, -1):  # The second time, each takes over another's slot.
        jobs = stage.run(*(stage.job(**GREEDY, **ours) for ours, _ in cases[::order]))
        assert list(map(tokens_of, jobs)) == expected[::order]


def test_processed_logprobs_follow_the_bias_and_the_mask_and_raw_ones_do_not(stage, reference):
    logits = reference(torch.tensor([PROMPT])).logits[0, -1].detach()
    options = {"allowed_token_ids": [70, 71], "logit_bias": {71: 1.5}, "logprobs": 5, "max_tokens": 1}
    raw, processed = (
        dict(notices(stage.answer(**options, logprobs_mode=mode), Text)[0].logprobs[0].top)
        for mode in ("raw_logprobs", "processed_logprobs")
    )
    assert list(raw) == logits.topk(5).indices.tolist()
    expected = (logits[70:72] + torch.tensor([0, 1.5])).log_softmax(0).tolist()
    assert processed == pytest.approx(dict(zip((70, 71), expected, strict=True)), abs=1e-4)


def test_settings_that_leave_no_token_fail_that_request_alone(stage):
    stuck, other = stage.run(stage.job(allowed_token_ids=[64], bad_words=["aaa"]), stage.job(**GREEDY))
    [error] = notices(stuck, InvalidRequestError)
    assert "After 2 tokens, no token satisfies allowed_token_ids and bad_words" in str(error)
    assert reason_of(other) == "length"
    with pytest.raises(InvalidRequestError, match="min_tokens and allowed_token_ids"):
        stage.answer(allowed_token_ids=[END], min_tokens=1)
    for bad in ({"allowed_token_ids": [288]}, {"logit_bias": {288: 1}}):
        with pytest.raises(InvalidRequestError, match=f"{next(iter(bad))} must be from 0 to 287"):
            stage.answer(**bad)


@pytest.mark.parametrize(
    ("stop", "without", "included"),
    [({"stop": "aaa"}, "", "aaa"), ({"stop_token_ids": [64]}, "", "a"), ({"logit_bias": {END: 100}}, "", "")],
)
def test_the_stop_is_in_the_text_only_on_request(stage, stop, without, included):
    options = {"logit_bias": {64: 100}} | stop
    assert text_of(stage.answer(**options)) == without
    assert text_of(stage.answer(**options, include_stop_str_in_output=True)) == included


def assert_scored(job, reference, prompt):
    [scores] = [chunk.prompt_logprobs for chunk in notices(job, Text) if chunk.prompt_logprobs]
    assert notices(job, Text)[0].prompt_logprobs is scores and scores.token_ids.tolist() == prompt
    logprobs = reference(torch.tensor([prompt])).logits[0, :-1].detach().log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(prompt)[1:, None])
    values, ids = logprobs.topk(job.sampling.prompt_logprobs)
    np.testing.assert_allclose(scores.chosen, chosen[:, 0], atol=1e-4)
    np.testing.assert_allclose(scores.top_logprobs, values, atol=1e-4)
    assert scores.top_ids.tolist() == ids.tolist()
    assert scores.ranks.tolist() == ((logprobs > chosen).sum(1) + 1).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_prompt_logprobs_and_masks_hold_through_chunks_cache_hits_and_preemption(
    folder, reference, stage, seed
):
    rng, tight = random.Random(seed), TextStage(folder, **SMALL_CACHE, max_num_batched_tokens=7 + 6 * seed)
    shared = rng.choices(range(256), k=40)
    prompts = [shared[: rng.choice((0, 40))] + rng.choices(range(256), k=n) for n in (1, 30, 9, 50, 2, 17)]
    options = GREEDY | {"allowed_token_ids": LETTERS, "logit_bias": {70: 1.0}, "bad_words": ["gg", "gh"]}
    tight.answer(shared)
    jobs = [tight.job(prompt, prompt_logprobs=n % 3, **options) for n, prompt in enumerate(prompts)]
    with torch.inference_mode():
        if seed:
            tight.runner.step.capture()  # The padded steps of a GPU.
        for job in jobs:  # Each outranks those before it, and preempts them in mid-prompt.
            job.priority = -job.id
            tight.runner.add(job)
            for _ in range(2):
                tight.runner.launch()
                tight.runner.collect()
    tight.run()
    assert tight.runner.usage().preemptions
    for job, prompt in zip(jobs, prompts, strict=True):
        assert_scored(job, reference, prompt)
        assert tokens_of(job) == tokens_of(stage.answer(prompt, **options))


def test_a_scored_prompt_holds_few_logits_at_a_time_and_fills_the_cache(folder, reference):
    stage, prompt, rows = TextStage(folder, max_num_seqs=4), list(range(200)), []
    stage.runner.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    assert_scored(stage.answer(prompt, prompt_logprobs=20), reference, prompt)
    assert max(rows) == 4
    stage.answer(prompt)
    assert stage.runner.usage().cache_hits == 192
