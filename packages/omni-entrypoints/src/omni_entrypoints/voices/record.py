"""What is saved of a voice, and the checks on it that need no model."""

import hashlib
import time
import unicodedata
from io import BytesIO
from typing import Annotated, Literal

import msgspec
import numpy as np

from omni_core import InvalidRequestError
from omni_core.request import Clip
from omni_entrypoints.inputs.media.audio import decode, media_type
from omni_entrypoints.inputs.media.sources import REFERENCE_SECONDS
from omni_models.processing.validate import check_unicode
from omni_models.processing.voice_activity import trim_to_speech

VERSION = 1
MAX_NAME, MAX_TEXT = 256, 4096
MAX_CLIP_BYTES, MAX_EMBEDDING_BYTES = 10 << 20, 1 << 20
MIN_SECONDS = 1
QUIET_PEAK = 0.05
Source = Literal["audio", "direct"]
FIELDS: dict[Source, str] = {"audio": "audio_sample", "direct": "speaker_embedding"}


class Record(msgspec.Struct, kw_only=True):
    """A saved voice's metadata. A later release may add fields with defaults, but must change none."""

    version: int = VERSION
    name: str
    consent: str
    created_at: int
    file_size: int
    mime_type: str
    embedding_source: Source
    """Whether the voice's sample is a clip, or an embedding as JSON text."""
    embedding_dim: int | None = None
    ref_text: str | None = None
    speaker_description: str | None = None
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    """The hash of the sample."""


def fold(name: str) -> str:
    """Normalize a name's case and Unicode form. Files are named after it, so it must never change."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


def describe(
    sample: bytes,
    source: Source,
    name: str = "",
    consent: str = "",
    ref_text: str = "",
    speaker_description: str = "",
) -> tuple[Record, Clip | list[float]]:
    """Check a new voice, and give its record and its decoded sample."""
    name = _text(name, "name", MAX_NAME, required=True)
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise InvalidRequestError("name must be one line, without control characters.", "name")
    if name in (".", ".."):
        raise InvalidRequestError(f"name cannot be {name!r}, which no URL can hold. Choose another.", "name")
    consent = _text(consent, "consent", MAX_TEXT, required=True)
    ref_text = _text(ref_text, "ref_text", MAX_TEXT)
    speaker_description = _text(speaker_description, "speaker_description", MAX_TEXT)
    content = decode_sample(sample, source)
    if isinstance(content, Clip) and _is_silent(content):
        raise InvalidRequestError(
            "Cannot use audio_sample: it is silent. Check the microphone, and record it again.",
            FIELDS[source],
        )
    record = Record(
        name=name,
        consent=consent,
        created_at=int(time.time()),
        file_size=len(sample),
        mime_type=media_type(BytesIO(sample)) if isinstance(content, Clip) else "application/json",
        embedding_source=source,
        embedding_dim=None if isinstance(content, Clip) else len(content),
        ref_text=ref_text or None,
        speaker_description=speaker_description or None,
        sha256=hashlib.sha256(sample).hexdigest(),
    )
    return record, content


def decode_sample(sample: bytes, source: Source) -> Clip | list[float]:
    limit = MAX_CLIP_BYTES if source == "audio" else MAX_EMBEDDING_BYTES
    try:
        if not 0 < len(sample) <= limit:
            raise ValueError(f"it is over the limit of {limit >> 20} MiB" if sample else "it is empty")
        return _clip(sample) if source == "audio" else _embedding(sample)
    except (ValueError, OSError) as error:
        raise InvalidRequestError(f"Cannot use {FIELDS[source]}: {error!s:.300}.", FIELDS[source]) from None


def _clip(sample: bytes) -> Clip:
    clip = decode(BytesIO(sample), REFERENCE_SECONDS)
    if clip.seconds < MIN_SECONDS:
        raise ValueError(f"it lasts {clip.seconds:g} s, and must last {MIN_SECONDS} to {REFERENCE_SECONDS} s")
    return clip


def _is_silent(clip: Clip) -> bool:
    """Only a quiet clip must hold speech: the detector does not take all singing or shouting for it."""
    return bool(np.ptp(clip.samples) < 2 * QUIET_PEAK) and not len(trim_to_speech(clip).samples)


def _embedding(sample: bytes) -> list[float]:
    try:
        if values := msgspec.json.decode(sample.decode("utf-8-sig"), type=list[float]):
            return values
    except ValueError:
        pass
    raise ValueError("it must be a JSON list of one or more finite numbers")


def _text(text: str, field: str, limit: int, required: bool = False) -> str:
    text = text.strip()
    if required and not text:
        raise InvalidRequestError(f"{field} is missing or blank. A saved voice needs it.", field)
    if len(text) > limit:
        raise InvalidRequestError(f"{field} has {len(text)} characters, and the limit is {limit}.", field)
    check_unicode(text, field)
    return text
