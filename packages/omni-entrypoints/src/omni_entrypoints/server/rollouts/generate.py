"""`POST /inference/v1/generate`: vLLM's route that takes token ids and gives token ids."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec

from omni_core import InvalidRequestError, SamplingParams
from omni_core.outputs import Logprobs, Text
from omni_core.request import Request
from omni_entrypoints.api.prompts import overlay
from omni_entrypoints.engine import logprobs
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.merge import merged
from omni_entrypoints.engine.spelling import spell_as_id
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import read, require, unsupported
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.rollouts.features import Features
from omni_entrypoints.server.text.completions import check_length, texts_of
from omni_entrypoints.server.text.text_body import StreamOptions, usage
from omni_entrypoints.threads import offload


class GenerateBody(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    token_ids: list[int]
    """The prompt, with each image's placeholder at its full length."""
    sampling_params: dict[str, Any] | None = None
    """Fields of `SamplingParams`, laid over stage 0's settings."""
    features: Features | None = None
    model: str | None = None
    lora_scale: float | None = None
    cache_salt: str | None = None
    request_id: str | None = None
    """A label for the reply."""
    return_token_ids: bool | None = None
    """Whether the reply repeats the prompt."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Annotated[Any, unsupported(0)] = None
    output_mode: Annotated[Any, unsupported("tokens", advice="for text, use /v1/completions")] = None


async def generate(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, GenerateBody)
    (model, lora), thinker = context.model(body.model, body.lora_scale), require_thinker(engine)
    require(
        [
            ("token_ids", bool(body.token_ids), "is empty: give the model something to go on from"),
            ("stream_options", bool(body.stream) or body.stream_options is None, "needs stream: true"),
        ]
    )
    check_length("token_ids", body.token_ids, engine.orchestrator.max_model_len[thinker])
    first, *later = context.sampling
    sampling = [_sampling(first, body.sampling_params or {}), *later]
    reply.claim(sampling[0].n)
    request = Request(sampling=sampling, prompt_token_ids=body.token_ids, modalities=["text"])
    request.lora, request.cache_salt = lora, body.cache_salt or ""
    spell = (await engine.speller()).text if sampling[0].prompt_logprobs is not None else spell_as_id
    with engine.call() as call:
        if body.features:
            await body.features.fill(request, context)
        await call.start(request, rollouts=True)
        if body.features and (planned := call.plan.prompt_token_ids) != body.token_ids:
            raise InvalidRequestError(
                f"With these images the prompt has {len(planned)} tokens, and they differ from the "
                f"{len(body.token_ids)} token_ids. Give the trainer's processor the server's pixel limits.",
                "features",
            )
        reply.stream = call.stream
        head = {"request_id": body.request_id or call.id, "model": model, "created": int(time.time())}
        writer = _Writer(body, call, head | {"output_mode": "tokens"}, sampling[0], spell)
        if body.stream:
            await send_events(reply, writer.chunks())
        else:
            await send_json(reply, await writer.whole())


def _sampling(default: SamplingParams, given: dict[str, Any]) -> SamplingParams:
    changes = {name: value for name, value in given.items() if value is not None or name == "max_tokens"}
    if "logit_bias" in changes:  # JSON's keys are strings.
        try:
            changes["logit_bias"] = msgspec.convert(changes["logit_bias"], dict[int, float], str_keys=True)
        except ValueError as error:
            raise InvalidRequestError(f"Bad sampling parameter logit_bias: {error}.", "logit_bias") from None
    return overlay(default, changes)


class _Writer:
    def __init__(
        self, body: GenerateBody, call: Call, head: Json, sampling: SamplingParams, spell: logprobs.Spell
    ) -> None:
        self._body, self._samples, self._head, self._spell = body, call.samples, head, spell
        self._top, self._made = sampling.logprobs, 0
        self._prompt: Json = {"prompt_token_ids": body.token_ids} if body.return_token_ids else {}
        """What the next reply or chunk says of the prompt."""
        self._rounds = merged([texts_of(index, sample) for index, sample in enumerate(call.samples)])

    async def whole(self) -> Json:
        texts: list[list[Text]] = [[] for _ in self._samples]
        async with aclosing(self._rounds):
            async for outputs in self._rounds:
                for index, chunk in outputs:
                    texts[index] += await self._taken(index, chunk)

        def choices() -> list[Json]:
            return [self._choice(index, own, ended=True) for index, own in enumerate(texts)]

        count = 0 if self._top is None else self._made * (1 + self._top)
        return self._reply(await offload(count * logprobs.PER_LOGPROB, choices), True)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        options = self._body.stream_options or StreamOptions()
        async with aclosing(self._rounds):
            async for outputs in self._rounds:
                for index, chunk in outputs:
                    choice = self._choice(index, await self._taken(index, chunk), ended=not chunk)
                    yield self._reply([choice], bool(options.continuous_usage_stats))
        if options.include_usage:
            yield self._reply([], True)

    async def _taken(self, index: int, chunk: Text | None) -> list[Text]:
        if chunk is None:
            return []
        self._made += len(chunk.token_ids)
        if index == 0 and (scores := chunk.prompt_logprobs):
            self._prompt["prompt_logprobs"] = await logprobs.for_prompt_on_thread(scores, self._spell)
        return [chunk]

    def _choice(self, index: int, texts: list[Text], ended: bool) -> Json:
        sample = self._samples[index]
        end = sample.finished[sample.plan.legs[-1].stage] if ended and sample.complete else None
        steps = (pair for text in texts for pair in zip(text.token_ids, text.logprobs, strict=True))
        return {
            "index": index,
            "token_ids": [token for text in texts for token in text.token_ids],
            "logprobs": None if self._top is None else {"content": [_entry(*pair) for pair in steps]},
            "finish_reason": end.reason if end else "abort" if ended else None,
            "stop_reason": end and end.stop_reason,
        }

    def _reply(self, choices: list[Json], with_usage: bool) -> Json:
        counts = usage(len(self._body.token_ids), self._made) if with_usage else None
        prompt, self._prompt = self._prompt, {}
        return self._head | {"choices": choices, "usage": counts} | prompt


def _entry(token: int, step: Logprobs) -> Json:
    """The sampled token leads `top_logprobs`. Clients of vLLM before 0.32 read `token` for `token_id`."""
    ranked = {id: (value, rank) for rank, (id, value) in enumerate(step.top, 1)}
    listed = [
        {
            "token_id": id,
            "token": spell_as_id(id),
            "logprob": max(value, logprobs.FLOOR),
            "rank": rank,
        }
        for id, (value, rank) in ({token: (step.chosen, None)} | ranked).items()
    ]
    return listed[0] | {"top_logprobs": listed}
