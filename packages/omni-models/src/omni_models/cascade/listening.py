"""Plans the listener's work: the recogniser's own processor plans each piece of speech."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from omni_core.cache import ByteCache
from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Pipeline
from omni_core.request import Clip, Leg, Plan, Request, Transcription
from omni_core.sampling import SamplingParams
from omni_models.cascade.messages import ListenerInput
from omni_models.processing import voice_activity
from omni_models.processing.pieces import speech_pieces

MAX_CLIPS = 8
MAX_SECONDS = 300
"""The limits of a spoken question."""
KEPT_BYTES = 256 << 20
"""Room for the plans of clips that may come again, as a chat's earlier turns do."""


class _Pieces(NamedTuple):
    """A clip's pieces of speech, planned."""

    legs: list[list[Leg]]
    digests: list[bytes]
    nbytes: int


class Listening:
    def __init__(self, recogniser: Pipeline, deployment: Deployment) -> None:
        assert recogniser.recognition
        voice_activity.load_model()  # While the workers load, and not at the first question.
        self.processor, self._stages = recogniser.processor(), [stage.name for stage in recogniser.stages]
        self._seconds = recogniser.recognition.max_seconds
        changes = deployment.options("listener").default_sampling_params
        self._sampling = replace(recogniser.numbered[0].sampling, **changes).checked()
        self._kept = ByteCache(min(KEPT_BYTES, int(deployment.mm_processor_cache_gb * 2**30)))

    def transcription(self, request: Request, of_thinker: SamplingParams, max_model_len: int) -> Plan:
        """The request's first sampling settings are `of_thinker`, with what the caller has set."""
        given = request.sampling[0]
        sampling = replace(
            self._sampling, temperature=given.temperature, seed=given.seed, logprobs=given.logprobs
        )
        if given.max_tokens != of_thinker.max_tokens:
            sampling.max_tokens = given.max_tokens
        plan = self._plan(request.audio, request.transcription, sampling, max_model_len)
        return replace(plan, legs=[Leg("listener", ListenerInput([plan.legs], [0]), sampling, output=True)])

    def question(self, clips: Sequence[Clip], max_model_len: int) -> Leg:
        if len(clips) > MAX_CLIPS:
            raise InvalidRequestError(
                f"The request has {len(clips)} clips; the limit is {MAX_CLIPS}.", "audio"
            )
        if (seconds := sum(clip.seconds for clip in clips)) > MAX_SECONDS:
            raise InvalidRequestError(
                f"The audio lasts {seconds:.1f} s; the limit is {MAX_SECONDS} s. Send a shorter clip.",
                "audio",
            )
        heard = ListenerInput([], [], [])
        for number, clip in enumerate(clips):
            pieces = self._pieces(clip, max_model_len)
            heard.pieces += pieces.legs
            heard.digests += pieces.digests
            heard.clips += [number] * len(pieces.legs)
        return Leg("listener", heard)

    def _pieces(self, clip: Clip, max_model_len: int) -> _Pieces:
        key = clip.digest or _digest(clip.samples), clip.rate, max_model_len
        if (pieces := self._kept.get(key)) is None:
            cut = [Clip(samples, voice_activity.RATE) for samples in speech_pieces(clip, self._seconds)]
            legs = [self._plan([piece], Transcription(), self._sampling, max_model_len).legs for piece in cut]
            # A plan holds the piece's samples, or features of about their size.
            size = sum(piece.samples.nbytes for piece in cut)
            self._kept.put(key, pieces := _Pieces(legs, [_digest(piece.samples) for piece in cut], size))
        return pieces

    def _plan(
        self, audio: list[Clip], asked: Transcription | None, sampling: SamplingParams, max_model_len: int
    ) -> Plan:
        request = Request(sampling=[sampling], audio=audio, transcription=asked, modalities=["text"])
        return self.processor.plan(request, dict.fromkeys(self._stages, max_model_len))


def _digest(samples: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(samples).data).digest()
