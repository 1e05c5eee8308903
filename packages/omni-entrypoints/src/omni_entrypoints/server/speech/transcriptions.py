"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_core.outputs import Text
from omni_entrypoints.engine import logprobs
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.engine.spelling import Speller
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import require, unsupported
from omni_entrypoints.server.http.endpoint import Json, Reply, send_events, send_json
from omni_entrypoints.server.http.form import Upload
from omni_entrypoints.threads import offload
from omni_entrypoints.transcription.options import FOR_WORDS, Options, recognition, times_words
from omni_entrypoints.transcription.output import TranscriptionOutput
from omni_entrypoints.transcription.transcriber import Transcriber

FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
TIMED = ("verbose_json", "srt", "vtt")
PER_CHARACTER = 1e-5
"""Rough CPU seconds to write a character of subtitles."""
NO_SPEAKERS = unsupported(advice="speakers are not told apart")


class Chunking(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["server_vad"]
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=5000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=3_600_000)] | None = None

    @property
    def cutting(self) -> dict[str, float]:
        lead, pause = (ms and ms / 1000 for ms in (self.prefix_padding_ms, self.silence_duration_ms))
        given = {"threshold": self.threshold, "lead": lead, "max_pause": pause}
        return {name: value for name, value in given.items() if value is not None}


class TranslationForm(msgspec.Struct):
    file: Upload = None
    model: str | None = None
    lora_scale: float | None = None
    prompt: str | None = None
    response_format: str = "json"
    temperature: float = 0.0
    language: str | None = None
    stream: bool = False
    seed: int | None = None
    max_completion_tokens: int | None = None


class TranscriptionForm(TranslationForm):
    languages: list[str] | str | None = None
    keywords: list[str] | str | None = None
    timestamp_granularities: list[str] | str | None = None
    include: list[str] | str | None = None
    chunking_strategy: Literal["auto"] | Chunking | None = None

    known_speaker_names: Annotated[Any, NO_SPEAKERS] = None
    known_speaker_references: Annotated[Any, NO_SPEAKERS] = None


async def transcriptions(context: ServerContext, form: TranscriptionForm, reply: Reply) -> None:
    await _answer(context, form, reply, translate=False)


async def translations(context: ServerContext, form: TranslationForm, reply: Reply) -> None:
    await _answer(context, TranscriptionForm(**msgspec.structs.asdict(form)), reply, translate=True)


async def _answer(context: ServerContext, form: TranscriptionForm, reply: Reply, translate: bool) -> None:
    with form.file or nullcontext():
        require([("file", form.file is not None, "is missing: send the audio in it, as multipart/form-data")])
        lora = context.model(form.model, form.lora_scale).lora
        options = _options(context.engine, form, translate)
        options.lora = lora
        transcriber = Transcriber(context.engine, options)
        async with aclosing(_events(context.engine, transcriber, form.file, options, reply)) as events:
            if form.stream:
                return await send_events(reply, events)
            [done] = [event async for event in events]
    output, format = transcriber.output, form.response_format
    headers = {"x-omni-finish-reason": output.finish_reason}
    usage = {"type": "duration", "seconds": math.ceil(output.duration)}
    if format == "json":
        fields = {key: done[key] for key in ("text", "languages", "logprobs") if key in done}
        await send_json(reply, fields | {"usage": usage}, headers)
    elif format == "verbose_json":
        await send_json(reply, _verbose(output, form, translate) | {"usage": usage}, headers)
    elif format == "text":
        await reply.whole("text/plain; charset=utf-8", f"{output.text}\n".encode(), headers)
    else:
        text = await offload(len(output.text) * PER_CHARACTER, output.subtitles, format)  # type: ignore[arg-type]
        media_type = "text/vtt" if format == "vtt" else "text/plain"
        await reply.whole(f"{media_type}; charset=utf-8", text.encode(), headers)


def _options(engine: Engine, form: TranscriptionForm, translate: bool) -> Options:
    can, format = recognition(engine), form.response_format
    languages = {code.lower() for code in (*_listed(form.language), *_listed(form.languages))}
    times, include = {*_listed(form.timestamp_granularities)}, {*_listed(form.include)}
    no_words = f"cannot hold word with this model. {FOR_WORDS}"
    require(
        [
            (
                "response_format",
                format != "diarized_json",
                "cannot be diarized_json: speakers are not told apart",
            ),
            ("response_format", format in FORMATS, f"must be one of {', '.join(FORMATS)}"),
            ("stream", not (form.stream and format in TIMED), "needs the response_format json or text"),
            ("languages", len(languages) < 2, "may name one language. Leave it out to have it detected"),
            ("keywords", can.takes_context or not form.keywords, "is not taken by this model"),
            ("timestamp_granularities", times <= {"word", "segment"}, "may hold word and segment"),
            (
                "timestamp_granularities",
                not times or format in TIMED,
                "needs the response_format verbose_json",
            ),
            ("timestamp_granularities", "word" not in times or times_words(engine), no_words),
            ("include", include <= {"logprobs"}, "may hold logprobs"),
            ("include", not include or format == "json", "needs the response_format json"),
            ("include", can.logprobs or not include, "cannot hold logprobs with this model"),
        ]
    )
    return Options(
        language=min(languages, default=None),
        prompt=" ".join(filter(None, (form.prompt, ", ".join(_listed(form.keywords))))) or None,
        translate=translate,
        segment_times=format in TIMED,
        word_times="word" in times,
        logprobs=bool(include),
        stream=form.stream,
        temperature=form.temperature,
        seed=form.seed,
        max_tokens=form.max_completion_tokens,
        cutting=form.chunking_strategy.cutting if isinstance(form.chunking_strategy, Chunking) else {},
    )


def _listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


async def _events(
    engine: Engine, transcriber: Transcriber, file: Any, options: Options, reply: Reply
) -> AsyncGenerator[Json, None]:
    """The deltas, if they are wanted, and then the event that has all of the text."""
    scored: list[Json] = []
    if options.logprobs:  # The first read of the tokenizer may import Transformers.
        tokenizer = await asyncio.to_thread(lambda: engine.orchestrator.processor.transcript_tokenizer)
        speller = Speller(tokenizer)

    def with_logprobs(entries: list[Json]) -> Json:
        return {"logprobs": entries} if options.logprobs else {}

    def entries(chunk: Text) -> list[Json]:
        listed = logprobs.for_chat(chunk, speller) if options.logprobs and chunk.logprobs else []
        return [{key: entry[key] for key in ("token", "logprob", "bytes")} for entry in listed]

    async with aclosing(transcriber.texts(file)) as chunks:
        async for chunk in chunks:
            reply.stream = transcriber.stream
            scored += (new := entries(chunk))
            if options.stream:
                yield {"type": "transcript.text.delta", "delta": chunk.text, **with_logprobs(new)}
    output = transcriber.output
    done: Json = {"type": "transcript.text.done", "text": output.text, "finish_reason": output.finish_reason}
    languages = {"languages": [{"code": code} for code in output.languages]} if output.languages else {}
    yield done | languages | with_logprobs(scored)


def _verbose(output: TranscriptionOutput, form: TranscriptionForm, translate: bool) -> Json:
    fields = output.to_dict()
    if "word" not in _listed(form.timestamp_granularities):
        del fields["words"]
    return fields | ({"task": "translate", "language": "english"} if translate else {"task": "transcribe"})
