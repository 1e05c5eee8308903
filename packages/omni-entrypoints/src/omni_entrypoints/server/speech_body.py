"""The body of `POST /v1/audio/speech`, and its translation into a `Request`."""

from typing import Literal

import msgspec

from omni_core import InvalidRequestError, SamplingParams
from omni_core.request import Request, Speech
from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.media.sources import REFERENCE_SECONDS, load_clip
from omni_entrypoints.prompts import overlay
from omni_entrypoints.server.body import decode, require, served_name
from omni_entrypoints.server.settings import Settings

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts")
FOREIGN_FIELDS = ("word_timestamps", "ref_audio_2", "ambient_sound", "duration_seconds")
MAX_EMBEDDING_BYTES = 1 << 20
NULL = msgspec.Raw(b"null")


class VoiceId(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class Reference(msgspec.Struct, forbid_unknown_fields=True):
    audio_path: str
    text: str | None = None


class ExtraParams(msgspec.Struct, forbid_unknown_fields=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None


class SpeechBody(msgspec.Struct, forbid_unknown_fields=True):
    """Null counts as left out."""

    input: str
    model: str | None = None
    voice: str | VoiceId | None = None
    speaker: str | VoiceId | None = None
    response_format: str | None = None
    speed: float | None = None
    sample_rate: int | None = None
    task_type: str | None = None
    instructions: str | None = None
    language: str | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    references: tuple[Reference] | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: msgspec.Raw = NULL
    """Left as text until its size is known: millions of numbers would stall the loop."""
    max_new_tokens: int | None = None
    seed: int | None = None
    initial_codec_chunk_frames: int | None = None
    non_streaming_mode: bool | None = None
    extra_params: ExtraParams | None = None
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    word_timestamps: bool | None = None
    ref_audio_2: str | None = None
    ambient_sound: str | None = None
    duration_seconds: float | None = None

    @property
    def format(self) -> str:
        return "wav" if self.response_format is None else self.response_format.lower()


HINTS = {
    "extra_params": f" Its fields are {', '.join(ExtraParams.__struct_fields__)}.",
    "stream_format": " It must be audio or sse.",
}


def parse(data: bytes, settings: Settings, rate: int) -> SpeechBody:
    """Check all that does not depend on the model."""
    try:
        body = decode(data, SpeechBody, FOREIGN_FIELDS)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}{HINTS.get(error.param or '', '')}", error.param) from None
    served_name(body.model, settings, OPENAI_MODELS)
    # By identity: a duration of 0 equals False, and is still a value.
    foreign = [
        name for name in FOREIGN_FIELDS if not any(getattr(body, name) is off for off in (None, False))
    ]
    rules = [
        ("input", bool(body.input.strip()), "must not be empty or blank"),
        ("response_format", body.format in ENCODERS, f"must be one of {', '.join(ENCODERS)}"),
        ("speed", body.speed in (None, 1), "must be 1: no other speed is supported"),
        ("sample_rate", body.sample_rate in (None, rate), f"must be {rate}: no other rate is supported"),
        ("speaker", None in (body.voice, body.speaker) or body.voice == body.speaker, "contradicts voice"),
        (
            "references",
            body.references is None or (body.ref_audio is None and body.ref_text is None),
            "stands for ref_audio and ref_text: send one or the other",
        ),
        ("speaker_embedding", len(body.speaker_embedding) <= MAX_EMBEDDING_BYTES, "is over 1 MiB"),
        *((name, False, "belongs to other models: leave it out") for name in foreign),
    ]
    require(rules)
    return body


async def to_request(body: SpeechBody, settings: Settings, defaults: list[SamplingParams]) -> Request:
    extra = msgspec.structs.asdict(body.extra_params) if body.extra_params else {}
    changes = {key: value for key, value in {**extra, "seed": body.seed}.items() if value is not None}
    sampling = [overlay(defaults[0], changes) if changes else defaults[0], *defaults[1:]]
    try:
        embedding = msgspec.json.decode(body.speaker_embedding, type=list[float] | None)
    except ValueError as error:
        raise InvalidRequestError(f"Bad speaker_embedding: {error}.", "speaker_embedding") from None
    voice = body.speaker if body.voice is None else body.voice
    url, transcript = body.ref_audio, body.ref_text
    if body.references:
        url, transcript = body.references[0].audio_path, body.references[0].text
    speech = Speech(
        text=body.input,
        task_type=body.task_type,
        voice=voice.id if isinstance(voice, VoiceId) else voice,
        language=body.language,
        instructions=body.instructions,
        ref_text=transcript,
        x_vector_only_mode=body.x_vector_only_mode,
        speaker_embedding=embedding,
        max_new_tokens=body.max_new_tokens,
        non_streaming_mode=body.non_streaming_mode,
        initial_codec_chunk_frames=body.initial_codec_chunk_frames,
    )
    if url is not None:
        speech.ref_audio = await load_clip(url, "ref_audio", REFERENCE_SECONDS, settings.access)
    return Request(sampling=sampling, speech=speech)
