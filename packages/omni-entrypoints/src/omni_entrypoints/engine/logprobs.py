"""A stage's log-probabilities, with the tokens' text, in vLLM's shape and in OpenAI's two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from omni_core.outputs import Audio, Text

__all__ = ["Logprob"]

FLOOR = -9999.0
"""The lowest logprob in a reply, because JSON has no infinity."""
Spell = Callable[[int], str]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """The rank, from 1. None for a sampled token that is not among the top logprobs asked for."""
    decoded_token: str


def speller(tokenizer: Any) -> Spell:
    return lru_cache(1 << 16)(lambda token: tokenizer.decode([token]))


def spell_as_id(token: int) -> str:
    """The spelling of `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def for_codes(speech: Audio) -> dict[str, Any]:
    """A talker's codes and their logprobs, each `[frames][codebooks]`."""
    arrays = {"codes": speech.codes, "code_logprobs": speech.logprobs}
    return {name: [] if array is None else array.tolist() for name, array in arrays.items()}


def for_python(chunk: Text, spell: Spell) -> list[dict[int, Logprob]]:
    return [
        {token: Logprob(step.chosen, None, spell(token))}
        | {id: Logprob(value, rank, spell(id)) for rank, (id, value) in enumerate(step.top, 1)}
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True)
    ]


def for_chat(chunk: Text, spell: Spell) -> list[dict[str, Any]]:
    def entry(token: int, value: float) -> dict[str, Any]:
        return {"token": spell(token), "logprob": max(value, FLOOR), "bytes": list(spell(token).encode())}

    return [
        entry(token, step.chosen) | {"top_logprobs": [entry(*pair) for pair in step.top]}
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True)
    ]


def for_completion(chunks: Sequence[Text], spell: Spell, offset: int) -> dict[str, Any]:
    """Logprobs in the completions format. `offset` counts the characters of earlier tokens."""
    columns: dict[str, list[Any]] = {
        "tokens": [],
        "token_logprobs": [],
        "top_logprobs": [],
        "text_offset": [],
    }
    for chunk in chunks:
        for token, step in zip(chunk.token_ids, chunk.logprobs, strict=True):
            # Parts of characters spell alike and the later pair wins, so the sampled one is last.
            pairs = [*reversed(step.top), (token, step.chosen)]
            columns["tokens"].append(spell(token))
            columns["token_logprobs"].append(max(step.chosen, FLOOR))
            columns["top_logprobs"].append({spell(id): max(value, FLOOR) for id, value in pairs})
            columns["text_offset"].append(offset)
            offset += len(spell(token))
    return columns
