"""Runs one of a script's prompts, and gives its outputs in vLLM-Omni's shape."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from omni_core import InvalidRequestError, SamplingParams
from omni_core.outputs import Finished, Text
from omni_core.request import Request
from omni_entrypoints.api import images
from omni_entrypoints.api.diffusion_names import OmniDiffusionSamplingParams
from omni_entrypoints.api.prompts import Prompt, fill, outline
from omni_entrypoints.api.tokenization import Tokenization
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.engine.logprobs import for_prompt_on_thread
from omni_entrypoints.outputs import Collector, OmniRequestOutput, output_kind
from omni_entrypoints.threads import offload, planning_seconds


async def generate(
    engine: Engine,
    prompt: Prompt,
    sampling: list[SamplingParams],
    request_id: str,
    modalities: Sequence[str] | None = None,
    priority: int = 0,
    prompt_text: str | None = None,
    tokenization: Tokenization | None = None,
    whole: bool = False,
    text_at_end: bool = False,
    lora_request: object = None,
    lora_scale: float | None = None,
) -> AsyncGenerator[OmniRequestOutput, None]:
    """Yield a prompt's outputs; with `whole`, one per stage. See `Collector` for `text_at_end`."""
    lora = await engine.lora(lora_request, lora_scale)
    if engine.pipeline.imaging or any(isinstance(one, OmniDiffusionSamplingParams) for one in sampling):
        if tokenization:
            raise InvalidRequestError("This model has no use for tokenization_kwargs.", "tokenization_kwargs")
        yield await images.generate(engine, prompt, sampling[0], request_id, modalities, priority, lora)
        return
    with engine.call(request_id, priority) as call:
        wanted = engine.default_modalities if modalities is None else modalities
        given, request = outline(prompt, sampling, wanted)
        request.lora = lora
        await call.admitted()
        collectors = await _collectors(engine, request, whole, text_at_end)
        await _begin(engine, call, request, given, tokenization)
        if call.stream:
            collectors = {leg.stage: collectors[leg.stage] for leg in call.plan.legs if leg.output}
            for collector in collectors.values():
                collector.talker = call.scored_stage(call.plan)
        else:  # Aborted before it had a plan.
            kinds = request.modalities or ()
            asked = {name: one for name, one in collectors.items() if one.modality in kinds}
            collectors = asked or collectors

        def wrap(collector: Collector) -> OmniRequestOutput:
            first = call.stream.first_weight_version if call.stream else None
            outputs = collector.take()
            return OmniRequestOutput(
                request_id=call.id,
                stage_id=collector.stage_id,
                final_output_type=collector.modality,
                outputs=outputs,
                _request_outputs=collector.for_request_output(outputs),
                finished=collector.finished,
                prompt=prompt_text or (request.speech.text if request.speech else request.prompt),
                prompt_token_ids=call.plan.prompt_token_ids if call.stream else [],
                prompt_logprobs=collector.prompt_logprobs,
                metrics=call.record() if collector.finished else {},
                stage_durations={name: end.seconds for name, end in call.totals.items()},
                weight_version=first if collector.weight_version is None else collector.weight_version,
                first_weight_version=first,
            )

        samples = call.samples
        async with aclosing(call.events()) as rounds:
            async for events in rounds:
                for one in events:
                    if isinstance(one.chunk, Finished) and (timer := samples[one.sample].timer):
                        collectors[one.stage].add_times(one.sample, await timer.times())
                    if isinstance(one.chunk, Text) and (scores := one.chunk.prompt_logprobs):
                        own, spell = collectors[one.stage], (await engine.speller()).text
                        own.prompt_logprobs = own.prompt_logprobs or await for_prompt_on_thread(scores, spell)
                    collectors[one.stage].add(one, samples[one.sample])
                for collector in collectors.values():
                    if collector.due:
                        yield wrap(collector)
        for collector in collectors.values():
            if not collector.finished:
                collector.abort()
                yield wrap(collector)


async def _begin(
    engine: Engine,
    call: Call,
    request: Request,
    given: dict[str, Any],
    tokenization: Tokenization | None,
) -> None:
    if not call.aborted:
        await fill(request, given, engine.media)
        if tokenization:
            tokenizer = await engine.get_tokenizer()
            await offload(planning_seconds(request), tokenization.apply, request, tokenizer)
        await call.start(request, rollouts=True, python_api=True)


async def _collectors(
    engine: Engine, request: Request, whole: bool, text_at_end: bool
) -> dict[str, Collector]:
    collectors, rate, n = {}, engine.pipeline.sample_rate, request.sampling[0].n
    for number, spec in enumerate(engine.pipeline.numbered):
        kind = output_kind(request.sampling[number])
        if whole or (spec.output == "audio" and not engine.options.async_chunk):
            kind = "FINAL_ONLY"
        if spec.output:
            scored = spec.output == "text" and request.sampling[number].logprobs is not None
            spell = (await engine.speller()).text if scored else None
            holds_text = text_at_end and request.sampling[number].output_kind is None
            collectors[spec.name] = Collector(number, spec.output, kind, rate, spell, n, holds_text)
    return collectors
