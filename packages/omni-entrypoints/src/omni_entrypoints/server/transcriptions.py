"""`POST /v1/audio/transcriptions`: a model's own recogniser, or a thinker asked to transcribe."""

import asyncio
import math
from io import BytesIO

import msgspec

from omni_core import InvalidRequestError
from omni_core.outputs import Text
from omni_core.request import Clip, Message, Part, Request, Transcription
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.call import Call
from omni_entrypoints.media.loader import Item
from omni_entrypoints.names import unknown
from omni_entrypoints.prompts import stage_sampling
from omni_entrypoints.server.body import require, served_name
from omni_entrypoints.server.events import send_json
from omni_entrypoints.server.exchange import Reply
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.text_body import require_thinker

OPENAI_MODELS = ("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
INSTRUCTION = "Transcribe the audio into text. Write only the words that are spoken."


class Form(msgspec.Struct):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: str = "json"
    temperature: float = 0.0
    seed: int | None = None
    max_completion_tokens: int | None = None
    stream: bool = False


async def transcriptions(engine: AsyncOmni, settings: Settings, data: bytes, reply: Reply) -> None:
    content_type = dict(reply.scope["headers"]).get(b"content-type", b"")
    file, form = await asyncio.to_thread(_parse, data, content_type)
    served_name(form.model, settings, OPENAI_MODELS)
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
    with engine._call() as call:
        await engine._media.fill(request, [Item("audio", file, "file")], settings.access)
        await call.start(request)
        reply.stream = call.stream
        text = await transcribe(call)
    headers = {"x-omni-finish-reason": call.finished[call.plan.legs[-1].stage].reason}
    if form.response_format == "text":
        await reply.whole("text/plain; charset=utf-8", f"{text}\n".encode(), headers)
    else:
        usage = {"type": "duration", "seconds": math.ceil(request.audio[0].seconds)}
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


async def transcribe(call: Call) -> str:
    text = "".join([chunk.text async for _, chunk in call if isinstance(chunk, Text)]).strip()
    call.require_complete()
    return text


def _parse(data: bytes, content_type: bytes) -> tuple[bytes, Form]:
    # Imported late: the other routes run without it.
    from python_multipart import parse_form
    from python_multipart.multipart import Field, File

    values: dict[str, bytes] = {}
    valid = ("file", *Form.__struct_fields__)

    def keep(raw_name: bytes | None, value: bytes) -> None:
        name = (raw_name or b"").decode(errors="replace")
        if name not in valid:
            raise InvalidRequestError(unknown("field", name, valid), name[:80])
        require([(name, name not in values, "is given twice")])
        values[name] = value

    def on_field(field: Field) -> None:
        keep(field.field_name, field.value or b"")

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        keep(file.field_name, file.file_object.read())

    if not content_type.lower().startswith(b"multipart/form-data"):
        raise InvalidRequestError("The body must be multipart/form-data, with the audio as `file`.", "file")
    try:
        parse_form({"Content-Type": content_type}, BytesIO(data), on_field, on_file)
        require([("file", "file" in values, "is missing: send the audio in it")])
        file = values.pop("file")
        fields = {name: value.decode() for name, value in values.items() if value}
        return file, msgspec.convert(fields, Form, strict=False)
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise InvalidRequestError(f"Bad form: {str(error).replace('`$.', '`'):.300}.") from None
