"""Checks the voice that a request asks the talker to clone or continue, and prepares its clip."""

import hashlib
import math

import numpy as np
import soxr

from omni_core.errors import InvalidRequestError
from omni_core.request import Clip, Leg, Plan, Speech
from omni_models.processing.validate import checked_samples
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.messages import EncoderInput, Voice

SAMPLE_RATE = 24000
MIN_SECONDS, MAX_SECONDS = 1, 30
# Far above any real value, and far below one that overflows to NaN inside the model.
MAX_EMBEDDING_VALUE = 1000


class Cloner:
    """Lets a frontend have a clip encoded once, and keep the result."""

    def plan(self, clip: Clip | None) -> Plan:
        return Plan(legs=[Leg("encoder", _to_encode(clip, wants_codes=True, for_saving=True), output=True)])


def source(speech: Speech, config: Config) -> Voice | EncoderInput | None:
    """The voice itself, or what the encoder stage makes it from. None if the request clones nothing."""
    codes = None if speech.ref_codes is None or speech.x_vector_only_mode else _codes(speech, config)
    if config.task != "Base":
        return None if codes is None else Voice(None, codes)
    if speech.speaker_embedding is not None:
        if speech.ref_audio is not None:
            raise InvalidRequestError("Give speaker_embedding or ref_audio, not both.", "speaker_embedding")
        if speech.x_vector_only_mode is False and codes is None:
            raise InvalidRequestError(
                "speaker_embedding implies x_vector_only_mode. Leave that out, or give ref_audio instead.",
                "x_vector_only_mode",
            )
        return Voice(_embedding(speech.speaker_embedding, config.model.talker_config.hidden_size), codes)
    if speech.ref_codes is not None:
        raise InvalidRequestError(
            "ref_codes goes with speaker_embedding, in place of ref_audio.", "ref_codes"
        )
    if speech.ref_audio is None:
        raise InvalidRequestError(
            "A Base checkpoint has no voice of its own. Give ref_audio with ref_text, or speaker_embedding.",
            "ref_audio",
        )
    if not speech.x_vector_only_mode and not (speech.ref_text or "").strip():
        raise InvalidRequestError(
            "ref_text is missing. Give the words spoken in ref_audio, or set x_vector_only_mode.", "ref_text"
        )
    return _to_encode(speech.ref_audio, not speech.x_vector_only_mode)


def _to_encode(clip: Clip | None, wants_codes: bool, for_saving: bool = False) -> EncoderInput:
    samples = _resampled(clip) if clip else np.zeros(0, np.float32)
    return EncoderInput(samples, hashlib.sha256(samples.data).digest(), wants_codes, for_saving)


def _codes(speech: Speech, config: Config) -> np.ndarray:
    codes = np.asarray(speech.ref_codes)
    books, size = config.model.talker_config.num_code_groups, config.codec.decoder_config.codebook_size
    fits = codes.dtype.kind in "iu" and codes.shape[1:] == (books,) and len(codes)
    if not (fits and codes.min() >= 0 and codes.max() < size):
        raise InvalidRequestError(
            f"ref_codes must be one or more frames of {books} integers from 0 to {size - 1}.", "ref_codes"
        )
    return codes.astype(np.int64, copy=False)


def _embedding(embedding: list[float] | np.ndarray, width: int) -> np.ndarray:
    if len(embedding) != width:
        raise InvalidRequestError(
            f"speaker_embedding has {len(embedding)} values, and this model takes {width}.",
            "speaker_embedding",
        )
    values = np.array(embedding, np.float64)
    if not np.abs(values).max() <= MAX_EMBEDDING_VALUE:
        raise InvalidRequestError(
            f"speaker_embedding must hold finite numbers within ±{MAX_EMBEDDING_VALUE}.", "speaker_embedding"
        )
    return values.astype(np.float32)


def _resampled(clip: Clip) -> np.ndarray:
    if not MIN_SECONDS <= clip.seconds <= MAX_SECONDS:
        raise InvalidRequestError(
            f"ref_audio lasts {clip.seconds:g} s. Give a clip of {MIN_SECONDS} to {MAX_SECONDS} s.",
            "ref_audio",
        )
    samples = checked_samples(clip, "ref_audio", "ref_audio")
    if clip.rate == SAMPLE_RATE:
        return samples
    # soxr rounds the length to the nearest sample, and the reference then pads it up.
    length = math.ceil(len(samples) * (SAMPLE_RATE / clip.rate))
    samples = soxr.resample(samples, clip.rate, SAMPLE_RATE, quality="HQ")[:length]
    return np.pad(samples, (0, length - len(samples)))
