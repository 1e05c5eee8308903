"""The fields that the speech routes and batch files share, and their translation into a `Request`."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, Self, TypeVar

import msgspec

from omni_core import InvalidRequestError, SamplingParams
from omni_core.request import Clip, Lora, Request, Speech
from omni_entrypoints.api.prompts import overlay
from omni_entrypoints.audio.writer import AudioFormat
from omni_entrypoints.engine import segments
from omni_entrypoints.inputs.media.sources import REFERENCE_SECONDS, Access, load_clip
from omni_entrypoints.server.http.body import decode, require, unsupported

FOREIGN = "it belongs to other models, so leave it out"
READ_AS_WRITTEN = re.compile(
    r"You will receive partial sentences\. Do not complete the sentence,? just read out the text\."
)
"""The OpenAI Agents SDK's default `instructions`. Every voice does that, so they count as none."""
MAX_EMBEDDING_BYTES = 1 << 20
NULL = msgspec.Raw(b"null")
Numbers = Annotated[msgspec.Raw, msgspec.Meta(extra_json_schema=msgspec.json.schema(list[float] | None))]
LoadClip = Callable[[str], Awaitable[Clip]]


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


class Fields(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """How a text is to be spoken. Null counts as left out."""

    model: str | None = None
    lora_scale: float | None = None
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
    speaker_embedding: Numbers = msgspec.field(default_factory=lambda: NULL)
    """Left as text until its size is known: millions of numbers would stall the loop."""
    max_new_tokens: int | None = None
    seed: int | None = None
    initial_codec_chunk_frames: int | None = None
    non_streaming_mode: bool | None = None
    extra_params: ExtraParams | None = None
    word_timestamps: bool | None = None
    ref_audio_2: Annotated[str | None, unsupported(advice=FOREIGN)] = None
    ambient_sound: Annotated[str | None, unsupported(advice=FOREIGN)] = None
    duration_seconds: Annotated[float | None, unsupported(advice=FOREIGN)] = None

    def form(self, default: str) -> AudioFormat:
        name = default if self.response_format is None else self.response_format.lower()
        return AudioFormat(name, self.speed, self.sample_rate)

    def over(self, defaults: "Fields") -> Self:
        """A copy that takes the fields that were left out from `defaults`."""
        given = {name for name in Fields.__struct_fields__ if getattr(self, name) not in (None, NULL)}
        for one, others in ALIASES:
            if one in given:
                given.update(others)
            elif given.intersection(others):
                given.add(one)
        rest = {name: getattr(defaults, name) for name in Fields.__struct_fields__ if name not in given}
        return msgspec.structs.replace(self, **rest)


class Item(Fields, kw_only=True):
    input: str


class SpeechBody(Item, kw_only=True):
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


F = TypeVar("F", bound=Fields)
ALIASES = (("speaker", ["voice"]), ("references", ["ref_audio", "ref_text"]))
HINTS = {
    "extra_params": f" Its fields are {', '.join(ExtraParams.__struct_fields__)}.",
    "stream_format": " It must be audio or sse.",
    "split_granularity": " It must be none, sentence or clause.",
}


def parse(data: bytes, kind: type[F]) -> F:
    """Parse a body, and check all that depends neither on the model nor on the route."""
    try:
        body = decode(data, kind)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}{HINTS.get(error.param or '', '')}", error.param) from None
    rules = [
        ("input", not isinstance(body, Item) or bool(body.input.strip()), "must not be empty or blank"),
        ("speaker", None in (body.voice, body.speaker) or body.voice == body.speaker, "contradicts voice"),
        (
            "references",
            body.references is None or (body.ref_audio is None and body.ref_text is None),
            "stands for ref_audio and ref_text: send one or the other",
        ),
        ("speaker_embedding", len(body.speaker_embedding) <= MAX_EMBEDDING_BYTES, "is over 1 MiB"),
    ]
    require(rules)
    return body


def default_format(openai: bool) -> str:
    return "mp3" if openai else "wav"


def clips(access: Access | None) -> LoadClip:
    return lambda url: load_clip(url, "ref_audio", REFERENCE_SECONDS, access)


async def to_request(
    body: Fields,
    text: str,
    defaults: list[SamplingParams],
    reader: int,
    load: LoadClip,
    lora: Lora | None = None,
) -> Request:
    """The body's sampling settings are for the stage `reader`. See `Pipeline.reader`."""
    extra = msgspec.structs.asdict(body.extra_params) if body.extra_params else {}
    changes = {key: value for key, value in {**extra, "seed": body.seed}.items() if value is not None}
    sampling = [*defaults]
    if changes:
        sampling[reader] = overlay(defaults[reader], changes)
    try:
        embedding = msgspec.json.decode(body.speaker_embedding, type=list[float] | None)
    except ValueError as error:
        raise InvalidRequestError(f"Bad speaker_embedding: {error}.", "speaker_embedding") from None
    voice = body.speaker if body.voice is None else body.voice
    url, transcript = body.ref_audio, body.ref_text
    if body.references:
        url, transcript = body.references[0].audio_path, body.references[0].text
    speech = Speech(
        text=text,
        task_type=body.task_type,
        voice=voice.id if isinstance(voice, VoiceId) else voice,
        language=body.language,
        instructions=None if READ_AS_WRITTEN.fullmatch(body.instructions or "") else body.instructions,
        ref_text=transcript,
        x_vector_only_mode=body.x_vector_only_mode,
        speaker_embedding=embedding,
        max_new_tokens=body.max_new_tokens,
        non_streaming_mode=body.non_streaming_mode,
        initial_codec_chunk_frames=body.initial_codec_chunk_frames,
        times="word" if body.word_timestamps else None,
    )
    if url is not None:
        segments.check(text)  # Before the clip is fetched and decoded.
        speech.ref_audio = await load(url)
    if lora is None and body.lora_scale is not None:
        lora = Lora("", body.lora_scale)
    return Request(sampling=sampling, speech=speech, lora=lora)
