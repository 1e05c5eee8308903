import math

import msgspec
import numpy as np
import pytest
import torch

from omni_core import InvalidRequestError, SamplingParams
from omni_core.kernels.draw import draw
from omni_core.sampling import StructuredOutputsParams

DRAWS = 40_000
PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.0, 0.2])


def frequencies(filters, seeds, steps, codebook=0):
    logits, settings = (
        PROBABILITIES.log().expand(DRAWS, -1),
        torch.tensor([filters] * DRAWS, dtype=torch.float32),
    )
    return draw(logits, settings, seeds, steps, codebook, torch.zeros_like(seeds))


def assert_distributed(ids, weights):
    expected = DRAWS * weights / weights.sum()
    counts = ids.bincount(minlength=len(weights))
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


@pytest.mark.parametrize("varying", ["seed", "step"])
@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ((1, 0, 1, 0), PROBABILITIES),
        ((0.5, 0, 1, 0), PROBABILITIES**2),
        ((1, 3, 1, 0), torch.tensor([0, 0.4, 0, 0.25, 0, 0.2])),
        ((1, 0, 0.6, 0), torch.tensor([0, 0.4, 0, 0.25, 0, 0])),
        ((1, 3, 0.75, 0), torch.tensor([0, 0.4, 0, 0.25, 0, 0])),  # Top-p counts within the top k.
        ((1, 0, 1, 0.2), torch.tensor([0, 0.4, 0.1, 0.25, 0, 0.2])),
        ((0, 0, 1, 0), torch.tensor([0, 1.0, 0, 0, 0, 0])),
    ],
)
def test_draws_follow_the_distribution(varying, filters, weights):
    counter, fixed = torch.arange(DRAWS), torch.full((DRAWS,), 7)
    assert_distributed(
        frequencies(filters, *((counter, fixed) if varying == "seed" else (fixed, counter))), weights
    )


def test_neighbouring_seeds_steps_and_codebooks_are_independent():
    seeds, steps, plain = 2 * torch.arange(DRAWS), torch.zeros(DRAWS, dtype=torch.int64), (1, 0, 1, 0)
    first = frequencies(plain, seeds, steps)
    for other in (
        frequencies(plain, seeds + 1, steps),
        frequencies(plain, seeds, steps + 1),
        frequencies(plain, seeds, steps, codebook=1),
    ):
        assert_distributed(6 * first + other, PROBABILITIES.outer(PROBABILITIES).flatten())


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"seed": 2**63},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"n": 0},
        {"n": 129},
        {"logprobs_mode": "raw_logits"},
        {"logprobs": 21},
        {"logit_bias": {-5: 1.0}},
        {"logit_bias": {"five": 1.0}},
        {"logit_bias": {5: float("nan")}},
        {"logit_bias": dict.fromkeys(range(1001), 1)},
        {"prompt_logprobs": -1},
        {"bad_words": [" "]},
        {"bad_words": "no"},
        {"bad_words": ["\ud800"]},
        {"best_of": 2},
        {"allowed_token_ids": [2**40]},
        {"allowed_token_ids": []},
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"json": {"const": object()}}},
        {"structured_outputs": {"regex": "a" * 200_000}},
        {"structured_outputs": {"regex": "\ud800"}},
        {"structured_outputs": {"regex": "a", "backend": "outlines"}},
        {"structured_outputs": StructuredOutputsParams(regex=5)},
        {"structured_outputs": StructuredOutputsParams(structural_tag="{}")},
    ],
    ids=lambda bad: ascii(bad)[:50].partition(" at 0x")[0],
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(InvalidRequestError, match=next(iter(bad))):
        SamplingParams(**bad).checked()


def test_text_options_take_the_forms_that_scripts_give_them():
    given = SamplingParams(
        logit_bias={"5": -math.inf, "6": np.float32(2)},
        allowed_token_ids=torch.tensor([7]),
        bad_words=(np.str_("no"),),
        structured_outputs={"json": {"const": 10**30}},
    )
    assert msgspec.msgpack.decode(
        msgspec.msgpack.encode(given.checked()), type=SamplingParams
    ) == SamplingParams(
        logit_bias={5: -100.0, 6: 2.0},
        allowed_token_ids=[7],
        bad_words=["no"],
        structured_outputs=StructuredOutputsParams(json=f'{{"const":{10**30}}}'),
    )


def test_vllms_other_fields_are_taken_at_their_neutral_values():
    neutral = {
        "logit_bias": {},
        "prompt_logprobs": None,
        "bad_words": [],
        "best_of": 2,
        "allowed_token_ids": None,
        "structured_outputs": None,
        "truncate_prompt_tokens": None,
        "flat_logprobs": False,
        "include_stop_str_in_output": False,
        "spaces_between_special_tokens": True,
        "output_text_buffer_length": 0,
        "skip_clone": True,
    }
    assert SamplingParams(n=2, **neutral).checked() == SamplingParams(n=2)
    assert SamplingParams.from_optional(top_p=None, max_tokens=None) == SamplingParams(max_tokens=None)
