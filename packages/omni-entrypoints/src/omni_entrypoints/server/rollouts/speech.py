"""`POST /inference/v1/speech`: `n` readings of a text, each with the talker's codes and their logprobs."""

from typing import Literal

from omni_core.outputs import Audio
from omni_entrypoints.api.prompts import overlay
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.engine.call import Sample, join
from omni_entrypoints.engine.logprobs import PER_LOGPROB, for_codes, for_codes_end
from omni_entrypoints.engine.merge import gathered
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import Json, Reply, send_json
from omni_entrypoints.server.speech.body import Item, clips, parse, to_request
from omni_entrypoints.server.speech.speech import usage
from omni_entrypoints.threads import offload


class SpeechRolloutBody(Item, kw_only=True):
    n: int | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None


async def speech_rollouts(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, SpeechRolloutBody, parse)
    (model, lora), form = context.model(body.model, body.lora_scale), body.form("wav")
    talker = engine.pipeline.numbered[0]
    require(
        [
            (
                "model",
                talker.output is None,
                "does not begin with a talker. One with a talker after its thinker gives a chat's codes",
            ),
            ("word_timestamps", not body.word_timestamps, "is not given with codes"),
        ]
    )
    with engine.call() as call:
        reader, load = engine.pipeline.reader, clips(context.settings.access)
        request = await to_request(body, body.input, context.sampling, reader, load, lora)
        asked = {"logprobs": 0, "n": body.n, "logprobs_mode": body.logprobs_mode}
        request.sampling[0] = overlay(request.sampling[0], {k: v for k, v in asked.items() if v is not None})
        reply.claim(request.sampling[0].n)
        await call.start(request, rollouts=True)
        reply.stream, rate = call.stream, engine.pipeline.sample_rate
        choices = await gathered(
            [_choice(n, sample, talker.name, form, rate) for n, sample in enumerate(call.samples)]
        )
        head = {"id": call.id, "model": model, "prompt_token_ids": call.plan.prompt_token_ids}
        await send_json(reply, head | {"choices": choices, "usage": usage(call)})


async def _choice(index: int, sample: Sample, talker: str, form: AudioFormat, rate: int) -> Json:
    speech = join([chunk async for _, chunk in sample if isinstance(chunk, Audio)])
    size = 0 if speech.codes is None else speech.codes.size
    return {
        "index": index,
        **await offload(size * PER_LOGPROB, for_codes, speech),
        **for_codes_end(sample.finished.get(talker)),
        "audio_data": await Writer(form, rate).whole(speech.samples),
        "media_type": form.media_type,
        "finish_reason": sample.finished[sample.plan.legs[-1].stage].reason if sample.complete else "abort",
    }
