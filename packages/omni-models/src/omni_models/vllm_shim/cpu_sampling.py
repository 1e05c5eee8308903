"""Mends three faults that vLLM's first model runner has on a CPU, when a request is not greedy."""

from typing import Any

import torch

from omni_models.vllm_shim.versions import rejection_sampler


def mend_sampling(runner: Any) -> None:
    if (sampler := rejection_sampler(runner)) is None:
        return
    constrain, sample = sampler.apply_sampling_constraints, runner.sample_tokens

    def constrain_drafts(logits: torch.Tensor, *others: Any) -> torch.Tensor:
        """Top-k fails on a step without drafts."""
        return constrain(logits, *others) if len(logits) else logits

    def sample_tokens(*arguments: Any) -> Any:
        """vLLM rewinds the seeded generator of a request in mid-prompt, which only a GPU's allows.
        Here it sits the step out."""
        generators, is_discarded = runner.input_batch.generators, runner.discard_request_mask.np
        resting = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
        try:
            return sample(*arguments)
        finally:
            generators.update(resting)

    sampler.expand_batch_to_tokens, sampler.apply_sampling_constraints = _expand, constrain_drafts
    runner.sample_tokens = sample_tokens


def _expand(
    x: torch.Tensor, cu_num_tokens: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeats each request's temperature, top-k or top-p for its drafts. vLLM's kernel writes them to a
    temporary copy, and leaves the result uninitialized."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)
