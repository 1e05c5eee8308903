"""`POST /v1/audio/transcriptions`: a model's own recogniser, or a thinker asked to transcribe."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from omni_core.outputs import Text
from omni_core.request import Clip, Message, Part, Request, Transcription
from omni_entrypoints.api.prompts import stage_sampling
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import File, read_form, require, served_name, unsupported
from omni_entrypoints.server.http.endpoint import Reply, send_json
from omni_entrypoints.server.speech.speech import finish_reason
from omni_entrypoints.threads import PER_BYTE, offload
from omni_models.processing.reply import prose_of
from omni_models.processing.voice_activity import RATE, trim_to_speech

INSTRUCTION = "Transcribe the audio into text. Write only the words that are spoken."
DETECTION_SECONDS = 0.005
"""Rough CPU seconds to find the speech in a second of audio."""


class TranscriptionForm(msgspec.Struct):
    file: File | None = None
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: str = "json"
    temperature: float = 0.0
    seed: int | None = None
    max_completion_tokens: int | None = None
    languages: list[str] | str | None = None
    keywords: list[str] | str | None = None

    stream: Annotated[bool, unsupported(False)] = False
    chunking_strategy: Annotated[Any, unsupported("auto", {"type": "server_vad"}, advice="send auto")] = None
    include: Annotated[Any, unsupported()] = None
    timestamp_granularities: Annotated[Any, unsupported(advice="no times are given, so leave it out")] = None
    known_speaker_names: Annotated[Any, unsupported(advice="speakers are not told apart")] = None
    known_speaker_references: Annotated[Any, unsupported(advice="speakers are not told apart")] = None


async def transcriptions(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine, settings = context.engine, context.settings
    form = await offload(len(data) * PER_BYTE, read_form, data, reply.scope, TranscriptionForm)
    require([("file", form.file is not None, "is missing: send the audio in it, as multipart/form-data")])
    served_name(form.model, settings)
    if not any(stage.output == "text" for stage in engine.pipeline.stages):
        require_thinker(engine)
    languages = {code.lower() for code in (*_listed(form.language), *_listed(form.languages))}
    language = min(languages, default=None)
    spelling = " ".join(filter(None, (form.prompt, ", ".join(_listed(form.keywords)))))
    is_code = not language or (len(language) in (2, 3) and language.isascii() and language.isalpha())
    refuses_keywords = form.keywords and engine.pipeline.has_recogniser
    require(
        [
            ("response_format", form.response_format in ("json", "text"), "must be json or text"),
            ("languages", len(languages) < 2, "may name one language. Leave it out to have it detected"),
            ("keywords", not refuses_keywords, "is not taken by this model"),
            ("language", is_code, "must be an ISO 639 code, such as en"),
        ]
    )
    changes = {"temperature": form.temperature, "seed": form.seed, "max_tokens": form.max_completion_tokens}
    request = transcription(engine, [], language, spelling or None, **changes)
    engine.orchestrator.require_awake()
    await engine.media.fill(request, [Item("audio", form.file, "file")], settings.access)
    usage = {"type": "duration", "seconds": math.ceil(request.audio[0].seconds)}
    text, reason = "", "stop"
    if await keep_speech(engine, request):
        with engine.call() as call:
            await call.start(request)
            reply.stream = call.stream
            text = await transcribe(call)
        reason = finish_reason(call)
    headers = {"x-omni-finish-reason": reason}
    if form.response_format == "text":
        await reply.whole("text/plain; charset=utf-8", f"{text}\n".encode(), headers)
    else:
        await send_json(reply, {"text": text, "usage": usage}, headers)


def _listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def transcription(
    engine: Engine, clips: list[Clip], language: str | None, spelling: str | None, **sampling: float | None
) -> Request:
    asked = INSTRUCTION
    asked += f' The language has the code "{language}".' if language else ""
    asked += f" This context may help with spelling: {spelling}" if spelling else ""
    changes = {"temperature": 0.0} | {key: value for key, value in sampling.items() if value is not None}
    return Request(
        sampling=stage_sampling(changes, engine.default_sampling_params_list),
        messages=[Message("user", [Part("audio"), Part("text", asked)])],
        audio=clips,
        transcription=Transcription(language=language, context=spelling),
        modalities=["text"],
    )


async def keep_speech(engine: Engine, request: Request) -> bool:
    """Trim a transcription request's clip to its speech, and say whether there is anything to run.

    A thinker that is asked to transcribe silence or noise invents words.
    """
    if engine.pipeline.has_recogniser:  # Its own processor trims the clip, for spoken questions too.
        return True
    [clip] = request.audio
    speech = await offload(clip.seconds * DETECTION_SECONDS, trim_to_speech, clip)
    if len(speech.samples):
        request.audio = [speech]
        return True
    # A request that this model refuses is refused for silence too.
    probe = msgspec.structs.replace(request, audio=[Clip(np.zeros(RATE, np.float32), RATE)])
    await offload(0, engine.orchestrator.plan, probe)
    return False


async def transcribe(call: Call) -> str:
    text = "".join([chunk.text async for _, chunk in call if isinstance(chunk, Text)])
    call.require_complete()
    return prose_of(text, call.plan.reply_prefix).strip()  # A thinker may reason first.
