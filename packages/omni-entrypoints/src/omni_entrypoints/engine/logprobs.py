"""A stage's log-probabilities, with the tokens' text, in vLLM's shape and in OpenAI's two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from omni_core.outputs import Audio, Finished, Logprobs, PromptLogprobs, Text
from omni_entrypoints.engine.spelling import Speller
from omni_entrypoints.threads import offload

__all__ = ["Logprob"]

FLOOR = -9999.0
"""The lowest logprob in a reply, because JSON has no infinity."""
PER_LOGPROB = 1e-6
"""Rough CPU seconds to put one logprob in a reply."""
Spell = Callable[[int], str]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """The rank, from 1. None for a sampled token that is not among the top logprobs asked for."""
    decoded_token: str


def for_codes(speech: Audio) -> dict[str, Any]:
    """A talker's codes and their logprobs, each `[frames][codebooks]`."""
    arrays = {"codes": speech.codes, "code_logprobs": speech.logprobs}
    return {name: [] if array is None else array.tolist() for name, array in arrays.items()}


def for_codes_end(end: Finished | None) -> dict[str, Any]:
    """The id that ended a talker's speech, which is in no frame."""
    token, value = (end and end.stop_token) or (None, None)
    return {"stop_token_id": token, "stop_logprob": value}


def for_python(chunk: Text, spell: Spell) -> list[dict[int, Logprob]]:
    return [
        {token: Logprob(step.chosen, None, spell(token))}
        | {id: Logprob(value, rank, spell(id)) for rank, (id, value) in enumerate(step.top, 1)}
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True)
    ]


def prompt_as_text(scores: PromptLogprobs, top: int | None = None) -> Text:
    """The prompt's tokens after the first, as if they had been sampled, with up to `top` others each."""
    columns = scores.chosen, scores.top_ids[:, :top], scores.top_logprobs[:, :top]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    steps = [Logprobs(chosen, list(zip(ids, values, strict=True))) for chosen, ids, values in rows]
    return Text("", scores.token_ids[1:].tolist(), steps)


def for_prompt(
    scores: PromptLogprobs, spell: Spell, top: int | None = None
) -> list[dict[int, Logprob] | None]:
    """vLLM's `prompt_logprobs`, in Python and over HTTP. Each begins with the prompt's own token."""
    text = prompt_as_text(scores, top)
    steps: list[dict[int, Logprob] | None] = [None]
    for token, step, own_rank in zip(text.token_ids, text.logprobs, scores.ranks.tolist(), strict=True):
        ranked = [(own_rank, (token, step.chosen)), *enumerate(step.top, 1)]
        steps.append({id: Logprob(max(value, FLOOR), rank, spell(id)) for rank, (id, value) in ranked})
    return steps


async def for_prompt_on_thread(scores: PromptLogprobs, spell: Spell) -> list[dict[int, Logprob] | None]:
    return await offload((scores.chosen.size + scores.top_ids.size) * PER_LOGPROB, for_prompt, scores, spell)


def for_chat(chunk: Text, speller: Speller) -> list[dict[str, Any]]:
    def entry(token: int, value: float) -> dict[str, Any]:
        return {
            "token": speller.text(token),
            "logprob": max(value, FLOOR),
            "bytes": list(speller.bytes(token)),
        }

    return [
        entry(token, step.chosen) | {"top_logprobs": [entry(*pair) for pair in step.top]}
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True)
    ]


def for_completion(
    chunks: Sequence[Text], spell: Spell, echoed: PromptLogprobs | None, top: int
) -> dict[str, Any]:
    """Logprobs in the completions format, after those of an `echoed` prompt, and without `text_offset`."""
    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
    if echoed:
        columns = {
            "tokens": [spell(int(echoed.token_ids[0]))],
            "token_logprobs": [None],
            "top_logprobs": [None],
        }
        chunks = [prompt_as_text(echoed, top), *chunks]
    for chunk in chunks:
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True):
            # Parts of characters spell alike and the later pair wins, so the sampled one is last.
            pairs = [*reversed(step.top), (token, step.chosen)]
            columns["tokens"].append(spell(token))
            columns["token_logprobs"].append(max(step.chosen, FLOOR))
            columns["top_logprobs"].append({spell(id): max(value, FLOOR) for id, value in pairs})
    return columns
