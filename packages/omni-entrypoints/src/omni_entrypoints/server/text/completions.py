"""`POST /v1/completions`: the thinker goes on from a text as it stands."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing
from typing import Annotated, Any

from omni_core import InvalidRequestError
from omni_core.outputs import Finished, Text
from omni_core.request import Request
from omni_entrypoints.engine import logprobs
from omni_entrypoints.engine.call import Call, Sample
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.engine.merge import merged
from omni_entrypoints.engine.spelling import Speller, TextOffsets
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import read, require, unsupported
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.text.text_body import TextBody, usage
from omni_entrypoints.server.text.tokens import encode
from omni_entrypoints.threads import PER_TOKEN, offload
from omni_models.processing.chat import MAX_CHARACTERS_PER_TOKEN

DEFAULT_TOKENS = 16


class CompletionBody(TextBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    suffix: Annotated[Any, unsupported("")] = None

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0


async def completions(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, CompletionBody)
    model, lora = context.model(body.model, body.lora_scale)
    require_thinker(engine)
    limit = DEFAULT_TOKENS if body.max_tokens is None else body.max_tokens
    if body.only_echoes:
        limit = 1  # A request cannot end without a sample. It is dropped.
    tops = [top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None]
    require([("prompt_logprobs", (body.prompt_logprobs or 0) >= 0, "must be a count")])
    sampling = body.sampling(
        engine, max_tokens=limit, logprobs=body.logprobs, prompt_logprobs=max(tops, default=None)
    )
    is_scored = body.logprobs is not None or bool(tops)
    speller = await engine.speller(bool(body.return_tokens_as_token_ids)) if is_scored else None
    prompts = await _prompts(body, engine, reply, sampling[0].n)
    head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
    with ExitStack() as stack:
        calls = [stack.enter_context(engine.call()) for _ in prompts]
        for call, ids in zip(calls, prompts, strict=True):
            request = Request(sampling=sampling, prompt_token_ids=ids, modalities=["text"])
            request.lora, request.cache_salt = lora, body.cache_salt or ""
            await call.start(request, follows=call is not calls[0], rollouts=True)
        reply.stream = calls[0].stream
        echoes = await _echoes(body, engine, prompts) if body.echo else [""] * len(prompts)
        writer = _Writer(
            body, calls, head | {"model": model}, speller, echoes, sampling[0].skip_special_tokens
        )
        if body.stream:
            await send_events(reply, writer.chunks())
        else:
            await send_json(reply, await writer.whole())


async def _prompts(body: CompletionBody, engine: Engine, reply: Reply, n: int) -> list[list[int]]:
    """The prompts as token ids, so that no model applies its chat template to them."""
    given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    kinds = set(map(type, given))  # No loop in Python: there may be a million ids.
    is_mixed = int in kinds and len(kinds) > 1
    prompts: list[Any] = [given] if kinds == {int} else given
    require(
        [
            ("prompt", not is_mixed, "must be a text, a list of ids, or a list of those"),
            ("prompt", bool(given) and all(prompts), "is empty: give the model something to go on from"),
        ]
    )
    reply.claim(len(prompts) * n)
    max_model_len = engine.orchestrator.max_model_len[require_thinker(engine)]
    names = ["The prompt"] if len(prompts) == 1 else [f"prompt[{index}]" for index in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        check_length(name, prompt, max_model_len)
    encoded = []
    for name, prompt in zip(names, prompts, strict=True):
        if isinstance(prompt, str):
            prompt = await encode(engine, prompt, body.add_special_tokens is not False)
            check_length(name, prompt, max_model_len)
        encoded.append(prompt)
    return encoded


async def _echoes(body: CompletionBody, engine: Engine, prompts: list[list[int]]) -> list[str]:
    """The prompts' text, as it was sent if it was."""
    given, tokenizer = (
        [body.prompt] if isinstance(body.prompt, str) else body.prompt,
        await engine.get_tokenizer(),
    )

    def texts() -> list[str]:
        # One prompt of ids has more items than `prompts`.
        pairs = zip(given, prompts, strict=False)
        return [text if isinstance(text, str) else tokenizer.decode(ids) for text, ids in pairs]

    return await offload(sum(map(len, prompts)) * PER_TOKEN, texts)


def check_length(name: str, prompt: str | list[int], max_model_len: int) -> None:
    """Apply the thinker's length limits early, so that no further prompt is tokenized in vain."""
    if not max_model_len:  # A thinker without tokens, which refuses the prompt itself.
        return
    if isinstance(prompt, str) and len(prompt) > (limit := max_model_len * MAX_CHARACTERS_PER_TOKEN):
        cause = f"{len(prompt)} characters; the limit is {limit} for a context of {max_model_len} tokens"
    elif isinstance(prompt, list) and len(prompt) >= max_model_len:
        cause = f"{len(prompt)} tokens, and the context of {max_model_len} must also hold the answer"
    else:
        return
    raise InvalidRequestError(f"{name} has {cause}. Shorten it, or raise max_model_len.", "prompt")


class _Writer:
    def __init__(
        self,
        body: CompletionBody,
        calls: list[Call],
        head: Json,
        speller: Speller | None,
        echoes: list[str],
        skips_special: bool,
    ) -> None:
        self._body, self._head, self._speller = body, head, speller
        self._samples = [sample for call in calls for sample in call.samples]
        self._echoes = [echo for call, echo in zip(calls, echoes, strict=True) for _ in call.samples]
        """What each choice's text is yet to begin with."""
        self._offsets = [TextOffsets(speller, skips_special) for _ in self._samples] if speller else []
        self._prompt_tokens = sum(len(call.plan.prompt_token_ids) for call in calls)
        self._made = 0
        self._rounds = merged([texts_of(index, sample) for index, sample in enumerate(self._samples)])

    async def whole(self) -> Json:
        texts: list[list[Text]] = [[] for _ in self._samples]
        async with aclosing(self._rounds):
            async for outputs in self._rounds:
                for index, chunk in outputs:
                    texts[index] += [chunk] if chunk else []

        def choices() -> list[Json]:
            return [self._choice(index, own, ended=True) for index, own in enumerate(texts)]

        if self._speller is None:
            return self._reply(choices(), True)
        return self._reply(await offload(sum(map(self._seconds, texts)), choices), True)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._rounds):
            async for outputs in self._rounds:
                for index, chunk in outputs:
                    if chunk and chunk.prompt_logprobs:
                        choice = await offload(self._seconds([chunk]), self._choice, index, [chunk], False)
                    else:
                        choice = self._choice(index, [chunk] if chunk else [], ended=not chunk)
                    yield self._reply([choice], self._body.usage_throughout)
        if self._body.usage_at_end:
            yield self._reply([], True)

    def _seconds(self, texts: list[Text]) -> float:
        """An estimate of the time that `_choice` takes."""
        scored = sum(len(text.prompt_logprobs.token_ids) for text in texts if text.prompt_logprobs)
        top = max(self._body.logprobs or 0, self._body.prompt_logprobs or 0)
        return (1 + top) * (scored + sum(len(text.token_ids) for text in texts)) * logprobs.PER_LOGPROB

    def _choice(self, index: int, texts: list[Text], ended: bool) -> Json:
        body, sample = self._body, self._samples[index]
        scores = texts[0].prompt_logprobs if texts else None
        echo, self._echoes[index] = self._echoes[index], ""
        end = sample.finished[sample.plan.legs[-1].stage] if ended and sample.complete else None
        if body.only_echoes:
            texts, end = [], end and Finished("length")
        ids = [token for text in texts for token in text.token_ids]
        self._made += len(ids)
        choice: Json = {
            "index": index,
            "text": echo + "".join(text.text for text in texts),
            "logprobs": None,
            "finish_reason": end.reason if end else "abort" if ended else None,
            "stop_reason": end and end.stop_reason,
        }
        if self._speller and body.logprobs is not None:
            echoed, offsets = scores if body.echo else None, self._offsets[index]
            columns = logprobs.for_completion(texts, self._speller.text, echoed, body.logprobs)
            in_prompt = offsets.of_prompt(echoed.token_ids.tolist(), echo) if echoed else []
            choice["logprobs"] = columns | {"text_offset": in_prompt + offsets.of_reply(ids)}
        if self._speller and scores and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = logprobs.for_prompt(scores, self._speller.text, body.prompt_logprobs)
        if body.return_token_ids:
            choice["token_ids"] = ids
            if ended:
                choice["prompt_token_ids"] = sample.plan.prompt_token_ids
        return choice

    def _reply(self, choices: list[Json], with_usage: bool) -> Json:
        counts = usage(self._prompt_tokens, self._made) if with_usage else None
        return self._head | {"choices": choices, "usage": counts}


async def texts_of(index: int, sample: Sample) -> AsyncIterator[tuple[int, Text | None]]:
    """The sample's text as it comes, and then None."""
    async for _, chunk in sample:
        if isinstance(chunk, Text):
            yield index, chunk
    yield index, None
