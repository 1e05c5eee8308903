"""`POST /v1/audio/transcriptions`: a model's own recogniser, or a thinker asked to transcribe."""

import math

import msgspec
import numpy as np
from starlette.types import Scope

from omni_core import InvalidRequestError
from omni_core.outputs import Text
from omni_core.request import Clip, Message, Part, Request, Transcription
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.call import Call
from omni_entrypoints.engine.threads import PER_BYTE, offload
from omni_entrypoints.media.loader import Item
from omni_entrypoints.prompts import stage_sampling
from omni_entrypoints.server.body import require, served_name
from omni_entrypoints.server.events import send_json
from omni_entrypoints.server.exchange import Reply
from omni_entrypoints.server.forms import read_form
from omni_entrypoints.server.served import Served
from omni_entrypoints.server.speech_reply import finish_reason
from omni_entrypoints.server.text_body import require_thinker
from omni_models.processing.reply import prose_of
from omni_models.processing.voice_activity import RATE, trim_to_speech

INSTRUCTION = "Transcribe the audio into text. Write only the words that are spoken."
DETECTION_SECONDS = 0.005
"""Rough CPU seconds to find the speech in a second of audio."""


class Form(msgspec.Struct):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: str = "json"
    temperature: float = 0.0
    seed: int | None = None
    max_completion_tokens: int | None = None
    stream: bool = False


async def transcriptions(served: Served, data: bytes, reply: Reply) -> None:
    engine, settings = served.engine, served.settings
    file, form = await offload(len(data) * PER_BYTE, _parse, data, reply.scope)
    served_name(form.model, settings)
    if not any(stage.output == "text" for stage in engine._pipeline.stages):
        require_thinker(engine)
    language = form.language and form.language.lower()
    is_code = not language or (len(language) in (2, 3) and language.isascii() and language.isalpha())
    require(
        [
            ("response_format", form.response_format in ("json", "text"), "must be json or text"),
            ("stream", not form.stream, "is not supported: leave it out"),
            ("language", is_code, "must be an ISO 639 code, such as en"),
        ]
    )
    changes = {"temperature": form.temperature, "seed": form.seed, "max_tokens": form.max_completion_tokens}
    request = transcription(engine, [], language, form.prompt, **changes)
    engine._orchestrator.require_awake()
    await engine._media.fill(request, [Item("audio", file, "file")], settings.access)
    usage = {"type": "duration", "seconds": math.ceil(request.audio[0].seconds)}
    text, reason = "", "stop"
    if await keep_speech(engine, request):
        with engine._call() as call:
            await call.start(request)
            reply.stream = call.stream
            text = await transcribe(call)
        reason = finish_reason(call)
    headers = {"x-omni-finish-reason": reason}
    if form.response_format == "text":
        await reply.whole("text/plain; charset=utf-8", f"{text}\n".encode(), headers)
    else:
        await send_json(reply, {"text": text, "usage": usage}, headers)


def transcription(
    engine: AsyncOmni, clips: list[Clip], language: str | None, context: str | None, **sampling: float | None
) -> Request:
    asked = INSTRUCTION
    asked += f' The language has the code "{language}".' if language else ""
    asked += f" This context may help with spelling: {context}" if context else ""
    changes = {"temperature": 0.0} | {key: value for key, value in sampling.items() if value is not None}
    return Request(
        sampling=stage_sampling(changes, engine.default_sampling_params_list),
        messages=[Message("user", [Part("audio"), Part("text", asked)])],
        audio=clips,
        transcription=Transcription(language=language, context=context),
        modalities=["text"],
    )


async def keep_speech(engine: AsyncOmni, request: Request) -> bool:
    """Trim a transcription request's clip to its speech, and say whether there is anything to run.

    A thinker that is asked to transcribe silence or noise invents words.
    """
    if engine._pipeline.has_recogniser:  # Its own processor trims the clip, for spoken questions too.
        return True
    [clip] = request.audio
    speech = await offload(clip.seconds * DETECTION_SECONDS, trim_to_speech, clip)
    if len(speech.samples):
        request.audio = [speech]
        return True
    # A request that this model refuses is refused for silence too.
    probe = msgspec.structs.replace(request, audio=[Clip(np.zeros(RATE, np.float32), RATE)])
    await offload(0, engine._orchestrator.plan, probe)
    return False


async def transcribe(call: Call) -> str:
    text = "".join([chunk.text async for _, chunk in call if isinstance(chunk, Text)])
    call.require_complete()
    return prose_of(text, call.plan.reply_prefix).strip()  # A thinker may reason first.


def _parse(data: bytes, scope: Scope) -> tuple[bytes, Form]:
    values = read_form(data, scope, ("file", *Form.__struct_fields__))
    require([("file", "file" in values, "is missing: send the audio in it, as multipart/form-data")])
    file = values.pop("file")
    try:
        return file, msgspec.convert(
            {name: text.decode() for name, text in values.items()}, Form, strict=False
        )
    except ValueError as error:
        raise InvalidRequestError(f"Bad form: {str(error).replace('`$.', '`'):.300}.") from None
